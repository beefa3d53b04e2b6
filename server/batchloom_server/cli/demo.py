"""`batchloom demo`: a server, some concurrent callers, and the batches that they shared."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import click
import numpy as np
from rich.console import Console
from rich.table import Table

from batchloom_client import AsyncClient, Receipt, Result, reference
from batchloom_server.settings.sources import load_settings

_SETTINGS = {"listen": "127.0.0.1:0", "allowed_batch_sizes": "4,8,16", "batch_timeout_micros": 5000}
_TOP_K_ROWS = (1, 3, 2, 7, 5, 1, 21, 2)
_SEGMENT_MAX_ROWS = (6, 4, 9, 2)


@dataclass
class _Caller:
    name: str
    op: str
    result: Result
    is_right: bool


async def _top_k(client: AsyncClient, name: str, rows: int, rng: np.random.Generator) -> _Caller:
    scores, k = rng.standard_normal((rows, 1000), np.float32), int(rng.integers(1, 20))
    top = await client.top_k(scores, k)
    values, indices = reference.top_k(scores, k)
    return _Caller(name, "TopK", top, reference.same(top.values, values) and reference.same(top.indices, indices))


async def _segment_max(client: AsyncClient, name: str, rows: int, rng: np.random.Generator) -> _Caller:
    data, ids = rng.standard_normal((rows, 64), np.float32), np.sort(rng.integers(0, 4, rows))
    pooled = await client.segment_max(data, ids)
    return _Caller(name, "SegmentMax", pooled, reference.same(pooled.output, reference.segment_max(data, ids)))


async def _run(console: Console) -> list[_Caller]:
    from batchloom_server.app import running

    async with running(load_settings(_SETTINGS)) as server:
        with console.status("Loading the kernels. The first run compiles them."):
            await server.warm
        console.print(
            f"Serving on {server.addresses[0]} with allowed batch sizes {_SETTINGS['allowed_batch_sizes']}.\n"
        )
        rng = np.random.default_rng()
        work = [(_top_k, rows) for rows in _TOP_K_ROWS] + [(_segment_max, rows) for rows in _SEGMENT_MAX_ROWS]
        async with AsyncClient(server.addresses[0]) as client:
            return await asyncio.gather(
                *(call(client, chr(ord("A") + n), rows, rng) for n, (call, rows) in enumerate(work))
            )


def _batches(callers: Sequence[_Caller]) -> Table:
    cells: dict[int, dict[int, str]] = defaultdict(dict)
    batches: dict[int, tuple[str, Receipt]] = {}
    for caller in callers:
        for receipt, (_, start, end) in zip(caller.result.receipts, caller.result.batch_index.tolist()):
            batches[receipt.batch_id] = (caller.op, receipt)
            cells[receipt.batch_id] |= dict.fromkeys(range(start, end), caller.name)
    table = Table("batch", "op", "rows", "padded", "left on", "whose rows (. is padding)")
    for batch_id, (op, receipt) in sorted(batches.items()):
        rows = "".join(cells[batch_id].get(row, ".") for row in range(receipt.padded_size))
        table.add_row(str(batch_id), op, str(receipt.size), str(receipt.padded_size), receipt.reason, rows)
    return table


@click.command()
def demo() -> None:
    """Start a server, send it concurrent requests, check the answers and show the batches."""
    console = Console(highlight=False, markup=False)
    callers = asyncio.run(_run(console))
    console.print(_batches(callers))
    largest = max(callers, key=lambda caller: len(caller.result.receipts))
    console.print(f"\nCaller {largest.name} was too large for one batch. Its batch_index, of (id, start, end):")
    console.print(str(largest.result.batch_index))
    if wrong := [caller.name for caller in callers if not caller.is_right]:
        raise click.ClickException(f"wrong answers for callers {', '.join(wrong)}")
    console.print(f"\nAll {len(callers)} answers match numpy's, bit for bit.")
