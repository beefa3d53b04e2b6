"""Errors as HTTP has them: a status, headers and a JSON body."""

import math

import msgspec
from grpc import StatusCode

from batchloom_proto.errors import BatchloomError
from batchloom_server.api.routes import JSON, Reply

# As google/rpc/code.proto maps them, but that a request which can never fit is 413 and not 429.
_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 413,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class HttpError(BatchloomError):
    """A refusal for which HTTP has a more exact status than the code's."""

    def __init__(self, status: int, code: StatusCode, message: str, headers: bytes = b"") -> None:
        super().__init__(code, message)
        self.status = status
        self.headers = headers


def error_reply(error: BatchloomError) -> Reply:
    status, headers = _STATUSES.get(error.code, 500), JSON
    if isinstance(error, HttpError):
        status, headers = error.status, headers + error.headers
    if error.pushback_ms is not None:
        status = 429 if error.code is StatusCode.RESOURCE_EXHAUSTED else 503
        headers += b"Retry-After: %d\r\n" % max(1, math.ceil(error.pushback_ms / 1000))
    message = error.message.encode(errors="backslashreplace").decode()  # It may quote half of a surrogate pair.
    return msgspec.json.encode({"error": message, "code": error.code.name}), headers, status
