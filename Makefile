# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEVICE ?= cpu
OLD_PYTHON ?= python3.12
NEW_PYTHON ?= python3.14

.PHONY: demo test test-full test-gpu-kernels test-versions gpu-report lint bench notebooks docs dist

demo: $(VENV)/base.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/dev.installed
	$(BIN)/pytest -n 2 $(ARGS)

test-full: $(VENV)/frameworks/installed
	$(BIN)/pytest -n 2 --slow $(ARGS)

test-gpu-kernels: $(VENV)/dev.installed
	$(BIN)/pytest -n 2 --slow --exhaustive tests/gpu_kernels $(ARGS)

# The oldest torch that the package declares, and the newest. Each takes gigabytes to install.
test-versions: $(VENV)-old/installed $(VENV)-new/installed
	$(VENV)-old/bin/pytest -n 2 $(ARGS)
	$(VENV)-new/bin/pytest -n 2 $(ARGS)

# It installs nothing, so that it uses the torch that was built for the GPU.
gpu-report:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# DeepSpeed builds its kernel with the ninja that lies beside it.
bench: $(VENV)/bench.installed $(VENV)/frameworks/installed
	PYTHONPATH=$(VENV)/frameworks PATH="$(abspath $(VENV))/frameworks/bin:$$PATH" \
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ARGS)

notebooks: $(VENV)/dev.installed
	$(BIN)/jupyter-execute --inplace notebooks/*.ipynb

docs: $(VENV)/dev.installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

dist: $(VENV)/dev.installed
	$(BIN)/python -m build

$(VENV)/%.installed: $(wildcard requirements/*.txt) pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements/$*.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

$(VENV)/frameworks/installed: requirements/frameworks.txt $(VENV)/dev.installed
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --upgrade --target $(@D) --requirement $<
	touch $@

$(VENV)-old/installed: ENDS = $(OLD_PYTHON) torch==2.11.0
$(VENV)-new/installed: ENDS = $(NEW_PYTHON) torch
$(VENV)-%/installed: requirements/tests.txt requirements/common.txt pyproject.toml
	$(word 1,$(ENDS)) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade $(word 2,$(ENDS)) --requirement $<
	$(@D)/bin/pip install --quiet --no-deps --editable .
	touch $@
