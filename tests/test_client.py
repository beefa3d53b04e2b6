import asyncio
import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

from batchloom_client import AsyncClient, BatchloomError, Client
from batchloom_client.pacing import Pacer
from tests.checks import assert_identical, assert_segment_max, assert_top_k, refused, scores
from tests.servers import free_address, local_server, until

X = scores(4, 12)


@pytest.mark.parametrize(
    "view",
    [X[::-1, ::2], np.asfortranarray(X), X.astype(">f4"), np.broadcast_to(X[0], (3, 12)), X.tolist(), memoryview(X)],
    ids=["strided", "fortran", "big-endian", "read-only", "list", "buffer"],
)
async def test_anything_numpy_can_view_is_an_input(client, view):
    plain = np.array(view, np.asarray(view).dtype.newbyteorder("="), order="C")
    result = await client.top_k(view, np.int64(3))
    assert_top_k(result, plain, 3)
    result.values[...] = 0  # The caller owns its results.


async def test_an_empty_list_of_ids_is_not_taken_for_floats(client):
    result = await client.segment_max(X[:0], [])
    assert (result.output.shape, result.batch_index.shape, result.receipts) == ((0, 12), (0, 3), ())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"input": [[1, 2], [3]]}, "cannot be read as an array"),
        ({"input": None}, "holds None"),
        ({"input": ["a", "b"]}, "input is string"),
        ({"input": np.zeros(3, "datetime64[s]")}, "datetime64"),
        ({"k": 2.0}, "k=2.0 must be an integer"),
        ({"k": 2**70}, "does not fit"),
        ({"timeout": "soon"}, "timeout='soon'"),
        ({"timeout": float("nan")}, "timeout=nan"),
        ({"priority": "urgent"}, "priority='urgent'"),
        ({"priority": ["low"]}, "priority=['low']"),
        ({"batching_queue": None}, "batching_queue=None"),
        ({"batching_queue": "x\n" * 10**5}, "is not configured"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
async def test_every_refusal_is_a_batchloom_error(client, arguments, words):
    with refused("INVALID_ARGUMENT", words):
        await client.top_k(**{"input": X, "k": 2} | arguments)


async def test_odd_timeouts(client):
    with refused("DEADLINE_EXCEEDED"):
        await client.top_k(X, 2, timeout=0)
    assert_top_k(await client.top_k(X, 2, timeout=float("inf")), X, 2)


async def test_call_reaches_the_built_in_ops_by_name(client):
    assert (await client.call("top_k", {"input": [1, 3, 2]}, k=2)).outputs["indices"].tolist() == [1, 2]
    with refused("NOT_FOUND", "'topk'", "top_k"):
        await client.call("topk", {"input": X})
    with refused("INVALID_ARGUMENT", "['input']", "['x']"):
        await client.call("top_k", {"x": X}, k=1)


def test_threads_share_a_blocking_client(default_server):
    inputs = [scores(2, 30, seed=seed) for seed in range(400)]
    with Client(default_server.target) as client, ThreadPoolExecutor(16) as pool:
        for x, result in zip(inputs, pool.map(lambda x: client.top_k(x, k=3, timeout=30), inputs)):
            assert_top_k(result, x, 3)
        assert_segment_max(client.segment_max(X, [0, 0, 2, 2]), X, [0, 0, 2, 2])
        with refused("INVALID_ARGUMENT"):
            client.top_k(X, 99)
    with refused("CANCELLED", "closed"):
        client.top_k(X, 1)


@pytest.mark.parametrize("stream", [True, False])
async def test_closing_ends_the_calls_in_flight(stream):
    async with local_server(batch_timeout_micros=10**9, stream=stream) as server:
        blocking = Client(server.target, stream=stream)
        calls = [
            await server.queue(call) for call in (server.client.top_k(X, 1), asyncio.to_thread(blocking.top_k, X, 1))
        ]
        await asyncio.gather(server.client.close(), asyncio.to_thread(blocking.close))
        for call in calls:
            with refused("CANCELLED", "closed"):
                await call
        await until(server.is_at_rest)


def connections_to(target):
    port = int(target.rpartition(":")[2])
    return {each.laddr for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port}


@pytest.fixture
def no_cycle_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("stream", [True, False])
async def test_a_closed_client_keeps_no_connection_and_no_input(no_cycle_collection, stream):
    async def ask(client, x):
        try:
            await client.top_k(x, 1)
        except BatchloomError as error:
            return error.code.name

    x = X.copy()
    held = weakref.ref(x)
    async with local_server(batch_timeout_micros=10**9) as server:
        async with AsyncClient(server.target, stream=stream) as client:
            call = await server.queue(ask(client, x))
            assert connections_to(server.target)
        assert await call == "CANCELLED"
        del x
        await until(lambda: not connections_to(server.target) and held() is None, 5)


async def test_calls_made_across_a_crash_are_answered_by_the_next_server(launch):
    address = free_address()
    with launch(listen=address, batch_timeout_micros=10**9, http_listen="127.0.0.1:0") as first:
        async with (
            AsyncClient(address, retries=30) as streamed,
            AsyncClient(address, retries=30, stream=False) as unary,
        ):
            calls = asyncio.gather(streamed.top_k(X, 2), unary.top_k(X, 2))
            await until(lambda: first.metric("queued_requests") == 2)
            first.process.kill()
            with await asyncio.to_thread(launch, listen=address):
                for result in [*await calls, await streamed.top_k(X, 2)]:
                    assert_top_k(result, X, 2)


@pytest.mark.parametrize("stream", [True, False])
async def test_retries_are_bounded_when_nobody_listens(stream):
    async with AsyncClient(free_address(), retries=2, stream=stream) as client:
        with refused("UNAVAILABLE", "127.0.0.1"):
            await client.top_k(X, 1)


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_a_call_that_must_not_run_twice_is_retried_while_nobody_listens(is_blocking):
    address = free_address()
    client = (Client if is_blocking else AsyncClient)(address, retries=30)
    options = {"shared_name": "a", "max_batch_size": 4}
    call = asyncio.ensure_future(
        asyncio.to_thread(client.batch, [X], **options) if is_blocking else client.batch([X], **options)
    )
    with refused("UNAVAILABLE"):  # By now the first attempt has failed too.
        await AsyncClient(address, retries=3).batch([X], **options)
    async with local_server(listen=address):
        assert_identical((await call).batched_tensors[0], X)


@contextlib.asynccontextmanager
async def refusing_server(code, pushback):
    """Yields an address, and the list of the methods called there."""
    called = []

    class Refuser(grpc.GenericRpcHandler):
        def service(self, details):
            async def handle(request, context):
                called.append(details.method)
                await context.abort(code, "no", (("grpc-retry-pushback-ms", pushback),) if pushback else ())

            return grpc.unary_unary_rpc_method_handler(handle)

    server = grpc.aio.server(handlers=[Refuser()])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield f"127.0.0.1:{port}", called
    await server.stop(None)


@pytest.mark.parametrize(
    ("code", "pushback", "timeout", "top_k_attempts", "batch_attempts"),
    [
        ("UNAVAILABLE", "1", None, 3, 3),
        ("UNAVAILABLE", None, None, 3, 1),
        ("UNAVAILABLE", "60000", 30, 1, 1),
        ("UNAVAILABLE", "-1", None, 1, 1),
        ("RESOURCE_EXHAUSTED", "1", None, 1, 1),
    ],
    ids=["refused", "perhaps admitted", "pushback past the timeout", "told not to retry", "never fits"],
)
async def test_what_is_retried(code, pushback, timeout, top_k_attempts, batch_attempts):
    index = np.zeros((0, 3), np.int64)
    async with (
        refusing_server(grpc.StatusCode[code], pushback) as (address, called),
        AsyncClient(address, retries=2, stream=False) as client,
    ):
        for call, attempts in (
            (client.top_k(X, 1, timeout=timeout), top_k_attempts),
            (client.batch([X], shared_name="a", timeout=timeout), batch_attempts),
            (client.unbatch(X, index, 1, shared_name="a", timeout=timeout), batch_attempts),
            (client.unbatch_grad(X, index, X, 1, shared_name="a", timeout=timeout), batch_attempts),
        ):
            called.clear()
            with refused(code):
                await call
            assert len(called) == attempts


async def test_a_streamed_call_waits_out_a_full_queue():
    async with local_server(retries=10, max_queued_requests=1, http_listen="127.0.0.1:0") as server:
        with server.holding():
            calls = asyncio.gather(server.client.top_k(X, 1), server.client.top_k(X, 2))
            while await server.metric("requests_total", status="UNAVAILABLE") < 2:
                pass
        assert_top_k((await calls)[1], X, 2)


async def test_a_client_that_is_dropped_lets_go_of_its_connection(default_server):
    before = connections_to(default_server.target)
    Client(default_server.target).top_k(X, 1)
    await AsyncClient(default_server.target).top_k(X, 1)
    await until(lambda: connections_to(default_server.target) <= before, 5)


def test_a_third_message_waits_for_a_reply_or_a_millisecond():
    pending = {1, 2}
    pacer = Pacer(pending)
    pacer.sent(1, now=5_000_000)
    assert not pacer.should_wait(1, now=5_000_000)
    pacer.sent(2, now=5_500_000)
    assert pacer.should_wait(2, now=5_999_999)
    assert not pacer.should_wait(2, now=6_000_000)
    pending.remove(1)
    assert not pacer.should_wait(1, now=5_600_000)


def test_calls_wait_out_a_pushback_only_while_the_server_is_still_busy_with_ours():
    pacer = Pacer(set())
    pacer.refused(form=object(), pushback_ms=10, in_flight=80, now=0)
    assert pacer.should_wait(40, now=9_999_999)
    assert not pacer.should_wait(39, now=1)
    assert not pacer.should_wait(80, now=10_000_000)
