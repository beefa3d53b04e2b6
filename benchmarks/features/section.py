"""Each feature of an own op through each interface, at three sizes. It is for finding gaps, and has no targets."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import own_drivers
import routes
from bench import Bench, Entry
from launchers import Batchloom
from routes import MakeDriver, by_address

from batchloom_client import reference
from batchloom_client.load import NativeDriver, Workload
from batchloom_client.load.v2 import V2Driver
from batchloom_client.load.workload import Inputs, Outputs
from features import drivers, functions

_SERVER = Batchloom(f"--config {Path(__file__).with_name('batchloom.toml')}", rest=True)
_SIZES = {"small": (1, 64), "large": (50, 16), "ten times large": (500, 4)}
"""The rows of a request, each of about 200 numbers or bytes, and the requests in flight."""
_WIDTH, _DISTINCT, _K = 200, 32, 3
_INTERFACES: dict[str, MakeDriver] = {
    "AsyncClient": by_address(NativeDriver),
    "Call": by_address(drivers.Call),
    "Call, lists": by_address(drivers.CallWithLists),
    "ModelInfer": by_address(V2Driver),
    "ModelInfer, lists": by_address(drivers.ModelInferWithLists),
    "Predict": by_address(own_drivers.Predict),
    "Predict, lists": by_address(drivers.PredictWithLists),
    "REST, binary": routes.rest(binary=True),
    "REST, JSON": routes.rest(binary=False),
    "REST, predict": lambda server, work: drivers.RestPredict(server.http_address),
}
_RAGGED_INTERFACES: dict[str, MakeDriver] = {
    "AsyncClient": by_address(drivers.RaggedClient),
    "REST, predict": lambda server, work: drivers.RaggedRestPredict(server.http_address),
}


class _Known(Workload):
    """Checked against the function itself."""

    def __init__(self, op: str, requests: list[Inputs], function: Callable[..., Outputs], k: int | None = None) -> None:
        super().__init__(op, requests, k)
        self._function = function

    def expected(self, position: int) -> Outputs:
        return self._function(**self.requests[position])


def _best_rows(x: functions.Array) -> Outputs:
    return dict(zip(("values", "indices"), reference.top_k(x[:, 0], min(_K, len(x)))))


def _workloads(rows: int) -> dict[str, Workload]:
    rng = np.random.default_rng(0)

    def lengths(count: int) -> functions.Array:
        return rng.integers(10, 2 * _WIDTH, count)

    def numbers(width: int = _WIDTH) -> functions.Array:
        return rng.standard_normal((rows, width), np.float32)

    def ragged() -> functions.Array:
        own = lengths(rows)
        return np.where(np.arange(own.max()) < own[:, None], numbers(own.max()), np.float32(0))

    def drawn(draw: Callable[[], Inputs]) -> list[Inputs]:
        return [draw() for _ in range(_DISTINCT)]

    plain = drawn(lambda: {"x": numbers()})
    texts = drawn(lambda: {"text": np.array([b"a" * length for length in lengths(rows)], object)})
    scalars = drawn(lambda: {"x": numbers(), "factor": np.array(rng.random(), np.float32)})
    return {
        "a thread": _Known("thread", plain, functions.doubled),
        "a process": _Known("process", plain, functions.doubled),
        "a scalar": _Known("scalar", scalars, functions.scaled),
        "strings": _Known("strings", texts, functions.lengths),
        "strings in a process": _Known("strings_in_a_process", texts, functions.lengths),
        "pad and unpad": _Known("padded", drawn(lambda: {"x": numbers(lengths(1)[0])}), functions.doubled),
        "ragged rows": _Known("padded", drawn(lambda: {"x": ragged()}), functions.doubled),
        "TopK over rows": _Known("best_rows", plain, _best_rows, _K),
    }


async def features(bench: Bench) -> None:
    for size, (rows, in_flight) in _SIZES.items():
        for feature, load in _workloads(rows).items():
            for name, make in (_RAGGED_INTERFACES if feature == "ragged rows" else _INTERFACES).items():
                with bench.attempt(key := f"features/{feature}, {size}/{name}"):
                    entry = Entry(_SERVER, routes.driven(name, make, in_flight=in_flight, instead=[load]))
                    sample = await bench.measure(entry, "small", 0.3)
                    sample["server_micros"] = sample["server_cpu"] / sample["per_second"] * 1e6
                    bench.record(key, f"{in_flight} in flight", [sample])
