"""Other servers' protocols: the Open Inference Protocol (KServe v2, Triton) and TensorFlow Serving's."""
