"""The compose file, the manifests and the dashboard agree with the server. deploy/validate checks their syntax."""

import json
import os
import re
import shutil
import subprocess
import urllib.request

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from batchloom_server.cli.main import main
from batchloom_server.settings.sources import load_settings
from tests.servers import ROOT, ServerProcess, run_batchloom

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
MANIFESTS = [
    each for path in sorted(ROOT.glob("deploy/kubernetes/*.yaml")) for each in yaml.safe_load_all(path.read_text())
]
PODS = [each["spec"]["template"]["spec"] for each in MANIFESTS if each["kind"] in ("Deployment", "Job")]
CONFIG_MAPS = {each["metadata"]["name"]: each["data"] for each in MANIFESTS if each["kind"] == "ConfigMap"}


def parsed(arguments):
    """A command line's flags, as its command reads them."""
    name, *flags = arguments
    return main.get_command(None, name).make_context(name, flags).params


def settings_of(arguments):
    return load_settings({name: value for name, value in parsed(arguments).items() if value not in (None, ())})


def with_config_maps(pod, container, directory):
    """The container's arguments, with its ConfigMaps written to `directory` and read from there."""
    arguments = container["args"]
    maps = {volume["name"]: volume["configMap"]["name"] for volume in pod["volumes"] if "configMap" in volume}
    for mount in (mount for mount in container["volumeMounts"] if mount["name"] in maps):
        for name, text in CONFIG_MAPS[maps[mount["name"]]].items():
            (directory / name).write_text(text)
        arguments = [each.replace(mount["mountPath"], str(directory)) for each in arguments]
    return arguments


def assert_sound(settings, ports, stop_seconds):
    addresses = [address for address in (*settings.listen, settings.http_listen) if not address.startswith("unix:")]
    assert set(ports) <= {int(address.removeprefix("0.0.0.0:")) for address in addresses}
    assert settings.allow_plaintext
    assert settings.drain_delay_seconds + settings.drain_grace_seconds + 1.5 + 2 < stop_seconds  # Replies, then spans.


@pytest.fixture(scope="module")
def compose_server(tmp_path_factory):
    """The `server` service's own command, and what moves a command's addresses to loopback and a scratch directory."""
    directory = tmp_path_factory.mktemp("run")

    def moved(arguments):
        return [
            re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", x).replace("/run/batchloom", str(directory)) for x in arguments
        ]

    flags = parsed(moved(SERVICES["server"]["command"]))
    given = {name: list(x) if isinstance(x, tuple) else x for name, x in flags.items() if x not in (None, ())}
    with ServerProcess(**given, op="double=tests.functions:double,pad.x=0") as server:
        yield server, moved


@pytest.mark.parametrize("name", ["server", "replica"])
def test_compose_servers_have_sound_settings(name):
    service = SERVICES[name]
    ports = [int(port.rpartition(":")[2]) for port in service.get("ports", [])]
    assert_sound(settings_of(service["command"]), ports, int(service["stop_grace_period"].removesuffix("s")))


def test_compose_publishes_on_loopback_only_and_mounts_files_that_exist():
    for service in SERVICES.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        assert all((ROOT / mount.split(":")[0]).exists() for mount in service.get("volumes", []) if mount[0] == ".")


@pytest.mark.parametrize("pod", PODS, ids=["replicas", "sidecar"])
def test_manifests_have_sound_settings_and_probes(pod, compose_server, tmp_path):
    server, *others = [*pod.get("initContainers", []), *pod["containers"]]
    settings = settings_of(with_config_maps(pod, server, tmp_path))
    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    assert_sound(settings, ports.values(), pod["terminationGracePeriodSeconds"])
    assert all(parsed(other["args"])["target"] in settings.listen for other in others)
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        request = server[probe]["httpGet"]
        assert settings.http_listen == f"0.0.0.0:{ports[request['port']]}"
        with urllib.request.urlopen(f"http://{compose_server[0].http}{request['path']}", timeout=20) as response:
            assert response.read() == b"ok\n"


def test_the_compose_health_check_and_load_test_pass(compose_server):
    server, moved = compose_server
    before = server.metric("requests_total", status="OK")
    for command in (
        SERVICES["server"]["healthcheck"]["test"][2:],
        [*SERVICES["load"]["command"], "--duration=0.1", "--warm-up=0"],
    ):
        result = run_batchloom(*moved(command))
        assert result.returncode == 0, result.stdout + result.stderr
    assert server.metric("requests_total", status="OK") > before


@pytest.mark.skipif(not os.path.exists("/proc"), reason="the process_* metrics come from /proc")
async def test_every_metric_in_the_dashboard_and_the_alerts_exists(compose_server):
    server, _ = compose_server
    async with server.client(stream=False) as client:
        await client.call("double", {"x": [[1, 2, 3]]})
    with urllib.request.urlopen(f"http://{server.http}/metrics", timeout=20) as response:
        families = text_string_to_metric_families(response.read().decode())
    labels = {sample.name: {"instance", *sample.labels} for family in families for sample in family.samples}

    panels = json.loads((ROOT / "deploy/grafana/batchloom.json").read_text())["panels"]
    (alerts,) = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
    queries = [
        each["expr"] for each in (*(target for panel in panels for target in panel["targets"]), *alerts["rules"])
    ]
    for query in [query for query in queries if not query.startswith("up{")]:
        names = re.findall(r"\b(?:batchloom|process)_\w+", query)
        used = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))) + re.findall(r'(\w+)=~?"', query)
        assert names and set(names) <= set(labels), query
        assert all(set(used) <= labels[name] for name in names), query


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_finds_the_api_by_reflection_and_reads_typed_lists(default_server):
    def grpcurl(*arguments, request=None):
        flags = ["-plaintext", *(["-d", json.dumps(request)] if request else [])]
        command = ["grpcurl", *flags, default_server.target, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout

    services = grpcurl("list").split()
    assert {"batchloom.v1.Batchloom", "inference.GRPCInferenceService", "grpc.health.v1.Health"} <= set(services)
    assert all("rpc " in grpcurl("describe", service) for service in services)
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    request = {"input": {"dtype": "FLOAT32", "shape": [4], "float_values": [1, "NaN", 2.5, 0]}, "k": 2}
    top = json.loads(grpcurl("batchloom.v1.Batchloom/TopK", request=request))
    assert (top["values"]["float_values"], top["indices"]["int_values"]) == (["NaN", 2.5], ["1", "2"])
