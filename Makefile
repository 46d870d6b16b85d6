# Every target creates its environment if it is missing, and installs what it needs there.

PYTHON ?= python3
VENV ?= .venv
PINS ?= torch==2.13.0
BIN := $(VENV)/bin
# Most installed modules are never imported. Python compiles the others at their first import, and
# must keep the result, as the tests start many processes.
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Each core has a worker, so further threads in NumPy and torch would only spin.
test test-long: export OMP_NUM_THREADS = 1

OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.15
FLOORS_VENV ?= .venv-floors
NEWEST_VENV ?= .venv-newest
FLOORS = $(shell $(OLDEST_PYTHON) -m tests.floors)

.PHONY: samples docs test test-long test-floors test-newest lint

samples: $(VENV)/has-package
	$(BIN)/tilec sample all

# The manual as a site, in site/. To search it, serve it: `mkdocs serve`.
docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

test: $(VENV)/has-test
	$(BIN)/pytest -n auto

test-long: $(VENV)/has-test
	$(BIN)/pytest -n auto --dist worksteal -m long

# The oldest release of each requirement that pyproject.toml allows.
test-floors:
	$(MAKE) test PYTHON=$(OLDEST_PYTHON) VENV=$(FLOORS_VENV) PINS='$(FLOORS)'

test-newest:
	$(MAKE) test PYTHON=$(NEWEST_PYTHON) VENV=$(NEWEST_VENV) PINS=torch

lint: $(VENV)/has-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-package: pyproject.toml | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/has-dev: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@

$(VENV)/has-docs: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[docs]'
	touch $@

# torch's default Linux build pins a Triton and a CUDA toolkit that conflict with the peers'. So
# torch goes in first, and the peers join only a CPU build; without them, their tests skip.
$(VENV)/has-test: pyproject.toml | $(BIN)/python
	$(PIP) $(filter torch%,$(PINS))
	$(PIP) $(PINS) --editable '.[test,jax]'
	if $(BIN)/python -c 'import sys, torch; sys.exit(bool(torch.version.cuda) or sys.platform != "linux")'; \
	then $(PIP) $(PINS) --editable '.[test,peers]'; fi
	touch $@
