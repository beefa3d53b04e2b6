"""What happens to the clients' connections when the process forks or exits.

gRPC does not survive a fork while a channel is open. So connections that can, let go of their channels just before a
fork, and open others when they are next used. The child makes connections of its own.
"""

import atexit
import gc
import os
import sys
import time
from typing import Protocol

from grpc import StatusCode

from batchloom_proto.errors import BatchloomError


class Connection(Protocol):
    def before_fork(self) -> None: ...

    def in_child(self) -> None:
        """It must touch no lock and nothing of gRPC's."""

    def close_at_exit(self) -> None: ...


_SHUTDOWN_SECONDS = 0.1

connections: set[Connection] = set()
open_channels: set[object] = set()
_stranded: list[object] = []  # What a fork caught in use. Even freeing it could hang.
_has_closed_a_channel = False


def check_grpc_survived() -> None:
    if _stranded:
        raise BatchloomError(
            StatusCode.FAILED_PRECONDITION,
            "this process was made by a fork while a call was in flight or an AsyncClient was open, which gRPC does "
            'not survive; close the client first, or start processes with multiprocessing.get_context("spawn")',
        )


def channel_closed(channel: object) -> None:
    global _has_closed_a_channel
    open_channels.discard(channel)
    _has_closed_a_channel = True


def _before_fork() -> None:
    global _has_closed_a_channel
    for connection in connections.copy():
        connection.before_fork()
    if _has_closed_a_channel and not open_channels:
        _has_closed_a_channel = False
        # gRPC shuts down once the last of its objects is freed. It does so on threads of its own, with no public way
        # to wait for them, and holds a lock meanwhile that the child would inherit.
        gc.collect()
        time.sleep(_SHUTDOWN_SECONDS)


def _in_child() -> None:
    if open_channels:
        _stranded.extend([*connections, *open_channels])
    while connections:
        connections.pop().in_child()


@atexit.register
def _close_all() -> None:
    for connection in connections.copy():
        connection.close_at_exit()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
