# Needs only make and Python 3.11 to 3.14. `make run ARGS="--workers 2"` passes flags to `shoal up`,
# and ARGS goes to pytest in the test targets.

# The first of these that can install Shoal is used. PYTHON=/path/to/python names another.
PYTHONS = $(if $(PYTHON),"$(PYTHON)",$(BIN)/python python3 python3.14 python3.13 python3.12 python3.11)
# On Linux, PyPI's torch is the CUDA build. TORCH_INDEX=https://download.pytorch.org/whl/cpu saves 3 GB.
TORCH_INDEX ?=

# Modules are compiled on first use, not on install. With this set, every process would compile them again.
unexport PYTHONDONTWRITEBYTECODE

BIN = .venv/bin
CLIENTS = .venv-clients
INSTALL = $(BIN)/python -m pip install --disable-pip-version-check --no-compile --constraint constraints.txt
# A file's tests share fixtures, so one process runs them all.
BY_FILE = --dist loadfile --no-loadscope-reorder
TRITON_TESTS = tests/worker/kernels/triton
GPU_MODELS = $(addprefix $(TRITON_TESTS)/,test_card.py test_families.py test_steps.py test_every_kernel.py)
GPU_SERVING = $(TRITON_TESTS)/test_serving.py tests/cli/test_doctor.py tests/worker/doctor/test_start_up.py
WITHOUT_CARD = $(addprefix $(TRITON_TESTS)/,test_compiled.py test_planted_faults.py memory)
ON_CARD = TEST_DEVICE=cuda $(BIN)/pytest -m "gpu or not gpu" --timeout 900
SHARING = --numprocesses auto --maxprocesses 8
WHOLE_CARD = takes_most_of_the_card

.PHONY: run test test-quick lint pytest kernels stubs test-clients test-compose test-gpu test-arm chaos always
.PHONY: test-gpu-kernels test-gpu-models test-gpu-serving test-gpu-host card
.PRECIOUS: .venv/installed-%

run: .venv/installed-server
	@exec $(BIN)/shoal up $(ARGS)

test: lint pytest

pytest: kernels
	$(BIN)/pytest --numprocesses 3 $(BY_FILE) $(ARGS)

# Every test that is not marked as slow, in its own file or by tests/conftest.py. They seldom wait, so a third
# process would only add its imports. pytest heeds only the last -m, so this one repeats pyproject.toml's.
test-quick: kernels
	$(BIN)/pytest --numprocesses 2 $(BY_FILE) -m 'not (slow or compose or chaos or gpu or clients)' $(ARGS)

# The kernels compile first, so that no test's patience is spent on that.
kernels: .venv/installed-dev
	$(BIN)/python -c 'from shoal.worker.kernels.cpu.thread_pool import ThreadPool; ThreadPool(1)'

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv/installed-dev
	$(BIN)/python scripts/generate_stubs.py

# The clients run with only loopback, so that none can call home. So the model is fetched beforehand.
test-clients: .venv/installed-dev $(CLIENTS)/installed-frameworks $(CLIENTS)/installed-agents
	$(BIN)/python -c 'from tests.real_model import fetch_real_model; fetch_real_model()'
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
		$(BIN)/pytest -m clients tests/clients $(ARGS)

test-compose: .venv/installed-dev
	$(BIN)/pytest -m compose tests/compose $(ARGS)

# Each part can run by itself. Most of a card's time goes to compiling, so several processes share it.
test-gpu: test-gpu-kernels test-gpu-models test-gpu-serving test-gpu-host

test-gpu-kernels: card
	$(ON_CARD) $(SHARING) tests/worker/kernels -k triton \
		$(addprefix --ignore ,$(GPU_MODELS) $(GPU_SERVING) $(WITHOUT_CARD)) $(ARGS)

test-gpu-models: card
	$(ON_CARD) $(SHARING) $(GPU_MODELS) -k 'not $(WHOLE_CARD)' $(ARGS)

test-gpu-serving: card kernels
	$(ON_CARD) $(SHARING) $(GPU_SERVING) $(ARGS)
	$(ON_CARD) $(GPU_MODELS) -k $(WHOLE_CARD) $(ARGS)

# These need no card, but are too long for `make test`.
test-gpu-host: .venv/installed-dev
	$(BIN)/pytest -m gpu --numprocesses auto --timeout 900 $(WITHOUT_CARD) $(ARGS)

card: .venv/installed-dev
	@test "$$($(BIN)/python -m shoal.worker.host.gpus)" -gt 0 || { echo "torch finds no CUDA device."; exit 1; }

test-arm: .venv/installed-dev
	scripts/test_arm.sh $(ARGS)

chaos: .venv/installed-dev
	$(BIN)/pytest -m chaos -rP --show-capture=stdout tests/cluster tests/scheduler tests/client $(ARGS)

# This file changes only when .venv is made anew, and everything is then installed again.
# SYSTEM_VERSION_COMPAT keeps macOS from telling some builds of Python that its version is 10.16.
.venv/pyvenv.cfg: always
	@obstacle=; for python in $(PYTHONS); do \
		"$$python" -c '' 2>/dev/null || continue; \
		if said=$$(SYSTEM_VERSION_COMPAT=0 "$$python" scripts/make_venv.py); then \
			test -z "$$said" || echo "$$said"; exit 0; \
		fi; \
		obstacle=$${said:-$$obstacle}; \
	done; \
	echo "$${obstacle:-Shoal needs Python 3.11 to 3.14. Name one that runs with PYTHON=/path/to/python.}" >&2; \
	exit 1

# The build back end is installed like the rest, because pip's isolated builds escape the constraints.
.venv/installed-%: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(if $(TORCH_INDEX),$(INSTALL) --index-url "$(TORCH_INDEX)" --no-deps torch)
	$(INSTALL) hatchling editables
	$(INSTALL) --no-build-isolation --editable '.[$*]'
	touch $@

# The frameworks have an environment of their own, so that their many requirements never bind Shoal's.
$(CLIENTS)/installed-frameworks: tests/clients/requirements.txt .venv/pyvenv.cfg
	$(BIN)/python -m venv --clear $(CLIENTS)/frameworks
	$(CLIENTS)/frameworks/bin/pip install --disable-pip-version-check --no-compile --requirement $<
	touch $@

$(CLIENTS)/installed-agents: tests/clients/package.json
	mkdir -p $(CLIENTS)/agents
	cp $< $(CLIENTS)/agents
	npm install --prefix $(CLIENTS)/agents --ignore-scripts --no-audit --no-fund
	touch $@
