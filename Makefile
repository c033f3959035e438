# Each target makes the virtual environment that it needs. To choose its Python: make PYTHON=/path/to/python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = -m pip install --quiet --disable-pip-version-check --no-compile
INSTALL = $(BIN)/python $(PIP)
WORKERS ?= 2
# pyproject.toml explains the markers.
PYTEST = -m pytest -q -n $(WORKERS) --dist=worksteal $(PYTEST_FLAGS)
# uv builds the environments with other versions, since it can choose the lowest and can find another Python.
UV = $(VENV)-uv/bin/uv
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.12
# The slow tests and the benchmark run llama.cpp: one that is on PATH, or else conda-forge's, installed here.
LLAMA_CPP = $(VENV)-llama
LLAMA_CPP_PACKAGE ?= llama.cpp=9222=cpu*
WITH_LLAMA_CPP = PATH="$$PATH:$(abspath $(LLAMA_CPP))/bin"
# Where pyenv is in use, it hides the versions that are not selected.
ALL_PYTHONS = PYENV_VERSION="$$(pyenv version-name 2>/dev/null):$$(pyenv versions --bare 2>/dev/null | paste -sd: -)"

USABLE = import sys, ensurepip; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11 python3.14 python; do \
	$$name -c '$(USABLE)' 2>/dev/null && echo $$name && break; done)

.PHONY: run test test-slow test-all test-oldest test-newest lint bench check-gpu check-cuda check-tpu
.PHONY: check-wheel check-colab constraints llama-cpp

run: $(VENV)/has-base  ## Train a small model of Python, and print samples.
	$(BIN)/python -m gptjax.main --config=configs/quickstart.py $(RUN_FLAGS)
	@printf '\nNext, on a text of your own:\n  source $(BIN)/activate\n  gptjax train --minutes=10 --config.data.source=my_text.txt\n'

test: $(VENV)/has-test  ## The quick tests, which need no outside data.
	$(BIN)/python $(PYTEST) --compile-fast -m "not slow"

test-slow: $(VENV)/has-test $(VENV)/has-reference $(VENV)/has-eval $(VENV)/has-notebooks llama-cpp
	$(WITH_LLAMA_CPP) $(BIN)/python $(PYTEST) -m optimized
	$(WITH_LLAMA_CPP) $(BIN)/python $(PYTEST) --compile-fast -m "slow and not optimized"

test-all: test test-slow  ## Also the tests against PyTorch, llama.cpp, real models and the data in GPTJAX_DATA.

test-oldest: $(VENV)-oldest/has-test  ## The quick tests, with Python and every dependency at its lower bound.
	$(<D)/bin/python $(PYTEST) --compile-fast -m "not slow and not one_version" $(TESTS)

test-newest: $(VENV)-newest/has-test  ## The quick tests, with the newest releases that the bounds allow.
	$(<D)/bin/python $(PYTEST) --compile-fast -m "not slow and not one_version" $(TESTS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-reference llama-cpp  ## Training and decoding speed, beside PyTorch, CTranslate2 and llama.cpp.
	$(BIN)/python experiments/benchmarks/train_step.py
	$(WITH_LLAMA_CPP) $(BIN)/python experiments/benchmarks/decode.py

llama-cpp: $(if $(shell command -v llama-server),,$(LLAMA_CPP)/bin/llama-server)  ## Install it, unless it is on PATH.

check-gpu: $(VENV)/has-reference  ## Check a GPU, and time it beside PyTorch. It needs the `cuda` extra there.
	$(BIN)/python experiments/check_gpu.py

check-cuda: $(VENV)-cuda/has-cuda-compile  ## Compile the train step for GPUs, without one. CUDA_FLAGS=--small is quick.
	$(<D)/bin/python experiments/check_cuda.py $(CUDA_FLAGS)

check-tpu: $(VENV)-tpu/has-tpu  ## Compile the train step for TPUs, without one.
	$(<D)/bin/python experiments/check_tpu.py

check-wheel: $(UV)  ## Install a wheel and the git URL outside the checkout, then train and sample.
	"$(PYTHON)" experiments/check_install.py --uv=$(UV) wheel git

check-colab: $(UV)  ## Run the notebooks' install cell in environments with Colab's versions.
	$(ALL_PYTHONS) "$(PYTHON)" experiments/check_install.py --uv=$(UV) colab

constraints: $(UV)  ## Move constraints.txt to the newest releases. Run .ci/run before you commit it.
	$(UV) pip compile --quiet --universal --python-version=3.11 --no-annotate --extra=test --extra=lint \
		--upgrade --custom-compile-command="make constraints" --output-file=constraints.txt setup.cfg

$(VENV)/pyvenv.cfg $(VENV)-uv/pyvenv.cfg:
	@"$(PYTHON)" -c '$(USABLE)' 2>/dev/null || { \
		echo "gptjax needs Python 3.11 or later, with its venv module. Install one, then run make again:"; \
		echo "  Debian, Ubuntu:  sudo apt install python3.11-venv  (or python3-venv, where python3 is new enough)"; \
		echo "  macOS:           brew install python@3.12"; \
		echo "  anywhere:        pip install uv && uv python install 3.12"; exit 1; }
	"$(PYTHON)" -m venv $(@D)

$(VENV)/has-base: setup.cfg constraints.txt | $(VENV)/pyvenv.cfg
	$(INSTALL) --constraint=constraints.txt --editable .
	@touch $@

$(VENV)/has-%: $(VENV)/has-base
	$(INSTALL) --constraint=constraints.txt --editable ".[$*]"
	@touch $@

$(LLAMA_CPP)/bin/llama-server:
	@command -v micromamba > /dev/null || { \
		echo "This needs llama.cpp. Put its programs on PATH, or install micromamba, then run make again."; exit 1; }
	micromamba create --yes --quiet --prefix="$(abspath $(LLAMA_CPP))" --channel=conda-forge "$(LLAMA_CPP_PACKAGE)"

$(UV): | $(VENV)-uv/pyvenv.cfg
	$(@D)/python $(PIP) "uv>=0.9"

$(VENV)-oldest/has-test: setup.cfg | $(UV)
	$(ALL_PYTHONS) $(UV) venv --quiet --clear --python="$(OLDEST_PYTHON)" $(@D)
	$(UV) pip install --quiet --python=$(@D) --resolution=lowest-direct --editable=.
	$(UV) pip install --quiet --python=$(@D) --editable=".[test]"
	@touch $@

$(VENV)-newest/has-test: setup.cfg | $(UV)
	$(ALL_PYTHONS) $(UV) venv --quiet --clear --python="$(NEWEST_PYTHON)" $(@D)
	$(UV) pip install --quiet --python=$(@D) --editable=".[test]"
	@touch $@

$(VENV)-cuda/has-cuda-compile: setup.cfg | $(UV)
	$(ALL_PYTHONS) $(UV) venv --quiet --clear --python="$(NEWEST_PYTHON)" $(@D)
	$(UV) pip install --quiet --python=$(@D) --editable=".[cuda-compile]"
	@touch $@

$(VENV)-tpu/has-tpu: setup.cfg constraints.txt | $(UV)
	$(UV) venv --quiet --clear --python="$(PYTHON)" $(@D)
	$(UV) pip install --quiet --python=$(@D) --constraint=constraints.txt --editable=".[tpu]"
	@touch $@
