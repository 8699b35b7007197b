# Each target sets up .venv first if it has to.

PYTHON ?= python3
PYTEST_FLAGS ?= --numprocesses=2 --dist=loadfile --no-loadscope-reorder
ACCELERATOR ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),cuda,cpu)
VENV := .venv
BIN := $(VENV)/bin
COMMA := ,

.PHONY: install demo test lint docs compilers compiler-cuda compiler-tpu

install: | $(BIN)/pip
	$(if $(filter cpu cuda tpu,$(ACCELERATOR)),,$(error ACCELERATOR must be cpu, cuda or tpu))
	@echo "Installing for $(ACCELERATOR). To choose another, as on a login node: make install ACCELERATOR=cuda|tpu|cpu"
	$(BIN)/pip install --quiet --editable ".$(if $(filter cpu,$(ACCELERATOR)),,[$(ACCELERATOR)])"
	@touch $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/python -m asr.train --config=configs/ds2.py
	$(BIN)/python -m segmentation.train

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed
	$(BIN)/python -c 'from common.config import reference; print(reference.page(), end="")' > docs/fields.md

# For --target. They stay out of .venv, where PyTorch's CUDA libraries and theirs could replace each other.
JAX_VERSION = $(shell $(BIN)/python -c 'import importlib.metadata as m; print(m.version("jaxlib"))')
LIBTPU = $(shell $(BIN)/python -c 'import importlib.metadata as m; print(*[r.split(";")[0] for r in m.requires("jax") if r.startswith("libtpu")][:1])')
ADD_COMPILER = $(BIN)/pip install --quiet --no-compile --upgrade --target

compilers: compiler-cuda compiler-tpu
	@echo 'To use them: export PYTHONPATH=$(CURDIR)/.compilers/cuda:$(CURDIR)/.compilers/tpu'

compiler-cuda: $(VENV)/.installed
	$(ADD_COMPILER) .compilers/cuda "jax-cuda12-plugin[with-cuda]==$(JAX_VERSION)"

compiler-tpu: $(VENV)/.installed
	$(ADD_COMPILER) .compilers/tpu --no-deps "$(LIBTPU)"

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Keel needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml
	@$(MAKE) --no-print-directory install

# PyTorch's own CUDA libraries can replace JAX's, so on a GPU machine the tests that compare with it skip.
$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[dev$(if $(filter cuda,$(ACCELERATOR)),,$(COMMA)bench)]"
	@touch $@
