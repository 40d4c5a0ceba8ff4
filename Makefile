# Each target builds its own virtual environment. Choose the interpreter with PYTHON=python3.x.
PYTHON ?= python3
VENVS := .venv/$(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")

EXTRAS_demo = tutorials
EXTRAS_test = tutorials,onnx,test
EXTRAS_lint = tutorials,lint
EXTRAS_tutorials = tutorials,onnx,notebooks
EXTRAS_peers = tutorials,test,peers
EXTRAS_lipschitz = tutorials,lipschitz-peers

.PHONY: demo test lint tutorials peers bench scaling robustness lipschitz

$(VENVS)/%/installed: setup.cfg
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS_$*)]"
	touch $@

demo: $(VENVS)/demo/installed
	$(<D)/bin/python tutorials/quickstart.py

test: $(VENVS)/test/installed
	OMP_NUM_THREADS=1 $(<D)/bin/pytest --quiet --numprocesses=auto

lint: $(VENVS)/lint/installed
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy

# NOTEBOOK_FLAGS=--inplace saves the new outputs.
tutorials: $(VENVS)/tutorials/installed
	PYTHONSTARTUP="$(abspath tests/notebook_startup.py)" PATH="$(abspath $(<D))/bin:$$PATH" \
		jupyter execute $(NOTEBOOK_FLAGS) tutorials/*.ipynb

peers: $(VENVS)/peers/installed
	$(<D)/bin/pytest --quiet tests/peers/test_*.py

# BENCH_FLAGS=--help lists the options of the targets below.
bench: $(VENVS)/peers/installed
	$(<D)/bin/python -m benchmarks.speed $(BENCH_FLAGS)

scaling: $(VENVS)/demo/installed
	$(<D)/bin/python -m benchmarks.scaling $(BENCH_FLAGS)

robustness: $(VENVS)/peers/installed
	$(<D)/bin/python -m benchmarks.robustness $(BENCH_FLAGS)

lipschitz: $(VENVS)/lipschitz/installed
	$(<D)/bin/python -m benchmarks.lipschitz $(BENCH_FLAGS)
