"""The clients in processes that fork, run under gevent, have a proxy set, or never close them."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest

from batchloom_client.channel import _is_this_host
from tests.servers import run_batchloom

PRELUDE = """
import asyncio, multiprocessing, sys, threading, time
from batchloom_client import AsyncClient, BatchloomError, Client
TARGET = sys.argv[1]

def ask(client):
    assert client.top_k([1, 3, 2], 1, timeout=20).indices == [1]

async def ask_async(client):
    assert (await client.top_k([1, 3, 2], 1, timeout=20)).indices == [1]

def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0, child.exitcode

def ask_both_ways():
    ask(Client(TARGET))
    asyncio.run(ask_async(AsyncClient(TARGET)))
"""
GEVENT = "from gevent import monkey; monkey.patch_all(); import gevent"
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")


def run(server, script, first="", env=os.environ):
    """Returns what the script wrote to stderr."""
    program = f"{first}\n{PRELUDE}\n{textwrap.dedent(script)}"
    command = [sys.executable, "-c", program, server.target]
    env = {name: value for name, value in env.items() if name != "GRPC_ENABLE_FORK_SUPPORT"}  # Our own clients set it.
    ran = subprocess.run(command, capture_output=True, text=True, timeout=100, env=env)
    assert ran.returncode == 0, ran.stderr
    return ran.stderr


@forks
def test_children_can_call_after_the_parent_has_closed_its_clients(default_server):
    script = """
    async def use_and_close(stream):
        async with AsyncClient(TARGET, stream=stream) as client:
            await ask_async(client)
            await asyncio.gather(client.top_k([1], 9), return_exceptions=True)
        return client

    for stream in (True, False):
        with Client(TARGET, stream=stream) as closed:
            ask(closed)
        in_child(ask_both_ways)
        kept = asyncio.run(use_and_close(stream))
        in_child(ask_both_ways)
    """
    assert run(default_server, script) == ""


@forks
@pytest.mark.parametrize("first", ["", GEVENT], ids=["threads", "gevent"])
def test_an_open_client_works_on_both_sides_of_a_fork(default_server, first):
    script = """
    for client in (Client(TARGET, retries=0), Client(TARGET, retries=0, stream=False)):
        for _ in range(3):
            ask(client)
            in_child(lambda: (ask(client), ask(Client(TARGET))))
    """
    assert run(default_server, script, first) == ""


@forks
def test_a_fork_that_grpc_cannot_survive_is_named_and_spares_the_parent(default_server):
    script = """
    def is_refused():
        try:
            ask(Client(TARGET))
        except BatchloomError as error:
            sys.exit(not (error.code.name == "FAILED_PRECONDITION" and "fork" in str(error) and "spawn" in str(error)))
        sys.exit("it was not refused")

    async def fork_while_open():
        async with AsyncClient(TARGET) as client:
            await ask_async(client)
            in_child(is_refused)
            await ask_async(client)

    asyncio.run(fork_while_open())

    client, results = Client(TARGET), []
    def meet():
        results.append(client.batch([[1]], shared_name=str(id(client)), max_batch_size=2, batch_timeout_micros=10**8))
    waiting = threading.Thread(target=meet)
    waiting.start()
    while not client._client._connections.here()._unary_calls:
        time.sleep(0.001)
    in_child(is_refused)
    meet()
    waiting.join()
    assert [result.receipts[0].size for result in results] == [2, 2]
    """
    # Before 1.86, grpcio itself logs such a fork.
    assert all("skipping fork() handlers" in line for line in run(default_server, script).splitlines())


def test_greenlets_share_batches_and_stay_interruptible(default_server):
    script = """
    client = Client(TARGET)
    ask(client)
    calls = [gevent.spawn(client.top_k, [[n, 31.5]], 1) for n in range(64)]
    assert [call.get().indices.item() for call in calls] == [1] * 32 + [0] * 32
    assert min(call.get().receipts[0].size for call in calls) >= 8

    import itertools, numpy
    ids = itertools.count(1)
    def never_answered(**options):
        leaderless = numpy.zeros((0, 3), int)
        client.unbatch(leaderless, leaderless, next(ids), shared_name="gevent", timeout_micros=10**8, **options)
    assert gevent.with_timeout(0.05, never_answered, timeout_value="interrupted") == "interrupted"
    try:
        never_answered(timeout=0.05)
        sys.exit("it was answered")
    except BatchloomError as error:
        assert error.code.name == "DEADLINE_EXCEEDED"

    # As in Locust, where each user often has its own. The hub's pool starts with ten threads.
    clients = [Client(TARGET) for _ in range(30)]
    gevent.joinall([gevent.spawn(ask, each) for each in clients], raise_error=True)
    assert gevent.get_hub().threadpool.maxsize > 30
    """
    assert run(default_server, script, GEVENT) == ""


def test_clients_that_are_never_closed_are_quiet(default_server):
    script = """
    shared, unary = AsyncClient(TARGET), AsyncClient(TARGET, stream=False)
    for _ in range(3):
        for client in (shared, unary):
            asyncio.run(ask_async(client))
        asyncio.run(ask_async(AsyncClient(TARGET)))
        ask(Client(TARGET))
    asyncio.new_event_loop().run_until_complete(ask_async(shared))
    kept = Client(TARGET)
    ask(kept)
    assert not {"batchloom_server", "ml_dtypes", "numba"} & set(sys.modules)
    """
    assert run(default_server, script) == ""


def test_a_proxy_is_not_asked_for_this_host(default_server):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env["http_proxy"] = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        run(default_server, "ask_both_ways()", env=env)
        assert run_batchloom("health", "--target", default_server.target, env=env).returncode == 0


def test_which_targets_are_this_host():
    here = "127.0.0.2:1 localhost LOCALHOST.:1 a.localhost:1 [::1]:1 ::1 0.0.0.0:1 dns:///localhost:1 ipv4:127.0.0.1:1"
    elsewhere = "example.com:1 localhost.example.com 192.0.2.1:1 [2001:db8::1]:1 ipv4:127.0.0.1:1,192.0.2.1:1"
    assert [target for target in f"{here} {elsewhere}".split() if _is_this_host(target)] == here.split()
