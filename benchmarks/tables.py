"""A run's results as Markdown, one piece for each marked region of docs/performance.md."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence

import targets
from results import Results, Row
from targets import MET, Target

_COLUMNS = {
    "per_second": "Requests/s",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "late_p99_ms": "Sent late, p99 ms",
    "batch_rows": "Mean batch, rows",
    "server_cpu": "Server CPU",
    "load_cpu": "Load CPU",
    "kernel_share": "Time in kernels",
    "flood_sent": "Flood sent/s",
    "flood_answered": "Flood answered/s",
    "least_micros": "Least late, µs",
    "median_micros": "Median, µs",
    "most_micros": "Most, µs",
    "seconds": "Start, s",
    "memory_mib": "Idle memory, MiB",
}
_SHARES = ("server_cpu", "load_cpu", "kernel_share")
_RATE = ("per_second", "p99_ms", "server_cpu", "load_cpu")
_SECTIONS = {
    "throughput": ("Server", _RATE),
    "lone": ("Server", ("p50_ms", "p99_ms")),
    "open-loop": ("Server", ("per_second", "p50_ms", "p99_ms", "late_p99_ms", "batch_rows", "server_cpu", "load_cpu")),
    "timer": ("Timeout, µs", ("least_micros", "median_micros", "most_micros")),
    "protocols": ("Call", _RATE),
    "transports": ("Server", _RATE[:3]),
    "streams": ("Server", ("per_second", "server_cpu", "load_cpu")),
    "metrics": ("Metrics", _RATE),
    "batch-op": ("Server", _RATE),
    "workers": ("Workers", (*_RATE[:3], "kernel_share")),
    "overload": ("Load", (*_RATE, "kernel_share")),
    "priority": ("High priority", ("p50_ms", "p99_ms", "flood_sent", "flood_answered")),
    "start": ("Server", ("seconds", "memory_mib")),
}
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


def _verdict(verdict: str) -> str:
    return verdict if verdict == MET else f"**{verdict}**"


def _targets(listed: Iterable[Target]) -> str:
    def cells(target: Target) -> list[str]:
        ours, theirs = (number(x) + target.unit * (x is not None) for x in (target.ours, target.theirs))
        goal = f"{'≥' if target.is_rate else '≤'} {target.goal:g}"
        return [target.work, target.against, ours, theirs, number(target.ratio), goal, _verdict(target.verdict)]

    return _table(["Work", "Against", "batchloom", "The other", "Ratio", "Target", "Result"], map(cells, listed))


def _cell(row: Row, name: str) -> str:
    value = row.figures.get(name)
    if name in _SHARES and value is not None:
        return f"{value:.0%}"
    if name == "per_second" and value and row.rounds:
        rates = [sample[name] for sample in row.rounds]
        return f"{number(value)} ±{(max(rates) - min(rates)) / 2 / value:.0%}"
    return number(value)


def _section(results: Results, section: str) -> str:
    subject, figures = _SECTIONS[section]
    keys = targets.rows_under(results, f"{section}/")
    statuses = sorted({name for key in keys for name in results.rows[key].figures if name.endswith(" a second")})
    names = [*figures, *statuses]
    rows = [[*key.split("/")[1:], *(_cell(results.rows[key], n) for n in names), results.rows[key].how] for key in keys]
    return _table(["Work", subject, *(_COLUMNS.get(name, name) for name in names), "How"], rows)


def _in_process(results: Results) -> str:
    def cells(key: str) -> list[str]:
        work, numpy = key.split("/")[1], results.rows[key].figures
        ours = targets.best(results, f"throughput/{work}/batchloom")
        ratio = number(ours / numpy["per_second"] if ours else None)
        return [work, number(numpy["mean_ms"] * 1000), number(numpy["per_second"]), number(ours), ratio]

    headings = ["Work", "numpy, µs a call", "numpy on one core, calls/s", "batchloom on two, requests/s", "Ratio"]
    return _table(headings, map(cells, targets.rows_under(results, "in-process/")))


def _kernels(results: Results) -> str:
    rows = [row for row in results.kernels if row["headline"]]
    names = list(dict.fromkeys([targets.OURS, *(name for row in rows for name in row["micros"])]))
    names.sort(key=lambda name: name == targets.ONE_READ)
    cells = [
        [
            row["work"],
            *(number(row["micros"].get(name)) for name in names),
            number(targets.kernel_speed_up(row)),
            _verdict(targets.kernel_verdict(row)),
        ]
        for row in rows
    ]
    return _table(["Work, in µs", *names, "Speed-up", "Result"], cells)


def _other_kernels(results: Results) -> str:
    if not (rows := sorted((row for row in results.kernels if not row["headline"]), key=targets.kernel_speed_up)):
        return NOT_RUN
    lost = [row for row in rows if targets.kernel_verdict(row) != MET]
    speed_ups = list(map(targets.kernel_speed_up, rows))
    cells = []
    for row, speed_up in list(zip(rows, speed_ups))[: max(len(lost), 5)]:
        micros, library = row["micros"], targets.fastest_library(row["micros"])
        figures = [number(micros[targets.OURS]), f"{number(micros[library])} ({library})", number(speed_up)]
        cells.append([row["work"], *figures, _verdict(targets.kernel_verdict(row))])
    summary = (
        f"Of {len(rows)} other cases, {len(rows) - len(lost)} met the target and {len(lost)} were lost. "
        f"The median speed-up is {number(statistics.median(speed_ups))}. These are the worst:"
    )
    return f"{summary}\n\n{_table(['Work, in µs', targets.OURS, 'Fastest library', 'Speed-up', 'Result'], cells)}"


def _models(results: Results) -> str:
    rows = [[r["model"], r["server"], number(r["requests_per_second"]), number(r["p99_ms"])] for r in results.models]
    return _table(["Model", "Server", "Requests/s", "p99 ms"], rows)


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
    yield "peer-targets", _targets(targets.against_peers(results))
    yield "own-targets", _targets(targets.against_ourselves(results))
    for section in _SECTIONS:
        yield section, _section(results, section)
    yield "in-process", _in_process(results)
    yield "kernels", _kernels(results)
    yield "other-kernels", _other_kernels(results)
    yield "models", _models(results)
