"""The HTTP transport, with routes of the test's own, and the probes that it serves."""

import asyncio
import contextlib
import gzip
import json
import ssl
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass

import aiohttp
import pytest
import trustme
from grpc import StatusCode

from batchloom_proto.errors import BatchloomError
from batchloom_server.api.routes import Route
from batchloom_server.batching.budget import Budget
from batchloom_server.settings.sources import load_settings
from batchloom_server.telemetry.traffic import Traffic
from batchloom_server.transports.http.server import HttpTransport
from batchloom_server.transports.listeners import TcpAddress
from tests.servers import local_server, until

MIB = 2**20


@dataclass
class Rig:
    transport: HttpTransport
    budget: Budget
    traffic: Traffic
    held: list
    session: aiohttp.ClientSession

    async def post(self, path, body=b"", **headers):
        async with self.session.post(path, data=body, headers=headers) as response:
            return response, await response.read()

    @contextlib.asynccontextmanager
    async def raw(self, path, *headers, body=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.transport.address.port)
        writer.write("\r\n".join([f"POST {path} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode() + body)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    def skip(self, seconds):
        self.transport.transfers.now = lambda: time.monotonic() + seconds
        self.transport.transfers.sweep()


@contextlib.asynccontextmanager
async def serving(**given):
    def fail(exchange):
        code, pushback = json.loads(exchange.message)
        raise BatchloomError(StatusCode[code], "no", pushback)

    held = []
    routes = [
        Route("POST", "/crc", lambda exchange: exchange.reply(ok(b"%d" % zlib.crc32(exchange.message)))),
        Route("POST", "/count/{size}", lambda exchange: exchange.reply(ok(counting(int(exchange.names["size"]))))),
        Route("POST", "/hold", held.append),
        Route("POST", "/fail", fail),
    ]
    settings, traffic = load_settings(given), Traffic()
    budget = Budget(settings.max_queued_bytes, settings.max_queued_requests)
    transport = HttpTransport(routes, TcpAddress("127.0.0.1", 0), settings, budget, traffic)
    try:
        async with aiohttp.ClientSession(f"http://{transport.address}") as session:
            yield Rig(transport, budget, traffic, held, session)
    finally:
        await transport.stop(1)
    await until(lambda: not (budget.held_bytes or traffic.unsent_bytes or traffic.unread_calls))


def ok(body):
    return body, b"", 200


def counting(size):
    return (bytes(range(251)) * (size // 251 + 1))[:size]


async def streamed(body):
    for start in range(0, len(body), 100_000):
        yield body[start : start + 100_000]


async def status_of(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


async def test_probes_answer_head_and_the_port_serves_nothing_else():
    async with local_server(http_listen="127.0.0.1:0") as server, aiohttp.ClientSession() as session:
        for method, path, status, body in [
            ("HEAD", "/livez", 200, b""),
            ("GET", "/readyz?verbose", 200, b"ok\n"),
            ("POST", "/metrics", 405, b'{"error":'),
            ("GET", "/v2/health/live", 404, b'{"error":'),
        ]:
            async with session.request(method, f"http://{server.http}{path}", headers={"Host": "a.pod"}) as response:
                assert (response.status, (await response.read())[:9]) == (status, body)


def test_aiohttp_is_imported_only_for_a_listener():
    check = "import sys, batchloom_server.app; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=100).returncode == 0


@pytest.mark.parametrize("size", [0, 1000, 2**18, 2**18 + 1, 5 * MIB])
async def test_bodies_and_replies_arrive_whole(size):
    body = counting(size)
    async with serving() as rig:
        for sent, headers in [
            (streamed(body), {}),
            (streamed(body), {"Content-Length": str(size), "Expect": "100-continue"}),
            (gzip.compress(body), {"Content-Encoding": "gzip"}),
            (zlib.compress(body), {"Content-Encoding": "deflate"}),
        ]:
            assert int((await rig.post("/crc", sent, **headers))[1]) == zlib.crc32(body)
        assert (await rig.post(f"/count/{size}"))[1] == body


@pytest.mark.parametrize(
    ("code", "pushback_ms", "status", "retry_after"),
    [
        ("RESOURCE_EXHAUSTED", 10, 429, "1"),
        ("UNAVAILABLE", 2500, 503, "3"),
        ("RESOURCE_EXHAUSTED", None, 413, None),
        ("UNAVAILABLE", None, 503, None),
        ("DEADLINE_EXCEEDED", None, 504, None),
        ("UNKNOWN", None, 500, None),
    ],
)
async def test_errors_are_json_and_say_when_to_retry(code, pushback_ms, status, retry_after):
    async with serving() as rig:
        response, body = await rig.post("/fail", json.dumps([code, pushback_ms]))
    assert (response.status, response.headers.get("Retry-After")) == (status, retry_after)
    assert (response.content_type, json.loads(body)) == ("application/json", {"error": "no", "code": code})


async def test_a_body_is_refused_by_its_size_however_it_comes():
    async with serving(max_message_bytes=MIB) as rig:
        async with rig.raw("/crc", f"Content-Length: {2**40}", "Expect: 100-continue") as (reader, _):
            assert await status_of(reader) == 413
        zeros = bytes(3 * MIB)
        for body, headers in [(streamed(zeros), {}), (gzip.compress(zeros), {"Content-Encoding": "gzip"})]:
            response, error = await rig.post("/crc", body, **headers)
            assert response.status == 413 and b"--max-message-bytes" in error


async def test_broken_requests_get_json_errors_and_no_log(caplog):
    packed = gzip.compress(b"abc")
    async with serving() as rig:
        for body, coding, status in [(packed[:-3], "gzip", 400), (packed + b"x", "gzip", 400), (packed, "br", 415)]:
            response, error = await rig.post("/crc", body, **{"Content-Encoding": coding})
            assert response.status == status and json.loads(error)["error"]
        for header in ("Content-Length: many", "grpc-timeout: soon"):
            async with rig.raw("/crc", header, "Connection: close") as (reader, _):
                assert await status_of(reader) == 400 and json.loads(await reader.read())["error"]
    assert not caplog.records


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {"Origin": "https://example.org"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({}, {"Sec-Fetch-Site": "cross-site"}, 403),
        ({}, {"Host": "rebound.example:8501"}, 403),
        ({}, {"Host": "localhost.example"}, 403),
        ({}, {"Host": "LocalHost:8501", "Sec-Fetch-Site": "none"}, 200),
        ({}, {"Host": "[::1]:8501"}, 200),
        ({"allow_plaintext": True}, {"Host": "service.example"}, 200),
        ({"allow_plaintext": True}, {"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
    ],
)
async def test_web_pages_are_kept_out(settings, headers, status):
    async with serving(**settings) as rig:
        assert (await rig.post("/crc", **headers))[0].status == status


async def test_a_handler_hears_that_its_caller_has_gone():
    gone = asyncio.Event()
    async with serving() as rig:
        async with rig.raw("/hold", "grpc-timeout: 100S"):
            await until(lambda: rig.held)
            rig.held[0].watch(gone.set)
        await gone.wait()
        rig.held[0].reply(ok(b"too late"))
        assert 90e9 < rig.held[0].timeout <= 100e9 and rig.budget.held_bytes == 0


@pytest.mark.parametrize(("budget", "seconds"), [(1024 * MIB, 100), (5 * MIB, 3)])
async def test_a_slow_sender_counts_until_it_is_cut_off(budget, seconds):
    async with serving(max_queued_bytes=budget) as rig:
        length = f"Content-Length: {4 * MIB + 1}"
        async with rig.raw("/crc", length, body=bytes(4 * MIB)) as (reader, _):
            await until(lambda: rig.budget.held_bytes == 4 * MIB)
            rig.skip(seconds / 2)
            assert (await rig.post("/crc"))[0].status == 200 and rig.budget.held_bytes == 4 * MIB
            rig.skip(seconds)
            assert await status_of(reader) == 408


@pytest.mark.parametrize(("budget", "seconds"), [(1024 * MIB, 100), (40 * MIB, 4)])
async def test_an_unread_reply_counts_until_it_is_cut_off(budget, seconds):
    async with serving(max_queued_bytes=budget) as rig, rig.raw(f"/count/{32 * MIB}"):
        await until(lambda: rig.traffic.unsent_bytes == rig.budget.held_bytes == 32 * MIB)
        rig.skip(seconds / 2)
        assert (await rig.post("/crc"))[0].status == 200 and rig.budget.held_bytes == 32 * MIB
        rig.skip(seconds)
        await until(lambda: rig.budget.held_bytes == 0)
        assert rig.traffic.unread_replies == 1


async def test_a_burst_larger_than_the_budget_waits_its_turn():
    async with serving(max_queued_bytes=4 * MIB) as rig:
        length = {"Content-Length": str(MIB)}
        replies = await asyncio.gather(*(rig.post("/crc", streamed(bytes(MIB)), **length) for _ in range(30)))
    assert {response.status for response, _ in replies} == {200}


async def test_a_large_body_is_shed_when_no_room_comes():
    async with serving() as rig:
        rig.budget.held_bytes += rig.budget.max_bytes
        async with rig.raw("/crc", f"Content-Length: {MIB}") as (reader, _):
            await until(lambda: rig.traffic.unread_calls)
            rig.skip(31)
            assert await status_of(reader) == 503
        response, _ = await rig.post("/crc", streamed(bytes(MIB)))
        assert (response.status, response.headers["Retry-After"], rig.traffic.shed_calls) == (503, "1", 2)
        rig.budget.held_bytes -= rig.budget.max_bytes


async def test_stopping_lets_replies_leave_and_refuses_what_has_not_arrived():
    async with serving() as rig, rig.raw(f"/count/{32 * MIB}") as (reading, _):
        await rig.post("/crc")  # Leaves an idle connection.
        async with rig.raw("/crc", "Content-Length: 2", body=b"x") as (sending, _):
            await until(lambda: rig.budget.held_bytes == 32 * MIB + 1)
            stopping = asyncio.create_task(rig.transport.stop(1000))
            assert await status_of(sending) == 503
        assert await status_of(reading) == 200 and await reading.read() == counting(32 * MIB)
        await stopping


async def test_an_old_connection_is_asked_to_close():
    async with serving(max_connection_age_seconds=1000) as rig:
        assert (await rig.post("/crc"))[0].headers["Connection"] == "keep-alive"
        rig.skip(1001)
        async with asyncio.timeout(10):
            while (await rig.post("/crc"))[0].headers["Connection"] != "close":
                await asyncio.sleep(0.01)


async def test_tls_demands_a_certificate_and_follows_its_files(tmp_path):
    files = {name: str(tmp_path / name) for name in ("tls_cert", "tls_key", "tls_client_ca")}

    def issue():
        authority = trustme.CA()
        identity = authority.issue_cert("127.0.0.1")
        for pem, path in zip(
            (identity.cert_chain_pems[0], identity.private_key_pem, authority.cert_pem), files.values()
        ):
            pem.write_to_path(path)
        known, anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(known)
        authority.configure_trust(anonymous)
        identity.configure_cert(known)
        return known, anonymous

    async def fetch(context):
        async with aiohttp.ClientSession() as session:
            url = f"https://{rig.transport.address}/count/{MIB}"
            return await (await session.post(url, ssl=context, headers={"Host": "service.example"})).read()

    old, anonymous = issue()
    async with serving(**files) as rig:
        assert await fetch(old) == counting(MIB)
        with pytest.raises(aiohttp.ClientError):
            await fetch(anonymous)
        new, _ = issue()
        assert await fetch(new) == counting(MIB)
        with pytest.raises(aiohttp.ClientError):
            await fetch(old)
