PYTHON ?= python3.11
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install java seaweedfs demo test-unit test test-slow test-cluster test-install lint docs bench constraints

install: $(INSTALLED)

# TensorFlow imports twice as slowly without bytecode, and every worker imports it.
$(INSTALLED): pyproject.toml constraints.txt
	@command -v $(PYTHON) >/dev/null || \
		{ echo "orcalike needs Python 3.11. Install it, or run: make PYTHON=/path/to/python"; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -q orcalike
	touch $@

java: $(INSTALLED)
	@$(BIN)/python -c 'from orcalike.cluster.java import require_java; require_java()'

demo: java
	$(BIN)/python tutorials/digits.py

SELECT := not slow
ENGINE_TESTS := $(addprefix tests/,cluster jobs lifecycle large)

test-unit: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "$(SELECT)" tests/unit tests/threaded $(ARGS)

test: java test-unit
	$(BIN)/python -m pytest -m "$(SELECT)" $(ENGINE_TESTS) $(ARGS)

test-slow: java
	$(BIN)/python -m pytest -m slow $(ARGS)

# An S3 server for the tests, which skip without it.
seaweedfs: $(INSTALLED)
	test -x .venv/seaweedfs/bin/weed || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/seaweedfs" -c conda-forge seaweedfs

test-cluster: java seaweedfs
	$(BIN)/python -m pytest tests/multinode $(ARGS)

test-install: java
	tests/installed.sh

docs: $(INSTALLED)
	$(BIN)/python docs/build_api.py > docs/api.md

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: java
	for name in training cold_job inference adapt recovery cost_model scaling coordinator; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; done

constraints:
	$(BIN)/uv pip freeze --quiet --python $(BIN)/python --exclude-editable \
		| grep -v -E '^(pip|setuptools)==' > constraints.txt
