"""The flags with which a command connects to a server."""

import functools
from collections.abc import Callable
from typing import Any

import click

from batchloom_client.channel import Tls
from batchloom_proto.wire import DEFAULT_ADDRESS

_PEM = click.Path(exists=True, dir_okay=False)
_OPTIONS = (
    click.option(
        "--target",
        default=DEFAULT_ADDRESS,
        envvar="BATCHLOOM_TARGET",
        show_default=True,
        help="HOST:PORT or unix:PATH.",
    ),
    click.option("--tls", is_flag=True, help="Use TLS. Implied by the flags below."),
    click.option("--tls-ca", type=_PEM, help="Roots that the server's certificate must chain to."),
    click.option("--tls-cert", type=_PEM, help="This client's certificate, for mutual TLS."),
    click.option("--tls-key", type=_PEM, help="This client's private key."),
    click.option("--tls-server-name", help="The name in the server's certificate, if not the target's host."),
)


def connection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags. The command is given `target` and `tls`."""

    @functools.wraps(command)
    def with_tls(tls: bool, **arguments: Any) -> None:
        given = {name: arguments.pop(f"tls_{name}") for name in ("ca", "cert", "key", "server_name")}
        if bool(given["cert"]) != bool(given["key"]):
            raise click.UsageError("--tls-cert and --tls-key must be given together")
        command(tls=Tls(**given) if tls or any(given.values()) else None, **arguments)

    return functools.reduce(lambda decorated, option: option(decorated), reversed(_OPTIONS), with_tls)
