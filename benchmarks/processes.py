"""Runs a server on its own core, and ends it and everything that it started."""

import asyncio
import contextlib
import functools
import ipaddress
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
from launchers import Launcher, Place

CORES = sorted(os.sched_getaffinity(0))
# The first and the last, since neighbouring numbers can be two threads of one core.
SERVER_CORE, LOAD_CORE = CORES[0], CORES[-1]


def _free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def pin_this_process(cores: set[int]) -> None:
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


class Server:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self._scratch = tempfile.TemporaryDirectory(prefix="batchloom-benchmark-", dir="/dev/shm")
        self.place = Place(Path(self._scratch.name), *_free_ports())
        self.address = f"127.0.0.1:{self.place.port}"
        self.http_address = f"127.0.0.1:{self.place.second_port}"
        self._log = self.place.directory / "log"
        launch = launcher.prepare(self.place)
        cores = str(SERVER_CORE) if launcher.pinned else f"{SERVER_CORE},{LOAD_CORE}"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("BATCHLOOM_")}
        self.started = time.monotonic()
        with self._log.open("w") as log:
            self._process = psutil.Popen(
                ["taskset", "-c", cores, "chrt", "--other", "0", *map(str, launch.command)],
                env=inherited | launch.environment,
                cwd=self.place.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def is_listening(self) -> bool:
        if self.has_exited():
            lines = [" ".join(line.split()) for line in self._log.read_text().splitlines()]
            telling = [line for line in lines if "error" in line.lower()] or lines
            raise RuntimeError(f"{self.launcher.name} exited: {' / '.join(telling[-4:])}")
        ports = [self.place.port, *[self.place.second_port] * self.launcher.rest]
        return all(map(_accepts, ports))

    def check_loopback_only(self) -> None:
        for process in self._family():
            for connection in process.net_connections("tcp"):
                address = ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                if connection.status == psutil.CONN_LISTEN and not address.is_loopback:
                    raise RuntimeError(f"{self.launcher.name} listens on {address}, beyond loopback")

    def _family(self) -> list[psutil.Process]:
        try:
            return [psutil.Process(self._process.pid), *self._process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def memory_mib(self) -> float:
        """Resident, with each page that its processes share counted once."""
        return sum(process.memory_full_info().pss for process in self._family()) / 2**20

    @functools.cached_property
    def _settled_family(self) -> list[psutil.Process]:
        """Looking for children takes milliseconds, which would show in the latency being measured."""
        return self._family()

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._settled_family)

    async def cpu_share(self, after: float, seconds: float) -> float:
        self.cpu_seconds()
        await asyncio.sleep(after)
        used, began = self.cpu_seconds(), time.monotonic()
        await asyncio.sleep(seconds)
        return (self.cpu_seconds() - used) / (time.monotonic() - began)

    def stop(self) -> None:
        family = self._family()
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.terminate()
        for survivor in psutil.wait_procs(family[:1], timeout=5)[1] + family[1:]:
            with contextlib.suppress(psutil.NoSuchProcess):
                survivor.kill()
        self._scratch.cleanup()
        # Triton leaves its regions behind if it fails. They are named after the scratch directory.
        for region in self.place.directory.parent.glob(f"{self.place.directory.name}-*"):
            region.unlink(missing_ok=True)
