"""Valid requests for the fuzzer to start from, and a mutation that knows a message's fields."""

import contextlib
import math

from google.protobuf import message_factory

from batchloom_proto.compat import inference_pb2, tensorflow_serving_pb2
from batchloom_proto.v1 import batchloom_pb2

REQUEST_TYPES = {
    f"/{service.full_name}/{method.name}": message_factory.GetMessageClass(method.input_type)
    for module in (batchloom_pb2, inference_pb2, tensorflow_serving_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}

_DATA = {"dtype": "FLOAT32", "shape": [2, 3], "content": bytes(range(24))}
_LISTED = {"dtype": "INT8", "shape": [2, 3], "int_values": [3, 1, 2, 4, 6, 5]}
_SHARED = {"dtype": "FLOAT32", "shape": [2, 3], "shared_offsets": [0]}
_STRINGS = {"dtype": "STRING", "shape": [2], "string_values": [b"a", b""]}
_IDS = {"dtype": "INT64", "shape": [2], "int_values": [0, 2]}
_MEETING = {"shared_name": "x", "id": 1, "batch_index": {"dtype": "INT64", "shape": [1, 3], "int_values": [1, 0, 2]}}
_TOP_K, _SEGMENT_MAX = {"input": _DATA, "k": 2}, {"data": _LISTED, "segment_ids": _IDS}
_CALL = {"op": "echo", "inputs": {"x": _DATA}}

_V2_DATA = {"datatype": "FP32", "shape": [2, 3]}
_V2_LISTED = _V2_DATA | {"contents": {"fp32_contents": [3, 1, 2, 4, 6, 5]}}
_V2 = [
    {
        "model_name": "top_k",
        "parameters": {"k": {"int64_param": 2}, "priority": {"uint64_param": 1}},
        "inputs": [_V2_DATA | {"name": "input"}],
        "outputs": [{"name": "indices"}],
        "raw_input_contents": [bytes(24)],
    },
    *(
        {
            "model_name": model,
            "inputs": [
                _V2_LISTED | {"name": first},
                {"name": second, "datatype": "INT32", "shape": [len(values)], "contents": {"int_contents": values}},
            ],
        }
        for model, first, second, values in (
            ("top_k", "input", "k", [2]),
            ("segment_max", "data", "segment_ids", [0, 2]),
        )
    ),
    {
        "model_name": "echo",
        "inputs": [{"name": "x", "datatype": "BYTES", "shape": [1]}],
        "raw_input_contents": [b"\1\0\0\0a"],
    },
]


def _tf(dtype, shape, **elements):
    return {"dtype": dtype, "tensor_shape": {"dim": [{"size": size} for size in shape]}, **elements}


_PREDICT = {
    "top_k": {"input": _tf("DT_FLOAT", [2, 3], tensor_content=bytes(24)), "k": _tf("DT_INT32", [], int_val=[2])},
    "segment_max": {"data": _tf("DT_HALF", [2, 3], half_val=[1]), "segment_ids": _tf("DT_INT64", [2], int64_val=[1])},
    "echo": {"x": _tf("DT_STRING", [2], string_val=[b"a"])},
}

SEEDS = {
    "TopK": [_TOP_K, {"input": _LISTED, "k": 1}],
    "SegmentMax": [_SEGMENT_MAX],
    "Call": [_CALL, {"op": "echo", "inputs": {"x": _STRINGS}}, {"op": "top_k", "inputs": {"input": _DATA}, "k": 1}],
    "Stream": [
        {"calls": [{"tags": [1], "top_k": _TOP_K}, {"tags": [2], "segment_max": _SEGMENT_MAX}], "cancel": [2]},
        {"calls": [{"tags": [1, 2], "timeout_micros": [0, 9], "top_k": {"input": _DATA | {"shape": [3]}, "k": 1}}]},
        {"calls": [{"tags": [1], "call": _CALL}, {"tags": [2], "top_k": {"input": _SHARED, "k": 1}}]},
    ],
    "Batch": [{"in_tensors": [_DATA, _STRINGS], "shared_name": "x", "allowed_batch_sizes": {"sizes": [2, 4]}}],
    "Unbatch": [{"batched_tensor": _DATA, **_MEETING}],
    "UnbatchGrad": [{"original_input": _DATA, "grad": _DATA, **_MEETING}],
    "ModelInfer": _V2,
    "ModelStreamInfer": _V2,
    "Predict": [{"model_spec": {"name": name}, "inputs": inputs} for name, inputs in _PREDICT.items()],
}
"""By method name. Each is answered without an error."""

_INTEGERS = [*range(-1, 24), 255, 4097, *(2**bits - less for bits in (15, 20, 31, 32, 45, 62, 63) for less in (0, 1))]
_INTEGERS += [-(2**31), -(2**63), 2**64 - 1]
_WORDS = [
    *("", "\0", "é\n", "n" * 300, "top_k", "segment_max", "echo", "x", "input", "k", "data", "segment_ids", "values"),
    *("indices", "output", "priority", "timeout", "sorted", "batching_queue", "signature_def", "1", "BATCH_DOWN"),
    *("BOOL", "BYTES", "BF16", "FP16", "FP32", "FP64", "INT8", "INT32", "INT64", "UINT8", "UINT64"),
]


def _scalar(field, rng):
    if field.type == field.TYPE_BYTES:
        return rng.randbytes(rng.choice([0, 1, 4, 6, 8, 12, 16, 24, 48]))
    if field.type == field.TYPE_STRING:
        return rng.choice(_WORDS)
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return rng.choice([0.0, -1.5, 1e300, math.inf, math.nan])
    return rng.random() < 0.5 if field.type == field.TYPE_BOOL else rng.choice(_INTEGERS)


def mutate(message, rng):
    """Change, add or remove one value, at any depth. Random bytes would seldom get past the parser."""
    present = [field for field, _ in message.ListFields()]
    fields = present if present and rng.random() < 0.8 else list(message.DESCRIPTOR.fields)
    if not fields:
        return
    field = rng.choice(fields)
    value = getattr(message, field.name)
    with contextlib.suppress(ValueError):  # The number does not fit the field.
        if rng.random() < 0.1:
            message.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            mutate(value[rng.choice(sorted(value) if value and rng.random() < 0.8 else _WORDS)], rng)
        elif field.is_repeated:
            _mutate_list(value, field, rng)
        elif field.message_type:
            mutate(value, rng)
        else:
            setattr(message, field.name, _scalar(field, rng))


def _mutate_list(values, field, rng):
    if not values or rng.random() < 0.15:
        if field.message_type:
            values.add()
        else:
            values.append(_scalar(field, rng))
    position, choice = rng.randrange(len(values)), rng.random()
    if choice < 0.1:
        del values[position]
    elif choice < 0.2:
        values.append(values[position])
    elif field.message_type:
        mutate(values[position], rng)
    else:
        values[position] = _scalar(field, rng)
