"""With --log-format json, every line on standard error is JSON, whoever wrote it."""

import json
import os
from datetime import UTC, datetime, timedelta

import pytest

from tests.servers import run_batchloom

NOISY_MODEL = """
import ctypes, os, sys, warnings
warnings.warn("old weights")
print('say "hi" %s', file=sys.stderr)
os.write(2, b"not UTF-8: \\xff\\n")
flood = b"x" * 999 + b"\\n"
ctypes.PyDLL(None).write(2, flood * 200, 200_000)  # More than a pipe holds, with the GIL held.
os.write(2, b"last words")
os._exit(3)
"""


def records_of(*arguments, **variables):
    ran = run_batchloom("serve", "--listen=127.0.0.1:0", *arguments, env=os.environ | {"TZ": "EST5"} | variables)
    records = [json.loads(line) for line in ran.stderr.splitlines()]
    assert ran.returncode and records
    for record in records:
        assert abs(datetime.fromisoformat(record["time"]) - datetime.now(UTC)) < timedelta(minutes=5)
    return [(record["level"], record["name"], record["message"]) for record in records]


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["--max-bach-size=1", "--log-format=json"], {}, "--max-bach-size"),
        (["--max-batch-size=0"], {"BATCHLOOM_LOG_FORMAT": "JSON"}, "--max-batch-size is '0'"),
        (["--log-format=json", "--op=f=absent:f"], {}, "No module named"),
    ],
)
def test_a_refused_start_is_one_record(arguments, variables, words):
    ((level, _, message),) = records_of(*arguments, **variables)
    assert level == "ERROR" and words in message


def test_a_bad_file_can_itself_ask_for_json(tmp_path):
    (tmp_path / "b.toml").write_text('log-format = "json"\nmax_batch_size = 0')
    ((_, _, message),) = records_of("--config", tmp_path / "b.toml")
    assert "max_batch_size" in message


def test_what_grpc_and_a_dying_model_write_becomes_records(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY_MODEL)
    records = records_of("--log-format=json", f"--op=f=noisy:f,directory={tmp_path}", GRPC_VERBOSITY="debug")
    assert ("WARNING", "grpc") in [record[:2] for record in records]  # It warns of that verbosity.
    messages = [message for *_, message in records]
    assert {'say "hi" %s', "not UTF-8: \ufffd", "last words"} <= set(messages)
    assert any("old weights" in message for message in messages)
    assert "".join(messages).count("x" * 999) >= 199  # One of gRPC's lines may land inside the flood.
