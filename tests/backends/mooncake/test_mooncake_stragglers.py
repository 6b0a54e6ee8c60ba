"""Sweeps remove what lands on Mooncake after `kvpool clear --salt`, by the master's patterns."""

import time
from contextlib import closing

from testkit.stores.retention import Prompt
from testkit.stores.tools import OK, eventually, put
from tests.backends.mooncake.test_mooncake_retention import COMMANDS
from tests.backends.mooncake.test_mooncake_retention import mooncake as mooncake
from tests.backends.mooncake.test_mooncake_retention import rank as rank
from vllm_kvpool.store.retention import sweeper


def test_a_sweep_removes_a_late_put_and_spares_later_requests(mooncake, rank, monkeypatch):
    master, backend = mooncake
    monkeypatch.setattr(sweeper, "EVERY_S", 0.05)
    late = set()
    for _ in range(2):  # the second time, the keys name the first erasure
        assert rank.save(Prompt(1, 1, salt="alice")).failure is None
        late.update(filter(lambda key: key.startswith("kvp2:"), master.keys()))
        COMMANDS.kvpool("clear", "--yes", "--salt", "alice")
        time.sleep(0.002)
    assert put(backend, sorted(late)) == [OK] * 4
    assert not rank.hits(Prompt(1, 1, salt="alice"))
    kept = [Prompt(1, 1, salt=salt) for salt in ("alice", "bob", "")]
    for prompt in kept:
        rank.save(prompt)

    with closing(sweeper.Sweeper(rank.store, rank.store.erasures)):
        eventually(lambda: late.isdisjoint(master.keys()))
    assert all(map(rank.hits, kept))
