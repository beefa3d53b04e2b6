"""Names, limits and framing that both ends of a connection must agree on."""

import functools

SERVICE = "batchloom.v1.Batchloom"
DEFAULT_ADDRESS = "127.0.0.1:8500"

PUSHBACK_HEADER = "grpc-retry-pushback-ms"
SHARED_NAME_HEADER = "batchloom-shared-name"
SHARED_MEMORY_HEADER = "batchloom-shared-memory"

MAX_TAGS = 4096
KEEPALIVE_MS = 20_000


def varint(value: int) -> bytes:
    encoded = []
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


@functools.lru_cache(4096)
def field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a string, message or packed list.

    Serialized messages merge when they are joined, so with this a part that never changes is encoded only once.
    """
    return varint(number << 3 | 2) + varint(length)
