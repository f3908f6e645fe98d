PYTHON ?= python3
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/.installed
DOCS_INSTALLED := .venv/.docs-installed
SERVER := $(BIN)/temporal
SKIPPING_SERVER := $(BIN)/temporal-test-server
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check

# This version is old on purpose. Generated code needs a protobuf runtime that is as new as its
# compiler, and the library supports runtimes from 4.25.
GRPCIO_TOOLS := 1.62.3
PROTOC_PYTHON ?= $(PYTHON)
PROTOC_INSTALLED := .tools/protoc/.installed-$(GRPCIO_TOOLS)
PROTO := temporal_threads/proto
protoc = .tools/protoc/bin/python -m grpc_tools.protoc \
	-Isdk --python_out=$(1) --pyi_out=$(1) sdk/$(PROTO)/*.proto

OLDEST_TEMPORALIO := 1.38.0

CLUSTER_VERSION := v1.31.0
CLUSTER_BUILT := .tools/cluster/.built-$(CLUSTER_VERSION)

# The files about the main promises of each feature. Paths in ARGS take their place.
CORE_TESTS := \
	$(patsubst %,tests/locks/test_%.py,kinds lock_workflow loss processes shared_members) \
	$(patsubst %,tests/threads/test_%.py,cancellation placement_parity waits) \
	$(patsubst %,tests/fanout/test_%.py,failures lifetime results)
SKIPPING_TESTS := $(CORE_TESTS) tests/variables tests/control \
	$(patsubst %,tests/channels/test_%.py,channel continuing remote remote_receivers signal_channel) \
	$(patsubst %,tests/locks/test_%.py,carrying members work_under_leases) \
	$(patsubst %,tests/threads/test_%.py,continuing_threads failure_handlers failures interrupts)

# The tests mostly wait for the server, so they gain from more processes than cores.
PYTEST := -m pytest -n 4 --dist=worksteal --ignore=tests/test_packaging.py

.PHONY: help setup demo docs docs-commands test test-slow test-quick test-production \
	test-time-skipping test-full-size test-packaging lint proto proto-check test-oldest bench cluster faults

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-19s %s\n", $$1, $$2 }' Makefile

setup: $(INSTALLED) $(SERVER) ## Make .venv and get the Temporal server

demo: setup ## Run the samples
	$(BIN)/temporal-threads run samples/threads.py '{"time_scale": 0.02}'
	$(BIN)/temporal-threads run samples/sharded_import.py
	$(BIN)/temporal-threads run samples/mutex.py
	$(BIN)/python -m samples.benchmark_jobs demo

docs: $(DOCS_INSTALLED) ## Build the manual into site/; any warning is an error
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

docs-commands: $(INSTALLED) ## Generate the reference of the command line
	$(BIN)/python docs/command_line_reference.py > docs/reference/command-line.md

test: setup ## Run the main tests; ARGS go to pytest
	$(BIN)/python $(PYTEST) -m "not slow and not full_size" $(ARGS)

test-slow: setup $(SKIPPING_SERVER) ## Run the tests that are marked slow; ARGS go to pytest
	$(BIN)/python $(PYTEST) -m "slow and not full_size" $(ARGS)

test-quick: $(INSTALLED) ## Run only the tests that need no server; ARGS go to pytest
	$(BIN)/python -m pytest -n 2 -p tests.no_server --ignore=tests/test_packaging.py $(ARGS)

test-production: setup ## Run the core tests on a slow, throttled, distant server; ARGS go to pytest
	$(BIN)/python -m pytest -n 12 --dist=worksteal -p tests.production.plugin \
		-o testpaths="tests/production $(CORE_TESTS)" $(ARGS)

test-time-skipping: setup $(SKIPPING_SERVER) ## Run the core tests on that server; ARGS go to pytest
	$(BIN)/python -m pytest -n 4 --dist=worksteal -p tests.time_skipping.plugin \
		-o testpaths="$(SKIPPING_TESTS)" $(ARGS)

test-full-size: setup ## Run the fan-outs and budgets at a real server's limits; slow
	$(BIN)/python -m pytest -m full_size $(ARGS)

test-packaging: setup ## Install a wheel and the last commit outside the checkout, and use them
	$(BIN)/python -m pytest tests/test_packaging.py $(ARGS)

test-oldest: setup $(SKIPPING_SERVER) ## Run the tests on the oldest temporalio that is declared; ARGS go to pytest
	$(PYTHON) -m venv .tools/oldest
	.tools/oldest/bin/python $(PIP_INSTALL) --editable '.[test,lint]' temporalio==$(OLDEST_TEMPORALIO)
	ln -sf "$(CURDIR)/$(SERVER)" .tools/oldest/bin/temporal
	ln -sf "$(CURDIR)/$(SKIPPING_SERVER)" .tools/oldest/bin/temporal-test-server
	.tools/oldest/bin/python $(PYTEST) $(ARGS)

lint: $(INSTALLED) ## Check style, formatting, types and the order of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

proto: $(PROTOC_INSTALLED) ## Generate the protobuf code
	$(call protoc,sdk)

proto-check: $(PROTOC_INSTALLED) ## Check that the generated protobuf code is current
	rm -rf .tools/generated && mkdir .tools/generated
	$(call protoc,.tools/generated)
	diff -rq -x '*.proto' -x '__*' sdk/$(PROTO) .tools/generated/$(PROTO) \
		|| { echo "error: the generated code is stale: run make proto" >&2; exit 1; }

bench: setup $(SKIPPING_SERVER) ## Run the benchmarks with ARGS
	$(BIN)/python -m tests.benchmarks $(ARGS)

cluster: $(INSTALLED) $(CLUSTER_BUILT) ## Start a real Temporal cluster; needs Go and PostgreSQL
	$(BIN)/python -m tests.cluster $(ARGS)

faults: setup $(if $(filter --cluster,$(ARGS)),$(CLUSTER_BUILT)) ## Run the fault tests with ARGS
	$(BIN)/python -m tests.faults $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
		sys.exit("error: Python 3.11 or later is needed: name one with make PYTHON=...")'
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/python $(PIP_INSTALL) --editable '.[test,lint]'
	@touch $@

$(DOCS_INSTALLED): $(INSTALLED)
	$(BIN)/python $(PIP_INSTALL) --editable '.[docs]'
	@touch $@

$(SERVER): | $(INSTALLED)
	$(BIN)/python dev-server/fetch_server.py

$(SKIPPING_SERVER): $(wildcard dev-server/time-skipping/*) | $(INSTALLED)
	$(BIN)/python dev-server/fetch_time_skipping_server.py

$(CLUSTER_BUILT):
	GOBIN="$(CURDIR)/.tools/cluster/bin" CGO_ENABLED=0 go install \
		go.temporal.io/server/cmd/server@$(CLUSTER_VERSION) \
		go.temporal.io/server/cmd/tools/sql@$(CLUSTER_VERSION)
	@rm -f .tools/cluster/.built-* && touch $@

$(PROTOC_INSTALLED):
	$(PROTOC_PYTHON) -m venv .tools/protoc
	.tools/protoc/bin/python $(PIP_INSTALL) grpcio-tools==$(GRPCIO_TOOLS)
	@touch $@
