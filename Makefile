PYTHON ?= python3
BIN := .venv/bin
TESTS := $(BIN)/pytest tests/correctness -n auto --maxprocesses 12 --dist worksteal
MAIN_PACKAGES := torch|triton|numpy|transformers|trl|peft|accelerate|deepspeed|liger.kernel|pytest|mypy|ruff
# make turns every failure into its own status 2, so say when the gate's was 125.
EXPLAIN = || { status=$$?; [ $$status -ne 125 ] || \
	echo 'The gate could not tell. Run it again when nothing else uses the GPU.' >&2; exit $$status; }

.PHONY: run test test-slow lint static static-values gate baseline newest

run: .venv/.bench  ## the main job beside eager PyTorch: error, time and peak memory
	$(BIN)/flce bench --providers floor flce eager

test: .venv/.dev
	$(TESTS) -m 'not slow'

test-slow: .venv/.dev  ## the other combinations and seeds, and every GPU architecture
	$(TESTS) -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

static: .venv/.dev  ## the gate's tier that needs no GPU
	$(BIN)/pytest tests/perf -m static

static-values: .venv/.dev
	$(BIN)/pytest tests/perf -m static --renew-static

gate: .venv/.dev  ## needs a GPU
	$(BIN)/pytest tests/perf --benchmark-compare $(EXPLAIN)

baseline: .venv/.dev  ## needs a GPU
	$(BIN)/pytest tests/perf --renew-baseline $(EXPLAIN)

newest: | $(BIN)/pip  ## move .venv to the newest PyTorch, and print the versions
	$(BIN)/pip install --quiet --upgrade --requirement requirements.txt --editable '.[dev]'
	touch .venv/.dev
	@$(BIN)/python --version
	@$(BIN)/pip list --format=freeze | grep -iE '^($(MAIN_PACKAGES))=='

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# .venv/.NAME says that the extra NAME is installed.
.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
