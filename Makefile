PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv/lowest
PROMPT ?= Why is the sky blue?

.PHONY: run test test-all test-lowest soak gpu-check lint format

# Many tests start a Python of their own, and each would compile the package again.
test test-all test-lowest: export PYTHONDONTWRITEBYTECODE =

run: .venv/ready
	$(BIN)/tokenmill generate --quant q8_0 --temperature 0 --max-tokens 256 "$(PROMPT)"

test: lint
	$(BIN)/pytest -n auto --dist loadgroup

# Also every type on every lowering, and the accuracy of the larger model.
test-all: lint
	$(BIN)/pytest -n auto --dist loadgroup -m ""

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

.venv/dev-ready: .venv/ready
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
