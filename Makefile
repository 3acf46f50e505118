IS_SUPPORTED := import ensurepip, sys; assert (3, 11) <= sys.version_info < (3, 14)
ifndef PYTHON
PYTHON := $(shell for name in python3.11 python3.12 python3.13 python3 python; do \
	$$name -c '$(IS_SUPPORTED)' 2>/dev/null && echo $$name && break; done)
endif
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install java seaweedfs azurite kubernetes pretrained demo test-unit test-unit-slow test \
	test-slow test-cluster test-install test-versions lint docs bench constraints

install: $(INSTALLED)

# TensorFlow imports twice as slowly without bytecode, and every worker imports it.
$(INSTALLED): pyproject.toml constraints.txt
	@test -x $(BIN)/python || $(or $(PYTHON),false) -c '$(IS_SUPPORTED)' 2>/dev/null || { echo \
		"orcalike needs Python 3.11 to 3.13 with venv. Install one, or run: make PYTHON=/path/to/python"; exit 1; }
	test -x $(BIN)/python || $(or $(PYTHON),false) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -q orcalike
	touch $@

java: $(INSTALLED)
	@$(BIN)/python -c 'from orcalike.cluster.java import require_java; require_java()'

demo: java
	@$(BIN)/python tutorials/digits.py

SELECT := not slow
UNIT_TESTS := tests/unit tests/threaded
ENGINE_TESTS := $(addprefix tests/,cluster jobs lifecycle large)

test-unit: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(UNIT_TESTS) $(ARGS)

# These only compute, so they can give way to other work.
test-unit-slow: $(INSTALLED)
	nice -n 19 $(BIN)/python -m pytest --timeout 900 -m slow $(UNIT_TESTS) $(ARGS)

test: java test-unit
	$(BIN)/python -m pytest -m "$(SELECT)" $(ENGINE_TESTS) $(ARGS)

# The slow tests skip those that need a model which is neither cached nor within reach.
pretrained: $(INSTALLED)
	$(BIN)/python tests/pretrained.py

test-slow: java
	$(BIN)/python -m pytest -m slow $(ARGS)

# An S3 server for the tests, which skip without it.
seaweedfs: $(INSTALLED)
	test -x .venv/seaweedfs/bin/weed || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv/seaweedfs" -c conda-forge seaweedfs

# The same for Microsoft's emulator of Azure Blob Storage.
azurite: $(INSTALLED)
	test -x .venv/azurite/node_modules/.bin/azurite-blob || ! command -v npm >/dev/null || \
		npm install --silent --no-audit --no-fund --prefix .venv/azurite azurite@3.35.0

# The same for a Kubernetes API server.
kubernetes: $(INSTALLED)
	test -x .venv/kubernetes/bin/kube-apiserver || ! command -v micromamba >/dev/null || micromamba \
		create --quiet --yes --prefix "$(CURDIR)/.venv/kubernetes" -c conda-forge kubernetes-server etcd

test-cluster: java seaweedfs azurite kubernetes
	$(BIN)/python -m pytest tests/multinode $(ARGS)

test-install: java
	tests/installed.sh

test-versions: $(INSTALLED)
	tests/versions/run.sh $(ARGS)

docs: $(INSTALLED)
	$(BIN)/python docs/build_api.py > docs/api.md

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: java
	for name in training cold_job inference adapt recovery repeated_kills large_model \
			rounds cost_model scaling coordinator self_check readers; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; done

constraints:
	$(BIN)/uv pip freeze --quiet --python $(BIN)/python --exclude-editable \
		| grep -v -E '^(pip|setuptools)==' > constraints.txt
