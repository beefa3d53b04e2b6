"""The batchloom server."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchloom_server.hosting import embedded

__all__ = ["embedded"]


def __getattr__(name: str) -> Any:
    """The server is imported only when it is asked for, so that probes and worker processes start quickly."""
    if name != "embedded":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from batchloom_server.hosting import embedded

    return embedded
