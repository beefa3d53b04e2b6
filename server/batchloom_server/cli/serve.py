"""`batchloom serve`, with a flag for every setting."""

import os
from collections.abc import Iterator
from typing import Any, get_args

import click
import msgspec
import uvloop

from batchloom_proto.tuning import tune
from batchloom_server.settings.schema import Settings, SettingsError, flag
from batchloom_server.settings.sources import load_settings, plain_fields
from batchloom_server.settings.values import choices_of
from batchloom_server.telemetry import logs


def _options() -> Iterator[click.Parameter]:
    yield click.Option(["--config"], metavar="FILE", help="A TOML file of settings, queues and ops.")
    yield click.Option(
        ["--op"],
        multiple=True,
        metavar="NAME=MODULE:ATTRIBUTE[,KEY=VALUE...]",
        help="Serve your own function. Repeatable.",
    )
    for name, field in plain_fields(Settings).items():
        meaning, default = get_args(field.type)[-1].description, field.default
        if isinstance(default, bool):
            yield click.Option([f"{flag(name)}/{flag('no_' + name)}"], default=None, help=meaning)
            continue
        if default not in (None, (), msgspec.NODEFAULT):
            meaning += f" Default: {default[0] if isinstance(default, tuple) else default}."
        metavar = "|".join(choices_of(field)) or "VALUE"
        yield click.Option([flag(name)], multiple=isinstance(default, tuple), metavar=metavar, help=meaning)


@click.command(params=list(_options()))
def serve(**flags: Any) -> None:
    """Run the server until SIGTERM or SIGINT.

    Settings come from flags, then BATCHLOOM_* variables (BATCHLOOM_MAX_BATCH_SIZE), then the config file.
    """
    try:
        settings = load_settings({name: value for name, value in flags.items() if value not in (None, ())}, os.environ)
        logs.configure_logging(settings)
        tune()
        from batchloom_server import app

        uvloop.run(app.serve(settings))
    except SettingsError as error:
        raise click.ClickException(str(error)) from None
