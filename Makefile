PYTHON ?= python3
BIN := .venv/bin

# The tests of a file share compiled programs, so one worker runs them all.
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-matrix check bench bench-plan bench-tables docs notebooks

demo: .venv/examples.installed
	$(BIN)/python examples/digits.py

test: .venv/dev.installed
	$(BIN)/python $(PYTEST) -m "not slow"
	$(BIN)/python $(PYTEST) -m "not slow" tests/sharding

# $(1) is a version of Python, and $(2) a setting of JAX.
define test-all
	$(BIN)/uv venv --quiet --allow-existing --python $(1) build/python$(1)
	$(BIN)/uv pip install --quiet --python build/python$(1) --upgrade --editable '.[dev]'
	$(2) build/python$(1)/bin/python $(PYTEST)
	$(2) build/python$(1)/bin/python $(PYTEST) tests/sharding
endef

test-matrix: .venv/dev.installed
	$(call test-all,3.15,JAX_NUMPY_DTYPE_PROMOTION=strict)
	$(call test-all,3.14,JAX_ENABLE_X64=1)

check: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/benchmarks.installed
	$(BIN)/python -m benchmarks run $(ARGS)

# The CUDA plugin gets its own environment, because JAX tries to load it in every process.
bench-plan: $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python build/plan
	$(BIN)/uv pip install --quiet --python build/plan --editable '.[plan]'
	JAX_PLATFORMS=cpu build/plan/bin/python -m benchmarks run $(or $(ARGS),'h100_*')

bench-tables: .venv/plot.installed
	$(BIN)/python -m benchmarks tables --chart

docs: .venv/docs.installed
	$(BIN)/mkdocs build

notebooks: .venv/notebooks.installed
	$(BIN)/jupyter nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False notebooks/*.ipynb

# An existing .venv is reused, unless PYTHON is given and has another version.
get-version = $(shell $(1) -c 'import sys; print(sys.version)' 2>/dev/null)
ifneq ($(origin PYTHON),file)
ifneq ($(call get-version,$(PYTHON)),$(call get-version,$(BIN)/python))
.PHONY: .venv/pyvenv.cfg
endif
endif

.venv/pyvenv.cfg:
	$(PYTHON) -m venv --clear .venv

# uv installs everything else, because pip cannot apply pyproject.toml's dependency override.
$(BIN)/uv: .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet uv
	touch $@

# The stem names an extra in pyproject.toml.
.venv/%.installed: pyproject.toml $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv --editable '.[$*]'
	touch $@
