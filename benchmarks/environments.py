"""A Python environment for each peer, since their pins clash. Each is made from requirements/NAME.txt."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
WORK = HERE / ".work"
_WITH_BATCHLOOM = ("harness", "kernels", "models")
# uv ignores pip's configuration, which is where a machine says which build of PyTorch to take.
_WITH_PYTORCH = ("kernels", "models")


def python(name: str) -> Path:
    return WORK / name / "bin" / "python"


def _with_includes(requirements: Path) -> str:
    return re.sub(
        r"(?m)^-r (\S+)", lambda line: _with_includes(requirements.parent / line[1]), requirements.read_text()
    )


def install(name: str) -> None:
    """Does nothing if the requirements are those last installed."""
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
    subprocess.run([sys.executable, "-m", "venv", WORK / name], check=True)
    if name in _WITH_PYTORCH:
        subprocess.run([python(name), "-m", "pip", "install", "-q", *packages], check=True)
    else:
        uv = [sys.executable, "-m", "uv", "pip", "install", "-q", "--compile-bytecode"]
        subprocess.run([*uv, "-p", python(name), *packages], check=True)
    stamp.write_text(wanted)
