"""The released version, installed from this repository's history: its client, manual and files against this server."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

from batchloom_server.cli.serve import serve
from batchloom_server.settings.sources import load_settings
from tests import servers
from tests.servers import ROOT, ServerProcess

RELEASE = "10877f6"
MODEL = """
def double(x):
    return {"y": x + x}

def raises(x):
    raise RuntimeError("no")

def short(x):
    return {"y": x[:1]}
"""
CONFIG = """
queues.small.allowed_batch_sizes = [2, 4]
ops.double.function = "model:double"
ops.my_op.function = "model:double"
ops.raises.function = "model:raises"
ops.short.function = "model:short"
ops.apart = {function = "model:double", workers = "process"}
ops.best = {function = "model:double", top_k = "y"}
ops.pooled = {function = "model:double", segment_max = "y"}
ops.score = {function = "model:score", top_k = "logits"}
"""


def run(*command, **options):
    ran = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=100, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Its files, with the package installed in `.venv` on the versions that it locked."""
    tree, uv = tmp_path_factory.mktemp("release"), Path(sys.executable).with_name("uv")
    run("git", "archive", RELEASE, "--output", tree / "tree.tar", cwd=ROOT)
    run("tar", "xf", "tree.tar", cwd=tree)
    run(uv, "venv", "-p", sys.executable, ".venv", cwd=tree)
    run(uv, "pip", "install", "-p", ".venv", "-r", "requirements/runtime.lock", ".", cwd=tree)
    return tree


@pytest.fixture(scope="module")
def settings(release, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ops")
    (directory / "model.py").write_text(blocks(release / "README.md", "python")[1] + MODEL)
    (directory / "batchloom.toml").write_text(CONFIG)
    return {"config": directory / "batchloom.toml", "shared_memory_dir": directory}


@pytest.fixture(scope="module")
def target(settings):
    with ServerProcess(**settings) as server:
        yield server.target


def test_its_client_gets_what_its_own_server_gave(release, settings, target, monkeypatch):
    python, calls = release / ".venv/bin/python", Path(__file__).with_name("released_calls.py")
    monkeypatch.setattr(servers, "BATCHLOOM", [release / ".venv/bin/batchloom"])
    with ServerProcess(**settings) as old:
        before = json.loads(run(python, calls, old.target))
    after = json.loads(run(python, calls, target))
    assert before["top_k of a list {}"][0]["indices"][2] == "[1, 2]" and before["unknown op {}"] == "NOT_FOUND"
    differences = [f"{name}: was {before[name]}, is {got}" for name, got in after.items() if got != before[name]]
    assert not differences, "\n".join(differences)


def test_the_python_in_its_manual_runs(release, target):
    def run_python(program):
        return run(release / ".venv/bin/python", "-c", program.replace("127.0.0.1:8500", target))

    first, _, own_op = blocks(release / "README.md", "python")
    assert run_python(f"{first}    print({own_op.partition('  #')[0]}.shape)").endswith("[[5 2]\n [3 4]]\n(1, 5)\n")

    (tour,) = blocks(release / "docs/clients.md", "python")
    tour = tour.replace('"step"', '"tour"')  # The shared-step example has that name, with other settings.
    given = "scores = data = x = y = grad = np.eye(2, 16)\nsegment_ids = [0, 0]\nmodel = np.add\n"
    body = textwrap.indent(f"{given}{tour}print(mine.sum(), whole.sum())\n", "    ")
    assert run_python(f"import asyncio, numpy as np\nasync def main():\n{body}asyncio.run(main())") == "4.0 2.0\n"

    (script,) = blocks(release / "docs/load-testing.md", "python")
    assert float(run_python(script.replace("rate=5000, duration=5", "rate=200, duration=1")).split()[0]) > 0


def test_its_example_of_a_shared_step_runs(release, target):
    assert "match" in run(release / ".venv/bin/python", release / "examples/shared_step.py", "--target", target)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--unary",
        "--op segment_max --shape 256,64 --segments 16",
        "--shape 1,50257 --dtype bfloat16 --k 50",
        "--op score --input x=float64:1,4 --k 5",
        "--protocol v2",
        "--protocol v2 --stream",
    ],
)
def test_its_load_tester_finds_no_error(release, target, flags):
    brief = ["--concurrency=8", "--warm-up=0", "--duration=0.5", "--max-error-rate=0", "--min-throughput=1"]
    run(release / ".venv/bin/batchloom", "load", "--target", target, *brief, *shlex.split(flags))


def test_its_health_command_answers(release, target):
    environ = os.environ | {"BATCHLOOM_TARGET": target}
    for flags in ([], ["--live"]):
        assert run(release / ".venv/bin/batchloom", "health", *flags, env=environ) == "SERVING\n"


def test_its_config_files_load(release):
    for page in ("settings", "own-ops"):
        (release / f"examples/{page}.toml").write_text(*blocks(release / f"docs/{page}.md", "toml"))
    loaded = [load_settings({"config": path}) for path in sorted(release.glob("examples/**/*.toml"))]
    assert [len(settings.ops) for settings in loaded] == [1] * 4


def test_the_commands_in_its_manifests_load(release):
    services = yaml.safe_load((release / "docker-compose.yml").read_text())["services"]
    commands = [services[name]["command"] for name in ("server", "replica")]
    for path in release.glob("deploy/kubernetes/*.yaml"):
        pod = next(yaml.safe_load_all(path.read_text()))["spec"]["template"]["spec"]
        commands.append(pod.get("initContainers", pod["containers"])[0]["args"])
    assert len(commands) == 4
    for name, *flags in commands:
        given = serve.make_context(name, flags).params
        assert load_settings({key: value for key, value in given.items() if value != ()}).allow_plaintext
