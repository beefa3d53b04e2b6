"""The gRPC framing that `--transport envoy` does for itself, through a plain HTTP/2 client."""

import asyncio
import gzip
import itertools
import struct
import sys
from datetime import datetime

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from batchloom_proto import tensors
from batchloom_proto.errors import BatchloomError
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_server.envoy import framing, launch
from batchloom_server.settings import Settings, SettingsError
from tests.servers import ServerProcess, run_batchloom
from tests.test_transports import top_k_request

pyqwest = pytest.importorskip("pyqwest")
pytestmark = pytest.mark.usefixtures("envoy_extra")

GRPC = {"content-type": "application/grpc", "te": "trailers"}
REQUEST = top_k_request(np.array([[1, 3, 2]], np.float32)).SerializeToString()


def framed(message, flag=0):
    return struct.pack(">BI", flag, len(message)) + message


@pytest.fixture(scope="module")
async def post(envoy_extra):
    async def send(body, headers=None, method="TopK", verb="POST"):
        url = f"http://{server.target}/batchloom.v1.Batchloom/{method}"
        return await client.execute(verb, url, {k: v for k, v in (GRPC | (headers or {})).items() if v}, body)

    with ServerProcess(transport="envoy") as server:
        async with pyqwest.HTTPTransport(http_version=pyqwest.HTTPVersion.HTTP2) as transport:
            client = pyqwest.Client(transport)
            yield send
        assert server.stop() == 0
        assert len(server.log.splitlines()) == 3


def assert_answered(response):
    assert (response.status, response.trailers["grpc-status"]) == (200, "0")
    assert response.content == framed(response.content[5:])
    assert tensors.decode(pb.TopKResponse.FromString(response.content[5:]).values, "").tolist() == [[3, 2]]


def assert_only_trailers(response, code, words):
    assert (response.status, response.content, len(response.trailers)) == (200, b"", 0)
    assert response.headers["grpc-status"] == str(code) and words in response.headers["grpc-message"]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 6, 7, 1000])
def test_messages_do_not_depend_on_where_chunks_are_cut(size):
    messages = [(b"first", False), (b"", False), (bytes(range(256)), True), (b"", False)]
    body, deframer, taken = b"".join(itertools.starmap(framed, messages)), framing.Deframer(Settings()), []
    for start in range(0, len(body), size):
        deframer.feed(body[start : start + size])
        taken += iter(deframer.take, None)
    assert taken == messages and deframer.is_empty


@pytest.mark.parametrize(
    ("value", "seconds"), [("2H", 7200), ("2M", 120), ("2S", 2), ("250m", 0.25), ("3u", 3e-6), ("99999999n", 0.1)]
)
def test_timeout_units(value, seconds):
    assert framing.timeout_seconds(value.encode()) == pytest.approx(seconds)


@pytest.mark.parametrize("value", [b"", b"S", b"5", b"5s", b"-5S", b"1.5S", b"9" * 5000 + b"S"])
def test_what_is_no_timeout(value):
    with pytest.raises(BatchloomError, match="grpc-timeout"):
        framing.timeout_seconds(value)


async def test_a_request_may_come_a_byte_at_a_time(post):
    async def trickle():
        for byte in framed(REQUEST):
            yield bytes([byte])
            await asyncio.sleep(0.001)

    assert_answered(await post(trickle()))


async def test_a_compressed_request_is_told_what_the_server_takes(post):
    response = await post(framed(gzip.compress(REQUEST), 1), {"grpc-encoding": "gzip"})
    assert_answered(response)
    assert response.headers["grpc-accept-encoding"] == "identity,deflate,gzip"


@pytest.mark.parametrize(
    ("body", "headers", "code", "words"),
    [
        (b"", {}, 12, "had none"),
        (b"\0\0", {}, 13, "middle of a message"),
        (framed(REQUEST)[:-1], {}, 13, "middle of a message"),
        (framed(REQUEST, 2), {}, 13, "flag is 2"),
        (framed(REQUEST, 1), {}, 13, "names no compression"),
        (framed(REQUEST, 1), {"grpc-encoding": "snappy"}, 12, "identity,deflate,gzip"),
        (framed(REQUEST, 1), {"grpc-encoding": "gzip"}, 13, "not valid gzip"),
        (framed(gzip.compress(REQUEST, mtime=0)[:-4], 1), {"grpc-encoding": "gzip"}, 13, "whole gzip"),
        (framed(REQUEST), {"grpc-timeout": "soon"}, 13, "grpc-timeout"),
        (framed(REQUEST), {"grpc-timeout": "1n"}, 4, "deadline"),
        (framed(REQUEST), {"te": None}, 13, "te: trailers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_malformed_call_is_named_and_spares_its_connection(post, body, headers, code, words):
    assert_only_trailers(await post(body, headers), code, words)
    assert_answered(await post(framed(REQUEST)))


async def test_a_message_is_refused_on_its_prefix_alone(post):
    response = await post(struct.pack(">BI", 0, 2**32 - 1))
    assert_only_trailers(response, 8, "--max-message-bytes")


async def test_the_server_ends_a_call_at_its_deadline_even_if_the_client_would_wait(post):
    request = pb.UnbatchRequest(shared_name="a", id=1, timeout_micros=600_000_000)
    tensors.encode(request.batched_tensor, np.zeros(0, np.float32))
    tensors.encode(request.batch_index, np.zeros((0, 3), np.int64))
    response = await post(framed(request.SerializeToString()), {"grpc-timeout": "10m"}, "Unbatch")
    assert_only_trailers(response, 4, "deadline")


async def test_what_is_not_grpc_gets_an_http_error(post):
    assert (await post(b"{}", {"content-type": "application/json"})).status == 415
    assert (await post(None, verb="GET")).status == 405


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "envoy", None)
    with pytest.raises(SettingsError, match=r"\[envoy\]"):
        launch.become_envoy(Settings())


def test_what_only_envoy_refuses_ends_the_command_in_one_line(tmp_path):
    key = ec.generate_private_key(ec.SECP224R1())  # A curve that Envoy does not take.
    name, now = x509.Name.from_rfc4514_string("CN=a"), datetime.now()
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now).sign(key, SHA256())
    pem = tmp_path / "pem"
    pem.write_bytes(
        certificate.public_bytes(Encoding.PEM) + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    ran = run_batchloom("serve", "--transport", "envoy", "--listen", "127.0.0.1:0", "--tls-cert", pem, "--tls-key", pem)
    assert ran.returncode == 1
    (line,) = ran.stderr.splitlines()
    assert str(pem) in line
