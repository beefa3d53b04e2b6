"""Keeps web pages out. Any page can make its visitor's browser post to loopback, or to the visitor's network."""

import functools
import ipaddress

from grpc import StatusCode
from multidict import CIMultiDictProxy, istr

from batchloom_proto.errors import BatchloomError, quoted

_ORIGIN, _FETCH_SITE, _HOST = istr("Origin"), istr("Sec-Fetch-Site"), istr("Host")


@functools.lru_cache(64)
def _cannot_be_rebound(host: str, own_name: str) -> bool:
    name = (host[1:].partition("]") if host.startswith("[") else host.partition(":"))[0].lower().removesuffix(".")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("", "localhost", own_name.lower()) or name.endswith(".localhost")
    return True


def refuse_pages(headers: CIMultiDictProxy[str], own_name: str | None) -> None:
    """With `own_name`, a Host that is anyone else's name is refused too.

    The server has no pages, so every Origin is another's, even one that equals Host: a page's owner can point its name
    at this address (DNS rebinding). Such a page's GET has no Origin, and only Host gives it away.
    """
    if _ORIGIN in headers or headers.get(_FETCH_SITE, "none") != "none":
        page = f"the web page at {quoted(headers[_ORIGIN])}" if _ORIGIN in headers else "a web page"
        raise BatchloomError(StatusCode.PERMISSION_DENIED, f"this request comes from {page}; pages may not call here")
    if own_name and not _cannot_be_rebound(headers.get(_HOST, ""), own_name):
        cure = "use localhost or an IP address, or behind a proxy give --allow-plaintext"
        raise BatchloomError(StatusCode.PERMISSION_DENIED, f"Host is {quoted(headers[_HOST])}; {cure}")
