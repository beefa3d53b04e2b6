"""What all the calls and streams of one transport share, and the limit on replies that nobody reads."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from grpc import StatusCode

from batchloom_proto.errors import BatchloomError
from batchloom_server.batching.budget import Budget
from batchloom_server.telemetry.traffic import Traffic
from batchloom_server.transports.grpc.binding import Headers
from batchloom_server.transports.grpc.pump import Pump

UNREAD_SECONDS = 60.0
UNREAD_SECONDS_WHEN_FULL = 2.0
_NEARLY_FULL = 0.75
_SLOWEST_BYTES_PER_SECOND = 2**25  # Of what it holds, in a nearly full budget. gRPC does not say how much has left.


class Sender(Protocol):
    unsent_bytes: int

    def abort(self, error: BatchloomError) -> None: ...


class Shared:
    def __init__(self, pump: Pump, budget: Budget, traffic: Traffic, now: Callable[[], float]) -> None:
        self.pump = pump
        self.budget = budget
        self.traffic = traffic
        self.now = now
        self.loop = asyncio.get_running_loop()
        self.is_closed = False
        """Once it is set, no operation may be started."""
        self.writing: dict[Sender, float] = {}
        """When each message that is on its way out was given to gRPC, oldest first."""

    def give_up_on_unread(self) -> None:
        """End the calls whose clients have stopped reading: sooner, if what they hold is needed."""
        now, excess = self.now(), self.budget.held_bytes - self.budget.max_bytes * _NEARLY_FULL
        for sender, since in list(self.writing.items()):
            waited = now - since
            if waited < UNREAD_SECONDS_WHEN_FULL:
                break
            is_in_the_way = excess > 0 and waited >= sender.unsent_bytes / _SLOWEST_BYTES_PER_SECOND
            if is_in_the_way or waited >= UNREAD_SECONDS:
                excess -= sender.unsent_bytes
                self.traffic.unread_replies += 1
                del self.writing[sender]
                problem = f"the client did not read its replies for {waited:.0f} seconds"
                sender.abort(BatchloomError(StatusCode.UNAVAILABLE, problem))


def find_header(headers: Headers, name: str) -> str | None:
    for key, value in headers:
        if key == name:
            return str(value)
    return None
