"""The Locust and k6 examples, run as the manual says. k6 is left out if it is not on the path."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.servers import ROOT, ServerProcess, free_address


@pytest.fixture(scope="module")
def target():
    with ServerProcess() as server:
        yield server.target


def run(*command):
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60)


def locust(target):
    flags = f"-f examples/load/locustfile.py --host {target} --headless --users 64 --spawn-rate 64 --run-time 2"
    return run(sys.executable, "-m", "locust", *flags.split(), "--only-summary")


def k6(target):
    if not shutil.which("k6"):
        pytest.skip("k6 is not installed")
    flags = f"-e TARGET={target} --vus 64 --duration 2s --no-usage-report --address 127.0.0.1:0"
    return run("k6", "run", *flags.split(), "examples/load/k6.js")


@pytest.mark.parametrize(("tool", "answered"), [(locust, r"Aggregated +(\d+) +0\("), (k6, r"iterations\.+: (\d+)")])
def test_every_user_gets_right_answers(target, tool, answered):
    result = tool(target)

    assert result.returncode == 0, result.stdout
    assert int(re.search(answered, result.stdout)[1]) > 64


@pytest.mark.parametrize("tool", [locust, k6])
def test_a_missing_server_fails_the_run(tool):
    assert tool(free_address()).returncode != 0
