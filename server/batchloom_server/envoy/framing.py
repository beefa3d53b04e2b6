"""gRPC's messages, timeouts and statuses as they appear on HTTP/2, by grpc/doc/PROTOCOL-HTTP2.md. No I/O."""

import struct
import zlib
from collections import deque
from urllib.parse import quote

from grpc import StatusCode

from batchloom_proto.errors import BatchloomError, quoted, too_large
from batchloom_proto.wire import PUSHBACK_HEADER
from batchloom_server.settings import Settings

Headers = list[tuple[bytes, bytes]]

PREFIX = struct.Struct(">BI")
"""Before each message: whether it is compressed, and its length."""

_WINDOW_BITS = {b"deflate": zlib.MAX_WBITS, b"gzip": zlib.MAX_WBITS | 16}
ENCODINGS = b",".join([b"identity", *_WINDOW_BITS])

_UNIT_SECONDS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


def malformed(problem: str) -> BatchloomError:
    return BatchloomError(StatusCode.INTERNAL, problem)


def timeout_seconds(value: bytes) -> float:
    digits, unit = value[:-1], value[-1:]
    # The specification allows 8 digits, but some clients send more.
    if not digits.isdigit() or len(digits) > 19 or unit not in _UNIT_SECONDS:
        raise malformed(f"grpc-timeout is {quoted(value)}: expected digits and a unit, such as 250m")
    return int(digits) * _UNIT_SECONDS[unit]


def status_headers(error: BatchloomError) -> Headers:
    message = quote(error.message, _UNESCAPED, errors="replace")
    headers = [(b"grpc-status", b"%d" % error.code.value[0]), (b"grpc-message", message.strip().encode())]
    if error.pushback_ms is not None:
        headers.append((PUSHBACK_HEADER.encode(), b"%d" % error.pushback_ms))
    return headers


def inflate(message: bytes, encoding: bytes, settings: Settings) -> bytes:
    """Stops at the size limit, however much the message would expand to."""
    if encoding == b"identity":
        raise malformed("a message is marked as compressed, but grpc-encoding names no compression")
    if encoding not in _WINDOW_BITS:
        problem = f"grpc-encoding is {quoted(encoding)}; the server takes {ENCODINGS.decode()}"
        raise BatchloomError(StatusCode.UNIMPLEMENTED, problem)
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = inflater.decompress(message, settings.max_wire_bytes + 1)
    except zlib.error:
        raise malformed(f"a message is not valid {encoding.decode()}") from None
    if len(plain) > settings.max_wire_bytes:
        problem = f"the message expands to more than the --max-message-bytes limit of {settings.max_message_bytes}"
        raise BatchloomError(StatusCode.RESOURCE_EXHAUSTED, problem)
    if not inflater.eof or inflater.unused_data:
        raise malformed(f"a message is not one whole {encoding.decode()} stream")
    return plain


class Deframer:
    """Cuts a request body, which arrives in chunks of any size, into messages."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._chunks: deque[memoryview] = deque()
        self._held = 0
        self._prefix: tuple[int, int] | None = None

    @property
    def is_empty(self) -> bool:
        return not self._held and self._prefix is None

    def feed(self, chunk: bytes) -> None:
        if chunk:
            self._chunks.append(memoryview(chunk))
            self._held += len(chunk)

    def take(self) -> tuple[bytes, bool] | None:
        """The next message and whether it is compressed, once it is whole. Its prefix is enough to refuse it."""
        if self._prefix is None:
            if self._held < PREFIX.size:
                return None
            self._prefix = PREFIX.unpack(self._cut(PREFIX.size))
        flag, size = self._prefix
        if flag > 1:
            raise malformed(f"a message's compressed flag is {flag}; it must be 0 or 1")
        if size > self._settings.max_wire_bytes:
            raise too_large("the message", size, self._settings.max_message_bytes, "--max-message-bytes")
        if self._held < size:
            return None
        self._prefix = None
        return self._cut(size), bool(flag)

    def _cut(self, size: int) -> bytes:
        self._held -= size
        parts = []
        while size:
            chunk = self._chunks.popleft()
            if len(chunk) > size:
                self._chunks.appendleft(chunk[size:])
                chunk = chunk[:size]
            parts.append(chunk)
            size -= len(chunk)
        return b"".join(parts)
