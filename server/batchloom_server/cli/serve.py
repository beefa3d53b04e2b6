"""`batchloom serve`, with a flag for every setting."""

import functools
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, get_args

import click
import msgspec
import uvloop

from batchloom_proto.tuning import tune
from batchloom_server.settings.machine import fit_thread_pools_to_quota
from batchloom_server.settings.schema import Settings, SettingsError, flag
from batchloom_server.settings.sources import asks_for_json_logs, load_settings, plain_fields
from batchloom_server.settings.values import choices_of
from batchloom_server.telemetry import logs

log = logging.getLogger(__name__)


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


def _refuse(error: click.ClickException, flags: Mapping[str, Any]) -> NoReturn:
    """Exit before there are settings, in the log format that they were to ask for."""
    if not asks_for_json_logs(flags, os.environ):
        raise error from None
    logs.configure_logging("json", "error")
    log.error("%s", error.format_message())
    raise SystemExit(error.exit_code)


class _Serve(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except click.UsageError as error:
            lenient = self.make_context(self.name, args, resilient_parsing=True, ignore_unknown_options=True)
            _refuse(error, lenient.params)


@click.command(cls=_Serve, params=list(_options()))
def serve(**flags: Any) -> None:
    """Run the server until SIGTERM or SIGINT. SIGHUP reloads the config file and the ops.

    Settings come from flags, then BATCHLOOM_* variables (BATCHLOOM_MAX_BATCH_SIZE), then the config file.
    """
    read_settings = functools.partial(load_settings, {name: x for name, x in flags.items() if x != ()}, os.environ)
    try:
        settings = read_settings()
    except SettingsError as error:
        _refuse(click.ClickException(str(error)), flags)
    logs.configure_logging(settings.log_format, settings.log_level)
    fit_thread_pools_to_quota()
    tune()
    try:
        from batchloom_server import app

        uvloop.run(app.serve(settings, read_settings))
    except Exception as error:
        is_expected = isinstance(error, SettingsError)
        if is_expected and settings.log_format == "text":
            raise click.ClickException(str(error)) from None
        log.error("%s", error, exc_info=not is_expected)
        raise SystemExit(1) from None
