"""The messages of tensorflow.proto, from the private pool."""

from batchloom_proto.compat.pool import definitions

globals().update(definitions("tensorflow.proto"))
