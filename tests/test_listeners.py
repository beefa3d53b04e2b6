"""Ports, Unix sockets and TLS."""

import socket
import tempfile
from pathlib import Path

import pytest
import trustme

from batchloom_client import AsyncClient, Client, Tls
from batchloom_server.settings.schema import SettingsError
from batchloom_server.settings.sources import load_settings
from batchloom_server.transports.listeners import prepare
from tests.checks import assert_top_k, refused, scores
from tests.servers import run_batchloom

X = scores(2, 8)


@pytest.fixture
def socket_path():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths can be too long for a socket.
        yield Path(folder, "b.sock")


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    for name, issuer in (("server", authority), ("client", authority), ("stranger", trustme.CA())):
        issued = issuer.issue_cert(f"{name}.test")
        issued.cert_chain_pems[0].write_to_path(folder / name)
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def assert_refuses_to_start(listen, words):
    ran = run_batchloom("serve", "--listen", listen)
    assert ran.returncode == 1 and len(ran.stderr.splitlines()) == 1 and words in ran.stderr


def test_a_second_server_cannot_share_the_port(default_server):
    assert_refuses_to_start(default_server.target, "Address already in use")
    host, port = default_server.target.split(":")
    with pytest.raises(OSError, match="in use"):
        socket.create_server((host, int(port)), reuse_port=True)


def test_a_stale_socket_is_replaced_a_live_one_is_not_and_the_exit_removes_it(launch, socket_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(socket_path))
    with launch(listen=[f"unix:{socket_path}", "127.0.0.1:0"], socket_mode="600") as server:
        assert socket_path.stat().st_mode & 0o777 == 0o600
        assert_refuses_to_start(f"unix://{socket_path}", "another server is listening")
        for target in server.targets:
            with Client(target) as client:
                assert_top_k(client.top_k(X, 1), X, 1)
        assert server.stop() == 0
    assert not socket_path.exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"listen": "0.0.0.0:0"}, "--allow-plaintext"),
        ({"listen": "[::]:0"}, "--allow-plaintext"),
        ({"listen": "127.0.0.1:0", "http_listen": "0.0.0.0:0"}, "--allow-plaintext"),
        ({"listen": "8500"}, "expected HOST:PORT"),
        ({"listen": "127.0.0.1:70000"}, "expected HOST:PORT"),
        ({"listen": f"unix:{__file__}"}, "is not a socket"),
        ({"listen": "unix:/no/such/folder/b.sock"}, "No such file or directory"),
        ({"tls_cert": __file__, "tls_key": __file__}, "cannot use --tls-cert"),
        ({"tls_cert": __file__}, "together"),
        ({"shared_memory_dir": __file__}, "--shared-memory-dir"),
    ],
)
def test_what_cannot_be_listened_on(flags, words):
    with pytest.raises(SettingsError, match=words):
        prepare(load_settings(flags))


async def assert_turned_away(target, tls):
    async with AsyncClient(target, tls=tls, retries=0) as client:
        with refused("UNAVAILABLE"):
            await client.top_k(X, 1)


async def test_tls(launch, pem):
    with launch(tls_cert=pem / "server", tls_key=pem / "server.key") as server:
        async with server.client(tls=Tls(pem / "ca", server_name="server.test")) as client:
            assert_top_k(await client.top_k(X, 1), X, 1)
        for tls in (None, Tls(server_name="server.test"), Tls(pem / "ca", server_name="other.test")):
            await assert_turned_away(server.target, tls)


async def test_mutual_tls(launch, pem):
    def identity(name):
        return Tls(pem / "ca", pem / name, pem / f"{name}.key", "server.test")

    with launch(tls_cert=pem / "server", tls_key=pem / "server.key", tls_client_ca=pem / "ca") as server:
        async with server.client(tls=identity("client")) as client:
            assert_top_k(await client.top_k(X, 1), X, 1)
        for tls in (Tls(pem / "ca", server_name="server.test"), identity("stranger")):
            await assert_turned_away(server.target, tls)
        flags = ["--tls-ca", pem / "ca", "--tls-cert", pem / "client", "--tls-key", pem / "client.key"]
        assert (
            run_batchloom("health", "--target", server.target, *flags, "--tls-server-name", "server.test").returncode
            == 0
        )
