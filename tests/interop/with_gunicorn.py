"""The blocking client under each kind of gunicorn worker."""

import os
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import ROOT, ServerProcess


@pytest.fixture(scope="module")
def server():
    with ServerProcess(batch_timeout_micros=10_000) as server:
        yield server


@pytest.mark.parametrize(
    ("flags", "least_batch"),
    [("--preload", 1), ("--preload --threads 16", 4), ("-k gevent", 4), ("-k gevent --preload", 4)],
)
def test_workers_are_answered_and_stop_cleanly(server, tmp_path, flags, least_batch):
    log = tmp_path / "log"
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as sink:
        port = listener.getsockname()[1]
        # Workers that are replaced as they go are forked from a master that has long been idle.
        options = f"-w 2 --max-requests 60 --log-level warning -b fd://{listener.fileno()} {flags}"
        gunicorn = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options.split(), "tests.interop.gunicorn_app:app"],
            cwd=ROOT,
            env=os.environ | {"TARGET": server.target, "HOME": str(tmp_path)},
            pass_fds=[listener.fileno()],
            stderr=sink,
        )

    def get(position):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/?{position}", timeout=30) as response:
            return tuple(map(int, response.read().split()))

    try:
        with ThreadPoolExecutor(16) as pool:
            positions, sizes = zip(*pool.map(get, range(200)))
    finally:
        gunicorn.terminate()
        status = gunicorn.wait(40)
    assert positions == tuple(range(200)) and max(sizes) >= least_batch
    assert (status, log.read_text()) == (0, "")
