IS_SUPPORTED := import ensurepip, sys; assert (3, 11) <= sys.version_info < (3, 14)
# A distribution's Python is built with profile-guided optimisation, and pyenv's is not.
SYSTEM_PYTHON := /usr/bin/python3.11
ifndef PYTHON
PYTHON := $(shell for name in $(SYSTEM_PYTHON) python3.11 python3.12 python3.13 python3 python; do \
	$$name -c '$(IS_SUPPORTED)' 2>/dev/null && echo $$name && break; done)
endif
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install java seaweedfs azurite kubernetes pretrained demo test-unit test-threaded test \
	test-engines test-low-priority test-slow test-soak test-cluster test-install test-versions \
	lint docs bench constraints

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
	@$(BIN)/python -c 'from orcalike.cluster.spark.java import require_java; require_java()'

demo: java
	@$(BIN)/python tutorials/digits.py

SELECT := not slow and not soak
UNIT_TESTS := tests/unit tests/local
CLUSTERLESS_TESTS := $(UNIT_TESTS) tests/threaded
ENGINE_TESTS := $(addprefix tests/,cluster jobs lifecycle large)
PYTEST := $(BIN)/python -m pytest
# Ray starts its workers with a nice value of 15, so `nice` alone would take much time from them.
WHEN_IDLE := $(if $(shell chrt --idle 0 echo works 2>/dev/null),chrt --idle 0,nice -n 19)
YIELDING_PYTEST := $(WHEN_IDLE) $(PYTEST) --timeout 900
ON_TWO_CORES := -n 2 --dist worksteal

test-unit: $(INSTALLED)
	$(PYTEST) $(ON_TWO_CORES) -m "not slow" $(UNIT_TESTS) $(ARGS)

test-threaded: $(INSTALLED)
	$(PYTEST) $(ON_TWO_CORES) -m "not slow" tests/threaded $(ARGS)

# The engines' tests leave the cores idle for a third of their time, which the others can use.
test: java
	$(PYTEST) $(ON_TWO_CORES) -m "($(SELECT)) and not low_priority" $(CLUSTERLESS_TESTS) $(ARGS)
	$(MAKE) --jobs=2 test-engines test-low-priority

test-engines: java
	$(PYTEST) -m "$(SELECT)" $(ENGINE_TESTS) $(ARGS)

# Their report is held back until they end, so that it does not mix with the engines' progress.
test-low-priority: $(INSTALLED)
	@report=$$($(YIELDING_PYTEST) $(ON_TWO_CORES) -m "($(SELECT)) and low_priority" \
		$(CLUSTERLESS_TESTS) $(ARGS) 2>&1); status=$$?; printf '\n%s\n' "$$report"; exit $$status

# The slow tests skip those that need a model which is neither cached nor within reach.
pretrained: $(INSTALLED)
	$(BIN)/python tests/pretrained.py

test-slow: java
	$(PYTEST) -m "slow and not soak" $(ARGS)

test-soak: java seaweedfs azurite
	$(PYTEST) -m soak tests/threaded $(ENGINE_TESTS) tests/multinode $(ARGS)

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

# These tests wait for half of their time, and each has a network of its own.
test-cluster: java seaweedfs azurite kubernetes
	$(PYTEST) -n 2 --dist loadfile -m "not soak" tests/multinode $(ARGS)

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
	for name in training speedup cold_job own_process inference invalid_rows adapt holdout recovery \
			repeated_kills large_model rounds cost_model scaling coordinator self_check equality \
			readers sequences recommenders cost_of_tables fine_tuning; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; done

constraints:
	$(BIN)/uv pip freeze --quiet --python $(BIN)/python --exclude-editable \
		| grep -v -E '^(pip|setuptools)==' > constraints.txt
