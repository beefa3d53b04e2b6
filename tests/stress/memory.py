"""Large messages and unread replies against a server with default settings: memory is bounded, and comes back."""

import asyncio
import time

import click
import grpc
import psutil
import uvloop

from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import SERVICE
from batchloom_server.settings.schema import Settings
from tests.http2 import framed, raw_client
from tests.servers import ServerProcess, until
from tests.stress.overload import EXPECTED, MIB, Watch, top_k_request, unary_outcome, wave_of

_KEPT_BYTES = 100 * MIB


def channel_to(server):
    return grpc.aio.insecure_channel(server.target, [("grpc.use_local_subchannel_pool", 1)])


async def waves(server, calls, size, connections):
    raw, channels = top_k_request(size // 4, 10).SerializeToString(), [channel_to(server) for _ in range(connections)]
    for _ in range(3):
        outcomes = await wave_of(calls, channels, raw)
        print(dict(outcomes), flush=True)
        assert set(outcomes) <= EXPECTED and outcomes["OK"]
    await asyncio.gather(*(channel.close() for channel in channels))


async def unread(server):
    """Each of these requests takes a few dozen bytes, and its answer 64 MiB."""
    data = pb.Tensor(dtype="FLOAT32", shape=[1], content=bytes(4))
    ids = pb.Tensor(dtype="INT32", shape=[1], content=(2**24 - 1).to_bytes(4, "little"))
    request = framed(pb.SegmentMaxRequest(data=data, segment_ids=ids).SerializeToString())
    async with raw_client(server.target) as client, channel_to(server) as other:
        for _ in range(80):
            client.call(f"/{SERVICE}/SegmentMax", request)
            await asyncio.sleep(0.05)
        outcome = await unary_outcome(other, top_k_request(1000, 10).SerializeToString())
        assert outcome == "OK", outcome
        print(f"{len(client.ended)} of 80 were refused or given up")


CASES = {
    "many": lambda server: waves(server, 5000, MIB // 2, 1),
    "large": lambda server: waves(server, 100, 16 * MIB, 1),
    "large-apart": lambda server: waves(server, 100, 16 * MIB, 100),
    "huge": lambda server: waves(server, 1, 250 * MIB, 1),
    "unread": unread,
}


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
def main(cases):
    async def run(name, server):
        async with Watch(server).running() as watch:
            await CASES[name](server)
        print(f"{name}: {watch}", flush=True)
        # A request is copied as it is read, before it is in the budget.
        assert watch.peak_bytes - watch.idle_bytes <= 1.5 * Settings().max_queued_bytes
        process, began = psutil.Process(server.process.pid), time.monotonic()
        await until(lambda: process.memory_info().rss <= watch.idle_bytes + _KEPT_BYTES)
        print(f"back to {process.memory_info().rss / MIB:.0f} MiB after {time.monotonic() - began:.0f} s")

    for name in cases or CASES:
        with ServerProcess() as server:
            uvloop.run(run(name, server))


if __name__ == "__main__":
    main()
