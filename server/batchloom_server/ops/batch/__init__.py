"""TensorFlow's Batch, Unbatch and UnbatchGrad: the op, the queues that its callers name, and where they meet again."""
