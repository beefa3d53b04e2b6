PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: demo test lint stubs lock arm floors

demo: .venv/installed
	$(BIN)/batchloom demo

test: .venv/installed
	$(BIN)/python -c "from batchloom_server.ops import kernels; kernels.warm_up()"
	$(BIN)/pytest $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The generator is pinned low, in an environment of its own: stubs do not load on a runtime older than it.
stubs: .venv/installed
	$(BIN)/uv venv -q --allow-existing -p $(BIN)/python .venv-stubs
	$(BIN)/uv pip install -q -p .venv-stubs -r requirements/stubs.txt
	proto/generate.sh .venv-stubs/bin/python

LOCK := $(BIN)/uv pip compile -q --upgrade --universal --python-version $(PYTHON_VERSION) --no-annotate --custom-compile-command "make lock"
lock:
	$(LOCK) pyproject.toml --all-extras --group dev -o requirements/dev.lock
	$(LOCK) pyproject.toml --all-extras -c requirements/dev.lock -o requirements/runtime.lock

# Runs the tests on the oldest version of each dependency that pyproject.toml allows.
floors: .venv/installed
	$(BIN)/uv venv -q --clear -p $(BIN)/python .venv-floors
	$(BIN)/uv pip compile -q -p .venv-floors --resolution lowest-direct --all-extras pyproject.toml -o .venv-floors/lock
	$(BIN)/uv pip install -q -p .venv-floors -r .venv-floors/lock --group dev -e .
	.venv-floors/bin/pytest $(ARGS)

# Checks that everything in the image has a wheel for Arm.
arm: .venv/installed
	$(BIN)/uv pip install -q -p .venv --dry-run --no-deps --only-binary :all: --target .venv-arm \
		--python-platform aarch64-manylinux_2_36 --python-version $(PYTHON_VERSION) -r requirements/runtime.lock

.venv/installed: pyproject.toml requirements/dev.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c requirements/dev.lock uv
	$(BIN)/uv pip install -q -p .venv --compile-bytecode -r requirements/dev.lock -e .
	touch $@
