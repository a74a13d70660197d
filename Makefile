# Needs only make and Python 3.11 or later. `make run ARGS="--workers 2"` passes flags to `shoal up`,
# and ARGS goes to pytest in the test targets.

NEW_ENOUGH = import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$p -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$p && break; done)
# On Linux, PyPI's torch is the CUDA build. TORCH_INDEX=https://download.pytorch.org/whl/cpu saves 3 GB.
TORCH_INDEX ?=

# Modules are compiled on first use, not on install. With this set, every process would compile them again.
unexport PYTHONDONTWRITEBYTECODE

BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --disable-pip-version-check --no-compile --constraint constraints.txt

.PHONY: run test lint pytest stubs test-compose test-gpu chaos
.PRECIOUS: .venv/installed-%

run: .venv/installed-server
	@exec $(BIN)/shoal up $(ARGS)

test: lint pytest

# The kernels compile first, so that no test's patience is spent on that.
pytest: .venv/installed-dev
	$(BIN)/python -c 'from shoal.worker.kernels.cpu.crew import Crew; Crew(1)'
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv/installed-dev
	$(BIN)/python scripts/generate_stubs.py

test-compose: .venv/installed-dev
	$(BIN)/pytest -m compose tests/compose $(ARGS)

test-gpu: .venv/installed-dev
	@test "$$($(BIN)/python -m shoal.worker.gpus)" -gt 0 || { echo "torch finds no CUDA device."; exit 1; }
	TEST_DEVICE=cuda $(BIN)/pytest -m "gpu or not gpu" tests/worker/kernels/triton $(ARGS)

chaos: .venv/installed-dev
	$(BIN)/pytest -m chaos -rP --show-capture=stdout tests/cluster $(ARGS)

$(BIN)/pip:
	@"$(or $(PYTHON),false)" -c '$(NEW_ENOUGH)' || \
		{ echo "Shoal needs Python 3.11 or later. Name one with PYTHON=/path/to/python."; exit 1; }
	"$(PYTHON)" -m venv .venv

# The build back end is installed like the rest, because pip's isolated builds escape the constraints.
.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(if $(TORCH_INDEX),$(INSTALL) --index-url "$(TORCH_INDEX)" --no-deps torch)
	$(INSTALL) hatchling editables
	$(INSTALL) --no-build-isolation --editable '.[$*]'
	touch $@
