# Each target sets up .venv first if it has to.

PYTHON ?= python3
PYTEST_FLAGS ?= --numprocesses=2 --dist=loadfile --no-loadscope-reorder
ACCELERATOR ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),cuda,cpu)
VENV := .venv
BIN := $(VENV)/bin
COMMA := ,

.PHONY: install demo test lint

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

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Keel needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml
	@$(MAKE) --no-print-directory install

# PyTorch's own CUDA libraries can replace JAX's, so on a GPU machine the tests that compare with it skip.
$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[dev$(if $(filter cuda,$(ACCELERATOR)),,$(COMMA)bench)]"
	@touch $@
