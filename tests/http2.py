"""A gRPC client that a test drives frame by frame, so that it can stop sending, or never make room for a reply."""

import asyncio
import contextlib
import struct

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY = 0, 1, 3, 4, 6, 7
_END_STREAM = _ACK = 1
_END_HEADERS = 4


def framed(message, claimed_size=None):
    return struct.pack(">BI", 0, len(message) if claimed_size is None else claimed_size) + message


class RawClient:
    """It never widens a window, so at most 64 KiB of replies reach it. It must send less than that itself."""

    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer
        self._next_stream = 1
        self.ended, self.pongs, self.was_sent_away = set(), 0, False
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._frame(_SETTINGS, 0, 0, b"")

    def call(self, path, body, is_whole=True, **headers):
        """Returns the stream's id."""
        stream, self._next_stream = self._next_stream, self._next_stream + 2
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "test"}
        fields |= {"te": "trailers", "content-type": "application/grpc"}
        fields |= {name.replace("_", "-"): value for name, value in headers.items()}
        block = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in fields.items())
        self._frame(_HEADERS, _END_HEADERS, stream, block.encode())
        self.send(stream, body, is_whole)
        return stream

    def send(self, stream, body, is_last):
        self._frame(_DATA, _END_STREAM * is_last, stream, body)

    def ping(self):
        self._frame(_PING, 0, 0, bytes(8))

    def _frame(self, kind, flags, stream, payload):
        self._writer.write(len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload)

    async def listen(self):
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                header = await self._reader.readexactly(9)
                kind, flags, stream = struct.unpack(">BBI", header[3:])
                payload = await self._reader.readexactly(int.from_bytes(header[:3]))
                if kind in (_SETTINGS, _PING) and not flags & _ACK:
                    self._frame(kind, _ACK, 0, payload * (kind == _PING))
                elif kind == _RESET or (kind == _HEADERS and flags & _END_STREAM):
                    self.ended.add(stream)
                else:
                    self.pongs += kind == _PING
                    self.was_sent_away |= kind == _GOAWAY


@contextlib.asynccontextmanager
async def raw_client(target):
    reader, writer = await asyncio.open_connection(*target.split(":"))
    client = RawClient(reader, writer)
    listening = asyncio.create_task(client.listen())
    try:
        yield client
    finally:
        listening.cancel()
        writer.close()
