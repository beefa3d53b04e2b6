"""Names, limits and framing that both ends of a connection must agree on."""

import functools

SERVICE = "batchloom.v1.Batchloom"
DEFAULT_ADDRESS = "127.0.0.1:8500"

PUSHBACK_HEADER = "grpc-retry-pushback-ms"
SHARED_NAME_HEADER = "batchloom-shared-name"
SHARED_MEMORY_HEADER = "batchloom-shared-memory"

MAX_TAGS = 4096
KEEPALIVE_MS = 20_000


@functools.lru_cache(4096)
def field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a string, message or packed list whose field number is under 16.

    Serialized messages merge when they are joined, so with this a part that never changes is encoded only once.
    """
    header = [number << 3 | 2]
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    header.append(length)
    return bytes(header)
