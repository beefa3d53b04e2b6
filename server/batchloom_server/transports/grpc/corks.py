"""Lets the replies that a turn has for one TCP connection leave in one packet.

gRPC writes each reply by itself, and sending a packet is a fifth of a small call's cost. TCP_CORK has the kernel gather
the writes. gRPC does not show its sockets, so they are looked for among the process's own. That works only on Linux,
and a connection that is not found merely sends more packets.
"""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Iterable

_SEARCH_SHARE = 0.01  # Of the loop's time, however many descriptors there are and however fast connections change.


class Corks:
    def __init__(self, listening_ports: set[int]) -> None:
        self._ports = listening_ports
        self._descriptors: dict[int, int] = {}
        """By the client's port. Should two clients have the same, one of them goes without."""
        self._next_search = 0.0
        self._corked: list[socket.SocketType] = []

    def cork(self, peers: Iterable[bytes]) -> None:
        """Hold back what is written to these connections, named as gRPC does, until `uncork`."""
        if sys.platform != "linux":
            return
        for peer in peers:
            if peer.startswith(b"ipv"):
                port = int(peer.rpartition(b":")[2])
                if not self._cork(port) and time.monotonic() >= self._next_search:
                    self._search()

    def uncork(self) -> None:
        while self._corked:
            borrowed = self._corked.pop()
            with contextlib.suppress(OSError):
                borrowed.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
            borrowed.detach()

    def _cork(self, port: int) -> bool:
        """gRPC may close a descriptor at any moment, so each is checked again before it is used."""
        try:
            borrowed = _borrow(self._descriptors[port])
        except KeyError, OSError:
            return False
        with contextlib.suppress(OSError):
            if borrowed.getpeername()[1:2] == (port,):
                borrowed.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
                self._corked.append(borrowed)
                return True
        borrowed.detach()
        return False

    def _search(self) -> None:
        began, self._descriptors = time.monotonic(), {}
        with contextlib.suppress(OSError):
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with contextlib.suppress(OSError):
                    self._note(descriptor)
        self._next_search = began + (time.monotonic() - began) / _SEARCH_SHARE

    def _note(self, descriptor: int) -> None:
        borrowed = _borrow(descriptor)
        try:
            own = borrowed.getsockname()
            if isinstance(own, tuple) and own[1] in self._ports:
                self._descriptors[borrowed.getpeername()[1]] = descriptor
        finally:
            borrowed.detach()


def _borrow(descriptor: int) -> socket.SocketType:
    """It must be detached, or it closes the descriptor. Calling it non-blocking keeps Python from changing its mode."""
    return socket.SocketType(socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor)
