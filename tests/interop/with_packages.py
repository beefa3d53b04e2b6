"""Both distributions as a user gets them: installed from a built wheel and from a git URL, outside the checkout.

The git URL gives the last commit, not the working tree.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.servers import ROOT, ServerProcess

UV = Path(sys.executable).with_name("uv")
CALL = """
import sys
from importlib import metadata
from batchloom_client import Client
print(Client(sys.argv[1]).top_k([1, 3, 2], 1).indices, *sorted(each.name.lower() for each in metadata.distributions()))
"""

pytestmark = pytest.mark.timeout(600)


def run(*command, cwd):
    ran = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def installed(source, subdirectory, folder):
    """The `bin` of a new environment."""
    if source == "wheel":
        run(UV, "build", "-p", sys.executable, ROOT / subdirectory, "-o", folder, cwd=folder)  # By way of an sdist.
        (requirement,) = folder.glob("*.whl")
    else:
        requirement = f"git+{ROOT.resolve().as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"
        requirement += f"#subdirectory={subdirectory}" if subdirectory else ""
    run(UV, "venv", "-p", sys.executable, "env", cwd=folder)
    run(UV, "pip", "install", "-p", "env", "-c", ROOT / "requirements/runtime.lock", requirement, cwd=folder)
    return folder / "env/bin"


@pytest.fixture(scope="module")
def server():
    with ServerProcess() as server:
        yield server


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_full_package_passes_its_demo(source, tmp_path):
    scripts = installed(source, "", tmp_path)
    run(scripts / "batchloom", "demo", cwd=tmp_path)
    run(scripts / "batchloom", "load", "--help", cwd=tmp_path)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_client_alone_is_small_and_calls_a_server(source, tmp_path, server):
    scripts = installed(source, "client", tmp_path)
    assert sum(path.stat().st_size for path in (tmp_path / "env/lib").rglob("*")) < 130 * 10**6
    printed = run(scripts / "python", "-c", CALL, server.target, cwd=tmp_path).replace("_", "-")
    assert printed.split() == [
        "[1]",
        "batchloom-client",
        "grpcio",
        "ml-dtypes",
        "numpy",
        "protobuf",
        "typing-extensions",
    ]


def test_the_client_needs_nothing_that_lacks_a_windows_wheel(tmp_path):
    flags = ["--only-binary", ":all:", "--python-platform", "windows", "-p", sys.executable]
    assert "grpcio==" in run(UV, "pip", "compile", *flags, ROOT / "client/pyproject.toml", cwd=tmp_path)


def test_the_client_has_the_full_packages_version_and_floors_and_no_ceilings():
    full, client = (tomllib.loads((ROOT / at / "pyproject.toml").read_text())["project"] for at in ("", "client"))
    assert client["version"] == full["version"]
    assert set(client["dependencies"]) <= {each.partition(",")[0] for each in full["dependencies"]}
