"""A run's results as Markdown, one piece for each marked region of docs/performance.md and the README."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import headline
import targets
from results import Results
from targets import MET, Target
from works import COSTLY, GREENLETS, HEADLINE, KERNEL_BOUND, MIXED_K, MIXED_WIDTHS, ROUND_TRIP, THREADS

NOT_RUN = "Not measured in this run."


def number(value: float | None) -> str:
    """Three significant digits, which is more than the noise allows."""
    if not value:
        return "–" if value is None else "0"  # noqa: RUF001
    decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    cells = [[" ".join(cell.replace("|", r"\|").split()) for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells) if len(lines) > 2 else NOT_RUN


def target_table(listed: Iterable[Target]) -> str:
    def cells(target: Target) -> list[str]:
        ours, theirs = (number(x) + target.unit * (x is not None) for x in (target.ours, target.theirs))
        goal = f"{'≥' if target.more_is_better else '≤'} {target.goal:g}"
        verdict = MET if target.verdict == MET else f"**{target.verdict}**"
        return [target.work, target.against, ours, theirs, number(target.ratio), goal, verdict]

    return _table(["Work", "Against", "batchloom", "The other", "Ratio", "Target", "Result"], map(cells, listed))


def _targets(results: Results) -> str:
    listed = targets.every_target(results)
    met, short = ([target for target in listed if (target.verdict == MET) is is_met] for is_met in (True, False))
    text = f"This run met {len(met)} of {len(listed)} targets."
    if short:
        text += f" These fell short:\n\n{target_table(short)}"
    return f"{text}\n\n<details><summary>The targets that were met</summary>\n\n{target_table(met)}\n\n</details>"


def speed(results: Results) -> str:
    """The README's table."""

    def cells(comparison: headline.Comparison) -> list[str]:
        peer = comparison.best_peer()
        ours, theirs = comparison.rates.get(headline.OURS), comparison.rates.get(peer or headline.UNBATCHED)
        verdict = ""
        if ours and theirs:
            verdict = f"{ours / theirs:.2f} times" + ("" if peer else " its own rate without batching")
            verdict = verdict if ours >= theirs else f"**{verdict}, a loss**"
        rates = [number(comparison.rates.get(server)) for server in (headline.OURS, *headline.PEERS)]
        return [comparison.work, comparison.client, *rates, verdict]

    headings = ["Requests a second", "batchloom is called from", headline.OURS, *headline.PEERS, "Against the best"]
    return _table(headings, map(cells, headline.comparisons(results)))


def _models(results: Results) -> str:
    rows = [row for row in results.models.get("rows", ()) if row.get("headline")]
    cells = [
        [r["model"], r["load"], r["server"], r["how"], number(r["per_second"]), number(r.get("p99_ms"))] for r in rows
    ]
    return _table(["Model", "Load", "Server", "Settings", "Requests a second", "p99, ms"], cells)


def _by_work(results: Results, heading: str, works: Sequence[str], keys: dict[str, str]) -> str:
    """A key has {} for the workload. One that ends in * stands for the best of the rows that start so."""

    def rate(key: str) -> float | None:
        return targets.best(results, key.removesuffix("*")) if key.endswith("*") else results.figure(key)

    return _table(
        [heading, *works], ([name, *(number(rate(key.format(w))) for w in works)] for name, key in keys.items())
    )


def _by_figure(results: Results, heading: str, figures: dict[str, str], keys: dict[str, str]) -> str:
    rows = ([name, *(number(results.figure(key, figure)) for figure in figures)] for name, key in keys.items())
    return _table([heading, *figures.values()], rows)


_INTERFACES = {
    "**batchloom**, `AsyncClient`": "throughput/{}/batchloom",
    "batchloom, `AsyncClient` with shared memory": "throughput/{}/batchloom, shared memory",
    "batchloom, unary gRPC: its own API": "unary/{}/native",
    "batchloom, unary gRPC: KServe v2": "unary/{}/ModelInfer",
    "batchloom, unary gRPC: TensorFlow Serving": "unary/{}/Predict",
    "batchloom, Triton's gRPC stream": "streams/{}/batchloom, from h2load",
    "batchloom, binary REST": "rest/{}/batchloom, binary",
    "batchloom, JSON REST": "rest/{}/batchloom, JSON",
    "**Triton**, its Python client": "throughput/{}/Triton, its Python client",
    "Triton, shared memory": "throughput/{}/Triton, shared memory",
    "Triton, unary gRPC": "unary/{}/Triton",
    "Triton, its gRPC stream": "streams/{}/Triton, from h2load",
    "Triton, binary REST": "rest/{}/Triton, binary",
    "Triton, JSON REST": "rest/{}/Triton, JSON",
    "**mosec**, bare bytes over HTTP": "throughput/{}/mosec*",
    "**MLServer**, unary gRPC": "throughput/{}/MLServer",
}
_SAME_FUNCTION = {
    "batchloom, unary gRPC": "same-function/{}/batchloom, unary",
    "batchloom, `AsyncClient`": "same-function/{}/batchloom, AsyncClient",
    "Triton, unary gRPC": "same-function/{}/Triton",
    "mosec, bare bytes over HTTP": "same-function/{}/mosec",
    "MLServer, unary gRPC": "same-function/{}/MLServer",
}
_CALLERS = {
    "`AsyncClient`, with another `k` in each request": f"throughput/small/batchloom, {MIXED_K}",
    "`AsyncClient`, with another width in each request": f"throughput/small/batchloom, {MIXED_WIDTHS}",
    "`AsyncClient`, Batch and then Unbatch": f"release/{ROUND_TRIP}/defaults, after",
    "Threads on one `Client`": f"release/small/{THREADS}, after",
    "Greenlets on one `Client`": f"release/small/{GREENLETS}",
    "Tasks on a generated grpc.aio stub": "stock-callers/small/Python tasks",
    "Threads on a generated gRPC stub": "stock-callers/small/Python threads",
    "Node, with grpc-js": "stock-callers/small/Node",
    "Triton's Python client": "stock-callers/small/tritonclient",
    "Triton's Python client, calling Triton": "stock-callers/small/Triton, tritonclient",
}
_LONE = {
    "batchloom, `AsyncClient`": "lone/small/batchloom, AsyncClient",
    "batchloom, `Client`": "lone/small/batchloom, Client",
    "batchloom, Triton's blocking client": "lone/small/batchloom, Triton's blocking client",
    "Triton, its blocking client": "lone/small/Triton, blocking client",
    "Triton, its asyncio stream": "lone/small/Triton, aio stream",
    "mosec with batching off, a minimal HTTP client": "lone/small/mosec",
    "mosec with batching on, the same client": "lone/small/mosec, batching",
    "MLServer with batching off": "lone/small/MLServer",
}
_PRESSURE = {
    "Unary calls to an own op, at its peak": f"deadlines/{COSTLY}/peak",
    "The same at three times that rate, with deadlines": f"deadlines/{COSTLY}/overloaded",
    "Small unary TopK calls, at their peak": "deadlines/small/peak",
    "The same at three times that rate, with deadlines (at least)": "deadlines/small/overloaded",
    "A few high-priority calls to an own op": f"priority/{KERNEL_BOUND}/alone",
    "The same, beside a flood of low-priority ones": f"priority/{KERNEL_BOUND}/flooded",
}
_RATE, _P50, _P99 = {"per_second": "Requests a second"}, {"p50_ms": "p50, ms"}, {"p99_ms": "p99, ms"}


def _in_process(results: Results) -> str:
    def cells(key: str) -> list[str]:
        work, numpy = key.split("/")[1], results.rows[key].figures
        ours = max(
            filter(None, (results.figure(f"throughput/{work}/batchloom{how}") for how in ("", ", shared memory"))),
            default=None,
        )
        ratio = number(ours / numpy["per_second"] if ours else None)
        return [work, number(numpy["mean_ms"] * 1000), number(numpy["per_second"]), number(ours), ratio]

    headings = ["Work", "numpy, µs a call", "numpy on one core, a second", "`AsyncClient` on two, a second", "Ratio"]
    return _table(headings, map(cells, targets.rows_under(results, "in-process/")))


def _kernels(results: Results) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        micros, library = row["micros"], targets.fastest_library(row["micros"])
        other = f"{number(micros[library])} ({library})"
        return [row["work"], number(micros[targets.OURS]), other, number(targets.kernel_speed_up(row))]

    headings = ["Work", "batchloom, µs", "The fastest library, µs", "Speed-up"]
    text = _table(headings, (cells(row) for row in results.kernels if row["headline"]))
    if others := sorted((row for row in results.kernels if not row["headline"]), key=targets.kernel_speed_up):
        speed_ups = list(map(targets.kernel_speed_up, others))
        text += (
            f"\n\nOn {len(others)} other dtypes, orders, widths and values of `k`, the target is to be no slower. "
            f"The median speed-up is {number(statistics.median(speed_ups))}, "
            f"and {sum(speed_up < 1 for speed_up in speed_ups)} cases are lost. "
            f"The worst is {others[0]['work']}, at {number(speed_ups[0])}."
        )
    return text


def _about(results: Results) -> str:
    about = results.about
    text = (
        f"From one {about['mode']} run of {sum(results.seconds.values()) / 60:.0f} minutes on {about['date']}, "
        f"at commit `{about['commit']}`: {about['processor']}, {about['cores']} cores, CPython {about['python']}."
    )
    if results.failures:
        reasons = [[key, f"`{why[:200].replace('`', '')}`"] for key, why in results.failures.items()]
        text += f"\n\nThese measurements failed:\n\n{_table(['Measurement', 'Why'], reasons)}"
    return text


def regions(results: Results) -> Iterator[tuple[str, str]]:
    yield "about", _about(results)
    yield "models", _models(results)
    yield "interfaces", _by_work(results, "Requests a second", HEADLINE, _INTERFACES)
    yield "same-function", _by_work(results, "Requests a second", HEADLINE[:2], _SAME_FUNCTION)
    yield "callers", _by_figure(results, "64 callers", _RATE | {"batch_rows": "Mean batch"} | _P99, _CALLERS)
    yield "lone", _by_figure(results, "One caller", _P50 | _P99, _LONE)
    yield "pressure", _by_figure(results, "Load", {"per_second": "Answers a second"} | _P99, _PRESSURE)
    yield "in-process", _in_process(results)
    started = {key.split("/")[-1]: key for key in targets.rows_under(results, "start/")}
    yield "start", _by_figure(results, "Server", {"seconds": "Start, s", "memory_mib": "Idle memory, MiB"}, started)
    yield "kernels", _kernels(results)
    yield "targets", _targets(results)
