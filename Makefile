# PyPI's torch for Linux brings several GB of CUDA. For PyTorch's CPU build instead: make serve TORCH=cpu
# ARGS goes to the program that a target runs, as in: make serve ARGS="openai-community/gpt2 --port 9000"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install serve test lint test-gpu test-deploy test-clients test-coding-agents test-llama-cpp test-install test-ray test-arm bench soak

# Make the environment that the target lies in, with the packages of the first prerequisite.
define environment
	$(PYTHON) -m venv $(@D)
	$(if $(filter cpu,$(TORCH)),$(@D)/bin/pip install --no-deps --index-url https://download.pytorch.org/whl/cpu $$(grep '^torch==' $<))
	$(@D)/bin/pip install -r $<
	touch $@
endef

$(VENV)/.requirements: requirements/serve.txt
	$(environment)

$(VENV)/.installed: $(VENV)/.requirements pyproject.toml setup.py $(wildcard tokenloom/kernels/cpu/*.[ch])
	$(BIN)/pip install --no-deps -e .
	touch $@

$(VENV)/.with-%: requirements/%.txt $(VENV)/.requirements
	$(BIN)/pip install -r $<
	touch $@

$(VENV)/.with-templates: requirements/templates.txt $(VENV)/.requirements
	$(BIN)/pip install --no-deps -r $<
	touch $@

.venv-clients/.requirements: requirements/clients.txt
	$(environment)

.venv-coding-agents/.installed: requirements/coding-agents.txt
	npm install --prefix $(@D) --no-audit --no-fund $$(grep -v '^#' $<)
	touch $@

.venv-tools/.installed: .ci/tools
	.ci/tools $(@D)
	touch $@

install: $(VENV)/.installed

serve: install
	$(BIN)/tokenloom serve $(ARGS)

# The processes share the cores, so none may spin while it waits.
test: install $(VENV)/.with-dev $(VENV)/.with-templates
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: install $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: install $(VENV)/.with-gpu
	$(BIN)/pytest --confcutdir tests/gpu tests/gpu $(ARGS)

test-deploy: install $(VENV)/.with-dev $(VENV)/.with-deploy .venv-tools/.installed
	PATH="$(abspath $(BIN)):$(abspath .venv-tools/bin):$$PATH" pytest tests/deploy $(ARGS)

test-clients: install .venv-clients/.requirements
	SERVER_PROGRAM=$(abspath $(BIN))/tokenloom .venv-clients/bin/pytest --confcutdir tests/clients \
		--ignore tests/clients/coding_agents tests/clients $(ARGS)
	$(MAKE) test-coding-agents ARGS=

test-coding-agents: install $(VENV)/.with-dev .venv-coding-agents/.installed
	PATH="$(abspath .venv-coding-agents/node_modules/.bin):$$PATH" $(BIN)/pytest tests/clients/coding_agents $(ARGS)

# LLAMA_CPP names llama.cpp's source, built in build/. MODELS may name a folder of OWNER/NAME/config.json.
test-llama-cpp: install $(VENV)/.with-dev $(VENV)/.with-llama-cpp
	$(BIN)/pytest tests/llama_cpp $(ARGS)

test-install: install $(VENV)/.with-dev
	$(BIN)/pytest tests/install $(ARGS)

test-ray:
	$(MAKE) VENV=.venv-ray install .venv-ray/.with-ray
	tests/ray/isolated .venv-ray/bin/pytest tests/ray $(ARGS)

test-arm: $(VENV)/.requirements
	PIP=$(BIN)/pip tests/arm/run

bench: install
	$(BIN)/python -m benchmarks.cpu $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.serving.soak $(ARGS)
	$(BIN)/python -m benchmarks.serving.swaps
