"""Protocol Buffers' framing. Serialized messages merge when joined, so a part that never changes is encoded once."""

MAX_VARINTS = 2**20
"""A longer list of integers is sent as raw bytes instead: each takes a step in Python, and up to 10 bytes."""


def field_header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a string, message or packed list whose field number is under 16."""
    header = [number << 3 | 2]
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    header.append(length)
    return bytes(header)
