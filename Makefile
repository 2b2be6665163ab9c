PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv/lowest
PROMPT ?= Why is the sky blue?

.PHONY: run test test-all pytest test-lowest soak gpu-check lint format

# Many tests start a Python of their own, and each would compile its imports again.
export PYTHONDONTWRITEBYTECODE =

run: .venv/ready
	$(BIN)/tokenmill generate --quant q8_0 --temperature 0 --max-tokens 256 "$(PROMPT)"

# The linters keep only one core busy, so they run beside the tests. A failure of either fails the target.
test: .venv/dev-ready
	$(MAKE) --no-print-directory --jobs=2 lint pytest

# Also every type on every lowering, and the accuracy of the larger model.
test-all: .venv/dev-ready
	$(MAKE) --no-print-directory --jobs=2 lint pytest SELECTION='-m ""'

pytest: .venv/dev-ready
	$(BIN)/pytest -n auto --dist loadgroup $(SELECTION)

# With each dependency at its lower bound, in a second environment that borrows the rest from the first.
test-lowest: .venv/dev-ready
	$(BIN)/python -m tests.lowest $(LOWEST)

# Ten thousand mixed requests, ordinary and hostile, against a server on loopback.
soak: .venv/dev-ready
	$(BIN)/python -m tests.soak

# On a machine with a GPU, and with the packages that $(PYTHON) already has.
gpu-check:
	$(PYTHON) -m tests.gpu

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev-ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# Most of the installed modules are never imported, and Python compiles the others when they are.
.venv/dev-ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch .venv/ready $@
