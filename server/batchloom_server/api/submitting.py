"""Hands the engine packs of calls that have been read, and gives each call its reply, on any transport."""

import asyncio
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from batchloom_proto.errors import BatchloomError
from batchloom_server.api.calls import Call
from batchloom_server.api.routes import Exchange
from batchloom_server.engine.core import Engine
from batchloom_server.engine.execution import as_status
from batchloom_server.engine.requests import Answer, Ask, Pack
from batchloom_server.ops.base import Input

_WATCH_SECONDS = 0.01

Replier = Callable[[Answer, Sequence[bytes]], Sequence[Any]]
"""What `reply` takes for each request of an answer, given what each is to echo. May raise BatchloomError."""


class Reading(NamedTuple):
    ask: Ask
    inputs: Mapping[str, Input]
    replier: Replier
    timeout: int | None = None
    """One that the message itself gives, in nanoseconds."""
    echo: bytes = b""


class Watcher:
    """Listens for the cancellation of calls that have waited a while. For most it would cost more than they do."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._recent: dict[Hashable, Callable[[], None]] = {}
        self._is_due = False

    def soon(self, key: Hashable, watch: Callable[[], None]) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_later(_WATCH_SECONDS, self._watch)
        self._recent[key] = watch

    def forget(self, key: Hashable) -> None:
        """Let go of calls that have ended, so that their memory is used again while it is still in the cache."""
        self._recent.pop(key, None)

    def _watch(self) -> None:
        recent, self._recent, self._is_due = self._recent, {}, False
        for watch in recent.values():
            watch()


class Submitter[C: Call | Exchange]:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._watcher = Watcher()

    def fail(self, call: C, error: BatchloomError, echo: bytes) -> None:
        call.fail(error)

    def submit(self, reading: Reading, inputs: Mapping[str, Input], calls: list[C], echoes: list[bytes]) -> None:
        timeouts = [call.timeout for call in calls]
        if (own := reading.timeout) is not None:
            timeouts = [own if timeout is None else min(timeout, own) for timeout in timeouts]
        elif timeouts.count(None) == len(calls):
            timeouts = []
        pack = Pack(reading.ask, inputs, calls, timeouts, self._deliver, (reading.replier, calls, echoes))
        self.engine.submit(pack)
        self._watcher.soon(pack, functools.partial(self._watch, pack))

    def _watch(self, pack: Pack) -> None:
        for position, call in enumerate(pack.context[1] if pack.holders else ()):
            call.watch(functools.partial(self.engine.cancel, pack, position))

    def _deliver(self, answers: list[Answer]) -> None:
        for answer in answers:
            replier, calls, echoes = answer.pack.context
            if not answer.pack.holders:
                self._watcher.forget(answer.pack)
            if answer.count != len(calls):
                own = slice(answer.first, answer.first + answer.count)
                calls, echoes = calls[own], echoes[own]
            error = answer.error
            if error is None:
                try:
                    for call, reply in zip(calls, replier(answer, echoes)):
                        call.reply(reply)
                    continue
                except Exception as failure:
                    error = as_status(failure, "writing a reply")
            for call, echo in zip(calls, echoes):
                self.fail(call, error, echo)
