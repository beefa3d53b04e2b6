import functools

import pytest

from batchloom_server.envoy.launch import find_programs
from batchloom_server.settings import SettingsError
from tests.servers import ServerProcess

pytest.register_assert_rewrite("tests.checks", "tests.golden")


@pytest.fixture(scope="session")
def envoy_extra():
    """Skips where `--transport envoy` cannot run, as with a Python that has no shared library."""
    try:
        find_programs()
    except SettingsError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session", params=["grpcio", "envoy"])
def transport(request):
    if request.param == "envoy":
        request.getfixturevalue("envoy_extra")
    return request.param


@pytest.fixture(scope="session")
def launch(transport):
    """Starts a server process, on each transport in turn. Tests that use it see only what a user can."""
    return functools.partial(ServerProcess, transport=transport)


@pytest.fixture(scope="session")
def default_server(launch):
    with launch() as server:
        yield server


@pytest.fixture(scope="session")
def padded_server(launch):
    """Small padded batches, so that most requests are padded, share a batch or are split."""
    settings = {"allowed_batch_sizes": "2,4,7", "batch_timeout_micros": 1000, "max_enqueued_batches": 1000}
    with launch(**settings, num_batch_threads=3) as server:
        yield server


@pytest.fixture
async def client(default_server):
    async with default_server.client() as client:
        yield client
