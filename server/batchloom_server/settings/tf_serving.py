"""Translates TensorFlow Serving's --batching_parameters_file into settings that mean the same."""

from typing import Any, NamedTuple

from google.protobuf import text_format

from batchloom_proto.compat.tensorflow_serving_pb2 import BatchingParameters
from batchloom_proto.errors import quoted
from batchloom_server.settings.schema import SettingsError

_TF_MAX_BATCH_SIZE = 1000
_SAME_MEANING = ("batch_timeout_micros", "max_enqueued_batches", "num_batch_threads")


class Translation(NamedTuple):
    settings: dict[str, Any]
    unapplied: dict[str, str]
    """The file's fields that have no effect here, each with what happens instead."""


def _parse(text: str, path: str) -> BatchingParameters:
    try:
        return text_format.Parse(text, BatchingParameters())
    except text_format.ParseError as error:
        lines, number = text.split("\n"), error.GetLine() or 0
        problem = str(error).partition(" : ")[2].rpartition("': ")[2] or str(error)
        where = f"line {number}, {quoted(lines[number - 1].strip())}" if 0 < number <= len(lines) else "its end"
        example = "max_batch_size { value: 32 } and allowed_batch_sizes: 32"
        raise SettingsError(f"{path}: at {where}: {problem[:200]} Fields look like {example}") from None


def translate(text: str, path: str) -> Translation:
    """What the file leaves out takes TensorFlow Serving's default, where that differs from ours."""
    file = _parse(text, path)
    given = {field.name: value.value if field.message_type else value for field, value in file.ListFields()}
    splits = given.get("enable_large_batch_splitting", False)
    allowed = list(file.allowed_batch_sizes)
    settings = {name: given[name] for name in _SAME_MEANING if name in given}
    settings["enable_large_batch_splitting"] = splits
    settings["allowed_batch_sizes"] = allowed
    settings["max_batch_size"] = given.get("max_batch_size", None if allowed else _TF_MAX_BATCH_SIZE)

    unapplied = {}
    if splits:
        # There max_batch_size is the largest request, and max_execution_batch_size the largest batch.
        most = given.get("max_execution_batch_size", settings["max_batch_size"])
        if 0 < given.get("max_execution_batch_size", 0) < max(allowed, default=0):
            # The sizes must run up to max_batch_size there, though no batch is ever padded to the larger ones.
            padded = next(size for size in allowed if size >= most)
            settings["allowed_batch_sizes"] = [size for size in allowed if size <= padded]
            if padded != most:
                unapplied["max_execution_batch_size"] = f"a batch is filled up to the next allowed size, {padded}"
            most = padded
        settings["max_batch_size"] = most
        if "max_batch_size" in given:
            unapplied["max_batch_size as a limit on one request"] = "a request of any number of rows is split"
    elif "max_execution_batch_size" in given:
        unapplied["max_execution_batch_size"] = "as in TensorFlow Serving, it needs enable_large_batch_splitting"
    if "thread_pool_name" in given:
        unapplied["thread_pool_name"] = "workers are named after their op"
    if file.pad_variable_length_inputs:
        unapplied["pad_variable_length_inputs"] = "give the op `pad` for the inputs, and `unpad` for the outputs"
    return Translation(settings, unapplied)
