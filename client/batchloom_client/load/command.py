"""`batchloom load`."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from typing import IO, Any, TypeVar

import click
import msgspec
import uvloop
from click.core import ParameterSource

from batchloom_client.load import flag_types as types
from batchloom_client.load.drivers import Driver, NativeDriver
from batchloom_client.load.report import Report
from batchloom_client.load.runner import MAX_IN_FLIGHT, run_load
from batchloom_client.load.workload import BUILT_IN_INPUTS, DISTINCT, Generated, Workload
from batchloom_client.options import connection_options
from batchloom_proto.errors import BatchloomError
from batchloom_proto.tuning import tune

_DEFAULT_SHAPES = {"top_k": (1, 1000), "segment_max": (256, 64)}
_DEFAULT_K, _DEFAULT_SEGMENTS, _DEFAULT_CONCURRENCY = 10, 16, 64
_THRESHOLDS = ("min_throughput", "max_p50_ms", "max_p99_ms", "max_error_rate")
_COUNT = click.IntRange(1)
F = TypeVar("F", bound=Callable[..., None])


def _flag(name: str, kind: Any, metavar: str | None, meaning: str, **more: Any) -> Callable[[F], F]:
    return click.option(name, type=kind, metavar=metavar, help=meaning, show_default="default" in more, **more)


@click.command()
@connection_options
@_flag("--op", str, "NAME", "top_k, segment_max, or an op that the server loaded with --op.", default="top_k")
@_flag("--shape", types.shape, "N,N...", "Of a request. Default: 1,1000 for top_k and 256,64 for segment_max.")
@_flag("--dtype", click.Choice(list(types.DTYPES_BY_NAME)), "DTYPE", "Of the elements.", default="float32")
@_flag("--k", click.IntRange(0, 2**63 - 1), "N", "For top_k (default 10), or an op that ends in it.")
@_flag("--segments", _COUNT, "N", "Segments a request, for segment_max (default 16) or an op that ends in it.")
@_flag("--input", types.named_input, "NAME=DTYPE:SHAPE[:BELOW]", "An input of your op. Repeatable.", multiple=True)
@_flag("--distinct", click.IntRange(1, 10**6), "N", "Different requests to generate.", default=DISTINCT)
@_flag("--seed", click.IntRange(0), "N", "Of the generated requests.", default=0)
@_flag("--data", click.Path(dir_okay=False), "FILE", "A request, as .npy or .npz. Repeatable.", multiple=True)
@_flag("--rows", _COUNT, "N", "Cut each --data file into requests of this many rows.")
@_flag("--concurrency", types.steps(int, 100_000), "N[,N...]", "Closed loop: requests in flight. Default: 64.")
@_flag("--rate", types.steps(float, 10**7), "R[,R...]", "Open loop: Poisson arrivals a second. A list is a sweep.")
@_flag("--duration", types.positive, "SECONDS", "Of each measured run.", default="10")
@_flag("--warm-up", types.number, "SECONDS", "Unmeasured load before each run.", default="1")
@_flag("--max-in-flight", _COUNT, "N", "In an open loop, further arrivals are NOT_SENT.", default=MAX_IN_FLIGHT)
@_flag("--timeout", types.positive, "SECONDS", "Each request's deadline. Default: none.")
@_flag("--retries", click.IntRange(0), "N", "On UNAVAILABLE. Retries turn overload into latency.", default=0)
@_flag("--priority", click.Choice(["high", "low"]), None, "Of every request.", default="high")
@_flag("--batching-queue", str, "NAME", "A queue from the server's config file.")
@click.option("--stream/--unary", default=None, help="Default: a stream for native, and unary calls for v2.")
@click.option("--shared-memory/--no-shared-memory", default=True, help="Use it if the server offers it.")
@_flag("--protocol", click.Choice(["native", "v2"]), None, "v2 drives any KServe v2 gRPC server.", default="native")
@_flag("--model", str, "NAME", "v2: the model's name. Default: the op's.")
@_flag("--tensor", types.renaming, "OURS=THEIRS", "v2: rename an input, an output or k. Repeatable.", multiple=True)
@_flag("--k-as", click.Choice(["parameter", "tensor", "none"]), None, "v2: how k is sent.", default="parameter")
@click.option("--batch-axis", is_flag=True, help="v2: give every tensor a leading axis of 1.")
@click.option("--check/--no-check", default=True, help="Check a sample of the answers.")
@_flag("--json", str, "[FILE]", "Write a line of JSON a run, by default to stdout.", is_flag=False, flag_value="-")
@_flag("--html", str, "FILE", "Write a self-contained report.")
@_flag("--min-throughput", types.number, "R", "Exit 1 below this many replies a second.")
@_flag("--max-p50-ms", types.number, "MS", "Exit 1 above this median latency.")
@_flag("--max-p99-ms", types.number, "MS", "Exit 1 above this 99th percentile.")
@_flag("--max-error-rate", types.share, "SHARE", "Exit 1 above this share of failed requests, from 0 to 1.")
def load(**flags: Any) -> None:
    """Put load on a server, and report its throughput, latency and batching.

    Exits 1 if a threshold is missed, an answer is wrong, or nothing is answered.
    """
    _refuse_unused(flags)
    with contextlib.ExitStack() as files:
        try:
            workload = _workload(flags)
            # Opened first, so that a bad path does not cost the run.
            json_file, html_file = (
                files.enter_context(click.open_file(flags[name], "wb")) if flags[name] else None
                for name in ("json", "html")
            )
        except BatchloomError as error:
            raise click.UsageError(error.message) from None
        except OSError as error:
            raise click.UsageError(f"cannot write {error.filename}: {error.strerror}") from None
        reports: list[Report] = []
        tune()
        try:
            uvloop.run(_sweep(workload, flags, reports, json_file))
        except BatchloomError as error:
            raise click.ClickException(f"{flags['target']}: {error}") from None
        finally:
            if html_file and reports:
                from batchloom_client.load.page import html_report

                html_file.write(html_report(reports).encode(errors="replace"))
    thresholds = {name: flags[name] for name in _THRESHOLDS}
    if failures := [f"at {report.load}, {why}" for report in reports for why in report.failures(**thresholds)]:
        raise click.ClickException("\n".join(failures))


def _refuse_unused(flags: dict[str, Any]) -> None:
    """A flag that had no effect would let someone believe in a test that they did not run."""

    def refuse(applies: object, names: Sequence[str], where: str) -> None:
        for name in names if applies else ():
            if click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE:
                raise click.UsageError(f"--{name.replace('_', '-')} has no meaning {where}")

    op = flags["op"]
    refuse(flags["rate"], ["concurrency"], "with --rate; a loop is either closed or open")
    refuse(not flags["rate"], ["max_in_flight"], "without --rate")
    refuse(flags["data"], ["shape", "dtype", "segments", "input", "distinct", "seed"], "with --data")
    refuse(not flags["data"], ["rows"], "without --data")
    refuse(op == "top_k", ["segments"], "for top_k")
    refuse(op == "segment_max", ["k"], "for segment_max")
    refuse(op in BUILT_IN_INPUTS, ["input"], f"for {op}; use --shape and --dtype")
    refuse(op not in BUILT_IN_INPUTS, ["shape", "dtype"], "for your own op; use --input NAME=DTYPE:SHAPE")
    refuse(flags["protocol"] == "native", ["model", "tensor", "k_as", "batch_axis"], "without --protocol v2")
    refuse(flags["protocol"] == "v2", ["retries", "shared_memory"], "with --protocol v2")


def _workload(flags: dict[str, Any]) -> Workload:
    op, k, segments = flags["op"], flags["k"], flags["segments"]
    if op == "top_k" and k is None:
        k = _DEFAULT_K
    if flags["data"]:
        return Workload.read(op, flags["data"], k=k, rows=flags["rows"])
    if op in BUILT_IN_INPUTS:
        shape = flags["shape"] or _DEFAULT_SHAPES[op]
        inputs = {BUILT_IN_INPUTS[op][0]: Generated(shape, types.DTYPES_BY_NAME[flags["dtype"]])}
        if op == "segment_max" and segments is None:
            segments = min(_DEFAULT_SEGMENTS, shape[0])
    elif not (inputs := dict(flags["input"])):
        raise click.UsageError(f"{op!r} is not top_k or segment_max, so it needs --input NAME=DTYPE:SHAPE or --data")
    return Workload.generate(op, inputs, k=k, segments=segments, distinct=flags["distinct"], seed=flags["seed"])


def _driver(flags: dict[str, Any]) -> Driver:
    shared = {name: flags[name] for name in ("target", "tls", "timeout", "priority")}
    shared["batching_queue"] = flags["batching_queue"] or ""
    if flags["protocol"] == "native":
        stream = flags["stream"] is not False
        return NativeDriver(**shared, stream=stream, shared_memory=flags["shared_memory"], retries=flags["retries"])
    from batchloom_client.load.v2 import V2Driver, V2StreamDriver

    kind = V2StreamDriver if flags["stream"] else V2Driver
    return kind(**shared, names=dict(flags["tensor"]), **{n: flags[n] for n in ("model", "k_as", "batch_axis")})


async def _sweep(workload: Workload, flags: dict[str, Any], reports: list[Report], json_file: IO[bytes] | None) -> None:
    """Adds to `reports` as it goes, so that the steps before a failure are kept."""
    from batchloom_client.load import terminal

    console = terminal.plain_console(stderr="-" in (flags["json"], flags["html"]))
    settings = {name: flags[name] for name in ("duration", "warm_up", "max_in_flight", "check")}
    pace = "rate" if flags["rate"] else "concurrency"
    gc.freeze()  # A full collection of the imports' objects would show as a slow request.
    async with _driver(flags) as driver:
        for step in flags[pace] or [_DEFAULT_CONCURRENCY]:
            with terminal.live_progress(flags["duration"]) as draw:
                reports.append(await run_load(driver, workload, **{pace: step}, **settings, on_progress=draw))
            terminal.print_report(console, reports[-1])
            if json_file:
                json_file.write(msgspec.json.encode(reports[-1]) + b"\n")
                json_file.flush()
