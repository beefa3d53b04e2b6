"""What metrics and tracing are told. Every method is called on the event loop."""

from collections.abc import Sequence

from grpc import StatusCode

from batchloom_server.engine.requests import Answer, Pack, Run

Riders = Sequence[tuple[Pack, int, int]]
"""(pack, first position, count) for each run of a batch's requests."""


class Observer:
    def arrived(self, pack: Pack) -> None:
        """Its requests reached the engine."""

    def ran(self, run: Run, riders: Riders) -> None:
        """A batch finished. Its requests have not ended yet, unless they were cancelled or expired."""

    def ended(self, answer: Answer, queue: str | None) -> None:
        """`queue` is None for requests that were refused before one was found for them."""

    def ended_unqueued(self, op: str, code: StatusCode, count: int) -> None:
        """Requests ended that came in no pack: unreadable ones, Unbatch and UnbatchGrad."""
