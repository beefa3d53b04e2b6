"""The log on standard error."""

import logging

from batchloom_server.settings.schema import Settings


def configure_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    fields = "%(asctime)s %(levelname)s %(name)s %(message)s"
    if settings.log_format == "json":
        from pythonjsonlogger.json import JsonFormatter

        handler.setFormatter(JsonFormatter(fields, rename_fields={"asctime": "time", "levelname": "level"}))
    else:
        handler.setFormatter(logging.Formatter(fields))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, _level(settings)), force=True)
    logging.getLogger("batchloom_server").setLevel(_level(settings))
    logging.captureWarnings(True)


def _level(settings: Settings) -> int:
    return logging.getLevelNamesMapping()[settings.log_level.upper()]
