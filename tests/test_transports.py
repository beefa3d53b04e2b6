"""A whole server behind its gRPC transport: cancellation, compression, listeners and the exit."""

import asyncio
import itertools
import signal
import tempfile

import grpc
import numpy as np
import psutil
import pytest
import trustme

from batchloom_client import AsyncClient, BatchloomError, Tls
from batchloom_proto import tensors
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.v1.batchloom_pb2_grpc import BatchloomStub
from tests.checks import assert_top_k, scores
from tests.servers import run_batchloom, until

X = scores(1, 8)
LIMIT = 2**16
WIRE_LIMIT = LIMIT + 2**20


def top_k_request(x=X, k=2, **fields):
    request = pb.TopKRequest(k=k, **fields)
    tensors.encode(request.input, x)
    return request


async def failure_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return raised.value


@pytest.fixture(scope="module")
def server(launch, tmp_path_factory):
    """Calls on the queue named `held` wait until they are cancelled."""
    config = tmp_path_factory.mktemp("config") / "batchloom.toml"
    config.write_text("[queues.held]\nbatch_timeout_micros = 600_000_000\n")
    settings = {"max_message_bytes": LIMIT, "http_listen": "127.0.0.1:0"}
    with launch(config=config, **settings) as server:
        yield server
        assert server.stop() == 0
        assert len(server.log.splitlines()) == 3, f"nothing that a client does is worth a line:\n{server.log}"


@pytest.fixture
async def channel(server):
    async with grpc.aio.insecure_channel(server.target, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        yield channel


async def test_thousands_of_cancelled_calls_leave_the_queue_and_spare_their_connection(server, channel):
    stub, held = BatchloomStub(channel), top_k_request(batching_queue="held")
    survivor, *leavers = (stub.TopK(held) for _ in range(1500))
    await until(lambda: server.metric("queued_requests") == 1500)
    for call in leavers:
        call.cancel()
    await until(lambda: server.metric("queued_requests") <= 1)
    await stub.TopK(top_k_request())
    assert server.metric("queued_requests") == 1 and not survivor.done()
    survivor.cancel()
    await until(lambda: server.metric("queued_requests") == 0)


@pytest.mark.parametrize("has_closed_its_side", [False, True])
async def test_a_dropped_stream_takes_its_calls_out_of_the_queue(server, channel, has_closed_its_side):
    stream = BatchloomStub(channel).Stream()
    await stream.write(pb.StreamRequest(calls=[pb.Calls(tags=[1], top_k=top_k_request(batching_queue="held"))]))
    if has_closed_its_side:
        await stream.done_writing()
    await until(lambda: server.metric("queued_requests") == 1)
    stream.cancel()
    await until(lambda: server.metric("queued_requests") == server.metric("open_streams") == 0)


async def test_a_stream_that_is_dropped_in_the_middle_of_large_writes_is_noticed(launch):
    request = top_k_request(scores(1, 2**17), 2**17)

    async def write_for_ever():
        for tag in itertools.count():
            await stream.write(pb.StreamRequest(calls=[pb.Calls(tags=[tag], top_k=request)]))

    with launch(max_batch_size=4096, batch_timeout_micros=600_000_000, http_listen="127.0.0.1:0") as server:
        async with grpc.aio.insecure_channel(server.target) as channel:
            stream = BatchloomStub(channel).Stream()
            writing = asyncio.create_task(write_for_ever())
            await until(lambda: server.metric("queued_requests") >= 32)
            writing.cancel()
            stream.cancel()
            await until(lambda: server.metric("queued_requests") == server.metric("open_streams") == 0)


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
async def test_compressed_requests_are_read_and_limited_by_their_full_size(channel, compression):
    stub, x = BatchloomStub(channel), np.arange(4096, dtype=np.float32).reshape(1, -1)
    reply = await stub.TopK(top_k_request(x), compression=compression)
    assert tensors.decode(reply.values, "values").tolist() == [[4095, 4094]]
    bomb = top_k_request(np.zeros((1, 8), np.float32), batching_queue="x" * WIRE_LIMIT)
    assert (await failure_of(stub.TopK(bomb, compression=compression))).code().name == "RESOURCE_EXHAUSTED"


async def test_the_wire_limit_is_exact(channel):
    call = channel.unary_unary("/batchloom.v1.Batchloom/TopK")
    assert (await failure_of(call(bytes(WIRE_LIMIT)))).code().name == "INVALID_ARGUMENT"
    assert (await failure_of(call(bytes(WIRE_LIMIT + 1)))).code().name == "RESOURCE_EXHAUSTED"


async def test_a_status_message_keeps_any_text(channel):
    error = await failure_of(BatchloomStub(channel).TopK(top_k_request(batching_queue="100%25 größer ☃")))
    assert "'100%25 größer ☃'" in error.details()


def test_nothing_else_listens(server):
    sockets = psutil.Process(server.process.pid).net_connections("all")
    bound = {each.laddr for each in sockets if each.laddr and not each.raddr}
    assert {f"{host.removeprefix('::ffff:')}:{port}" for host, port in bound} == {server.target, server.http}


async def test_a_stock_retry_policy_follows_pushback(launch):
    policy = """{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 3, "initialBackoff": "600s",
        "maxBackoff": "600s", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE"]}}]}"""
    with launch(max_queued_requests=1, batch_timeout_micros=600_000_000, http_listen="127.0.0.1:0") as server:
        async with grpc.aio.insecure_channel(server.target, [("grpc.service_config", policy)]) as channel:
            stub = BatchloomStub(channel)
            admitted = stub.TopK(top_k_request())
            await until(lambda: server.metric("queued_requests"))
            error = await failure_of(stub.TopK(top_k_request()))
            assert error.trailing_metadata()["grpc-retry-pushback-ms"].isdecimal()
            assert server.metric("requests_total", status="UNAVAILABLE") == 3
            admitted.cancel()


async def test_tls_and_unix_listeners_share_one_engine(launch, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    settings = {"tls_cert": tmp_path / "pem", "tls_key": tmp_path / "pem", "batch_timeout_micros": 600_000_000}
    with (
        tempfile.TemporaryDirectory() as folder,
        launch(listen=["localhost:0", f"unix:{folder}/b.sock"], max_batch_size=2, **settings) as server,
    ):
        async with server.client(tls=Tls(tmp_path / "ca")) as remote, AsyncClient(server.targets[1]) as local:
            answers = await asyncio.gather(remote.top_k(X, 1), local.top_k(X, 1))
    assert [answer.receipts[0].size for answer in answers] == [2, 2]


async def test_an_old_connection_is_replaced_and_no_call_fails(launch):
    with launch(max_connection_age_seconds=0.2) as server:
        process, peers = psutil.Process(server.process.pid), set()
        async with server.client(stream=False, retries=0) as client, asyncio.timeout(60):
            while len(peers) < 3:
                assert_top_k(await client.top_k(X, 1), X, 1)
                peers |= {each.raddr for each in process.net_connections("tcp") if each.status == "ESTABLISHED"}


@pytest.mark.parametrize("width", [4, 2**17])
async def test_a_call_that_meets_a_closing_connection_is_sent_on_the_next(launch, width):
    x, failures = scores(1, width), []

    async def caller(client):
        for _ in range(200):
            try:
                assert (await client.top_k(x, 1)).values == x.max()
            except BatchloomError as error:
                failures.append(error.message)

    with launch(max_connection_age_seconds=0.02) as server:
        async with server.client(stream=False, retries=0) as client, asyncio.timeout(120):
            await asyncio.gather(*(caller(client) for _ in range(8)))
    # Now and then the socket breaks first, and gRPC cannot then tell whether the server saw the calls on it.
    assert not [message for message in failures if "Stream removed (GOAWAY" in message]
    assert len(failures) < 80, failures


async def test_the_drain_waits_for_a_client_that_is_slow_to_read(launch):
    x = np.zeros((1, 2**18), np.float32)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
    with launch(http_listen="127.0.0.1:0") as server:
        async with grpc.aio.insecure_channel(server.target, small_window) as channel:
            stream = BatchloomStub(channel).Stream()
            await stream.write(pb.StreamRequest(calls=[pb.Calls(tags=[7], top_k=top_k_request(x, x.size))]))
            await until(lambda: server.metric("requests_total", status="OK"))
            server.process.terminate()
            await asyncio.sleep(1.5)  # The server stops waiting for the client to close its side after one second.
            assert (await stream.read()).HasField("welcome")
            assert (await stream.read()).replies[0].tags == [7]
            assert (await stream.read()).closing
            assert (await failure_of(stream.read())).details() == "the server is shutting down"
        assert server.process.wait(30) == 0


async def test_no_process_outlives_the_command(launch):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with launch(op="pid=tests.functions:pid,workers=process") as server:
        descendants = psutil.Process(server.process.pid).children(recursive=True)
        assert descendants
        server.process.kill()
        assert server.process.wait(30) == -signal.SIGKILL
        await until(lambda: all(map(has_ended, descendants)))


def test_an_op_that_cannot_load_ends_the_command_in_one_line():
    ran = run_batchloom("serve", "--listen", "127.0.0.1:0", "--op", "a=tests.functions:absent")
    assert ran.returncode == 1
    (line,) = ran.stderr.splitlines()
    assert line.startswith("Error: ") and "absent" in line
