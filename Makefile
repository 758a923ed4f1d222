PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder
CHECK_PYTHON = $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"Python 3.11 or later is needed. Name one, as in: make PYTHON=python3.12")'

.PHONY: servers demo test test-fast test-floors test-cuda lint setup

demo: setup
	$(BIN)/curlora run demo

test: .venv/.dev servers
	$(PYTEST)

test-fast: .venv/.dev
	$(PYTEST) -m "not real_data and not slow"

test-floors: .venv-floors/.dev
	$(subst .venv,.venv-floors,$(PYTEST)) -m "not real_data"

test-cuda: .venv/.dev
	$(BIN)/python -m pytest --cuda tests/cuda

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/.installed

# The tests of served models need these. Each has its own prefix, since their libraries clash.
servers: .servers/llama.cpp/bin .servers/ollama/bin

.servers/%/bin:
	@micromamba create --quiet --yes --prefix "$(CURDIR)/.servers/$*" --override-channels \
		--channel conda-forge "$*=*=cpu*" || \
		echo "$* was not installed, which takes micromamba. Unless it is on the PATH, its tests are skipped."

.venv/.installed: pyproject.toml constraints.txt
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

.venv-floors/.dev: pyproject.toml constraints-floors.txt
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv --clear .venv-floors
	.venv-floors/bin/pip install --quiet -c constraints-floors.txt -e ".[test]"
	touch $@
