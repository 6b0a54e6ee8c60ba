# Each of demo, test, bench and soak first sets up what it needs in .venv. See docs/development.md.

PYTHON ?= python3
ARGS ?=
# A release of vllm-ascend. Not from the environment, where some shells put the machine's name.
HOST = stock
IN_VENV := PATH="$(CURDIR)/.venv/bin:$$PATH"
DEMO_TESTS := tests/e2e/test_demo_command.py
export PYTHON TRACE VLLM_WHEEL
# The set-up compiles no bytecode, so each module's first import must keep it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test bench sim soak test-npu check lint check-engines check-rest

demo:
	scripts/setup.sh engine
	$(IN_VENV) kvpool demo $(ARGS)

# Lint, and the unit tests that build nothing and start no server. Needs an earlier `make test`.
quick: lint
	$(IN_VENV) pytest -q tests/ut -m "not slow" $(ARGS)

test:
	KVPOOL_WERROR=1 scripts/setup.sh engine tests
	$(MAKE) check

bench:
	scripts/setup.sh engine bench
	$(IN_VENV) python -m benchmarks $(if $(TRACE),--trace "$$TRACE") $(ARGS)

# The simulation's scenarios, on HOST or else on the CPU engine's vLLM. ARGS go to pytest.
sim:
	$(IN_VENV) python -m tests.sim --host $(HOST) $(ARGS)

soak:
	scripts/setup.sh engine tests nfs
	$(IN_VENV) python -m tests.soak.full_shared_memory
	$(IN_VENV) python -m tests.soak.stores
	$(IN_VENV) pytest -q tests/soak/stores/s3_contract.py
	$(IN_VENV) python -m tests.sim.soak
	$(IN_VENV) KVPOOL_TEST_HOSTS=all pytest -q tests/ut/ascend_store/engine tests/ut/ascend_store/worker tests/hosts/sparse
	$(IN_VENV) python -m tests.soak.chaos
	$(IN_VENV) python -m tests.e2e.deepseek_v4
	$(IN_VENV) python -m tests.soak.nfs

# The end-to-end tests, on the vLLM that this host's Python already has.
test-npu:
	scripts/setup.sh host
	$(PYTHON) -m pytest tests/e2e $(ARGS)

# `make test` with no set-up. The two halves of the tests share nothing, so they run side by side.
# The demo's engines spin on every core, and are several times slower beside anything else.
check: lint
	$(MAKE) --jobs=2 --keep-going --output-sync=target check-engines check-rest
	$(IN_VENV) pytest --durations=10 $(DEMO_TESTS)

lint:
	$(IN_VENV) ruff check
	$(IN_VENV) ruff format --check
	$(IN_VENV) mypy
	$(IN_VENV) lint-imports

check-engines:
	$(IN_VENV) pytest --durations=10 tests/e2e --ignore=$(DEMO_TESTS)

# The shorter half, so it gives way to the other.
check-rest:
	$(IN_VENV) nice -n 5 pytest --durations=10 --ignore=tests/e2e
