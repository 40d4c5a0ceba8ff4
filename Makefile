# Each target builds its own virtual environment. Choose the interpreter with PYTHON=python3.x.
PYTHON ?= python3
VENVS := .venv/$(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")

EXTRAS_demo = tutorials
EXTRAS_test = tutorials,onnx,test
EXTRAS_oldest = $(EXTRAS_test)
EXTRAS_lint = tutorials,lint
EXTRAS_tutorials = tutorials,onnx,notebooks,pretrained
EXTRAS_peers = tutorials,test,peers,pretrained
EXTRAS_lipschitz = tutorials,lipschitz-peers
EXTRAS_geometry = tutorials,geometry-peers
EXTRAS_all = tutorials,onnx,test,lint,notebooks,peers,pretrained
# An extra cannot carry these options.
POGO = --no-deps --ignore-requires-python pogo-torch==1.0.2
# These two ask for a newer NumPy than MXNet takes, and run on ours.
SPD_LEARN = --no-deps spd-learn==0.2.1 pyriemann==0.12
# With SHARED=all, the checks use one environment between them. `make test SHARED=oldest` tests the floors.
environment = $(VENVS)/$(or $(SHARED),$(1))/installed

.PHONY: demo test lint tutorials peers bench scaling robustness lipschitz muon wordnet fine-tuning adapters geometry

$(VENVS)/%/installed: setup.cfg
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS_$*)]"
	$(if $(filter peers all,$*),$(@D)/bin/pip install --quiet --disable-pip-version-check $(POGO))
	$(if $(filter geometry,$*),$(@D)/bin/pip install --quiet --disable-pip-version-check $(SPD_LEARN))
	touch $@

# This environment has the oldest version of each package that setup.cfg admits.
$(VENVS)/oldest/installed: export PIP_CONSTRAINT = $(abspath $(VENVS)/oldest.txt)
$(VENVS)/oldest/installed: $(VENVS)/oldest.txt
$(VENVS)/oldest.txt: setup.cfg
	mkdir -p $(@D)
	sed -nE 's/^ +([a-z_-]+)>=([0-9.]+)[^;]*/\1==\2/p' $< > $@

demo: $(VENVS)/demo/installed
	$(<D)/bin/python tutorials/quickstart.py

# TESTS names some files or folders instead of all.
test: $(call environment,test)
	OMP_NUM_THREADS=1 $(<D)/bin/pytest --quiet --numprocesses=auto $(TESTS)

lint: $(call environment,lint)
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy

# NOTEBOOK_FLAGS=--inplace saves the new outputs.
NOTEBOOK_JOBS ?= 1
tutorials: $(call environment,tutorials)
	notebooks=$$($(<D)/bin/python .ci/list_notebooks.py) && echo "$$notebooks" | \
		PYTHONSTARTUP="$(abspath tests/notebook_startup.py)" PATH="$(abspath $(<D))/bin:$$PATH" \
		xargs -n 1 -P $(NOTEBOOK_JOBS) jupyter execute $(NOTEBOOK_FLAGS)

peers: $(call environment,peers)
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

muon adapters: $(VENVS)/demo/installed
	OMP_NUM_THREADS=1 $(<D)/bin/python -m benchmarks.$@ $(BENCH_FLAGS)

wordnet fine-tuning: $(VENVS)/peers/installed
	OMP_NUM_THREADS=1 $(<D)/bin/python -m benchmarks.$(subst -,_,$@) $(BENCH_FLAGS)

geometry: $(VENVS)/geometry/installed
	OMP_NUM_THREADS=1 $(<D)/bin/python -m benchmarks.geometry $(BENCH_FLAGS)
