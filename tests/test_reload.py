"""SIGHUP, and the embedded server."""

import asyncio
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import trustme

from batchloom_client import AsyncClient, Tls
from batchloom_server import embedded
from batchloom_server.settings.schema import SettingsError
from batchloom_server.settings.sources import load_settings
from tests import functions
from tests.checks import assert_top_k, refused, scores
from tests.servers import ROOT, FakeClock, local_server, until

MODEL = """
import numpy as np
from sibling import VERSION

class Model:
    def __init__(self):
        self.weights = np.ones(2**21)  # 16 MiB, which would show if a reload kept it.
        self.cycle = self

    def __call__(self, x):
        return {"y": x + 1, "version": np.full(len(x), VERSION)}
"""


def write_version(directory, version):
    (directory / "model.py").write_text(MODEL)
    # Python trusts a cached module whose source has the same size and second.
    (directory / "sibling.py").write_text(f"VERSION = {version}" + " " * abs(hash(version) % 100))


async def reload(server):
    def ended():
        return server.log.count("reloaded") + server.log.count("reload failed")

    before = ended()
    server.process.send_signal(signal.SIGHUP)
    await until(lambda: ended() > before)


async def test_twenty_reloads_and_a_new_certificate_under_load_lose_nothing_and_leave_memory_flat(launch, tmp_path):
    authority, pem, config = trustme.CA(), tmp_path / "server.pem", tmp_path / "batchloom.toml"
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    config.write_text('[ops.model]\nfunction = "model:Model"\nmax_batch_size = 4')
    write_version(tmp_path, 0)
    seen, resident, x = [], [], scores(1, 8)

    async def load(client):
        while True:
            outputs = (await client.call("model", {"x": np.arange(30)})).outputs
            assert outputs["y"].tolist() == list(range(1, 31))
            (version,) = set(outputs["version"].tolist())  # One model answers all of a split request.
            seen.append(version)
            assert_top_k(await client.top_k(x, 2), x, 2)

    with launch(config=config, tls_cert=pem, tls_key=pem, http_listen="127.0.0.1:0") as server:
        tls = Tls(tmp_path / "ca.pem")
        async with server.client(retries=0, tls=tls) as one, server.client(retries=0, tls=tls, stream=False) as two:
            callers = asyncio.gather(*map(load, [one, two] * 4))
            for version in range(1, 21):
                write_version(tmp_path, "1 / 0" if version == 7 else version)
                if version == 12:
                    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
                await reload(server)
                assert server.metric("last_reload_ok") == (version != 7)
                del seen[:]
                await until(lambda: callers.done() or (6 if version == 7 else version) in seen)  # noqa: B023
                resident.append(psutil.Process(server.process.pid).memory_info().rss)
            assert not callers.done(), callers.exception()
            callers.cancel()
            await asyncio.gather(callers, return_exceptions=True)
        assert server.metric("generation") == 19 and "ZeroDivisionError" in server.log
    assert min(resident[-5:]) < max(resident[:5]) + 32 * 2**20


async def test_settings_queues_and_ops_are_read_again_and_what_needs_a_restart_is_named(launch, tmp_path):
    config, x = tmp_path / "batchloom.toml", scores(1, 8)
    config.write_text('[ops.old]\nfunction = "tests.functions:pid"\nworkers = "process"')
    with launch(config=config) as server:
        async with server.client(retries=0) as client:
            old = psutil.Process(int((await client.call("old", {"x": [1]})).outputs["pid"][0]))
            config.write_text("allowed_batch_sizes = [")
            await reload(server)
            assert "not valid TOML" in server.log and old.is_running()
            config.write_text(
                "allowed_batch_sizes = [4]\nmax_batchers = 5\n[queues.bulk]\nallowed_batch_sizes = [8]\n"
                '[ops.new]\nfunction = "tests.functions:double"'
            )
            await reload(server)
            assert "only on a restart: --max-batchers" in server.log
            results = [await client.top_k(x, 1, batching_queue=queue) for queue in ("", "bulk")]
            assert [result.receipts[0].padded_size for result in results] == [4, 8]
            assert (await client.call("new", {"x": [1]})).outputs["y"].tolist() == [2]
            with refused("NOT_FOUND"):
                await client.call("old", {"x": [1]})
            await until(lambda: not old.is_running())


async def test_the_old_model_serves_while_the_new_one_loads_and_finishes_what_it_admitted():
    may_load = threading.Event()

    class New:
        def __init__(self):
            may_load.wait(60)

        def __call__(self, x):
            return {"y": -x}

    async def y():
        return (await server.client.call("own", {"x": [1] * 100})).outputs["y"].tolist()

    async with local_server(ops={"own": functions.double}) as server:
        settings = load_settings({"listen": "127.0.0.1:0", "ops": {"own": New}})
        reloading = asyncio.ensure_future(server.service.reload(lambda: settings))
        assert await y() == [2] * 100 and server.service.is_ready()
        with server.holding("own"):
            admitted = await server.queue(y())
            may_load.set()
            assert await reloading and await y() == [-1] * 100
        assert await admitted == [2] * 100
        await until(lambda: not server.engine.is_retiring)


async def test_a_reload_frees_the_callers_of_an_op_that_is_stuck():
    async with local_server(FakeClock(), stuck_after_seconds=5, ops={"own": functions.double}) as server:
        with server.holding("own"):
            stuck, queued = [await server.queue(server.client.call("own", {"x": [1]})) for _ in range(2)]
            assert await server.service.reload(lambda: server.service.settings)
            server.clock.advance(5 * 10**6)
            for call in (stuck, queued):
                with refused("UNAVAILABLE", "was stuck"):
                    await call
            assert server.service.is_ready() and not server.engine.is_retiring
            assert (await server.client.call("own", {"x": [1]})).outputs["y"].tolist() == [2]
        await until(server.is_at_rest)


HOST = """
import gc, logging, os, signal, sys
import numpy as np
from batchloom_client import Client
from batchloom_server import embedded
from tests.functions import Scorer

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    logs = (logging.root.level, logging.root.handlers[:], logging.getLogger("batchloom_server").level)
    return handlers, logs, os.sched_getscheduler(0), gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval()

os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
before, path = state(), sys.path[:]
ops = {"triple": lambda x: {"y": 3 * x}, "best": {"function": Scorer, "top_k": "scores"}}
ops["named"] = "tests.functions:pid"
with embedded(ops, allowed_batch_sizes=[4]) as server, Client(server.target) as client:
    tripled = client.call("triple", {"x": [1]})
    print(tripled.outputs["y"], tripled.receipts[0].padded_size)
    print(client.call("best", {"x": np.float32([[1, 3, 2]])}, k=1).outputs["indices"])
    print(client.call("named", {"x": [0]}).outputs["pid"][0] == os.getpid(), state() == before)
print(sys.path == path)
"""


def test_embedded_takes_functions_as_objects_and_leaves_its_host_alone():
    ran = subprocess.run([sys.executable, "-c", HOST], cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert (ran.stdout, ran.stderr) == ("[3] 4\n[[1]]\nTrue True\nTrue\n", "")


async def test_embedded_works_inside_a_running_loop_and_beside_another():
    with embedded(ops={"own": functions.double}) as first:
        async with embedded(ops={"own": functions.later}) as second:
            for server, want in ((first, [6]), (second, [4])):
                async with AsyncClient(server.target) as client:
                    assert (await client.call("own", {"x": [3]})).outputs["y"].tolist() == want


def test_embedded_raises_why_it_cannot_start():
    with pytest.raises(SettingsError, match="no weights"), embedded(ops={"own": functions.Broken}):
        pass
    with pytest.raises(SettingsError, match="did you mean max_batch_size"):
        embedded(max_batch_sise=1)
