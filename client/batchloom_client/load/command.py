"""`batchloom load`."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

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

_DEFAULT_SHAPES = {"top_k": (1, 1000), "segment_max": (256, 64), "batch": (1, 1000)}
_DEFAULT_K, _DEFAULT_SEGMENTS, _DEFAULT_CONCURRENCY = 10, 16, 64
_THRESHOLDS = ("min_throughput", "max_p50_ms", "max_p99_ms", "max_error_rate")
_BATCH_ATTRIBUTES = ("max_batch_size", "batch_timeout_micros")
_REST = ("rest", "rest-json")
_COUNT = click.IntRange(1)

type _Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _flag(name: str, kind: Any, metavar: str | None, meaning: str, **more: Any) -> _Decorator:
    return click.option(name, type=kind, metavar=metavar, help=meaning, show_default="default" in more, **more)


def _mixed(name: str, kind: Any, metavar: str, meaning: str) -> _Decorator:
    return _flag(name, kind, metavar, f"{meaning} Repeat it for a mix.", multiple=True)


def _once(name: str, kind: Any, metavar: str | None, meaning: str, default: str = "") -> _Decorator:
    """A flag that someone might repeat in the hope of a mix, which it cannot make."""

    def only(context: click.Context, parameter: click.Parameter, values: Sequence[str]) -> str:
        if len(set(values)) > 1:
            raise click.BadParameter("it takes one value; for a mix of them, run several commands at once")
        return values[0] if values else default

    return _flag(name, kind, metavar, meaning + f" Default: {default}." * bool(default), multiple=True, callback=only)


def _steps(name: str, kind: Any, metavar: str, meaning: str) -> _Decorator:
    def joined(context: click.Context, parameter: click.Parameter, lists: Sequence[list[float]]) -> list[float]:
        return list(itertools.chain(*lists))

    return _flag(name, kind, metavar, meaning, multiple=True, callback=joined)


@click.command()
@connection_options
@_once("--op", str, "NAME", "top_k, segment_max, batch (Batch and then Unbatch), or an op of your own.", "top_k")
@_mixed("--shape", types.shape, "N,N..N", "Of a request. Default: 1,1000, or 256,64 for segment_max.")
@_mixed("--dtype", click.Choice(list(types.DTYPES_BY_NAME)), "DTYPE", "Of the elements. Default: float32.")
@_mixed("--k", click.IntRange(0, 2**63 - 1), "N", "For top_k (default 10), or an op that ends in it.")
@_mixed("--segments", _COUNT, "N", "Segments a request, for segment_max (default 16) or an op that ends in it.")
@_mixed("--input", types.named_input, "NAME=DTYPE:SHAPE[:BELOW]", "A generated input of your op.")
@_flag("--distinct", click.IntRange(1, 10**6), "N", "Different requests to generate.", default=DISTINCT)
@_flag("--seed", click.IntRange(0), "N", "Of the generated requests.", default=0)
@_mixed("--data", click.Path(dir_okay=False), "FILE", "A request, as .npy or .npz.")
@_flag("--text", types.pair("NAME=FILE"), "NAME=FILE", "A string input of your op, one string a line.", multiple=True)
@_flag("--rows", _COUNT, "N", "Cut each --data or --text file into requests of this many rows.")
@_steps("--concurrency", types.steps(int, 100_000), "N[,N...]", "Closed loop: requests in flight. Default: 64.")
@_steps("--rate", types.steps(float, 10**7), "R[,R...]", "Open loop: Poisson arrivals a second. A list is a sweep.")
@_flag("--duration", types.positive, "SECONDS", "Of each measured run.", default="10")
@_flag("--warm-up", types.number, "SECONDS", "Unmeasured load before each run.", default="1")
@_flag("--max-in-flight", _COUNT, "N", "In an open loop, further arrivals are NOT_SENT.", default=MAX_IN_FLIGHT)
@_flag("--timeout", types.positive, "SECONDS", "Each request's deadline. Default: none.")
@_flag("--retries", click.IntRange(0), "N", "On UNAVAILABLE. Retries turn overload into latency.", default=0)
@_once("--priority", click.Choice(["high", "low"]), None, "Of every request.", "high")
@_once("--batching-queue", str, "NAME", "A queue from the server's config file.")
@_flag("--max-batch-size", _COUNT, "N", "For batch. Default: the server's.")
@_flag("--batch-timeout-micros", click.IntRange(0), "N", "For batch. Default: the server's.")
@click.option("--stream/--unary", default=None, help="Default: a stream for native, and unary calls for v2.")
@click.option("--shared-memory/--no-shared-memory", default=True, help="Use it if the server offers it.")
@_once("--protocol", click.Choice(["native", "v2", *_REST]), None, "v2 is KServe's gRPC, and rest its HTTP.", "native")
@_once("--model", str, "NAME", "v2: the model's name. Default: the op's.")
@_flag("--tensor", types.pair("OURS=THEIRS"), "OURS=THEIRS", "v2: rename an input, an output or k.", multiple=True)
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
            workloads = _workloads(flags)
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
            uvloop.run(_sweep(workloads, flags, reports, json_file))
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

    op, protocol = flags["op"], flags["protocol"]
    generating = ["shape", "dtype", "segments", "input", "distinct", "seed"]
    refuse(flags["rate"], ["concurrency"], "with --rate; a loop is either closed or open")
    refuse(not flags["rate"], ["max_in_flight"], "without --rate")
    refuse(flags["data"], [*generating, "text"], "with --data")
    refuse(flags["text"], generating, "with --text")
    refuse(not flags["data"] and not flags["text"], ["rows"], "without --data or --text")
    refuse(op in ("top_k", "batch"), ["segments"], f"for {op}")
    refuse(op in ("segment_max", "batch"), ["k"], f"for {op}")
    refuse(op == "batch", ["stream", "shared_memory"], "for batch")
    refuse(op != "batch", _BATCH_ATTRIBUTES, "without --op batch")
    refuse(op in BUILT_IN_INPUTS, ["input", "text"], f"for {op}; use --shape and --dtype, or name your op with --op")
    refuse(op not in BUILT_IN_INPUTS, ["shape", "dtype"], "for your own op; use --input NAME=DTYPE:SHAPE")
    refuse(protocol == "native", ["model", "tensor", "k_as", "batch_axis"], "without --protocol v2 or rest")
    refuse(protocol != "native", ["retries", "shared_memory"], f"with --protocol {protocol}")
    refuse(protocol in _REST, ["stream"], f"with --protocol {protocol}")
    if op == "batch" and protocol != "native":
        raise click.UsageError("only --protocol native has Batch and Unbatch")
    if protocol in _REST and click.get_current_context().get_parameter_source("target") is ParameterSource.DEFAULT:
        raise click.UsageError(f"--protocol {protocol} needs --target, with the address of the server's --rest-listen")


def _workloads(flags: dict[str, Any]) -> list[Workload]:
    """One for each combination of the values that were given."""
    op, ks = flags["op"], flags["k"] or [_DEFAULT_K if flags["op"] == "top_k" else None]
    if flags["data"]:
        pools = [Workload.read(op, flags["data"], k=ks[0], rows=flags["rows"])]
    elif flags["text"]:
        rows = flags["rows"] or 1
        pools = [Workload.read_text(op, paths, k=ks[0], rows=rows) for paths in _side_by_side("--text", flags["text"])]
    else:
        drawing = {"k": ks[0], "distinct": flags["distinct"], "seed": flags["seed"]}
        pools = [Workload.generate(op, inputs, segments=count, **drawing) for inputs, count in _generated(flags)]
    return [Workload(op, pool.requests, k) for pool in pools for k in ks]


def _side_by_side[T](flag: str, named: Sequence[tuple[str, T]]) -> list[dict[str, T]]:
    """The first value of each name, then the second, and so on. A name with one value has it every time."""
    values = {name: [value for own, value in named if own == name] for name, _ in named}
    count = max(map(len, values.values()))
    if any(len(own) not in (1, count) for own in values.values()):
        raise click.UsageError(f"for a mix, give each name to {flag} either once or {count} times")
    return [{name: own[number % len(own)] for name, own in values.items()} for number in range(count)]


def _generated(flags: dict[str, Any]) -> Iterator[tuple[dict[str, Generated], int | None]]:
    """The inputs, and the number of segments."""
    if (op := flags["op"]) not in BUILT_IN_INPUTS:
        if not flags["input"]:
            raise click.UsageError(f"{op!r} is not built in, so it needs --input NAME=DTYPE:SHAPE, --text or --data")
        yield from itertools.product(_side_by_side("--input", flags["input"]), flags["segments"] or [None])
        return
    for shape, dtype in itertools.product(flags["shape"] or [_DEFAULT_SHAPES[op]], flags["dtype"] or ["float32"]):
        if not shape:
            raise click.UsageError(f"{op} cannot take a scalar")
        least_rows = shape[0].start if isinstance(shape[0], range) else shape[0]
        for count in flags["segments"] or [min(_DEFAULT_SEGMENTS, least_rows) if op == "segment_max" else None]:
            yield {BUILT_IN_INPUTS[op][0]: Generated(shape, types.DTYPES_BY_NAME[dtype])}, count


def _driver(flags: dict[str, Any]) -> Driver:
    options = {name: flags[name] for name in ("target", "tls", "timeout", "priority", "batching_queue")}
    if flags["protocol"] == "native":
        options |= {name: flags[name] for name in ("shared_memory", "retries")}
        attributes = {name: flags[name] for name in _BATCH_ATTRIBUTES if flags[name] is not None}
        return NativeDriver(**options, stream=flags["stream"] is not False, batch_attributes=attributes)
    options |= {name: flags[name] for name in ("model", "k_as", "batch_axis")} | {"names": dict(flags["tensor"])}
    if flags["protocol"] in _REST:
        from batchloom_client.load.rest import RestDriver

        return RestDriver(**options, binary=flags["protocol"] == "rest")
    from batchloom_client.load.v2 import V2Driver, V2StreamDriver

    return (V2StreamDriver if flags["stream"] else V2Driver)(**options)


async def _sweep(
    workloads: list[Workload], flags: dict[str, Any], reports: list[Report], json_file: IO[bytes] | None
) -> None:
    """Adds to `reports` as it goes, so that the steps before a failure are kept."""
    from batchloom_client.load import terminal

    console = terminal.plain_console(stderr="-" in (flags["json"], flags["html"]))
    settings = {name: flags[name] for name in ("duration", "warm_up", "max_in_flight", "check")}
    pace = "rate" if flags["rate"] else "concurrency"
    gc.freeze()  # A full collection of the imports' objects would show as a slow request.
    async with _driver(flags) as driver:
        for step in flags[pace] or [_DEFAULT_CONCURRENCY]:
            with terminal.live_progress(flags["duration"]) as draw:
                reports.append(await run_load(driver, workloads, **{pace: step}, **settings, on_progress=draw))
            terminal.print_report(console, reports[-1])
            if json_file:
                json_file.write(msgspec.json.encode(reports[-1]) + b"\n")
                json_file.flush()
