"""What metrics and tracing are told. Every method is called on the event loop."""

from collections.abc import Sequence

from grpc import StatusCode

from batchloom_server.engine.tasks import Run, Task


class Observer:
    def arrived(self, tasks: Sequence[Task]) -> None:
        """Requests of one pack reached the engine."""

    def ran(self, run: Run, tasks: Sequence[Task]) -> None:
        """A batch finished. Its requests have not ended yet, unless they were cancelled or expired."""

    def ended(self, tasks: Sequence[Task], code: StatusCode) -> None:
        """Requests of one op and queue ended."""

    def ended_unqueued(self, op: str, code: StatusCode, count: int) -> None:
        """Requests ended that never reach the engine: malformed ones, Unbatch and UnbatchGrad."""
