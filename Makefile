PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint static static-values gate baseline

run: .venv/.bench  ## the main job beside eager PyTorch: error, time and peak memory
	$(BIN)/flce bench --providers floor flce eager

test: .venv/.dev
	$(BIN)/pytest tests/correctness -n auto --maxprocesses 12

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

static: .venv/.dev  ## the gate's tier that needs no GPU
	$(BIN)/pytest tests/perf -m static

static-values: .venv/.dev
	$(BIN)/pytest tests/perf -m static --renew-static

gate: .venv/.dev  ## needs a GPU
	$(BIN)/pytest tests/perf --benchmark-compare

baseline: .venv/.dev  ## needs a GPU
	$(BIN)/pytest tests/perf --renew-baseline

# .venv/.NAME says that the extra NAME is installed.
.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
