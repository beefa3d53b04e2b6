"""64 callers in a process of their own, written as a user would write them. Prints "ready", then a sample as JSON.

It uses only what the released version also has, so that the same code measures both. Under `python -m gevent.monkey`,
its threads are greenlets.
"""

import argparse
import asyncio
import contextlib
import functools
import gc
import itertools
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import own_ops
import uvloop
from works import IN_FLIGHT, workloads

from batchloom_client import AsyncClient, Client
from batchloom_client.load import Workload, checking
from batchloom_client.load.workload import Inputs, Outputs
from batchloom_proto import tensors
from batchloom_proto.tuning import tune
from batchloom_proto.v1 import batchloom_pb2, batchloom_pb2_grpc

WARM_UP_SECONDS = 0.2
_CHECKED = 24
_KEPT_EVERY = 37


async def _round_trip(client: AsyncClient, x: tensors.Array) -> tensors.Array:
    batch = await client.batch([x], shared_name="step", max_batch_size=16, batch_timeout_micros=5000)
    return await client.unbatch(batch.batched_tensors[0], batch.batch_index, batch.id, shared_name="step")


def _our_call(client: Any, load: Workload, request: Inputs) -> Callable[[], Any]:
    if load.op == "top_k":
        return functools.partial(client.top_k, request["input"], load.k)
    if load.op == "segment_max":
        return functools.partial(client.segment_max, request["data"], request["segment_ids"])
    if load.op == "batch":
        return functools.partial(_round_trip, client, request["input"])
    return functools.partial(client.call, load.op, request)


def _stock_call(stub: Any, load: Workload, request: Inputs) -> Callable[[], Any]:
    x = request["input"]

    def call() -> Any:
        tensor = batchloom_pb2.Tensor(dtype=batchloom_pb2.FLOAT32, shape=x.shape, content=x.tobytes())
        return stub.TopK(batchloom_pb2.TopKRequest(input=tensor, k=load.k))

    return call


def _fault(load: Workload, position: int, reply: Any) -> str | None:
    request = load.requests[position]
    if load.op == "batch":
        return None if np.array_equal(reply, request["input"]) else "Unbatch returned other rows than Batch was given"
    wanted: Outputs = load.expected(position) or own_ops.features(request["x"])
    got = getattr(reply, "outputs", None) or {name: getattr(reply, name) for name in wanted}
    if isinstance(reply, batchloom_pb2.TopKResponse):
        got = {name: tensors.decode(getattr(reply, name), name) for name in wanted}
    return checking.fault(load, request, got, wanted, True)


class Round:
    def __init__(self, work: str, seconds: float, is_stock: bool) -> None:
        self._cases = [(load, position) for load in workloads(work) for position in range(len(load.requests))]
        self._seconds, self._is_stock = seconds, is_stock
        self._latencies: list[float] = []
        self._kept: list[tuple[int, Any]] = []
        self._batch_ids: set[int] = set()

    def calls(self, client: Any) -> Iterator[tuple[int, Callable[[], Any]]]:
        make = _stock_call if self._is_stock else _our_call
        return itertools.cycle(enumerate([make(client, load, load.requests[at]) for load, at in self._cases]))

    def begin(self) -> None:
        gc.freeze()
        print("ready", flush=True)
        self._start = time.perf_counter() + WARM_UP_SECONDS
        self._end = self._start + self._seconds

    def record(self, number: int, began: float, reply: Any) -> bool:
        """Whether the round goes on."""
        if self._start <= (ended := time.perf_counter()) < self._end:
            if not len(self._latencies) % _KEPT_EVERY:
                self._kept.append((number, reply))
            self._latencies.append(ended - began)
            if self._is_stock:
                self._batch_ids.add(reply.receipts[0].batch_id)
        return ended < self._end

    def sample(self) -> dict[str, float]:
        if not self._kept:
            raise SystemExit("nothing was answered")
        for number, reply in self._kept[:: len(self._kept) // _CHECKED + 1]:
            if fault := _fault(*self._cases[number], reply):
                raise SystemExit(fault)
        p50, p99 = np.percentile(self._latencies, [50, 99]) * 1000
        sample = {"per_second": len(self._latencies) / self._seconds, "p50_ms": p50, "p99_ms": p99}
        return sample | ({"batch_rows": len(self._latencies) / len(self._batch_ids)} if self._is_stock else {})


async def in_tasks(round: Round, client: Any) -> None:
    calls, record, now = round.calls(client), round.record, time.perf_counter

    async def caller() -> None:
        for number, call in calls:
            if not record(number, now(), await call()):
                return

    await next(calls)[1]()
    round.begin()
    await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))


def in_threads(round: Round, client: Any) -> None:
    calls = round.calls(client)

    def caller(_: int) -> None:
        for number, call in calls:
            if not round.record(number, time.perf_counter(), call()):
                return

    next(calls)[1]()
    round.begin()
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        list(pool.map(caller, range(IN_FLIGHT)))


def _stub(channel: Any) -> Any:
    return batchloom_pb2_grpc.BatchloomStub(channel)  # type: ignore[no-untyped-call]


async def _tasks(round: Round, address: str, is_stock: bool) -> None:
    opened: Any = grpc.aio.insecure_channel(address) if is_stock else AsyncClient(address, retries=0)
    async with opened:
        await in_tasks(round, _stub(opened) if is_stock else opened)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("callers", choices=["tasks", "threads"])
    parser.add_argument("--stock", action="store_true", help="the generated gRPC stub, in place of our client")
    parser.add_argument("--tuned", action="store_true", help="tune the process as the load tester does")
    parser.add_argument("address")
    parser.add_argument("work")
    parser.add_argument("seconds", type=float)
    given = parser.parse_args()
    if given.tuned:
        tune()
    round = Round(given.work, given.seconds, given.stock)
    if given.callers == "tasks":
        uvloop.run(_tasks(round, given.address, given.stock))
    else:
        opened: Any = grpc.insecure_channel(given.address) if given.stock else Client(given.address, retries=0)
        with contextlib.closing(opened):
            in_threads(round, _stub(opened) if given.stock else opened)
    print(json.dumps(round.sample()))


if __name__ == "__main__":
    main()
