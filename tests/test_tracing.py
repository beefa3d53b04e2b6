"""--tracing, against collectors on loopback, under OpenTelemetry's standard variables."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from batchloom_proto.v1.batchloom_pb2 import TopKRequest
from batchloom_proto.v1.batchloom_pb2_grpc import BatchloomStub
from tests.servers import ServerProcess, local_server


class Collector:
    def __init__(self):
        self.spans = []

    def Export(self, request, context=None):
        self.spans += [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()

    def named(self, name):
        return [span for span in self.spans if span.name == name]


@contextlib.contextmanager
def over_http(collector):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            collector.Export(
                otlp.ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


@contextlib.contextmanager
def over_grpc(collector):
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool)
        otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield port
        server.stop(0).wait()


@pytest.fixture
def collect(monkeypatch):
    with contextlib.ExitStack() as stack:

        def start(listener=over_http, **variables):
            collector = Collector()
            variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{stack.enter_context(listener(collector))}"
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            return collector

        yield start


@pytest.mark.parametrize(
    ("listener", "variables", "count"),
    [
        (over_http, {}, 2),
        (over_grpc, {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, 2),
        (over_http, {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}, 2),
        (over_http, {"OTEL_TRACES_EXPORTER": "None"}, 0),
        (over_http, {"OTEL_SDK_DISABLED": "true"}, 0),
        (over_http, {"OTEL_TRACES_SAMPLER": "always_off"}, 0),
    ],
)
async def test_the_variables_choose_what_is_exported_and_how(collect, listener, variables, count):
    collector = collect(listener, **variables)
    async with local_server(tracing=True) as server:
        await server.client.top_k([1.0], 1)
    assert len(collector.spans) == count


async def test_an_unknown_exporter_is_named_and_ignored(collect, caplog):
    collector = collect(OTEL_TRACES_EXPORTER="oltp")
    async with local_server(tracing=True) as server:
        await server.client.top_k([1.0], 1)
    assert "OTEL_TRACES_EXPORTER: ignoring ['oltp']" in caplog.text and collector.spans


@pytest.mark.parametrize(("variables", "links"), [({}, 300), ({"OTEL_SPAN_LINK_COUNT_LIMIT": "5"}, 5)])
async def test_a_wide_batch_links_to_all_its_requests(collect, variables, links):
    collector = collect(**variables)
    async with local_server(tracing=True, max_batch_size=300, batch_timeout_micros=10**9) as server:
        await asyncio.gather(*(server.client.top_k([1.0], 1) for _ in range(300)))
    (batch,) = collector.named("top_k batch")
    assert len({link.span_id for link in batch.links} & {span.span_id for span in collector.named("top_k")}) == links


async def test_a_stock_callers_tracestate_is_kept(collect):
    collector = collect()
    request = TopKRequest(input={"dtype": "FLOAT32", "shape": [1], "float_values": [1]}, k=1)
    headers = [("traceparent", f"00-{7:032x}-{9:016x}-01"), ("tracestate", "vendor=a1")]
    async with local_server(tracing=True) as server, grpc.aio.insecure_channel(server.target) as channel:
        await BatchloomStub(channel).TopK(request, metadata=headers)
    assert [(span.trace_id, span.trace_state) for span in collector.spans] == [((7).to_bytes(16), "vendor=a1")] * 2


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_a_collector_that_never_answers_does_not_hold_up_the_exit(protocol):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "100000",
        }
        with ServerProcess(tracing=True, env=env) as server:
            async with server.client() as client:
                await client.top_k([1.0], 1)
            server.process.terminate()
            assert server.process.wait(15) == 0
            assert "the last spans were dropped" in server.log
