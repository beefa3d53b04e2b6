"""The gRPC transport under handlers that do nothing else. tests/oldest_grpcio runs this on the oldest grpcio too."""

import asyncio
import contextlib
import mmap
import socket
import threading
from collections import Counter

import grpc
import psutil
import pytest
import trustme
import uvloop

from batchloom_proto import errors
from batchloom_proto.wire import PUSHBACK_HEADER
from batchloom_server.settings.schema import SettingsError
from batchloom_server.transports.grpc import corks, intake, server, shared, streams
from batchloom_server.transports.listeners import TcpAddress, UnixAddress
from tests.bare_transport import LOOPBACK, MIB, OWN_CONNECTION, Served, serving
from tests.http2 import framed, raw_client
from tests.servers import until


@pytest.fixture
async def served():
    async with serving() as served:
        yield served


@pytest.fixture
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(server, "_SWEEP_SECONDS", 0.005)


async def failure_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return raised.value


async def test_concurrent_calls_are_handed_over_together_and_each_gets_its_own_reply(served):
    messages = [b"m%d" % number * (1 + number % 7 * 9000) for number in range(300)]
    assert await asyncio.gather(*(served.call("Echo", message) for message in messages)) == messages
    assert max(served.turns) >= 8
    latencies = served.traffic.latencies("/t/Echo")
    await until(lambda: sum(latencies.counts) == 300)
    samples = [sample for family in served.traffic.collect() for sample in family.samples]
    assert [each.value for each in samples if each.name == "batchloom_request_seconds_count"] == [300]


async def test_a_handler_sees_headers_timeout_and_connection_and_only_its_first_word_counts(served):
    timed, plain = served.call("Hold", b"a", timeout=50, metadata=[("colour", "red")]), served.call("Hold", b"b")
    async with grpc.aio.insecure_channel(served.target, OWN_CONNECTION) as other:
        apart = other.unary_unary("/t/Hold")(b"c")
        await until(lambda: len(served.held) == 3)
        a, b, c = sorted(served.held, key=lambda call: call.message)
        assert (a.header("colour"), b.header("colour"), b.timeout) == ("red", None, None)
        assert 30e9 < a.timeout < 51e9 and a.peer() == b.peer() != c.peer()
        b.fail(errors.unavailable("later", 123))
        for call in (a, b, c):
            call.reply(b"first")
            call.reply(b"second")
        assert await timed == await apart == b"first"
    error = await failure_of(plain)
    assert (error.details(), error.trailing_metadata()[PUSHBACK_HEADER], served.gone) == ("later", "123", [])


async def test_cancelling_5000_calls_harms_no_other_on_their_connection(served):
    survivor = served.call("Hold", b"survivor")
    leavers = [served.call("Hold") for _ in range(5000)]
    await until(lambda: len(served.held) == 5001)
    for call in leavers:
        call.cancel()
    await until(lambda: len(served.gone) == 5000)
    for call in served.held:
        call.reply(call.message)
    assert await survivor == b"survivor"


async def test_calls_that_a_busy_loop_has_not_picked_up_are_bounded(monkeypatch):
    monkeypatch.setattr(server, "_MOST_PENDING", 100)
    async with serving() as served:
        with grpc.insecure_channel(served.target, OWN_CONNECTION) as channel:
            # Waiting on the loop's own thread is what keeps it busy.
            calls = [channel.unary_unary("/t/Echo").future(b"x") for _ in range(300)]
            ended = threading.Semaphore(0)
            for call in calls:
                call.add_done_callback(lambda _: ended.release())
            assert all(ended.acquire(timeout=30) for _ in range(100))
            await until(lambda: all(call.done() for call in calls))
    codes = Counter(call.code().name for call in calls)
    assert codes.keys() == {"OK", "CANCELLED"} and codes["OK"] >= 100


async def test_a_deadline_and_a_disconnection_are_noticed(served):
    async with raw_client(served.target) as client:
        client.call("/t/Hold", framed(b""), grpc_timeout="200m")
        client.call("/t/Hold", framed(b""))
        await until(lambda: len(served.gone) + served.traffic.expired_calls == 1)
    await until(lambda: len(served.gone) + served.traffic.expired_calls == 2)


@pytest.mark.parametrize("unit", ["a", "%", "é", "☃", "\n", "a😀"])
async def test_a_status_message_is_whole_until_it_would_not_fit_in_the_trailers(served, unit):
    assert (await failure_of(served.call("Fail", (unit * 400).encode()))).details() == unit * 400
    error = await failure_of(served.call("Fail", (unit * 20_000).encode()))
    assert error.code().name == "INVALID_ARGUMENT"
    assert error.details().startswith(unit * 400) and error.details().endswith("...")


async def test_a_handlers_own_fault_is_logged_and_not_told(served, caplog):
    error = await failure_of(served.call("Fail"))
    assert error.code().name == "INTERNAL" and "secret" not in error.details() and "secret" in caplog.text


async def test_an_unknown_method_and_a_call_without_a_message_are_unimplemented(served):
    assert (await failure_of(served.call("Absent"))).code().name == "UNIMPLEMENTED"
    error = await failure_of(served.channel.stream_unary("/t/Echo")(iter(())))
    assert error.code().name == "UNIMPLEMENTED" and "had none" in error.details()


@pytest.mark.parametrize("compression", list(grpc.Compression))
async def test_a_message_is_limited_by_its_full_size(compression):
    async with serving(max_message_bytes=MIB) as served:
        assert await served.call("Echo", bytes(2 * MIB), compression=compression) == bytes(2 * MIB)
        error = await failure_of(served.call("Echo", bytes(2 * MIB + 1), compression=compression))
        assert error.code().name == "RESOURCE_EXHAUSTED"


async def test_a_full_server_sheds_unread_with_pushback_and_still_answers_probes(served):
    served.budget.held_bytes += served.budget.max_bytes
    error = await failure_of(served.call("Echo", bytes(MIB)))
    assert error.code().name == "UNAVAILABLE" and error.trailing_metadata()[PUSHBACK_HEADER].isdecimal()
    assert (served.traffic.shed_calls, served.turns) == (1, [])
    assert await served.channel.unary_unary("/grpc.health.v1.Health/Check")(b"")
    served.budget.held_bytes -= served.budget.max_bytes
    assert await served.call("Echo", b"again") == b"again"


async def test_slow_senders_hold_back_only_their_own_connection_and_only_for_a_while(quick_sweeps, monkeypatch):
    monkeypatch.setattr(intake, "SLOW_SECONDS", 100)
    async with serving() as served, raw_client(served.target) as client:
        stalled = served.stall_reads(client, 4)
        behind = client.call("/t/Echo", framed(b"x"))
        await until(lambda: served.traffic.unread_calls == 1)
        assert await served.call("Echo", b"other") == b"other"
        assert not client.ended
        served.skipped_seconds += intake.SLOW_SECONDS
        await until(lambda: client.ended == {behind})
        client.send(stalled[0], b"c", is_last=True)
        await until(lambda: client.ended == {behind, stalled[0]})
        assert sum(served.turns) == 3
        served.skipped_seconds += intake.GIVE_UP_SECONDS
        await until(lambda: client.ended == {behind, *stalled})


async def test_a_new_connections_burst_is_answered_though_all_its_headers_come_first(served):
    async with raw_client(served.target) as client:
        calls = [client.call("/t/Hold", b"", is_whole=False) for _ in range(2000)]
        await until(lambda: served.traffic.unread_calls + served.traffic.shed_calls > 1900)
        for call in calls:
            client.send(call, framed(b""), is_last=True)
        await until(lambda: len(served.held) + served.traffic.shed_calls == 2000)
        assert not served.traffic.shed_calls


async def test_calls_that_wait_to_be_read_are_bounded_and_do_not_outlast_their_deadlines(quick_sweeps, monkeypatch):
    monkeypatch.setattr(intake, "SLOW_SECONDS", 100)
    async with serving(max_requests=100) as served, raw_client(served.target) as client:
        traffic = served.traffic
        served.stall_reads(client, 4)
        client.call("/t/Echo", framed(b"x"), grpc_timeout="200m")
        await until(lambda: traffic.shed_calls + traffic.expired_calls == 1)
        for _ in range(130):
            client.call("/t/Echo", framed(b"x"))
        await until(lambda: len(client.ended) == 31)
        assert (traffic.unread_calls, traffic.shed_calls + traffic.expired_calls, served.turns) == (100, 31, [])


async def test_once_memory_grows_the_windows_of_waiting_calls_come_to_half_the_budget_at_most(monkeypatch):
    monkeypatch.setattr(intake, "SLOW_SECONDS", 100)
    async with serving(max_bytes=64 * MIB) as served, raw_client(served.target) as client:
        served.stall_reads(client, 100)  # A new connection's messages are guessed at 1/64 of the budget.
        await until(lambda: served.traffic.unread_calls == 100 - 4)
        with mmap.mmap(-1, 100 * MIB) as arrived:  # Unlike the heap, this has no freed pages to use again.
            arrived[:: mmap.PAGESIZE] = bytes(100 * MIB // mmap.PAGESIZE)
            await until(lambda: served.traffic.shed_calls == 100 - 4 - 32)
        assert served.traffic.unread_calls == 32
        assert await served.call("Echo", b"other") == b"other"


async def test_unread_replies_count_hold_back_their_own_connection_and_are_given_up(quick_sweeps, monkeypatch):
    monkeypatch.setattr(shared, "UNREAD_SECONDS_WHEN_FULL", 30)
    async with serving(max_bytes=16 * MIB) as served, raw_client(served.target) as client:
        for count in range(1, 5):
            client.call("/t/Echo", framed(b"%d" % MIB))  # Which is held twice.
            await until(lambda: served.budget.held_bytes == count * 2 * MIB)  # noqa: B023
        client.call("/t/Echo", framed(b"x"))
        await until(lambda: served.traffic.unread_calls == 1)
        assert await served.call("Echo", b"other") == b"other"
        served.skipped_seconds += shared.UNREAD_SECONDS_WHEN_FULL
        served.budget.held_bytes += 5 * MIB
        await until(lambda: served.traffic.unsent_bytes == 6 * MIB + 2)
        assert served.traffic.unread_replies == 1, "only as many as make room"
        served.budget.held_bytes -= 5 * MIB
        served.skipped_seconds += shared.UNREAD_SECONDS
        await until(lambda: served.budget.held_bytes == 0 and len(client.ended) == 5)


async def test_a_stream_moves_many_messages_a_turn_in_order(served):
    async with raw_client(served.target) as client:
        client.call("/t/Stream", framed(b"x") * 500)
        await until(lambda: client.ended)
    assert sum(served.sessions[0].turns) == 500 and max(served.sessions[0].turns) >= 100
    messages = [b"m%d" % number * (1 + number % 5 * 5000) for number in range(200)]
    assert [reply async for reply in served.channel.stream_stream("/t/Stream")(iter(messages))] == messages


async def test_a_stream_ends_with_its_sessions_error_after_what_was_queued(served):
    stream = served.stream()
    await stream.write(b"%d" % MIB)
    await stream.write(b"raise")
    assert await stream.read() == bytes(MIB)
    assert (await failure_of(stream.read())).details() == "as asked"
    error = await failure_of(served.stream(metadata=[("refuse", "1")]).read())
    assert error.trailing_metadata()[PUSHBACK_HEADER] == "7"


async def test_a_paused_stream_is_not_read_but_its_end_is_noticed(served):
    stream = served.stream()
    await until(lambda: served.sessions)
    (session,) = served.sessions
    session.stream.set_reading(False)
    for message in (b"read already", b"kept", b"never"):
        await stream.write(message)
    assert await stream.read() == b"read already"
    await served.call("Echo")
    assert session.turns == [1]
    session.stream.set_reading(True)
    session.stream.set_reading(False)
    assert await stream.read() == b"kept"
    stream.cancel()
    await until(lambda: session.closes)
    assert session.turns == [1, 1]


async def test_a_stream_whose_client_does_not_read_is_not_read_either_and_is_given_up(quick_sweeps):
    async with serving() as served, raw_client(served.target) as client:
        stream = client.call("/t/Stream", framed(b"%d" % streams.MAX_UNSENT_BYTES), is_whole=False)
        await until(lambda: served.budget.held_bytes >= streams.MAX_UNSENT_BYTES)
        client.send(stream, framed(b"x") * 50, is_last=False)
        await until(lambda: len(served.sessions[0].turns) == 2)
        assert await served.call("Echo", b"other") == b"other"
        assert served.sessions[0].turns == [1, 1]
        served.skipped_seconds += shared.UNREAD_SECONDS
        await until(lambda: client.ended and served.sessions[0].closes and not served.budget.held_bytes)


async def test_any_number_of_pings_is_tolerated(served):
    async with raw_client(served.target) as client:
        for count in range(1, 11):
            client.ping()
            await until(lambda: client.pongs == count or client.was_sent_away)  # noqa: B023
        client.call("/t/Echo", framed(b"x"))
        await until(lambda: client.ended or client.was_sent_away)
        assert not client.was_sent_away


async def test_an_old_connection_is_sent_away_and_its_calls_finish():
    async with serving(max_connection_age_seconds=0.1) as served, raw_client(served.target) as client:
        client.call("/t/Hold", framed(b""))
        await until(lambda: client.was_sent_away and served.held)
        assert not client.ended
        served.held[0].reply(b"")
        await until(lambda: client.ended)
        assert not served.gone


async def test_stopping_waits_for_replies_until_the_grace_period_ends():
    served = Served()
    (address,) = await served.transport.start([LOOPBACK])
    async with grpc.aio.insecure_channel(str(address)) as served.channel:
        answered, abandoned = served.call("Hold", b"1"), served.call("Hold", b"2")
        await until(lambda: len(served.held) == 2)
        first, second = sorted(served.held, key=lambda call: call.message)
        stopping = asyncio.create_task(served.transport.stop(0.3))
        await asyncio.sleep(0)
        first.reply(b"in time")
        assert await answered == b"in time"
        assert (await failure_of(abandoned)).code().name == "UNAVAILABLE"
        await stopping
    second.reply(b"too late")
    assert (served.gone, served.budget.held_bytes) == ([second], 0)


async def test_a_failed_start_lets_go_of_the_ports_that_it_had():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        before = {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"}
        with pytest.raises(SettingsError, match="cannot listen"):
            await Served().transport.start([LOOPBACK, TcpAddress(*taken.getsockname())])
        assert {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"} <= before


async def test_servers_come_and_go_on_any_thread_and_loop(served, tmp_path_factory):
    async def serve_thrice(address):
        for _ in range(3):
            async with serving(address) as own:
                with grpc.insecure_channel(own.target) as channel:
                    assert await asyncio.to_thread(channel.unary_unary("/t/Echo"), b"x") == b"x"
                    assert own.turns == [1]

    socket_file = UnixAddress(tmp_path_factory.mktemp("s") / "s")
    await asyncio.gather(
        asyncio.to_thread(asyncio.run, serve_thrice(LOOPBACK)), asyncio.to_thread(uvloop.run, serve_thrice(socket_file))
    )
    assert await served.call("Echo", b"still here") == b"still here"
    assert not socket_file.path.exists()


async def test_an_idle_server_does_not_poll(served, monkeypatch):
    await served.call("Echo")
    pump, turns = served.transport._shared.pump, Counter()
    monkeypatch.setattr(pump, "begin_turn", lambda: turns.update("t"))
    await until(lambda: sum(served.traffic.latencies("/t/Echo").counts))
    await asyncio.sleep(0.01)
    turns.clear()
    await asyncio.sleep(0.05)
    assert turns.total() <= 1


@pytest.mark.skipif(not hasattr(socket, "TCP_CORK"), reason="only Linux has it")
def test_only_the_named_connection_is_corked_and_no_socket_is_closed_or_changed():
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        clients = [stack.enter_context(socket.create_connection(listener.getsockname())) for _ in range(2)]
        accepted = [stack.enter_context(listener.accept()[0]) for _ in clients]
        found, peer = corks.Corks({listener.getsockname()[1]}), b"ipv4:127.0.0.1:%d" % clients[1].getsockname()[1]

        def corked():
            return [each.getsockopt(socket.IPPROTO_TCP, socket.TCP_CORK) for each in accepted + clients]

        found.cork([peer, b"unix:", peer])
        assert corked() == [0, 1, 0, 0]
        found.uncork()
        assert corked() == [0, 0, 0, 0] and all(each.getblocking() for each in accepted + clients)


async def test_tls_files_are_read_again_when_they_change_unless_they_are_broken(tmp_path, caplog):
    old, new = trustme.CA(), trustme.CA()

    def mount(name, authority, **replaced):
        """As Kubernetes updates a Secret: it writes a new directory, and swaps one link."""
        issued = authority.issue_cert("127.0.0.1")
        files = {"cert": issued.cert_chain_pems[0], "key": issued.private_key_pem, "ca": authority.cert_pem}
        (tmp_path / name).mkdir()
        for file, blob in files.items():
            if (content := replaced.get(file, blob.bytes())) is not None:
                (tmp_path / name / file).write_bytes(content)
        (tmp_path / "next").symlink_to(name)
        (tmp_path / "next").replace(tmp_path / "data")

    def connect(trusting, known_to):
        issued = known_to and known_to.issue_cert("client")
        identity = (issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()) if issued else ()
        credentials = grpc.ssl_channel_credentials(trusting.cert_pem.bytes(), *identity)
        return grpc.aio.secure_channel(served.target, credentials, OWN_CONNECTION)

    async def outcome(trusting, known_to):
        async with connect(trusting, known_to) as channel:
            return (await channel.unary_unary("/t/Echo")(b"").code()).name

    mount("first", old)
    paths = {"tls_cert": "cert", "tls_key": "key", "tls_client_ca": "ca"}
    async with serving(**{name: str(tmp_path / "data" / file) for name, file in paths.items()}) as served:
        stray = new.issue_cert("127.0.0.1")
        half = stray.cert_chain_pems[0].bytes()[:300]
        breakages = [{"cert": half}, {"key": stray.private_key_pem.bytes()}, {"key": None}, {"ca": b""}, {"ca": half}]
        for number, broken in enumerate(breakages):
            mount(str(number), new, **broken)
            assert [await outcome(old, old), await outcome(old, None)] == ["OK", "UNAVAILABLE"]
        assert caplog.text.count("stay in use") == len(breakages)
        async with connect(old, old) as earlier:
            await earlier.unary_unary("/t/Echo")(b"")
            mount("second", new)
            outcomes = [await outcome(*pair) for pair in ((new, new), (old, new), (new, old), (new, None))]
            assert outcomes == ["OK", "UNAVAILABLE", "UNAVAILABLE", "UNAVAILABLE"]
            assert await earlier.unary_unary("/t/Echo")(b"x") == b"x"
