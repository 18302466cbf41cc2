# PyPI's torch for Linux brings several GB of CUDA. For PyTorch's CPU build instead: make serve TORCH=cpu
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNEL_SOURCES := $(wildcard tokenloom/kernels/cpu/*.[ch])

.PHONY: install serve test lint

install: $(VENV)/.installed

$(VENV)/.requirements: requirements/serve.txt
	$(PYTHON) -m venv $(VENV)
ifeq ($(TORCH),cpu)
	$(BIN)/pip install --no-deps --index-url https://download.pytorch.org/whl/cpu $$(grep '^torch==' $<)
endif
	$(BIN)/pip install -r $<
	touch $@

$(VENV)/.installed: $(VENV)/.requirements pyproject.toml setup.py $(KERNEL_SOURCES)
	$(BIN)/pip install --no-deps -e .
	touch $@

$(VENV)/.dev: $(VENV)/.requirements requirements/dev.txt
	$(BIN)/pip install -r requirements/dev.txt
	touch $@

serve: install
	$(BIN)/tokenloom serve $(ARGS)

test: install $(VENV)/.dev
	$(BIN)/pytest $(ARGS)

lint: install $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
