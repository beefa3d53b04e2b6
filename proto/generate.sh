#!/usr/bin/env bash
# Regenerates the committed stubs. Usage: proto/generate.sh PYTHON, with requirements/stubs.txt installed for it.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
cd "$(dirname "$0")"
PATH=$(dirname "$python"):$PATH "$python" -m grpc_tools.protoc -I. \
  --python_out=. --grpc_python_out=. --mypy_out=quiet:. \
  --descriptor_set_out=batchloom_proto/v1/batchloom.protoset batchloom_proto/v1/batchloom.proto
