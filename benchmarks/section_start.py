"""The time from starting a server to its first right answer, and its memory once it is idle."""

import asyncio
import time

from bench import Bench
from launchers import Batchloom, Launcher, MLServer, Mosec, Triton


async def start(bench: Bench) -> None:
    await bench.server(Batchloom())  # Fills the kernel cache.
    bench.stop_servers()
    launchers: dict[str, tuple[Launcher, int]] = {
        "batchloom": (Batchloom(), 3),
        "batchloom, empty kernel cache, two cores": (Batchloom(cold=True, pinned=False), 1),
        "batchloom, empty kernel cache, one core": (Batchloom(cold=True), 1),
        "Triton": (Triton("small"), 3),
        "mosec": (Mosec("small"), 2),
        "MLServer": (MLServer("small", 64, 2000), 1),
    }
    for name, (launcher, rounds) in launchers.items():
        with bench.attempt(key := f"start/small/{name}"):
            samples = []
            for _ in range(1 if bench.quick else rounds):
                server = await bench.server(launcher)
                seconds = time.monotonic() - server.started
                await asyncio.sleep(0.2)
                samples.append({"seconds": seconds, "memory_mib": server.memory_mib()})
                bench.stop_servers()
            bench.record(key, str(launcher), samples)
        bench.stop_servers()
