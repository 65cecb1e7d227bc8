PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# Compiling every module of every package takes a third of an install. Python compiles the few that run, and keeps them.
INSTALL = $(BIN)/pip install --quiet --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint install

demo: install
	JAX_PLATFORMS=cpu $(BIN)/cubit train demo --run-dir runs/demo
	JAX_PLATFORMS=cpu $(BIN)/cubit eval runs/demo --lengths 64,256,1024

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: install
	$(INSTALL) '.[tasks,ci]'
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: $(VENV)/installed

$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[dev]'
	touch $@
