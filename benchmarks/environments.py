"""A Python environment for each peer, since their pins clash. Each is made from requirements/NAME.txt."""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
WORK = HERE / ".work"
RELEASE = "10877f6"
"""The commit that the before-and-after rows compare with."""
NODE_EXAMPLE = ROOT / "examples" / "node"
_WITH_BATCHLOOM = ("harness", "kernels", "models")
OLDER_PYTHONS = {"triton": "3.12", "mlserver": "3.12"}
"""The newest that these peers run on. uv finds it on the PATH, or downloads it."""


def python(name: str) -> Path:
    return WORK / name / "bin" / "python"


def _with_includes(requirements: Path) -> str:
    return re.sub(
        r"(?m)^-r (\S+)", lambda line: _with_includes(requirements.parent / line[1]), requirements.read_text()
    )


def _new_environment(name: str) -> None:
    version = OLDER_PYTHONS.get(name, sys.executable)
    subprocess.run(
        [sys.executable, "-m", "uv", "venv", "-q", "--clear", "--no-project", "-p", version, WORK / name], check=True
    )


def _uv_install(name: str, *packages: str | Path) -> None:
    uv = [sys.executable, "-m", "uv", "pip", "install", "-q", "--compile-bytecode"]
    subprocess.run([*uv, "-p", python(name), *packages], check=True)


def _install_release() -> None:
    """From the repository's history, on the harness's versions of the libraries, so that only our code differs."""
    versions = subprocess.check_output(
        [sys.executable, "-m", "uv", "pip", "freeze", "-q", "--exclude-editable", "-p", python("harness")]
    )
    stamp = WORK / "release" / "installed.txt"
    if stamp.exists() and stamp.read_bytes() == RELEASE.encode() + versions:
        return
    print(f"installing commit {RELEASE} in {stamp.parent}", flush=True)
    _new_environment("release")
    with tempfile.TemporaryDirectory() as scratch:
        source, constraints = Path(scratch, "batchloom.tar.gz"), Path(scratch, "versions.txt")
        subprocess.run(["git", "archive", "--prefix=batchloom/", "-o", source, RELEASE], cwd=ROOT, check=True)
        constraints.write_bytes(versions)
        _uv_install("release", "-c", constraints, source)
    compile_kernels("release")
    stamp.write_bytes(RELEASE.encode() + versions)


def _install_node() -> None:
    (directory := WORK / "node").mkdir(parents=True, exist_ok=True)
    shutil.copy(NODE_EXAMPLE / "package.json", directory)
    subprocess.run(["npm", "install", "--silent", "--prefix", directory], check=True)


def compile_kernels(name: str) -> None:
    subprocess.run([python(name), "-c", "from batchloom_server.ops import kernels; kernels.warm_up()"], check=True)


def install(name: str) -> None:
    """Does nothing if the requirements are those last installed."""
    if special := {"release": _install_release, "node": _install_node}.get(name):
        return special()
    requirements, stamp = HERE / "requirements" / f"{name}.txt", WORK / name / "installed.txt"
    wanted = _with_includes(requirements)
    if name in _WITH_BATCHLOOM:
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        wanted += repr([project["dependencies"], project["optional-dependencies"]])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"installing {name} in {WORK / name}", flush=True)
    packages: list[str | Path] = ["-r", requirements]
    if name in _WITH_BATCHLOOM:
        packages += ["-e", ROOT]
    _new_environment(name)
    _uv_install(name, *packages)
    stamp.write_text(wanted)
