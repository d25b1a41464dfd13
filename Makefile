# Each target sets up what it needs in .venv. Only Python 3.11 or later and make are required.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := .venv/bin/uv pip install --quiet --compile-bytecode --python .venv -c constraints.txt
export PATH := $(BIN):$(PATH):$(CURDIR)/.tools/bin

PROTOC = .venv/bin/python -m grpc_tools.protoc -I protos --python_out=$(1) --grpc_python_out=$(1) \
	--mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) --include_source_info \
	--descriptor_set_out=$(1)/runtally_api/descriptors.binpb \
	$$(find protos -name '*.proto' | LC_ALL=C sort)
# The contract may not break the latest release or, before one, its own previous version.
PROTO_BASE ?= $(shell git describe --tags --abbrev=0 2>/dev/null \
	|| git log -2 --format=%H -- '*.proto' | tail -n 1)

.PHONY: help demo demo-ui test lint format generate bench chaos simulate check-cluster pins

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1	/p' Makefile | expand -t 15

demo: .venv/.base ## Run a workflow that fails, resume it and print its totals; needs no API key
	@bash examples/demo.sh

demo-ui: .venv/.base ## Open the dashboard on sample runs; needs no API key
	@.venv/bin/python examples/dashboard/demo.py $(ARGS)

# Many tests wait for other processes, so more workers than cores finish sooner.
test: .venv/.dev ## Run the tests; ARGS go to pytest
	.venv/bin/pytest --numprocesses $$(($$(getconf _NPROCESSORS_ONLN) + 2)) --dist worksteal $(ARGS)

lint: .venv/.dev ## Check style, types, imports, the contract and its generated code
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	.venv/bin/buf lint
	.venv/bin/buf format --diff --exit-code
	.venv/bin/buf breaking --against '.git#ref=$(PROTO_BASE)'
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(call PROTOC,"$$fresh") \
		&& diff -r -q -x '*.proto' -x '__*' -x py.typed "$$fresh" protos \
		|| { echo "The generated code is stale: run make generate"; exit 1; }

format: .venv/.dev ## Format Python and proto files
	.venv/bin/ruff check --select I --fix
	.venv/bin/ruff format
	.venv/bin/buf format --write

generate: .venv/.dev ## Generate Python code from the proto files
	$(call PROTOC,protos)

bench: .venv/.dev ## Time runtally beside its peers
	.venv/bin/python -m bench $(ARGS)

chaos: .venv/.dev ## Run replicas through faults and check the books
	.venv/bin/python -m tests.chaos $(ARGS)

simulate: .venv/.dev ## Play 10,000 seeds of faults on a fake clock; ARGS="--replay SEED" shows one
	.venv/bin/python -m tests.simulation $(ARGS)

check-cluster: .venv/.dev ## Try the images and manifests on a one-node cluster, as root; ARGS go to pytest
	bash tests/cluster/run $(ARGS)

pins: .venv/bin/uv ## Bring constraints.txt in line with pyproject.toml; ARGS=--upgrade for newer versions
	.venv/bin/uv pip compile --quiet --universal --no-header --no-annotate --python-version 3.11 \
		--all-extras --group dev pyproject.toml -o constraints.txt $(ARGS)

.venv/bin/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "runtally needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check -c constraints.txt uv

.venv/.base: pyproject.toml constraints.txt | .venv/bin/uv
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/bin/uv
	$(INSTALL) --editable '.[all]' --group dev
	@touch .venv/.base $@
