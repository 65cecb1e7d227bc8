PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin

# The same packages but for tokenizers before 1.0, which transformers and the first release need.
EARLIER = $(abspath $(VENV))/earlier
PACKAGES = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# PyTorch and transformers without JAX, to load exports and to check imports.
TORCH = .venv-torch

# Compiling every module of every package takes a third of an install. Python compiles the few that run, and keeps them.
INSTALL = $(BIN)/pip install --quiet --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo study test test-slow test-earlier lint install

demo: install
	JAX_PLATFORMS=cpu $(BIN)/cubit train demo --run-dir runs/demo
	JAX_PLATFORMS=cpu $(BIN)/cubit eval runs/demo --lengths 64,256,1024

# docs/study.md. BOOKS is the corpus, and HELD_OUT is a file of whole books that no run trains on.
JOBS ?= 2
NOVELS = $(BIN)/cubit sweep study "data.path=$(BOOKS)" "data.validation_path=$(HELD_OUT)" --out runs/novels --jobs $(JOBS)
REPORT = $(BIN)/cubit compare --best-over optimizer.learning_rate
study: install
	$(if $(and $(BOOKS),$(HELD_OUT)),,$(error Give the novels, as in: make study BOOKS=books HELD_OUT=books/02.jsonl.zst))
	$(NOVELS) --only seed0,seed1,seed2,seed3
	$(NOVELS) --only widened,cubit,shared-key
	$(REPORT) runs/novels --baseline widened --out runs/novels.html
	$(BIN)/cubit sweep probes --out runs/probes --jobs $(JOBS) --only attention,cubit,shared-key
	$(REPORT) runs/probes --out runs/probes.html

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: $(VENV)/slow $(TORCH)/installed
	CUBIT_RELEASE_PYTHON=$(EARLIER)/bin/python CUBIT_TORCH_PYTHON=$(abspath $(TORCH))/bin/python \
		$(BIN)/pytest -q -n 2 --dist loadfile -m slow

test-earlier: $(EARLIER)/installed
	$(EARLIER)/bin/python -m pytest -q -m '' tests/data/test_tokenizer.py tests/data/test_store.py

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

$(VENV)/slow: $(EARLIER)/installed
	$(INSTALL) '.[tasks,ci]'
	touch $@

$(EARLIER)/installed: $(VENV)/installed
	$(BIN)/python -m venv --without-pip $(EARLIER)
	$(BIN)/pip --python $(EARLIER)/bin/python install --quiet --no-deps --ignore-installed 'tokenizers<1'
	echo "import site; site.addsitedir('$$($(BIN)/python $(PACKAGES))')" > "$$($(EARLIER)/bin/python $(PACKAGES))/main.pth"
	touch $@

$(TORCH)/installed:
	$(PYTHON) -m venv $(TORCH)
	$(TORCH)/bin/pip install --quiet --no-compile torch 'transformers>=5' accelerate 'lm-eval>=0.4.13'
	touch $@
