PYTHON ?= python3
VENV ?= .venv
LOWEST ?= .venv-lowest
VISION ?= .venv-vision
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Two processes share the cores, so idle BLAS and OpenMP threads must sleep instead of spinning.
SLEEPING := OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=PASSIVE
# By default xdist starts the files with the fewest tests last, and those of SLURM and of several hosts are long.
PYTEST := -m pytest -n 2 --dist loadfile --no-loadscope-reorder
# These take a model and its data to a stored result, by way of the command, Dask, HDF5 and a report.
# Of the two that are left out, one builds a wheel, and one reads a file in a way that torch 2.10 does not offer.
QUICK := tests/runs/test_capacity.py tests/cli/test_commands.py tests/cluster/test_no_hangs.py \
	tests/data/test_containers.py tests/models/test_copies.py tests/analysis/test_reports.py \
	-k "not from_a_wheel and not read_in_place"

.PHONY: demo test quick test-lowest test-vision lint bench

demo: $(VENV)/.product
	$(BIN)/concap demo

# The tests start many interpreters, and without cached bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

test: $(VENV)/.dev
	$(SLEEPING) $(BIN)/python $(PYTEST) $(ARGS)

quick: $(VENV)/.dev
	$(SLEEPING) $(BIN)/python $(PYTEST) $(QUICK) $(ARGS)

# The quick tests, with every dependency at the lowest version that pyproject.toml allows.
test-lowest: $(LOWEST)/.ready
	$(SLEEPING) $(LOWEST)/bin/python $(PYTEST) $(QUICK) $(ARGS)

# PyPI's torchvision imports only beside PyPI's torch, so these tests have an environment of their own.
test-vision: $(VISION)/.ready
	$(SLEEPING) $(VISION)/bin/python -m pytest tests/recipes tests/models/test_hub.py -k "timm or torchvision" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m bench $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[$*]'
	touch $@

$(LOWEST)/.ready: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --no-compile $$($(LOWEST)/bin/python .ci/lowest.py) pytest pytest-xdist hypothesis --editable .
	touch $@

$(VISION)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VISION)
	$(VISION)/bin/python -m pip install --quiet --no-compile timm pandas pytest hypothesis --editable '.[hf]'
	touch $@
