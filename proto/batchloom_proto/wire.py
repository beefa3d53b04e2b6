"""Names and limits that both ends of a connection must agree on."""

SERVICE = "batchloom.v1.Batchloom"
DEFAULT_ADDRESS = "127.0.0.1:8500"

PUSHBACK_HEADER = "grpc-retry-pushback-ms"
SHARED_NAME_HEADER = "batchloom-shared-name"
SHARED_MEMORY_HEADER = "batchloom-shared-memory"

MAX_TAGS = 4096
KEEPALIVE_MS = 20_000
