# The version in .python-version has every extra. A machine without it uses its own Python.
PINNED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(if $(shell $(PINNED_PYTHON) -c 'print(1)' 2>/dev/null),$(PINNED_PYTHON),python3)
BIN := .venv/bin
# pyenv would read .python-version, and fail where that version is not installed.
ifeq ($(shell $(PYTHON) -c 'print(1)' 2>/dev/null),)
PYTHON := $(shell cd / && python3 -c 'import sys; print(sys.executable)')
endif

# A directory of public data beside the checkout is used unless RNN_ADV_DATA names another.
RNN_ADV_DATA ?= $(abspath $(wildcard ../shared/data))
export RNN_ADV_DATA

.PHONY: demo test lint bench

demo: .venv/installed
	$(BIN)/rnn-adv reproduce --data local --sample 5000 --seeds 2 -o build/demo

test: .venv/installed-test
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.speed $(ROWS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@
