import psutil
import pytest

from tests.servers import ServerProcess

pytest.register_assert_rewrite("tests.checks", "tests.golden")

if not hasattr(psutil.Process, "net_connections"):  # `make floors` installs psutil 5, which has another name for it.
    psutil.Process.net_connections = psutil.Process.connections


@pytest.fixture(scope="session")
def launch():
    """Starts a server process. Tests that use it see only what a user can."""
    return ServerProcess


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
