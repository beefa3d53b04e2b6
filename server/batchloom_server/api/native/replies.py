"""Writes native replies. Raw elements are joined to framing that is encoded once, so that they are copied only once."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchloom_proto import tensors
from batchloom_proto.errors import BatchloomError
from batchloom_proto.tensors import Array, DType, Ragged, Shape
from batchloom_proto.v1 import batchloom_pb2 as pb
from batchloom_proto.wire import MAX_TAGS, field_header, varint
from batchloom_server.api.messages import Piece, each_share, id_varint, joined, map_entry_head
from batchloom_server.engine.requests import Answer
from batchloom_server.ops.batch.op import INDEX

Place = tuple[int, str | None]
"""Where a tensor goes in a message: its field, and its key if that is a map."""

_ID_TAG = bytes([pb.CallResponse.ID_FIELD_NUMBER << 3])
_INDEX_PLACE = (pb.CallResponse.BATCH_INDEX_FIELD_NUMBER, None)
_RECEIPT_GAPS = b"".join(
    varint(pb.Receipt.DESCRIPTOR.fields_by_name[name].number << 3) + b"%b"
    for name in ("batch_id", "queue_micros", "compute_micros")
)
_REPLIES, _OUTPUTS = pb.StreamResponse.REPLIES_FIELD_NUMBER, pb.Replies.OUTPUTS_FIELD_NUMBER
_STREAM_RECEIPTS = pb.Replies.RECEIPTS_FIELD_NUMBER
_INT64 = np.dtype(np.int64)
_MESSAGE_BYTES = 2**20  # A stream's replies are not packed past this, well under the 4 MiB that clients take.
_REPLY_BYTES = 64  # Beside its outputs.


def _frame(place: Place, size: int) -> bytes:
    """What precedes a tensor of this size."""
    number, key = place
    return field_header(number, size) if key is None else map_entry_head(number, key, size)


@functools.lru_cache(4096)
def _head(place: Place, dtype: DType, shape: Shape, nbytes: int) -> bytes:
    """What precedes a tensor's raw elements."""
    tensor = pb.Tensor()
    tensors.encode_layout(tensor, dtype, shape)
    head = tensor.SerializeToString() + field_header(pb.Tensor.CONTENT_FIELD_NUMBER, nbytes)
    return _frame(place, len(head) + nbytes) + head


def _is_raw(output: Array | Ragged) -> bool:
    return not (isinstance(output, Ragged) or output.dtype.hasobject)


def tensor_field(place: Place, output: Array | Ragged, as_list: bool, shape: Shape | None = None) -> list[Piece]:
    """`shape` replaces the output's own, for several requests' that follow each other."""
    if not (as_list or isinstance(output, Ragged) or output.dtype.hasobject):
        return [_head(place, output.dtype, output.shape if shape is None else shape, output.nbytes), output]
    tensor = pb.Tensor()
    tensors.encode(tensor, output, as_list=as_list)
    if shape is not None:
        tensor.shape[:] = shape
    encoded = tensor.SerializeToString()
    return [_frame(place, len(encoded)), encoded]


@functools.lru_cache(4096)
def _receipt_form(size: int, padded_size: int, reason: int, target_size: int, length: int, padded_length: int) -> bytes:
    """A receipt with %b for the fields that seldom repeat: its batch's id, and its two times."""
    sizes = {"size": size, "padded_size": padded_size, "target_size": target_size}
    fields: dict[str, Any] = sizes | {"reason": reason, "length": length, "padded_length": padded_length}
    return pb.Receipt(**fields).SerializeToString().replace(b"%", b"%%") + _RECEIPT_GAPS


def _receipts(number: int, answer: Answer) -> bytes:
    pieces = []
    for batch_id, size, padded, waited, compute, reason, target, length, padded_length in answer.receipts():
        form = _receipt_form(size, padded, reason, target, length, padded_length)
        encoded = form % (varint(batch_id), varint(waited), varint(compute))
        pieces += [field_header(number, len(encoded)), encoded]
    return b"".join(pieces)


class UnaryReplier:
    def __init__(self, fields: Mapping[str, int] | int, as_list: bool) -> None:
        """`fields` gives each output's field in the response, or the one field that holds them all."""
        self._fields = fields
        self._as_list = as_list

    def _place(self, name: str) -> Place:
        return (self._fields, name) if isinstance(self._fields, int) else (self._fields[name], None)

    def __call__(self, answer: Answer, echoes: Sequence[bytes]) -> list[bytes]:
        receipts = _receipts(pb.CallResponse.RECEIPTS_FIELD_NUMBER, answer)
        count, outputs = answer.count, answer.outputs
        if count == 1 or self._as_list or not all(map(_is_raw, outputs.values())):
            return [self._one(own, receipts) for own in answer.each()]
        columns: list[bytes | Iterable[Piece]] = []
        for name, output in outputs.items():
            assert not isinstance(output, Ragged)
            head = _head(self._place(name), output.dtype, answer.shape_of(output), output.nbytes // count)
            columns += [head, each_share(output, count)]
        index = each_share(np.array(answer.batch_index(), _INT64), count)
        columns += [_ID_TAG, map(id_varint, answer.ids), _head(_INDEX_PLACE, _INT64, (1, 3), 24), index, receipts]
        return joined(count, columns)

    def _one(self, answer: Answer, receipts: bytes) -> bytes:
        pieces: list[Piece] = []
        index = None
        for name, output in answer.outputs.items():
            if name == INDEX and answer.pack.ask.batcher:
                index = output
            else:
                pieces += tensor_field(self._place(name), output, self._as_list)
        if index is None:
            index = np.array(answer.batch_index(), _INT64).reshape(-1, 3)
        pieces += [_ID_TAG, id_varint(answer.ids[0]), *tensor_field(_INDEX_PLACE, index, self._as_list), receipts]
        return b"".join(pieces)


def _error_entry(error: BatchloomError, tags: Sequence[int]) -> tuple[list[Piece], int]:
    status = pb.Error(code=error.code.value[0], message=error.message, retry_pushback_ms=error.pushback_ms)
    encoded = pb.Replies(tags=tags, error=status).SerializeToString()
    return [field_header(_REPLIES, len(encoded)), encoded], len(encoded)


def _answer_entry(answer: Answer) -> tuple[list[Piece], int]:
    tags = answer.pack.context[answer.first : answer.first + answer.count]
    head = pb.Replies(tags=tags, ids=answer.ids, batch_index=answer.batch_index()).SerializeToString()
    head += _receipts(_STREAM_RECEIPTS, answer)
    pieces: list[Piece] = [b"", head]
    size = len(head)
    for name, output in answer.outputs.items():
        frame, elements = field = tensor_field((_OUTPUTS, name), output, False, answer.shape_of(output))
        pieces += field
        size += len(frame) + (len(elements) if isinstance(elements, bytes) else elements.nbytes)
    pieces[0] = field_header(_REPLIES, size)
    return pieces, size


def _entries(answers: Iterable[Answer]) -> Iterator[tuple[list[Piece], int]]:
    failed: dict[BatchloomError, list[int]] = {}
    for answer in answers:
        if answer.error is not None:
            failed.setdefault(answer.error, []).extend(answer.pack.context[answer.first : answer.first + answer.count])
        elif answer.count == 1:
            yield _answer_entry(answer)
        else:
            each = sum(map(tensors.memory_bytes, answer.outputs.values())) // answer.count + _REPLY_BYTES
            step = max(_MESSAGE_BYTES // each, 1)
            for start in range(0, answer.count, step):
                yield _answer_entry(answer.part(start, min(start + step, answer.count)))
    for error, tags in failed.items():
        for start in range(0, len(tags), MAX_TAGS):
            yield _error_entry(error, tags[start : start + MAX_TAGS])


def stream_error(error: BatchloomError, tags: Sequence[int]) -> bytes:
    return b"".join(_error_entry(error, tags)[0])


def stream_messages(answers: Iterable[Answer]) -> Iterator[bytes]:
    """For packs whose `context` is their tags."""
    message: list[Piece] = []
    filled = 0
    for pieces, size in _entries(answers):
        if filled and filled + size > _MESSAGE_BYTES:
            yield b"".join(message)
            message, filled = [], 0
        message += pieces
        filled += size
    yield b"".join(message)
