"""A driver for any HTTP server of the Open Inference Protocol (KServe v2), in JSON or Triton's binary extension."""

import functools
import json
import ssl
import urllib.parse
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import aiohttp
import numpy as np
from grpc import StatusCode

from batchloom_client.channel import Tls
from batchloom_client.load.drivers import Driver, Send
from batchloom_client.load.v2_model import Model, ModelOptions, receipts_in
from batchloom_client.load.workload import Inputs, Outputs, Workload
from batchloom_client.results import Receipt
from batchloom_proto import errors
from batchloom_proto.compat import v2
from batchloom_proto.errors import BatchloomError, invalid, quoted
from batchloom_proto.tensors import BFLOAT16, Array, canonical

_HEADER_LENGTH = "Inference-Header-Content-Length"
_OVERLOADED = (429, 503)
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    413: StatusCode.RESOURCE_EXHAUSTED,
    500: StatusCode.INTERNAL,
    501: StatusCode.UNIMPLEMENTED,
    504: StatusCode.DEADLINE_EXCEEDED,
}


class Post(NamedTuple):
    url: str
    headers: dict[str, str]
    body: bytes


class RestReply(NamedTuple):
    header: dict[str, Any]
    body: bytes
    binary_start: int
    receipts: Sequence[Receipt]


def _ssl_context(tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
    except OSError as error:
        raise invalid(f"the TLS files cannot be used: {error}") from None
    return context


def as_list(x: Array, name: str) -> Any:
    if not x.dtype.hasobject:
        return (x.astype(np.float32) if x.dtype == BFLOAT16 else x).ravel().tolist()
    try:
        return [string.decode() for string in x.flat]
    except UnicodeDecodeError:
        raise invalid(f"{name} is not UTF-8, so JSON cannot carry it; use the binary extension") from None


class RestDriver(Driver):
    """One HTTP/1.1 connection for each request in flight. Requests are encoded once, before the run.

    `target` is HOST:PORT, unix:PATH or a URL. A timeout goes to the server too, as Triton's parameter of that name.
    """

    breaks_ties_by_index = False

    def __init__(
        self,
        target: str,
        *,
        binary: bool = True,
        tls: Tls | None = None,
        timeout: float | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        self._target, self._binary, self._timeout = target, binary, timeout
        self._model = Model(**options)
        self._tls: dict[str, Any] = {"ssl": _ssl_context(tls), "server_hostname": tls.server_name} if tls else {}
        is_unix = target.startswith("unix:")
        address = "localhost" if is_unix else target.rstrip("/")
        self._root = address if "://" in address else f"{'https' if tls else 'http'}://{address}"
        if tls and not self._root.startswith("https:"):
            raise invalid("TLS needs a target of HOST:PORT, or one that starts with https://")
        path = target.removeprefix("unix:")
        connector = aiohttp.UnixConnector(path, limit=0) if is_unix else aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(total=timeout), cookie_jar=aiohttp.DummyCookieJar()
        )

    @property
    def interface(self) -> str:
        return f"KServe v2 REST, {'with the binary extension' if self._binary else 'in JSON'}"

    def encode(self, workload: Workload, request: Inputs) -> Post:
        model, inputs, parameters = self._model.request(workload, request)
        if self._timeout is not None:
            parameters["timeout"] = max(round(self._timeout * 1e6), 1)
        described, contents = [], []
        for name, x in inputs.items():
            tensor: dict[str, Any] = {"name": name, "datatype": v2.datatype(x.dtype, name), "shape": x.shape}
            if self._binary:
                contents.append(v2.to_raw(x))
                tensor["parameters"] = {"binary_data_size": len(contents[-1])}
            else:
                tensor["data"] = as_list(x, name)
            described.append(tensor)
        if self._binary:
            parameters["binary_data_output"] = True
        header = json.dumps({"inputs": described, "parameters": parameters}, separators=(",", ":")).encode()
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self._binary:
            headers |= {"Content-Type": "application/octet-stream", _HEADER_LENGTH: str(len(header))}
        url = f"{self._root}/v2/models/{urllib.parse.quote(model, safe='')}/infer"
        return Post(url, headers, b"".join([header, *contents]))

    def prepare(self, workload: Workload, request: Inputs) -> Send:
        url, headers, body = self.encode(workload, request)
        return functools.partial(self._send, url, headers, aiohttp.BytesPayload(body))

    async def _send(self, url: str, headers: dict[str, str], payload: aiohttp.BytesPayload) -> RestReply:
        try:
            async with self._session.post(
                url, data=payload, headers=headers, allow_redirects=False, **self._tls
            ) as got:
                body = await got.read()
        except TimeoutError:
            raise errors.expired() from None
        except aiohttp.ClientError as error:
            raise BatchloomError(StatusCode.UNAVAILABLE, f"no HTTP reply: {error}") from None
        if got.status != 200:
            message = f"HTTP {got.status}: {body[:1000].decode(errors='replace')}"
            if got.status in _OVERLOADED:
                raise errors.unavailable(message)
            raise BatchloomError(_CODES.get(got.status, StatusCode.UNKNOWN), message)
        try:
            length = int(got.headers.get(_HEADER_LENGTH, len(body)))
            header = json.loads(body[:length])
            parameters = header.get("parameters") or {}
            return RestReply(header, body, length, receipts_in(parameters, parameters.get))
        except ValueError, AttributeError:
            raise BatchloomError(StatusCode.UNKNOWN, f"the reply is not KServe v2's: {quoted(body)}") from None

    def outputs(self, reply: RestReply) -> Outputs:
        found, start = {}, reply.binary_start
        try:
            for tensor in reply.header["outputs"]:
                name, dtype, shape = tensor["name"], v2.DTYPES[tensor["datatype"]], tuple(tensor["shape"])
                if "data" in tensor:
                    found[name] = canonical(np.array(tensor["data"], dtype), name).reshape(shape)
                else:
                    end = start + tensor["parameters"]["binary_data_size"]
                    found[name], start = v2.from_raw(reply.body[start:end], dtype, shape, name), end
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise invalid(f"its outputs are not KServe v2's: {error!r}") from None
        return self._model.outputs(found)

    async def close(self) -> None:
        await self._session.close()

    def __str__(self) -> str:
        return self._target
