# Each target makes the virtual environment that it needs. Pass arguments in ARGS:
#   make serve ARGS="--replicas 2"        make test ARGS="tests/worker -x"

PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*.* csrc/*/*)
STAGE := build/stage
QUANTIZERS ?= build/quantizers
QUICK_TESTS := tests/cluster tests/kvmesh tests/router tests/worker/cache tests/worker/scheduler

.PHONY: serve test test-full test-quick test-quantizers lint format install dev clean

serve: $(VENV)/.installed
	@exec $(BIN)/kvmesh serve $(ARGS)

test: $(VENV)/.developing
	$(BIN)/pytest -n $(JOBS) -m "not full" $(ARGS)

test-full: $(VENV)/.developing
	$(BIN)/pytest -n $(JOBS) $(ARGS)

test-quick: $(VENV)/.developing
	$(BIN)/pytest -n $(JOBS) -m "not slow" $(QUICK_TESTS) $(ARGS)

# Against checkpoints that the real tools write. They get an environment of their own.
test-quantizers: $(VENV)/.developing $(QUANTIZERS)/.installed
	$(BIN)/python -m tests.quantizers $(QUANTIZERS)/bin/python $(ARGS)

$(QUANTIZERS)/.installed: tests/quantizers/requirements.txt
	$(PYTHON) -m venv $(QUANTIZERS)
	$(QUANTIZERS)/bin/python -m pip install --quiet --requirement $<
	@touch $@

# mypy and import-linter read links in the wheel's layout; -S keeps the editable install out of sight.
lint: $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(STAGE) && mkdir -p $(STAGE)/kvmesh
	ln -s $(abspath $(wildcard kvmesh/*) cluster router worker) $(STAGE)/kvmesh
	cd $(STAGE) && $(abspath $(BIN))/mypy --config-file $(abspath pyproject.toml) --cache-dir $(abspath .mypy_cache)
	cd $(STAGE) && PYTHONPATH=$(abspath $(wildcard $(VENV)/lib/*/site-packages)) \
		$(abspath $(BIN))/python -S $(abspath $(BIN))/lint-imports --no-cache --config $(abspath pyproject.toml)

format: $(VENV)/.developing
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

install: $(VENV)/.installed
dev: $(VENV)/.developing

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing kvmesh into $(VENV). The first time, this takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.developing: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing kvmesh and its test tools into $(VENV). The first time, this takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@touch $@ $(VENV)/.installed

clean:
	rm -rf $(VENV) build dist
