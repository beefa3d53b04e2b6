"""Turns the HTTP requests of one turn into packs, whatever the protocol."""

import abc
import asyncio

import numpy as np

from batchloom_server.api.routes import Exchange
from batchloom_server.api.submitting import Reading, Submitter
from batchloom_server.engine.core import Engine
from batchloom_server.engine.execution import as_status

_SMALL_BYTES = 2**17  # A larger request gains less from a pack than copying it costs.
_PACK_BYTES = 2 * 2**20


class RestAdapter(Submitter[Exchange], abc.ABC):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._alike: dict[object, tuple[list[Reading], list[Exchange]]] = {}
        self._waiting_bytes = 0

    @abc.abstractmethod
    def read(self, exchange: Exchange) -> Reading:
        """Raises BatchloomError. Requests can share a pack only if their repliers are equal."""

    def handle(self, exchange: Exchange) -> None:
        try:
            reading = self.read(exchange)
        except Exception as failure:
            error = as_status(failure, "reading a request")
            self.engine.count_refusal(exchange.names["model"], error)
            return exchange.fail(error)
        size = 0
        for x in reading.inputs.values():
            size += x.nbytes if isinstance(x, np.ndarray) and not x.dtype.hasobject else _SMALL_BYTES
        if size >= _SMALL_BYTES:
            return self.submit(reading, reading.inputs, [exchange], [reading.echo])
        if not self._alike:
            asyncio.get_running_loop().call_soon(self._submit_alike)
        readings, exchanges = self._alike.setdefault((reading.ask, reading.replier, reading.timeout), ([], []))
        readings.append(reading)
        exchanges.append(exchange)
        self._waiting_bytes += size
        if self._waiting_bytes >= _PACK_BYTES:
            self._submit_alike()

    def _submit_alike(self) -> None:
        alike, self._alike, self._waiting_bytes = self._alike, {}, 0
        for readings, exchanges in alike.values():
            first, inputs = readings[0], {}
            for name, dtype, shape in first.ask.specs:
                elements = b"".join([reading.inputs[name] for reading in readings])  # type: ignore[misc]
                inputs[name] = np.ndarray((len(readings), *shape), dtype, elements)
            self.submit(first, inputs, exchanges, [reading.echo for reading in readings])
