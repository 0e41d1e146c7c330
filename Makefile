# Each target sets up what it needs in .venv. Pass flags with ARGS, as in `make serve ARGS="--port 9000"`.

VENV ?= .venv
BIN := $(VENV)/bin
RECENT := import sys; sys.exit(sys.version_info < (3, 11))
ifndef PYTHON
PYTHON := $(shell for p in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$p -c '$(RECENT)' 2>/dev/null && echo $$p && break; done)
endif

# $(call extras,demo) installs the project with that extra, and with `gpu` where there is a card.
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu)
extras = $(addprefix $(VENV)/.has-,$(or $(1),base) $(GPU))

.PHONY: differential kills offline soak fuzz load help demo serve test lint bench dev
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1|\2/p' Makefile | awk -F'|' '{printf "%-22s%s\n", $$1, $$2}'

demo: $(call extras,demo) ## Time a nearest-neighbour query beside plain DuckDB
	$(BIN)/einquery demo $(ARGS)

serve: $(call extras) ## Start the server
	$(BIN)/einquery serve $(ARGS)

dev: $(call extras,dev) $(VENV)/.tried-compiler ## Only install the development tools

test: dev ## Run the tests
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --max-worker-restart 0 $(ARGS)

soak: dev ## Run 32 mixed clients for five minutes on the CPU, and two on a GPU
	$(BIN)/python -m pytest tests/api/test_soak.py --full -s $(ARGS)

kills: dev ## Kill a server 100 times during writes, and check what survives
	$(BIN)/python -m pytest tests/database/test_kills.py --full -s $(ARGS)

fuzz: dev ## Send Schemathesis's requests, random equations and damaged uploads
	$(BIN)/python -m pytest tests/api/test_fuzz.py --full $(ARGS)

differential: dev ## Compare 20,000 random queries and writes with plain DuckDB
	PYTHONPATH=tests $(BIN)/python -m generate.run $(ARGS)

load: ## Measure queries a second, cancellation, and /healthz under load
	@$(MAKE) --no-print-directory bench ARGS="serving $(ARGS)"

lint: dev ## Check style, types and import layers
	@status=0; for check in "ruff check ." "ruff format --check ." mypy "lint-imports --no-logo"; do \
		echo "$$check"; $(BIN)/$$check || status=1; \
	done; exit $$status

# With no .venv, an environment that already runs einquery is used as it is, so this needs no network.
INSTALLED := $(if $(wildcard $(VENV)),,$(shell $(PYTHON) -c 'import einquery_server, duckdb' 2>/dev/null && echo yes))
bench: $(if $(INSTALLED),,$(call extras)) ## Run the benchmarks; ARGS=--help lists the suites
	$(if $(INSTALLED),$(PYTHON),$(BIN)/python) -m benchmarks $(ARGS)

offline: dev ## Build dist/offline, for a GPU host with no network
	$(BIN)/python scripts/offline/bundle.py $(ARGS)

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "einquery needs Python 3.11 or later; name one with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	@touch $@

# The tests compile the kernels, with no GPU, on every platform that the compiler is published for.
$(VENV)/.tried-compiler: pyproject.toml | $(BIN)/python
	@$(MAKE) --no-print-directory $(VENV)/.has-gpu || echo "The CuTe DSL did not install; kernel tests will be skipped."
	@touch $@
