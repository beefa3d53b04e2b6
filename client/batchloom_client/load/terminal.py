"""Live progress and the summary, for a person at a terminal."""

import contextlib
from collections.abc import Callable, Iterator

import msgspec
from rich import progress
from rich.console import Console
from rich.table import Table

from batchloom_client.load.report import Report, Spread
from batchloom_client.load.runner import Progress

_REDRAW_SECONDS = 0.5  # Drawing holds up the generator, so it is done seldom.
GENERATOR_WARNING = (
    "The generator was the limit, so the server may do better. Give it a core of its own, or run several."
)


def plain_console(*, stderr: bool = False) -> Console:
    """Op names and servers' messages are printed as they are, never read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


@contextlib.contextmanager
def live_progress(duration: float) -> Iterator[Callable[[Progress], None] | None]:
    console = plain_console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    columns = (progress.BarColumn(), progress.TextColumn("{task.description}"))
    with progress.Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("warming up", total=duration)
        last = Progress(0, 0, 0)

        def draw(current: Progress) -> None:
            nonlocal last
            if (elapsed := current.seconds - last.seconds) >= _REDRAW_SECONDS:
                pace = (current.ok - last.ok) / elapsed
                text = f"{current.seconds:.0f}/{duration:g} s  {pace:,.0f} a second  {current.errors:,} errors"
                bar.update(task, completed=current.seconds, description=text, refresh=True)
                last = current

        bar.refresh()
        yield draw


def _spreads(report: Report) -> Iterator[tuple[str, Spread | None]]:
    yield "latency, ms", report.latency_ms
    for number, kind in enumerate(report.kinds, 1):
        yield f"  of kind {number}, ms", kind.latency_ms
    yield "  sent late, ms", report.generator.late_ms
    if report.batches:
        yield "  in the queue, ms", report.batches.queue_ms
        yield "batch compute, ms", report.batches.compute_ms
        yield "batch size, rows", report.batches.rows


def print_report(console: Console, report: Report) -> None:
    def line(text: str, style: str = "") -> None:
        console.print(text, style=style, soft_wrap=True)

    line(f"{report.workload} on {report.server}, {report.load} for {report.seconds:g} s", "bold")
    line(f"Interface: {report.interface}")
    line(f"{report.throughput:,.0f} requests a second; {report.ok:,} OK, {sum(report.errors.values()):,} errors")
    for status, count in report.errors.items():
        line(f"  {count:,} {status}, such as {report.error_examples[status]!r}", "red")
    for number, kind in enumerate(report.kinds, 1):
        line(f"  kind {number}: {kind.workload}, {kind.ok:,} OK")
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 2))
    table.add_column(no_wrap=True)
    for heading in ("mean", "p50", "p90", "p99", "p99.9", "max"):
        table.add_column(heading, justify="right")
    for name, spread in _spreads(report):
        if spread is not None:
            digits = 3 if name.endswith("ms") and spread.max < 100 else 1
            table.add_row(name, *(f"{value:,.{digits}f}" for value in msgspec.structs.astuple(spread)))
    if table.rows:
        console.print(table)
    if batches := report.batches:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in batches.reasons.items())
        line(f"{batches.count:,} batches ({reasons}); {batches.padding:.1%} of their rows were padding")
    line(f"{report.checked:,} answers checked, {report.wrong:,} wrong", "red" if report.wrong else "")
    line(f"The generator was {report.generator.busy:.0%} busy.")
    if report.generator.was_the_limit:
        line(GENERATOR_WARNING, "yellow")
    console.print()
