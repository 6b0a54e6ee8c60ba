"""What engines put in a trace."""

import json
from dataclasses import replace

from testkit.sim.model import Ask, tokens
from tests.sim.scenarios.support import ASK, PROMPT, pair, prefill


def recorded(folder):
    """Each file's requests, as their ids."""
    files = (file.read_text().splitlines() for file in folder.iterdir())
    return sorted([json.loads(line)["hash_ids"] for line in lines] for lines in files)


def test_a_trace_has_each_lasting_request_once_and_tells_adapters_apart(plain_world, tmp_path):
    world, setup = plain_world, {"options": {"trace_path": str(tmp_path / "new")}}
    producer, consumer = pair(world, producer=setup, consumer=setup)
    world.serve(consumer, prefill(world, producer))
    for ask in (
        Ask(PROMPT[:9] + tokens(1, 8)),
        replace(ASK, salt="tenant"),
        replace(ASK, lora="adapter"),
        replace(ASK, params={"kvpool_store": False}),
        replace(ASK, params={"kvpool_ttl_s": 60}),
        Ask(PROMPT[:3]),
    ):
        world.serve(producer, ask)
    of_decoder, (first, fork, adapted) = recorded(tmp_path / "new")
    assert of_decoder == []
    assert (len(first), len(fork), first[:2]) == (5, 4, fork[:2])
    assert len({*first, *fork, *adapted}) == 5 + 2 + 5
