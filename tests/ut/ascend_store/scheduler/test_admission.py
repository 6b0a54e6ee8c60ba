"""The admission window's two rules, on vLLM's own cache manager."""

from types import SimpleNamespace

import pytest
from vllm.config import DeviceConfig, VllmConfig

from tests.ut.ascend_store.scheduler.engine_cache import FULL, RECURRENT, EngineCache, request
from vllm_kvpool.ascend_store.scheduler.admission import AdmissionWindow


class Engine:
    def __init__(self, *group_specs):
        vllm_config = VllmConfig(device_config=DeviceConfig("cpu"))
        vllm_config.model_config = SimpleNamespace(max_model_len=1024)
        vllm_config.scheduler_config.max_num_seqs = 3
        self.running = []
        cache = EngineCache(*group_specs).view
        self.window = AdmissionWindow(vllm_config, cache, lambda: self.running)

    def load(self, prompt, num_tokens):
        self.window.on_allocation(prompt, is_load=True, succeeded=True)
        prompt.num_computed_tokens = num_tokens
        return prompt


def prompt(num_tokens, max_tokens=1):
    made = request(num_tokens)
    made.max_tokens = max_tokens
    return made


@pytest.fixture
def engine():
    return Engine(FULL)


def test_running_loading_and_looking_up_share_the_slots(engine):
    engine.running.append(prompt(8))
    engine.load(prompt(8), 4)
    assert engine.window.has_place(prompt(8))
    engine.window.keep_place(prompt(8))
    assert not engine.window.has_place(prompt(8))
    engine.window.end_step()
    assert engine.window.has_place(prompt(8))


def test_a_request_on_its_own_has_nothing_reserved_against_it(engine):
    assert engine.window.num_reserved_blocks(prompt(40, 500), 8, is_load=True) == 0


def test_with_no_load_in_sight_the_schedulers_own_rules_hold(engine):
    engine.running.append(prompt(40))
    assert engine.window.num_reserved_blocks(prompt(40), 8, is_load=False) == 0


def test_a_request_leaves_room_for_its_own_prompt_and_for_each_loaders(engine):
    engine.load(prompt(20, max_tokens=500), 8)
    assert engine.window.num_reserved_blocks(prompt(40), 16, is_load=False) == 6 + 3


@pytest.mark.parametrize(("max_tokens", "num_blocks"), [(1, 0), (9, 2), (1000, 64)])
def test_a_load_leaves_room_for_the_next_tokens_of_a_running_request(
    engine, max_tokens, num_blocks
):
    running = prompt(8, max_tokens)
    running.num_computed_tokens = 8
    engine.running.append(running)
    assert engine.window.num_reserved_blocks(prompt(8), 8, is_load=True) == num_blocks


def test_a_recurrent_group_needs_few_blocks_however_long_the_prompt():
    engine = Engine(FULL, RECURRENT)
    engine.load(prompt(404), 4)
    assert engine.window.num_reserved_blocks(prompt(8), 8, is_load=True) == 100 + 2


def test_others_yield_to_a_loaded_request_once_the_cache_is_full(engine):
    loader, other = engine.load(prompt(8), 4), prompt(8)
    engine.window.on_loads_ended([loader.request_id])
    assert not engine.window.must_yield(other)
    engine.window.on_allocation(other, is_load=False, succeeded=False)
    assert engine.window.must_yield(other)
    engine.window.release(loader.request_id)
    assert not engine.window.must_yield(other)


def test_a_new_request_does_not_overtake_a_preempted_one_that_looks_up(engine):
    preempted = prompt(8)
    preempted.num_preemptions = 1
    engine.window.keep_place(preempted)
    assert engine.window.must_yield(prompt(8))
    assert not engine.window.must_yield(preempted)
