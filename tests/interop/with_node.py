"""The Node example, which knows only the native .proto file."""

import subprocess

from tests.servers import ROOT


def test_example(default_server):
    command = ["node", ROOT / "examples/node/client.js", default_server.target]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout
    assert printed.splitlines() == [
        "unary: values 9,5 indices 1,3, in a batch of 1",
        "streamed 1: values 9,5 indices 1,3, in a batch of 3",
        "streamed 2: values 8,7 indices 0,2, in a batch of 3",
        "streamed 3: values 6,6 indices 2,3, in a batch of 3",
        "streamed 4: INVALID_ARGUMENT: k=5 is larger than the row width, 4",
    ]
