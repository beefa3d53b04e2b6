"""The `batchloom` command. Each subcommand imports what it needs, so that `health` stays quick."""

import importlib

import click

_COMMANDS = {
    "serve": "batchloom_server.cli.serve",
    "demo": "batchloom_server.cli.demo",
    "health": "batchloom_server.cli.health",
    "load": "batchloom_client.load.command",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(_COMMANDS[cmd_name]), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            error.ctx = None  # One line, without the usage text above it.
            raise


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="batchloom")
def main() -> None:
    """A gRPC sidecar that joins concurrent requests into batches."""
