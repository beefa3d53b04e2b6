"""What every section does: keep servers running, find a peer's best settings, and compare contenders in turns."""

import asyncio
import contextlib
import gc
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import grpc
import routes
from grpc_health.v1.health_pb2 import HealthCheckResponse
from launchers import Batchloom, Launcher, Peer
from processes import Server
from results import Results, Row, Sample
from routes import Route
from works import workloads

from batchloom_client import BatchloomError
from batchloom_client.channel import open_channel
from batchloom_client.load import NativeDriver

_START_SECONDS, _OVERRUN_SECONDS = 60, 30


class Entry(NamedTuple):
    launcher: Launcher
    route: Route

    def __str__(self) -> str:
        return f"{self.route.name}; {self.launcher}"


async def _is_ready(server: Server) -> bool:
    """Whether it has given a right answer, and, for batchloom, says that all its kernels are loaded."""
    if not server.is_listening():
        return False
    work = server.launcher.work if isinstance(server.launcher, Peer) else "small"
    is_ours = isinstance(server.launcher, Batchloom)
    if is_ours:
        async with open_channel(server.address, None) as channel:
            check: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/grpc.health.v1.Health/Check")
            health = await check(b"", wait_for_ready=True)
        if HealthCheckResponse.FromString(health).status != HealthCheckResponse.SERVING:
            return False
    with contextlib.suppress(BatchloomError):
        async with NativeDriver(server.address) if is_ours else routes.plain_driver(server, work) as driver:
            await routes.check_one(driver, work)
        return True
    return False


class Bench:
    def __init__(self, path: Path, quick: bool, works: Sequence[str]) -> None:
        self._path = path
        self.results = Results.read(path)
        self.quick = quick
        self.works = works
        self._servers: dict[Launcher, Server] = {}

    def seconds(self, full: float) -> float:
        return max(full / 3, 0.3) if self.quick else full

    async def server(self, launcher: Launcher) -> Server:
        if launcher in self._servers and self._servers[launcher].has_exited():
            self._servers.pop(launcher).stop()
        if launcher not in self._servers:
            server = Server(launcher)
            try:
                async with asyncio.timeout(_START_SECONDS):
                    while not await _is_ready(server):
                        await asyncio.sleep(0.01)
                server.check_loopback_only()
            except BaseException:
                server.stop()
                raise
            self._servers[launcher] = server
        return self._servers[launcher]

    def stop_servers(self, keep: Iterable[Launcher] = ()) -> None:
        stopping = [self._servers.pop(launcher) for launcher in self._servers.keys() - set(keep)]
        with ThreadPoolExecutor(16) as pool:  # Most of the time is spent waiting.
            list(pool.map(Server.stop, stopping))

    @contextlib.contextmanager
    def attempt(self, key: str) -> Iterator[None]:
        """A failure is recorded, and the run goes on."""
        try:
            yield
        except Exception as error:
            self.results.failures[key] = f"{type(error).__name__}: {error}"
            print(f"  {key}: FAILED: {self.results.failures[key]}", flush=True)
            self._save()

    def _save(self) -> None:
        self.results.write(self._path)

    def record(self, key: str, how: str, rounds: list[Sample]) -> None:
        names = dict.fromkeys(name for sample in rounds for name in sample)
        figures = {name: round(statistics.median(sample.get(name, 0) for sample in rounds), 4) for name in names}
        rounded = [{name: round(value, 4) for name, value in sample.items()} for sample in rounds]
        self.results.rows[key] = Row(how, figures, rounded if len(rounds) > 1 else [])
        print(f"  {key}: {', '.join(f'{name} {value:,.6g}' for name, value in figures.items())} ({how})", flush=True)
        self._save()

    async def measure(self, entry: Entry, work: str, seconds: float) -> Sample:
        server = await self.server(entry.launcher)
        workloads(work)  # Generated before the clocks start.
        seconds = self.seconds(seconds) * entry.launcher.time_factor
        gc.collect()
        gc.freeze()
        cpu = asyncio.create_task(server.cpu_share(routes.WARM_UP_SECONDS + 0.1 * seconds, 0.85 * seconds))
        try:
            await asyncio.sleep(0)  # Its first reading is the slow one.
            sample = await asyncio.wait_for(entry.route.measure(server, work, seconds), seconds + _OVERRUN_SECONDS)
            # A blocking client leaves no turn for the reading, and a route that starts late takes its own.
            return {"server_cpu": cpu.result()} | sample if cpu.done() else sample
        finally:
            cpu.cancel()

    async def best(self, work: str, entries: Iterable[Entry], *, lowest: str | None = None) -> Entry | None:
        """Try each briefly. The best has the highest throughput, or the lowest of the figure named."""
        scores = {}
        for entry in entries:
            subject = f"{entry.launcher.name} on {work}"
            with self.attempt(f"trial of {subject} ({entry})"):
                figure = (await self.measure(entry, work, 0.5))[lowest or "per_second"]
                scores[entry] = -figure if lowest else figure
                self.results.trials.append((subject, str(entry), round(figure, 4)))
                print(f"    trying {subject}: {figure:,.6g} ({entry})", flush=True)
        return max(scores, key=scores.__getitem__, default=None)

    async def compare(
        self, section: str, work: str, entries: Mapping[str, Entry | None], *, rounds: int = 3, seconds: float = 0.8
    ) -> None:
        """Contenders take turns, in alternating order, so that the machine's moods fall on all of them."""
        running = {f"{section}/{work}/{name}": entry for name, entry in entries.items() if entry is not None}
        self.stop_servers(keep=[entry.launcher for entry in running.values()])
        samples: dict[str, list[Sample]] = {key: [] for key in running}
        for number in range(1 if self.quick else rounds):
            for key in list(running)[:: -1 if number % 2 else 1]:
                if key not in self.results.failures:
                    with self.attempt(key):
                        samples[key].append(await self.measure(running[key], work, seconds))
        for key, entry in running.items():
            if key not in self.results.failures:
                self.record(key, str(entry), samples[key])
