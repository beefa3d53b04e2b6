"""Health, reflection, metrics, logs, tracing and drain."""

import asyncio
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from batchloom_client import AsyncClient
from tests.checks import assert_top_k, refused, scores
from tests.servers import ROOT, free_address, health_of, run_batchloom, until

X = scores(1, 8)
LONG_WAIT = {"batch_timeout_micros": 10**9, "http_listen": "127.0.0.1:0"}


def http_status(address, path):
    try:
        with urllib.request.urlopen(f"http://{address}{path}", timeout=20) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


async def test_readiness_waits_for_warm_up_and_ends_with_the_drain(launch, tmp_path):
    address, http, gate = free_address(), free_address(), tmp_path / "gate"
    settings = {"listen": address, "http_listen": http, "op": "pid=tests.functions:Gated", "drain_delay_seconds": 2}
    with launch(**settings, env={"GATE": str(gate)}, wait=False) as server:
        async with AsyncClient(address, retries=60) as client, grpc.aio.insecure_channel(address) as channel:
            early = asyncio.ensure_future(client.call("pid", {"x": [1]}))
            assert_top_k(await client.top_k(X, 1), X, 1)
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
            assert await health_of(address) == (False, True)
            assert [http_status(http, path) for path in ("/readyz", "/livez", "/")] == [503, 200, 404]
            probes = [run_batchloom("health", "--target", address, *flags) for flags in ([], ["--live"])]
            assert [(probe.returncode, probe.stdout) for probe in probes] == [(1, "NOT_SERVING\n"), (0, "SERVING\n")]

            gate.touch()
            await early
            assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING
            assert http_status(http, "/readyz") == 200

            server.process.terminate()
            assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
            assert_top_k(await client.top_k(X, 1, timeout=10), X, 1)
            assert await watch.read() is grpc.aio.EOF
        assert server.process.wait(30) == 0


async def test_an_unknown_service_is_not_found(default_server):
    async with grpc.aio.insecure_channel(default_server.target) as channel:
        with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
            await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="other"))


def test_the_probe_does_not_import_numba_and_fails_when_nobody_listens():
    command = [sys.executable, "-X", "importtime", "-m", "batchloom_server", "health", "--target", free_address()]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ran.returncode == 1 and "UNAVAILABLE" in ran.stderr
    assert "grpc_health" in ran.stderr and "numba" not in ran.stderr


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
async def test_reflection_describes_every_service_that_it_lists(default_server, version):
    async with grpc.aio.insecure_channel(default_server.target) as channel:
        rpc = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")()

        async def ask(**question):
            await rpc.write(reflection_pb2.ServerReflectionRequest(**question).SerializeToString())
            return reflection_pb2.ServerReflectionResponse.FromString(await rpc.read())

        names = [service.name for service in (await ask(list_services="")).list_services_response.service]
        assert {"batchloom.v1.Batchloom", "grpc.health.v1.Health"} <= set(names)
        for name in names:
            found = (await ask(file_containing_symbol=name)).file_descriptor_response.file_descriptor_proto
            file = FileDescriptorProto.FromString(found[0])
            assert name in [f"{file.package}.{service.name}" for service in file.service]


async def test_metrics_agree_with_receipts_and_take_no_labels_from_callers(launch):
    with launch(http_listen="127.0.0.1:0", allowed_batch_sizes="4,8") as server:
        async with server.client() as client:
            results = await asyncio.gather(*(client.top_k(scores(rows, 8), 1) for rows in (1, 2, 7, 3, 20)))
            await client.batch([X], shared_name="secret", batching_queue="secret")
            for bad in (
                client.top_k(X, 9),
                client.call("secret", {"x": X}),
                client.top_k(X, 1, batching_queue="secret"),
            ):
                await asyncio.gather(bad, return_exceptions=True)
        batches = {receipt.batch_id: receipt for result in results for receipt in result.receipts}.values()
        top_k = {"op": "top_k", "queue": "default"}
        assert server.metric("requests_total", **top_k, status="OK") == 5
        assert server.metric("requests_total", op="top_k", status="INVALID_ARGUMENT") == 2
        assert server.metric("requests_total", op="unknown", status="NOT_FOUND") == 1
        assert server.metric("batch_rows_sum", **top_k) == sum(batch.size for batch in batches) == 33
        assert server.metric("batch_padded_rows_sum", **top_k) == sum(batch.padded_size for batch in batches)
        computed = server.metric("batch_compute_seconds_sum", **top_k) * 1e6
        assert computed == pytest.approx(sum(batch.compute_micros for batch in batches), abs=len(batches))
        for reason in ("full", "overflow", "timeout"):
            assert server.metric("batches_total", **top_k, reason=reason) == sum(b.reason == reason for b in batches)
        assert not any(map(server.metric, ("queued_requests", "queued_rows", "queued_bytes", "lanes", "busy_workers")))
        with urllib.request.urlopen(f"http://{server.http}/metrics") as response:
            text = response.read().decode()
    assert "secret" not in text
    names = {line.split()[2] for line in text.splitlines() if line.startswith("# TYPE batchloom")}
    documented = (ROOT / "docs/operations.md").read_text()
    assert [name for name in names if f"`{name}`" not in documented and not name.endswith("_created")] == []


async def test_json_logs_hold_no_tensor_contents(launch):
    with launch(log_format="json", log_level="debug", op="double=tests.functions:double") as server:
        async with server.client() as client:
            with refused("INTERNAL"):
                await client.call("double", {"x": [666, 987654321]})
        server.stop()
        assert [record["level"] for record in server.json_log()] == ["INFO", "ERROR", "INFO", "INFO"]
        assert "987654321" not in server.log


async def test_a_batch_span_links_to_its_requests_spans(launch):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(export.resource_spans[0].scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    async def traced_call(stream):
        async with server.client(tracing=True, stream=stream) as client:
            with TracerProvider().get_tracer("caller").start_as_current_span("caller") as span:
                await client.top_k(X, 1)
        return span.get_span_context().span_id.to_bytes(8)

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        with launch(tracing=True, max_batch_size=2, batch_timeout_micros=10**9, env=endpoint) as server:
            callers = await asyncio.gather(traced_call(True), traced_call(False))
        collector.shutdown()
    (batch,) = [span for span in spans if span.name == "top_k batch"]
    requests = [span for span in spans if span.name == "top_k"]
    assert sorted(span.parent_span_id for span in requests) == sorted(callers)
    assert sorted(link.span_id for link in batch.links) == sorted(span.span_id for span in requests)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_flushes_part_filled_batches_and_exits_zero(launch, number):
    with launch(**LONG_WAIT) as server:
        async with server.client(retries=0) as streamed, server.client(retries=0, stream=False) as unary:
            calls = asyncio.gather(streamed.top_k(X, 2), unary.top_k(X, 3), unary.batch([X], shared_name="a"))
            await until(lambda: server.metric("queued_requests") == 3)
            server.process.send_signal(number)
            results = await calls
            assert await asyncio.to_thread(server.process.wait, 15) == 0
            with refused("UNAVAILABLE"):
                await streamed.top_k(X, 1)
        assert [result.receipts[0].reason for result in results] == ["drain"] * 3
        assert_top_k(results[0], X, 2)
        assert "Traceback" not in server.log


async def test_the_grace_period_bounds_the_drain(launch, tmp_path):
    stuck = {"op": "stuck=tests.functions:waits_for_file,side_effects=true", "http_listen": "127.0.0.1:0"}
    with launch(**stuck, drain_grace_seconds=0.3) as server:
        async with server.client(retries=1000) as client:
            calls = asyncio.gather(
                client.call("stuck", {"x": [1], "path": [str(tmp_path / "never")]}),
                client.unbatch(X[:0], np.zeros((0, 3), np.int64), 1, shared_name="a"),
                return_exceptions=True,
            )
            await until(lambda: server.metric("busy_workers") and server.metric("rendezvous_bytes"))
            assert await asyncio.to_thread(server.stop) == 0
            # Neither is retried: both were admitted.
            assert [(error.code.name, "shut down" in error.message) for error in await calls] == [
                ("UNAVAILABLE", True)
            ] * 2
