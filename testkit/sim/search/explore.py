"""Searches random schedules for one that breaks an invariant."""

import gc
from collections import Counter
from unittest import mock

import hypothesis
from hypothesis.internal.conjecture import providers
from hypothesis.internal.conjecture.engine import ConjectureRunner

from testkit.sim.engine import host
from testkit.sim.search.player import play
from testkit.sim.search.schedule import schedules


def explore(count, seed, *, shrink=True, each=play):
    """Plays `count` schedules. Hypothesis raises the first failure, with a schedule for it."""
    seen, last = Counter(), None

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(schedules())
    def run(schedule):
        nonlocal last
        last = schedule
        seen.update(each(schedule))

    gc.freeze()  # or each full collection walks all of vLLM
    try:
        with (
            # Else six in seven schedules are near copies of the one before.
            mock.patch.object(ConjectureRunner, "generate_mutations_from"),
            # Else a seed's schedules depend on the literals of every module that is imported.
            mock.patch.object(providers, "_get_local_constants", providers.Constants),
        ):
            run()
    except Exception:
        soak = f"python -m tests.sim.soak --host={host.NAME}"
        print(f"To repeat the search: {soak} --seed={seed} --schedules={count} --requests=0")
        # Hypothesis plays the smallest failing schedule last.
        print(f'To repeat its failure: {soak} --replay="{last!r}"')
        print("Add --without-the-pool to see whether the host fails by itself.", flush=True)
        raise
    finally:
        gc.unfreeze()
    return seen
