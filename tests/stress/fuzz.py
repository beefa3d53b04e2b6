"""Fuzzes the server's method table with atheris. INTERNAL, a logged error, a hang and a leak all count as crashes."""

import asyncio
import logging
import random
import sys
import tempfile
from pathlib import Path

import atheris
import click
from google.protobuf.message import DecodeError
from grpc import StatusCode

with atheris.instrument_imports(include=["batchloom_server", "batchloom_proto"]):
    from batchloom_proto.errors import BatchloomError
    from batchloom_proto.wire import SHARED_MEMORY_HEADER
    from batchloom_server.api.calls import Unary
    from batchloom_server.engine.clock import SystemClock
    from batchloom_server.service import Service
    from batchloom_server.settings.sources import load_settings

from tests.stress.fuzz_inputs import REQUEST_TYPES, SEEDS, mutate

PROTOCOLS = {"native": "/batchloom.", "v2": "/inference.", "predict": "/tensorflow."}
_MAY_WAIT = ("/Batch", "/Unbatch", "/UnbatchGrad")  # For other callers, who never come.


def echo(x):
    return {"y": x}


class Caller:
    """Both a unary call and a stream, as a handler sees them."""

    timeout = None

    def __init__(self, message):
        self.message = message
        self.gone = None
        self.ended = asyncio.get_running_loop().create_future()

    def header(self, name):
        return "1" if name == SHARED_MEMORY_HEADER else None

    def peer(self):
        return "fuzzer"

    def finish(self, error=None):
        if not self.ended.done():
            self.ended.set_result(error)

    fail = finish

    def reply(self, message):
        self.finish()

    def watch(self, gone):
        self.gone = gone
        if self.ended.cancelled():
            asyncio.get_running_loop().call_soon(gone)

    def send(self, message):
        assert isinstance(message, bytes)

    def set_reading(self, is_reading):
        pass


class Target(logging.Handler):
    """An input is a byte that picks the method, then a request."""

    def __init__(self, prefix, directory):
        super().__init__(logging.ERROR)
        self._errors = []
        logging.getLogger().addHandler(self)
        self._loop = asyncio.new_event_loop()
        self._service = self._loop.run_until_complete(self._start(directory))
        self._paths = [path for path in self._service.methods if path.startswith(prefix) and path in REQUEST_TYPES]

    def emit(self, record):
        self._errors.append(self.format(record))

    async def _start(self, directory):
        settings = {
            "op": [f"echo={__spec__.name}:echo"],
            "shared_memory_dir": directory,
            "max_message_bytes": 2**20,
            "max_batchers": 1,  # So that new names displace old ones, and their attributes are read.
        }
        service = Service(load_settings(settings), SystemClock())
        await service.warm_up()
        return service

    def seeds(self):
        for number, path in enumerate(self._paths):
            for fields in SEEDS.get(path.rpartition("/")[2], [{}]):
                raw = REQUEST_TYPES[path](**fields).SerializeToString()
                error = self._loop.run_until_complete(self._call(path, raw))
                assert not (fields and error), f"a seed for {path} is refused: {error}"
                yield bytes([number]) + raw

    def mutated(self, data, max_size, seed):
        rng = random.Random(seed)
        if data and rng.random() < 0.8:
            try:
                message = REQUEST_TYPES[self._paths[data[0] % len(self._paths)]].FromString(data[1:])
            except DecodeError:
                return atheris.Mutate(data, max_size)
            for _ in range(rng.randint(1, 3)):
                mutate(message, rng)
            return (data[:1] + message.SerializeToString())[:max_size]
        return atheris.Mutate(data, max_size)

    def run(self, data):
        if data:
            error = self._loop.run_until_complete(self._call(self._paths[data[0] % len(self._paths)], data[1:]))
            assert not self._errors, "\n".join(self._errors)
            assert error is None or error.code is not StatusCode.INTERNAL, error

    async def _call(self, path, raw):
        method, may_wait = self._service.methods[path], path.endswith(_MAY_WAIT)
        caller, session, error = Caller(raw), None, None
        try:
            if isinstance(method, Unary):
                method.handle([caller])
            else:
                session = method.open(caller)
                session.receive([raw])
                session.half_closed()
            error = await asyncio.wait_for(caller.ended, 0.003 if may_wait else 10)
        except BatchloomError as refusal:
            error = refusal
        except TimeoutError:
            assert may_wait, "the call hung"
            if caller.gone:
                caller.gone()
        if session:
            session.closed()
        # Slices that nobody has claimed are rightly held until their timeout.
        engine = self._service.engine
        rendezvous = engine.meetings.rendezvous
        async with asyncio.timeout(10):
            while engine.request_count or engine.budget.held_bytes != rendezvous.held_bytes:
                await asyncio.sleep(0.001)
        return error


@click.command(help=__doc__)
@click.argument("protocol", type=click.Choice(list(PROTOCOLS)))
@click.option("--seconds", default=60, show_default=True)
def main(protocol, seconds):
    # libFuzzer ends the process itself, so the corpus stays. A crash's input is saved beside it.
    directory = Path(tempfile.mkdtemp(prefix="batchloom-fuzz-"))
    target, corpus = Target(PROTOCOLS[protocol], str(directory)), directory / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(target.seeds()):
        (corpus / str(number)).write_bytes(seed)
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={directory}/", "-timeout=30", "-max_len=4096"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], target.run, custom_mutator=target.mutated)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
