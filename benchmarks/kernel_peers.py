"""Every way to do a kernel's work that we know of in each library, on one thread.

A contender turns numpy inputs into a call with no arguments. Whatever can be done ahead, such as building a graph or
converting to the library's own tensors, is done ahead and is not timed. SegmentMax starts from segment ids for all.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, Literal

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3")

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import torch

from batchloom_client.reference import Array
from batchloom_server.ops import kernels
from batchloom_server.ops.segment_max import pooled_sizes

Call = Callable[[], Any]
Contender = Callable[..., Call]

torch.set_num_threads(1)
torch.set_grad_enabled(False)
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
onnxruntime.set_default_logger_severity(4)


def to_numpy(result: Any) -> Array:
    if isinstance(result, torch.Tensor) and result.dtype == torch.bfloat16:
        result = result.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return np.asarray(result)


def _to_torch(x: Array) -> torch.Tensor:
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def one_read(*arrays: Array) -> Call:
    """numpy's vectorised maximum over the bytes of the inputs."""
    words = [array.reshape(-1).view(np.int32) for array in arrays]
    return lambda: [np.maximum.reduce(array) for array in words]


def _batchloom_top_k(x: Array, k: int) -> Call:
    return functools.partial(kernels.top_k, x, np.full(len(x), k, np.int64))


def _tensorflow_top_k(x: Array, k: int) -> Call:
    tensor, count = tf.constant(x), tf.constant(k)
    return lambda: tf.raw_ops.TopKV2(input=tensor, k=count)


def _torch_top_k(x: Array, k: int) -> Call:
    return functools.partial(torch.topk, _to_torch(x), k)


def _torch_max_or_sort(x: Array, k: int) -> Call:
    if k == 1:
        return functools.partial(torch.max, _to_torch(x), dim=1)
    if k == x.shape[1]:
        return functools.partial(torch.sort, _to_torch(x), descending=True)
    raise NotImplementedError


@functools.cache
def _onnx_session(dtype: np.dtype[Any], k: int) -> onnxruntime.InferenceSession:
    make, element = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype(dtype)
    graph = make.make_graph(
        [make.make_node("TopK", ["x", "k"], ["values", "indices"])],
        "top_k",
        [make.make_tensor_value_info("x", element, [None, None])],
        [
            make.make_tensor_value_info("values", element, None),
            make.make_tensor_value_info("indices", onnx.TensorProto.INT64, None),
        ],
        [make.make_tensor("k", onnx.TensorProto.INT64, [1], [k])],
    )
    model = make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _onnx_top_k(x: Array, k: int) -> Call:
    return functools.partial(_onnx_session(x.dtype, k).run, ["values", "indices"], {"x": x})


def _numpy_partition(x: Array, k: int) -> Call:
    rows = np.arange(len(x))[:, None]

    def best_one() -> tuple[Array, Array]:
        indices = x.argmax(axis=1, keepdims=True)
        return x[rows, indices], indices

    def best_few() -> tuple[Array, Array]:
        chosen = x.argpartition(-k, axis=1)[:, -k:]
        indices = chosen[rows, x[rows, chosen].argsort(axis=1)[:, ::-1]]
        return x[rows, indices], indices

    return best_one if k == 1 else best_few


def _numpy_sort(x: Array, k: int) -> Call:
    if 4 * k < x.shape[1] > 64:
        raise NotImplementedError
    rows = np.arange(len(x))[:, None]
    kind: Literal["stable", "quicksort"]
    kind = "stable" if x.itemsize <= 2 else "quicksort"  # numpy's radix sort and its vectorised one

    def call() -> tuple[Array, Array]:
        indices = x.argsort(axis=1, kind=kind)[:, ::-1][:, :k]
        return x[rows, indices], indices

    return call


def _batchloom_segment_max(data: Array, ids: Array) -> Call:
    bounds, first_ids = np.array([0, len(ids)]), np.array([0])

    def call() -> Array:
        pooled_sizes(ids, 1, 1)  # The server's check of the ids is timed, because TensorFlow's kernel checks them too.
        return kernels.segment_max(data, ids, bounds, first_ids)[0]

    return call


def _tensorflow_segment_max(data: Array, ids: Array) -> Call:
    tensor, segment_ids = tf.constant(data), tf.constant(ids)
    return lambda: tf.raw_ops.SegmentMax(data=tensor, segment_ids=segment_ids)


def _torch_segment_reduce(data: Array, ids: Array) -> Call:
    tensor, segment_ids = _to_torch(data), _to_torch(ids)
    return lambda: torch.segment_reduce(tensor, "max", lengths=torch.bincount(segment_ids), unsafe=True)


def _torch_scatter(data: Array, ids: Array) -> Call:
    tensor, index = _to_torch(data), _to_torch(ids).long()[:, None].expand(data.shape)
    shape = (int(ids[-1]) + 1, data.shape[1])
    return lambda: tensor.new_zeros(shape).scatter_reduce_(0, index, tensor, "amax", include_self=False)


def _starts(ids: Array) -> Array:
    return np.concatenate(([0], np.flatnonzero(ids[1:] != ids[:-1]) + 1))


def _numpy_reduceat(data: Array, ids: Array) -> Call:
    return lambda: np.maximum.reduceat(data, _starts(ids))


def _numpy_each_segment(data: Array, ids: Array) -> Call:
    if ids[-1] > 2000:
        raise NotImplementedError
    return lambda: [segment.max(axis=0) for segment in np.split(data, _starts(ids)[1:])]


TOP_K: dict[str, list[Contender]] = {
    "batchloom": [_batchloom_top_k],
    "TensorFlow": [_tensorflow_top_k],
    "PyTorch": [_torch_top_k, _torch_max_or_sort],
    "ONNX Runtime": [_onnx_top_k],
    "numpy": [_numpy_partition, _numpy_sort],
}
# ONNX has no segment reduction.
SEGMENT_MAX: dict[str, list[Contender]] = {
    "batchloom": [_batchloom_segment_max],
    "TensorFlow": [_tensorflow_segment_max],
    "PyTorch": [_torch_segment_reduce, _torch_scatter],
    "numpy": [_numpy_reduceat, _numpy_each_segment],
}
# How the libraries say that they have no kernel for a dtype.
_onnx_errors = onnxruntime.capi.onnxruntime_pybind11_state
UNSUPPORTED = (NotImplementedError, tf.errors.NotFoundError, _onnx_errors.NotImplemented, _onnx_errors.InvalidGraph)
