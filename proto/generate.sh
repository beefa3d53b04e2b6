#!/usr/bin/env bash
# Regenerates the committed stubs. Usage: proto/generate.sh PYTHON, with requirements/stubs.txt installed for it.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
cd "$(dirname "$0")"
protoc() { PATH=$(dirname "$python"):$PATH "$python" -m grpc_tools.protoc -I. --mypy_out=quiet:. "$@"; }

protoc --python_out=. --grpc_python_out=. \
  --descriptor_set_out=batchloom_proto/v1/batchloom.protoset batchloom_proto/v1/batchloom.proto
# No Python code for other servers' protocols: compat/pool.py loads them from the descriptor set.
protoc --include_imports --descriptor_set_out=batchloom_proto/compat/compat.protoset \
  batchloom_proto/compat/{inference,tensorflow,tensorflow_serving}.proto
