"""Writes ModelInferResponses, as pieces of which most are encoded only once."""

import functools
from collections.abc import Iterable, Sequence

from batchloom_proto.compat import inference_pb2 as pb
from batchloom_proto.compat import v2
from batchloom_proto.tensors import Array, DType, Shape
from batchloom_proto.wire import field_header, varint
from batchloom_server.api import models
from batchloom_server.api.messages import Piece, each_share, id_varint, joined, map_entry_head
from batchloom_server.engine.requests import Answer, Receipt
from batchloom_server.ops.base import dense

_RESPONSE = pb.ModelInferResponse
_INT64_TAG = bytes([pb.InferParameter.INT64_PARAM_FIELD_NUMBER << 3])
_DEFAULT_CLIENT_LIMIT = 4 * 2**20
_LAST_ALWAYS_GIVEN = Receipt._fields.index("reason")


def receipt_parameters(receipt: Receipt, number: int) -> Iterable[tuple[str, int | str]]:
    """For the batch that is this `number` among a request's. What only some ops have is left out where it is 0."""
    suffix = f".{number}" if number else ""
    for position, (name, value) in enumerate(zip(Receipt._fields, receipt)):
        if value or position <= _LAST_ALWAYS_GIVEN:
            yield name + suffix, receipt.reason.name if name == "reason" else value


def parameters_of(answer: Answer) -> dict[str, int | str]:
    """One request's id, and for each batch that it rode in, its receipt and its rows."""
    parameters: dict[str, int | str] = {"id": answer.ids[0], "batches": len(answer.rides)}
    for number, ((_, start, end), receipt) in enumerate(zip(answer.rides, answer.receipts())):
        suffix = f".{number}" if number else ""
        parameters |= dict(receipt_parameters(receipt, number)) | {"start" + suffix: start, "end" + suffix: end}
    return parameters


@functools.lru_cache(8192)
def _parameter(name: str, value: int | str) -> bytes:
    """Integers go as int64_param, since the KServe and MLServer clients cannot read uint64_param."""
    if isinstance(value, str):
        encoded = field_header(pb.InferParameter.STRING_PARAM_FIELD_NUMBER, len(value)) + value.encode()
    else:
        encoded = _INT64_TAG + varint(value)
    return map_entry_head(_RESPONSE.PARAMETERS_FIELD_NUMBER, name, len(encoded)) + encoded


@functools.lru_cache(4096)
def _rows(start: int, end: int) -> bytes:
    return _parameter("start", start) + _parameter("end", end)


_ID_HEAD = map_entry_head(_RESPONSE.PARAMETERS_FIELD_NUMBER, "id", 9) + _INT64_TAG


@functools.lru_cache(1024)
def _head(model: str, layouts: tuple[tuple[str, DType, Shape], ...]) -> bytes:
    response = _RESPONSE(model_name=model, model_version=str(models.VERSION))
    for name, dtype, shape in layouts:
        v2.describe(response.outputs.add(), name, dtype, shape)
    return response.SerializeToString()


def _receipts(answer: Answer) -> list[bytes | Iterable[bytes]]:
    if len(answer.rides) != 1:
        return [b"".join([_parameter(*each) for each in parameters_of(answer).items()])]
    shared = [_parameter(*each) for each in (("batches", 1), *receipt_parameters(answer.receipts()[0], 0))]
    index = answer.batch_index()
    return [b"".join(shared) + _ID_HEAD, map(id_varint, answer.ids), map(_rows, index[1::3], index[2::3])]


def _raw_field(output: Array, count: int) -> list[bytes | Iterable[Piece]]:
    number = _RESPONSE.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
    if not output.dtype.hasobject:
        return [field_header(number, output.nbytes // count), each_share(output, count)]
    raws = [v2.to_raw(own) for own in output.reshape(count, output.size // count)]
    return [[field_header(number, len(raw)) for raw in raws], raws]


def raw_replies(answer: Answer, ids: Sequence[bytes], has_head: bool = True) -> list[bytes]:
    outputs = {name: dense(output) for name, output in models.chosen_outputs(answer).items()}
    layouts = tuple([(name, x.dtype, answer.shape_of(x)) for name, x in outputs.items()])
    columns: list[bytes | Iterable[Piece]] = [
        _head(answer.pack.ask.op, layouts if has_head else ()),
        *_receipts(answer),
    ]
    if any(ids):
        columns.append([field_header(_RESPONSE.ID_FIELD_NUMBER, len(id)) + id for id in ids])
    for output in outputs.values():
        columns += _raw_field(output, answer.count)
    return joined(answer.count, columns)


def typed_replies(answer: Answer, ids: Sequence[bytes]) -> list[bytes]:
    """Typed contents and raw ones too: of the clients that send typed contents, some read these and some those."""
    replies = []
    for own, id in zip(answer.each(), ids):
        outputs = {name: dense(output) for name, output in models.chosen_outputs(own).items()}
        if not all(map(v2.fits_list, outputs.values())):
            replies += raw_replies(own, [id])
            continue
        response = _RESPONSE()
        for name, output in outputs.items():
            v2.to_list(response.outputs.add(), name, output)
        typed, (rest,) = response.SerializeToString(), raw_replies(own, [id], has_head=False)
        if len(typed) < _DEFAULT_CLIENT_LIMIT < len(typed) + len(rest):
            response.MergeFromString(rest)
            response.ClearField("raw_output_contents")
            replies.append(response.SerializeToString())
        else:
            replies.append(typed + rest)
    return replies
