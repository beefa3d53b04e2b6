"""Writes the Open Inference Protocol's HTTP replies. What the requests of a pack share is encoded once."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import orjson

from batchloom_proto.compat import v2
from batchloom_proto.errors import quoted
from batchloom_proto.tensors import DType, Ragged, Shape
from batchloom_server.api import json_tensors, models
from batchloom_server.api.messages import Piece, each_share, joined
from batchloom_server.api.routes import JSON, Reply
from batchloom_server.api.v2.replies import parameters_of
from batchloom_server.engine.requests import Answer

JSON_LENGTH = "Inference-Header-Content-Length"
_BINARY = b"Content-Type: application/octet-stream\r\n%b: %%d\r\n" % JSON_LENGTH.encode()

_Columns = list[bytes | Iterable[Piece]]


@functools.lru_cache(1024)
def _opening(model: str) -> bytes:
    return orjson.dumps({"model_name": model, "model_version": str(models.VERSION)})[:-1] + b","


@functools.lru_cache(4096)
def _description(name: str, dtype: DType, shape: Shape) -> bytes:
    return orjson.dumps({"name": name, "datatype": v2.datatype(dtype, quoted(name)), "shape": shape})[:-1] + b","


def _receipts(answer: Answer) -> _Columns:
    parameters = parameters_of(answer)
    if answer.count == 1:
        return [orjson.dumps(parameters)]
    del parameters["id"], parameters["start"], parameters["end"]
    index = iter(answer.batch_index())
    return [orjson.dumps(parameters)[:-1], [b',"id":%d,"start":%d,"end":%d}' % own for own in zip(index, index, index)]]


@dataclass(frozen=True, slots=True)
class Replier:
    is_binary: bool
    others: tuple[str, ...]
    """The outputs for which the opposite holds."""
    limit: int

    def __call__(self, answer: Answer, ids: Sequence[bytes]) -> list[Reply]:
        count, outputs = answer.count, models.chosen_outputs(answer)
        # Bytes cannot say where each row ends.
        as_json = {
            name: output
            for name, output in outputs.items()
            if self.is_binary == (name in self.others) or isinstance(output, Ragged)
        }
        json_tensors.check_size(as_json.values(), self.limit, count)
        text: _Columns = [_opening(answer.pack.ask.op), ids, b'"outputs":[']
        binary: _Columns = []
        for position, (name, output) in enumerate(outputs.items()):
            text.append(b"," * bool(position) + _description(name, output.dtype, answer.shape_of(output)))
            if isinstance(output, Ragged):
                text += [b'"data":', json_tensors.to_text(output, name), b"}"]
            elif name in as_json:
                text += [b'"data":', json_tensors.row_texts(output.reshape(count, output.size // count), name), b"}"]
            elif output.dtype.hasobject:
                raws = [v2.to_raw(own) for own in output.reshape(count, output.size // count)]
                text.append([_size(len(raw)) for raw in raws])
                binary.append(raws)
            else:
                text.append(_size(output.nbytes // count))
                binary.append(each_share(output, count))
        heads = joined(count, [*text, b'],"parameters":', *_receipts(answer), b"}"])
        if not binary:
            return [(head, JSON, 200) for head in heads]
        return [(body, _BINARY % len(head), 200) for head, body in zip(heads, joined(count, [heads, *binary]))]


def _size(size: int) -> bytes:
    return b'"parameters":{"binary_data_size":%d}}' % size
