"""`kvpool` on an arena."""

import json

from testkit.commands import kvpool, pool
from testkit.stores.tools import put
from vllm_kvpool.format import keys


def run(arena, *args, **options):
    done = kvpool(*args, "--json", *pool(**arena.options | options))
    return json.loads(done.stdout), done


def store_checks(arena, **options):
    report, _ = run(arena, "doctor", **options)
    return [check for check in report["checks"] if check["check"] == "memory"]


def test_looking_makes_no_arena(arena):
    checks = store_checks(arena)
    assert [check["status"] for check in checks] == ["ok"] * 3
    assert "would make one of 1 MiB" in checks[1]["detail"] and "round trip" in checks[2]["detail"]
    assert run(arena, "stats")[0]["stores"][0]["contents"] == []
    assert not arena.path.exists()


def test_doctor_says_what_would_stop_an_engine(arena):
    failure = store_checks(arena, memory_capacity="1000TB")[-1]
    assert failure["status"] == "fail" and "Lower memory_capacity" in failure["detail"]


def test_clear_all_gives_the_memory_back_only_once_no_engine_uses_it(arena):
    engine = arena.backend()
    put(engine, [keys.pool_prefix(name, "0" * 32) + "key" for name in "abc"])
    assert [c["status"] for c in store_checks(arena, memory_capacity="2MB")] == ["ok", "warn", "ok"]
    (stats,) = run(arena, "stats")[0]["stores"]
    assert (stats["used_bytes"], len(stats["contents"])) == (3 * 4096, 3)

    report, done = run(arena, "clear", "--all", "--yes")
    assert report["stores"][0]["removed"] == 3 and done.returncode == 0
    assert "is in use" in done.stderr and arena.path.exists()

    engine.close()
    run(arena, "clear", "--namespace=a", "--yes")
    assert arena.path.exists()
    _, done = run(arena, "clear", "--all", "--yes")
    assert (done.returncode, done.stderr) == (0, "") and not arena.path.exists()
