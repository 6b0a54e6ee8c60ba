# Each of demo, e2e, test, bench and soak first sets up what it needs in .venv.
# See docs/development.md.

PYTHON ?= python3
ARGS ?=
# A release of vllm-ascend. Not from the environment, where some shells put the machine's name.
HOST =
STABLE := 0.23.0.post1
NEWEST := 0.35.0rc1
RELEASES = $(shell $(PYTHON) -c \
	'from vllm_kvpool.host.releases import VLLM_OF; print(*VLLM_OF)')

IN_VENV := PATH="$(CURDIR)/.venv/bin:$$PATH"
# Followed by a host and a command. A process can import only one vLLM.
ON_HOST := $(IN_VENV) python -m testkit.hosts
PYTEST := pytest -q --durations=5
export PYTHON TRACE VLLM_WHEEL
# The set-up compiles no bytecode, so each module's first import must keep it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick e2e sim test bench soak check lint reference

demo:
	scripts/setup.sh demo
	$(IN_VENV) kvpool demo $(ARGS)

# Needs an earlier `make test`, as do sim, check, lint and reference.
quick: lint
	$(IN_VENV) pytest -q tests/ut $(ARGS)

# The main job on vllm-ascend's own worker: on HOST, or else on both hosts.
E2E_HOSTS = $(or $(HOST),$(STABLE) $(NEWEST))
e2e:
	$(if $(filter-out $(STABLE) $(NEWEST),$(HOST)),$(error \
		HOST=$(HOST) is unknown. Give HOST=$(STABLE) or HOST=$(NEWEST), or no HOST for both))
	scripts/setup.sh e2e $(E2E_HOSTS)
	$(IN_VENV) KVPOOL_TEST_HOSTS="$(E2E_HOSTS)" pytest -s tests/e2e/ascend $(ARGS)

# The simulation's scenarios, on HOST or else on the CPU engine's vLLM.
sim:
	$(ON_HOST) $(or $(HOST),stock) pytest --override-ini=testpaths=tests/sim/scenarios $(ARGS)

test:
	KVPOOL_WERROR=1 scripts/setup.sh test 0.23.0 $(STABLE) $(NEWEST)
	$(MAKE) check

bench:
	scripts/setup.sh bench
	$(IN_VENV) python -m benchmarks $(if $(TRACE),--trace "$$TRACE") $(ARGS)

lint:
	$(IN_VENV) ruff check
	$(IN_VENV) ruff format --check
	$(IN_VENV) mypy
	$(IN_VENV) lint-imports

# The tables of docs/options.md, docs/cli.md and docs/metrics.md, from the code.
reference:
	$(IN_VENV) python -m scripts.reference

# The pieces of `make test`, longest first, three at a time. The engines take longest and the
# stores' tests have deadlines, so the pieces that only compute give way to those two.
PIECES := check-engines check-stores check-sim-$(NEWEST) check-units check-sim-$(STABLE) \
	check-families check-workers-$(NEWEST) lint check-workers-$(STABLE)
STORE_TESTS := tests/backends tests/npu tests/commands
DEMO_TESTS := tests/e2e/test_demo_command.py
GIVE_WAY := nice -n 10
# What the soak adds to the command line of a piece that runs on a host.
SOAK =

# The demo's engines spin on every core, and are several times slower beside anything else.
check:
	$(MAKE) --jobs=3 --keep-going --output-sync=target $(PIECES)
	$(IN_VENV) $(PYTEST) $(DEMO_TESTS)

# Each of the two has up to four engines at once, so one follows the other.
check-engines:
	$(IN_VENV) $(PYTEST) tests/e2e/ascend; first=$$?; \
	$(IN_VENV) $(PYTEST) tests/e2e --ignore=tests/e2e/ascend --ignore=$(DEMO_TESTS) && exit $$first

check-stores:
	$(IN_VENV) OMP_NUM_THREADS=1 $(PYTEST) $(STORE_TESTS)

# Whatever no other piece names.
check-units:
	$(IN_VENV) OMP_NUM_THREADS=1 $(GIVE_WAY) $(PYTEST) \
		$(addprefix --ignore=,tests/e2e $(STORE_TESTS))

check-sim-%:
	$(ON_HOST) $* $(GIVE_WAY) $(PYTEST) tests/sim/scenarios \
		$(if $(or $(SOAK),$(filter $(NEWEST),$*)),tests/sim/test_search.py) $(SOAK)

# A host's workers, which the simulation would leave without real threads. The families go first,
# since the sparse tests register stand-ins for some of their models.
check-workers-%:
	$(ON_HOST) $* $(GIVE_WAY) $(PYTEST) $(if $(filter $(NEWEST),$*),tests/hosts/families) \
		tests/hosts/sparse tests/hosts/metrics/test_served.py $(SOAK)

check-families:
	$(ON_HOST) $(NEWEST) $(GIVE_WAY) $(PYTEST) tests/sim/families $(SOAK)

# The pieces of `make soak`. Each is a target, and runs alone once it is set up.
HOSTS = stock $(RELEASES)
ON_ENGINES := soak-marked soak-shared-memory soak-stores soak-chaos soak-deepseek soak-nfs \
	soak-benchmarks
COMPUTING = soak-schedules soak-hosts check-families $(addprefix check-sim-,$(HOSTS)) \
	$(addprefix check-workers-,$(RELEASES))

soak:
	scripts/setup.sh soak $(RELEASES)
	$(MAKE) --jobs=3 --keep-going --output-sync=target SOAK='-m "soak or not soak"' soak-engines $(COMPUTING)

# These have deadlines and up to four engines, so one follows the other.
soak-engines:
	$(MAKE) --jobs=1 --keep-going $(ON_ENGINES)

# The tests with `@pytest.mark.soak`: builds for other processors and with sanitizers, older
# releases beside this one, and more models and features. It needs a full clone, and Debian's arm64
# Python, which Ubuntu's x86 mirrors lack.
soak-marked:
	$(IN_VENV) $(PYTEST) -m soak

soak-shared-memory:
	$(IN_VENV) python -m tests.soak.full_shared_memory

# Mooncake's slow faults, and its suites on an older and a newer release.
soak-stores:
	$(IN_VENV) python -m tests.soak.stores

# Ten minutes of load, while Mooncake's master and a peer are killed and frozen.
soak-chaos:
	$(IN_VENV) python -m tests.soak.chaos

# On its native kernels. It skips on a processor without AVX512-BF16.
soak-deepseek:
	$(IN_VENV) python -m tests.e2e.deepseek_v4

# In a user-mode Linux guest, which needs x86-64 Debian. Debian 12's does not boot with AMX.
soak-nfs:
	$(IN_VENV) python -m tests.soak.nfs

# That those which call the library's own code still run.
soak-benchmarks:
	$(IN_VENV) python -m benchmarks --smoke npu replicas growth queue compressed burst \
		housekeeping sweeps s3 s3_requests trace_replay copying shares datapath files

# 10,000 random schedules with a new seed, 100,000 requests on one engine, and a burst.
soak-schedules:
	$(IN_VENV) $(GIVE_WAY) python -m tests.sim.soak

# The patches, refusals and KV layouts of every release.
soak-hosts:
	$(IN_VENV) KVPOOL_TEST_HOSTS=all $(GIVE_WAY) $(PYTEST) tests/hosts tests/npu
