"""The one error type, raised inside the server and again by the clients."""

import bisect
import itertools
import reprlib
from typing import Any

from grpc import StatusCode

_CODES = {code.value[0]: code for code in StatusCode}
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 100
_brief.maxlist = _brief.maxtuple = 32
# gRPC starts to drop a status at 8 KiB of metadata. This leaves room for the words around a message, and for a proxy's.
_MAX_MESSAGE_BYTES = 4096


class BatchloomError(Exception):
    """A request ended without an answer.

    `pushback_ms` is set when the request did not run and a retry after that long can work.
    """

    def __init__(self, code: StatusCode, message: str, pushback_ms: int | None = None) -> None:
        super().__init__(code, message, pushback_ms)
        self.code = code
        self.message = message
        self.pushback_ms = pushback_ms

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"

    def copy(self) -> BatchloomError:
        """An error shared by many requests is copied for each raise, since raising adds a traceback to it."""
        return BatchloomError(self.code, self.message, self.pushback_ms)


def status_code(number: int) -> StatusCode:
    return _CODES.get(number, StatusCode.UNKNOWN)


def quoted(value: Any) -> str:
    """A caller's value, escaped and shortened so that it is safe in a status header or a log line."""
    return _brief.repr(value)


def quoted_message(text: str) -> str:
    """An exception's message, with what is not printable escaped. It is whole unless it would not fit in a status."""
    shown = [each if each.isprintable() else repr(each)[1:-1] for each in text[:_MAX_MESSAGE_BYTES]]
    # In a status header, "%" and each byte that is not ASCII take three.
    sizes = (len(each) if each.isascii() and each != "%" else 3 * len(each.encode()) for each in shown)
    kept = bisect.bisect_right(list(itertools.accumulate(sizes)), _MAX_MESSAGE_BYTES)
    return "".join(shown[:kept]) + (f"... ({len(text) - kept} more characters)" if kept < len(text) else "")


def invalid(message: str) -> BatchloomError:
    return BatchloomError(StatusCode.INVALID_ARGUMENT, message)


def too_large(what: str, size: int, limit: int, flag: str) -> BatchloomError:
    return BatchloomError(StatusCode.RESOURCE_EXHAUSTED, f"{what} needs {size} bytes, over the {flag} limit of {limit}")


def unavailable(message: str, pushback_ms: int = 10) -> BatchloomError:
    return BatchloomError(StatusCode.UNAVAILABLE, message, pushback_ms)


def expired(message: str = "the deadline passed before the request was answered") -> BatchloomError:
    return BatchloomError(StatusCode.DEADLINE_EXCEEDED, message)


def cancelled(message: str = "the request was cancelled") -> BatchloomError:
    return BatchloomError(StatusCode.CANCELLED, message)


def internal() -> BatchloomError:
    return BatchloomError(StatusCode.INTERNAL, "the server failed on this request; its log has the cause")
