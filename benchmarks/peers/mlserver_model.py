"""A model for MLServer, which hands over one joined request and splits the reply. K is unset for SegmentMax."""

import os

import numpy as np
import numpy_ops
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse

K = int(os.environ.get("K", 0))


class Model(MLModel):  # type: ignore[misc]
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        inputs = {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
        if K:
            outputs = dict(zip(("values", "indices"), numpy_ops.top_k(inputs["input"], K)))
        else:
            outputs = {"output": np.stack(list(map(numpy_ops.segment_max, inputs["data"], inputs["segment_ids"])))}
        encoded = [NumpyCodec.encode_output(name, array) for name, array in outputs.items()]
        return InferenceResponse(model_name=self.name, outputs=encoded)
