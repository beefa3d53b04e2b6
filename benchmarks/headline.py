"""The comparisons that the README's table and the picture show. They are chosen here, not by how they turn out."""

from collections.abc import Iterator
from typing import NamedTuple

import targets
from results import Results

OURS, UNBATCHED = "batchloom", "batching off"
PEERS = ("Triton", "mosec", "Infinity")


class Comparison(NamedTuple):
    work: str
    client: str
    rates: dict[str, float]
    """By server."""
    is_model: bool = False
    is_drawn: bool = True

    def best_peer(self) -> str | None:
        return max((name for name in self.rates if name in PEERS), key=self.rates.__getitem__, default=None)


def _models(results: Results) -> Iterator[Comparison]:
    found: dict[str, Comparison] = {}
    for row in results.models.get("rows", ()):
        if row.get("headline") and row["server"] in (OURS, UNBATCHED, *PEERS) and row["per_second"]:
            work = f"{row['model']}, {row['load']}"
            comparison = found.setdefault(work, Comparison(work, "our Python client", {}, is_model=True))
            comparison.rates[row["server"]] = row["per_second"]
    yield from found.values()


def comparisons(results: Results) -> Iterator[Comparison]:
    def of(work: str, client: str, *rates: float | None, is_drawn: bool = True) -> Comparison:
        named = {name: rate for name, rate in zip((OURS, "Triton", "mosec"), rates) if rate}
        return Comparison(work, client, named, is_drawn=is_drawn)

    def best_peers(work: str) -> list[float | None]:
        return [targets.best(results, f"throughput/{work}/{peer}") for peer in ("Triton", "mosec")]

    figure = results.figure
    small, large = "TopK of 1,000 floats", "TopK of 50,257 floats"
    yield from _models(results)
    for name, work in {small: "small", large: "large"}.items():
        rates = [figure(f"unary/{work}/{server}") for server in ("ModelInfer", "Triton", "mosec")]
        yield of(name, "a compiled gRPC client", *rates, is_drawn=work == "small")
    rest = [figure(f"rest/small/{name}") for name in ("batchloom, binary", "Triton, binary", "mosec")]
    yield of(small, "a compiled HTTP client", *rest)
    for client, ours in {"a compiled gRPC client": "unary", "our Python client": "AsyncClient"}.items():
        same = [figure(f"same-function/small/{name}") for name in (f"batchloom, {ours}", "Triton", "mosec")]
        yield of("The same numpy function", client, *same, is_drawn=ours == "unary")
    yield of(small, "our Python client", figure("throughput/small/batchloom"), *best_peers("small"))
    shared = figure("throughput/large/batchloom, shared memory")
    yield of(large, "our Python client, with shared memory", shared, *best_peers("large"), is_drawn=False)
