"""The log on standard error, as text or as one JSON object a line.

gRPC, native libraries and worker processes write straight to file descriptor 2. For JSON, that becomes a pipe to a
small process, which runs this file and turns each line into a record. A thread would lose the last words of a crash,
and deadlock with a library that fills the pipe while it holds the GIL.
"""

import logging
import os
import re
import signal
import sys
from typing import TextIO

from pythonjsonlogger.json import JsonFormatter

_GRPC_LINE = re.compile(r"([IWEF])\d{4} \d\d:\d\d:[\d.]+ +\d+ (.*)")
_GRPC_LEVELS = {"I": logging.INFO, "W": logging.WARNING, "E": logging.ERROR, "F": logging.CRITICAL}
_LONGEST_LINE = 65536


def configure_logging(log_format: str, level_name: str) -> None:
    """For a process of our own, once."""
    if log_format == "json":
        handler = _json_handler(_divert_standard_error())
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s %(message)s"))
    level = logging.getLevelNamesMapping()[level_name.upper()]
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, level), force=True)
    logging.getLogger("batchloom_server").setLevel(level)
    logging.captureWarnings(True)


def _json_handler(stream: TextIO) -> logging.Handler:
    handler = logging.StreamHandler(stream)
    fields = "%(levelname)s %(name)s %(message)s"
    handler.setFormatter(JsonFormatter(fields, rename_fields={"levelname": "level"}, timestamp="time"))
    return handler


def _divert_standard_error() -> TextIO:
    """Returns the real one. The relay ends when the last writer has, so it ignores signals meant for the server."""
    real = os.fdopen(os.dup(2), "w")
    reader, writer = os.pipe()
    os.posix_spawn(
        sys.executable,
        [sys.executable, "-P", __file__],
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0)],
        setsigmask=(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
    )
    os.dup2(writer, 2)
    os.close(reader)
    os.close(writer)
    return real


def _relay() -> None:
    handler = _json_handler(sys.stderr)
    with open(0, encoding="utf-8", errors="replace") as lines:
        while line := lines.readline(_LONGEST_LINE):
            name, level, message = "stderr", logging.WARNING, line.rstrip()
            if from_grpc := _GRPC_LINE.match(message):
                name, level, message = "grpc", _GRPC_LEVELS[from_grpc[1]], from_grpc[2]
            if message:
                handler.handle(logging.LogRecord(name, level, "", 0, message, None, None))


if __name__ == "__main__":
    _relay()
