"""Clients for a batchloom server: numpy in, numpy out."""

from batchloom_client.async_client import AsyncClient
from batchloom_client.channel import Tls
from batchloom_client.results import BatchResult, CallResult, Receipt, Result, SegmentMaxResult, TopKResult
from batchloom_client.sync_client import Client
from batchloom_proto.errors import BatchloomError

__all__ = [
    "AsyncClient",
    "BatchResult",
    "BatchloomError",
    "CallResult",
    "Client",
    "Receipt",
    "Result",
    "SegmentMaxResult",
    "Tls",
    "TopKResult",
]
