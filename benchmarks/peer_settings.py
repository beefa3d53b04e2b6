"""Each peer's best settings for a workload: those with which h2load gets the most. They are found once in a run."""

import dataclasses

import h2load
from bench import Bench, Entry
from launchers import MLServer, Mosec, Peer, Triton

# (max_batch_size, delay_micros, instances). With half of the requests in a batch, one fills while the other runs.
_TRITON = ((64, 2000, 1), (64, 0, 1), (32, 2000, 1), (64, 0, 2), (8, 0, 1))
_MOSEC = ((32, 1000, 2), (64, 1000, 1), (8, 1000, 1))


def _candidates[P: Peer](kind: type[P], work: str) -> list[P]:
    if kind is MLServer:  # With 64 large requests in a batch, it answers none within a round.
        return [kind(work, 1, tuned=True), kind(work, 8 if work == "large" else 64, 2000, tuned=True)]
    return [*(kind(work, *each, tuned=True) for each in (_TRITON if kind is Triton else _MOSEC)), kind(work)]


def from_h2load(peer: Peer) -> Entry:
    return Entry(peer, h2load.BARE_HTTP if isinstance(peer, Mosec) else h2load.MODEL_INFER)


async def fastest[P: Peer](bench: Bench, kind: type[P], work: str) -> P:
    found, key = bench.results.peer_settings, f"{kind.name}/{work}"
    if key not in found:
        candidates = _candidates(kind, work)
        best = None if bench.quick else await bench.best(work, map(from_h2load, candidates))
        found[key] = dataclasses.asdict(best.launcher if best else candidates[0])
    return kind(**found[key])


def and_without_delay(triton: Triton) -> list[Triton]:
    """A slower client cannot fill batches as h2load's ModelInfer does, so each is also tried with no delay."""
    return list(dict.fromkeys([triton, dataclasses.replace(triton, delay_micros=0, max_batch_size=64)]))
