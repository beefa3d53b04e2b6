"""Installs the peers, measures them and batchloom in one run, and rewrites the published figures.

Needs Linux, two cores, h2load, Node.js and the git history. Run it as .venv/bin/python benchmarks/run.py
"""

import argparse
import datetime
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import environments
from environments import HERE, ROOT, WORK
from results import Results
from sections import ON_REQUEST, SCRIPTS, SECTIONS
from works import HEADLINE

_FOR_SECTIONS = ("triton", "mosec", "mlserver", "release", "node")
_SECTION_SECONDS, _SCRIPT_SECONDS = 300, 3600


def _about(quick: bool) -> dict[str, str]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return {
        "date": datetime.date.today().isoformat(),
        "commit": described.stdout.strip(),
        "processor": processor[1] if processor else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "python": platform.python_version(),
        "mode": "quick" if quick else "full",
    }


def _run(command: list[str | Path], limit: int = _SECTION_SECONDS) -> str | None:
    """What went wrong, if anything. SIGTERM comes first, so that a section can stop its servers."""
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            return f"it exited with status {status}" if (status := process.wait(limit)) else None
        except subprocess.TimeoutExpired:
            return f"it did not finish in {limit} s"
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


def _run_section(name: str, arguments: argparse.Namespace, path: Path) -> None:
    print(f"{name}:", flush=True)
    started, rows_path = time.monotonic(), WORK / f"{name}.json"
    if name in SCRIPTS:
        rows_path.unlink(missing_ok=True)
        script, *flags = SCRIPTS[name]
        command: list[str | Path] = [environments.python(name), HERE / script, "--json", rows_path]
        failure = _run([*command, *flags * arguments.quick], _SCRIPT_SECONDS)
    else:
        flags = [name, str(path), *arguments.works, *["--quick"] * arguments.quick]
        failure = _run([environments.python("harness"), HERE / "measure.py", *flags])
    results = Results.read(path)
    if name in SCRIPTS and rows_path.exists():
        setattr(results, name, json.loads(rows_path.read_text()))
    if name == "models":
        results.failures |= {f"models/{what}": why for what, why in results.models.get("failures", {}).items()}
    if failure:
        results.failures[name] = failure
    results.seconds[name] = round(time.monotonic() - started, 1)
    results.write(path)


def _install(sections: list[str]) -> dict[str, str]:
    """Returns why each environment that could not be installed failed. The rows that need it will fail in turn."""
    needed = [name for name in SCRIPTS if name in sections]
    failures = {}
    names = ["harness", *(_FOR_SECTIONS if len(needed) < len(sections) else ()), *needed]
    for name in [*names, "infinity"] if "models" in needed else names:
        try:
            environments.install(name)
        except (OSError, subprocess.CalledProcessError) as error:
            if name == "harness":
                raise SystemExit(f"the harness could not be installed: {error}") from None
            failures[name if name in SCRIPTS else f"installing {name}"] = f"{type(error).__name__}: {error}"
    environments.compile_kernels("harness")
    return failures


def main() -> None:
    names = [*SECTIONS, *SCRIPTS]
    whole = [name for name in names if name not in ON_REQUEST]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=names, default=whole, metavar="SECTION", help=", ".join(names))
    parser.add_argument("--works", nargs="+", choices=HEADLINE, default=HEADLINE, help="only these workloads")
    parser.add_argument("--quick", action="store_true", help="one short round, and few settings for each server")
    parser.add_argument("--install", action="store_true", help="install the environments and stop")
    parser.add_argument("--json", type=Path, metavar="OUT", help="where to save the results")
    arguments = parser.parse_args()
    sections = [name for name in names if name in arguments.only]
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        parser.error("this needs Linux and two cores")
    if not shutil.which("h2load") and set(sections) - set(SCRIPTS):
        parser.error("h2load is missing; on Debian it is in nghttp2-client")

    failures = _install(sections)
    if arguments.install:
        raise SystemExit(bool(failures))
    # Only a whole run may replace the published figures, so that they all come from one.
    is_whole = sections == whole and set(arguments.works) == set(HEADLINE) and not arguments.quick
    path = (arguments.json or (HERE if is_whole else WORK) / "results.json").resolve()
    Results(about=_about(arguments.quick), failures=failures).write(path)
    for name in sections:
        if name not in failures:
            _run_section(name, arguments, path)
    render_failure = _run([environments.python("harness"), HERE / "render.py", path, *["--write"] * is_whole])
    results = Results.read(path)
    print(f"{sum(results.seconds.values()):.0f} s of measurements are in {path}")
    raise SystemExit(render_failure or bool(results.failures))


if __name__ == "__main__":
    main()
