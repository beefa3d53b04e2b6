"""The messages of tensorflow_serving.proto, from the private pool."""

from batchloom_proto.compat.pool import definitions

globals().update(definitions("tensorflow_serving.proto"))
