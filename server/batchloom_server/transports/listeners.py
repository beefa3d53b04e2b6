"""Addresses to listen on, checked before any transport sees them so that a mistake gets one clear line."""

import contextlib
import errno
import ipaddress
import os
import socket
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchloom_proto.errors import quoted
from batchloom_server.settings.schema import Settings, SettingsError
from batchloom_server.transports.certificates import Certificates


@dataclass(frozen=True)
class TcpAddress:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolve(self) -> list[tuple[socket.AddressFamily, Any]]:
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return [(family, address) for family, _, _, _, address in found]


@dataclass(frozen=True)
class UnixAddress:
    path: Path

    def __str__(self) -> str:
        return f"unix:{self.path}"


Address = TcpAddress | UnixAddress


def parse_tcp(text: str, flag: str) -> TcpAddress:
    host, _, port = text.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise SettingsError(f"{flag} is {quoted(text)}: expected HOST:PORT, such as 127.0.0.1:8500")
    return TcpAddress(host.removeprefix("[").removesuffix("]"), int(port))


def parse_address(text: str) -> Address:
    if text.startswith("unix:"):
        return UnixAddress(Path(text.removeprefix("unix:").removeprefix("//")).absolute())
    return parse_tcp(text, "--listen")


def _check_tcp(address: TcpAddress, may_be_public: bool) -> None:
    resolved = address.resolve()
    if not may_be_public and not all(ipaddress.ip_address(found[0]).is_loopback for _, found in resolved):
        raise SettingsError(f"{address} is beyond loopback and has no TLS; give --allow-plaintext if that is intended")
    # A name such as localhost may resolve to a family that this host has switched off.
    failures = []
    for family, found in resolved:
        try:
            socket.create_server(found, family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise
            failures.append(error)
    if len(failures) == len(resolved):
        raise failures[0]


def _check_unix(path: Path) -> None:
    """gRPC would replace any socket file, even a live server's."""
    if os.path.lexists(path):
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise SettingsError(f"cannot listen on unix:{path}: it exists and is not a socket")
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionRefusedError):
            probe.settimeout(1)
            probe.connect(str(path))
            raise SettingsError(f"cannot listen on unix:{path}: another server is listening there")
        path.unlink()
    with socket.socket(socket.AF_UNIX) as trial:
        trial.bind(str(path))
    path.unlink()


def _check(address: Address, may_be_public: bool) -> None:
    try:
        if isinstance(address, UnixAddress):
            _check_unix(address.path)
        else:
            _check_tcp(address, may_be_public)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        raise SettingsError(f"cannot listen on {address}: {os.strerror(number) if number > 0 else error}") from None


def prepare(settings: Settings) -> tuple[list[Address], TcpAddress | None]:
    """The gRPC and HTTP addresses, each known to be permitted and free. Stale socket files are removed."""
    if settings.tls_cert:
        Certificates(settings)
    directory = settings.shared_memory_dir
    if directory and not (os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)):
        raise SettingsError(f"--shared-memory-dir {directory} is not a directory that this user can write to")
    addresses = [parse_address(text) for text in settings.listen]
    http = parse_tcp(settings.http_listen, "--http-listen") if settings.http_listen else None
    for position, address in enumerate(addresses):
        if getattr(address, "port", None) != 0 and address in (http, *addresses[:position]):
            raise SettingsError(f"cannot listen on {address} twice")
        _check(address, settings.allow_plaintext or bool(settings.tls_cert))
    if http:
        _check(http, settings.allow_plaintext)
    return addresses, http


def rest_address(settings: Settings) -> TcpAddress | None:
    """Known to be permitted and free, under the same rule as gRPC's."""
    if not settings.rest_listen:
        return None
    address = parse_tcp(settings.rest_listen, "--rest-listen")
    _check(address, settings.allow_plaintext or bool(settings.tls_cert))
    return address
