"""The messages of inference.proto, from the private pool."""

from batchloom_proto.compat.pool import definitions

globals().update(definitions("inference.proto"))
