"""The table of patches, and its installer."""

import ast
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import fastapi
import pytest
import uvicorn

import vllm_kvpool
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.host import required
from vllm_kvpool.host.frontend import routes
from vllm_kvpool.host.patches import states, table
from vllm_kvpool.host.patches.in_process import StepInProcess
from vllm_kvpool.host.patches.installer import install, installed
from vllm_kvpool.host.patches.pauses import ReleaseWindows

SOURCES = {
    path: ast.parse(path.read_text()) for path in Path(vllm_kvpool.__file__).parent.rglob("*.py")
}
SPLIT = "_mamba_block_aligned_split"


class Scheduler:
    vllm_config = SimpleNamespace(kv_transfer_config=SimpleNamespace(is_kv_consumer=True))
    pause_state = "running"

    def _vllms_split(self, request, num_new_tokens, *hits):
        return num_new_tokens - num_new_tokens % 128

    @wraps(_vllms_split)
    def _mamba_block_aligned_split(self, request, num_new_tokens, *hits):
        return num_new_tokens  # as vllm-ascend 0.27 to 0.30 have it on a consumer

    def reset_prefix_cache(self):
        return "reset"

    def set_pause_state(self, state):
        self.pause_state = state


def test_each_patch_in_the_table_is_one_class_with_a_reason_and_a_method_for_each_target():
    classes = [
        node for tree in SOURCES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    ]

    def methods(name):
        (patch,) = (each for each in classes if each.name == name)
        assert ast.get_docstring(patch), name
        own = {getattr(node, "name", None) for node in patch.body}
        return own.union(*(methods(base.id) for base in patch.bases))

    for target in table.PATCHES:
        for name in target.order:
            assert target.method.strip("_") in methods(name)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_patch_that_skips_the_hosts_method_cancels_no_other_whenever_it_is_installed(order):
    scheduler = Scheduler()
    patches = states.EndOnBoundary(alignment=512), states.ConsumerSplit(scheduler)
    for index in order:
        install({"Scheduler": scheduler}, patches[index])
    request = SimpleNamespace(num_computed_tokens=0, num_tokens=2000, num_prompt_tokens=2000)
    assert installed(scheduler, SPLIT) == ["EndOnBoundary", "ConsumerSplit"]
    assert scheduler._mamba_block_aligned_split(request, 700, 0, 0) == 512


def test_a_missing_target_is_refused_and_nothing_is_patched():
    scheduler = SimpleNamespace(reset_prefix_cache=list)
    with pytest.raises(ConfigError, match=f"lacks what vllm-kvpool relies on: Scheduler.{SPLIT}"):
        install({"Scheduler": scheduler}, ReleaseWindows(list), states.EndOnBoundary(4))
    assert scheduler.reset_prefix_cache is list


def test_a_patch_can_be_taken_off_and_one_of_the_class_that_comes_later_still_runs(monkeypatch):
    scheduler, released = Scheduler(), []
    undo = install({"Scheduler": scheduler}, ReleaseWindows(lambda: released.append(True)))
    monkeypatch.setattr(Scheduler, "reset_prefix_cache", lambda self: "the host's patch")
    assert (scheduler.reset_prefix_cache(), released) == ("the host's patch", [True])
    undo()
    assert (scheduler.reset_prefix_cache(), released) == ("the host's patch", [True])


@pytest.mark.parametrize(
    "name",
    [
        "EngineCore.sleep",
        "Scheduler.get_num_unfinished_requests",
        "WorkerLoRAManager._load_adapter",
    ],
)
def test_an_untested_release_must_have_what_the_patches_need(name):
    assert name in required.missing("vllm", site=None)


def test_a_step_that_raises_during_a_reset_leaves_the_scheduler_unpaused():
    scheduler, client = Scheduler(), SimpleNamespace(get_output=lambda: 1 / 0)
    jobs = SimpleNamespace(has_pending_work=lambda: True)
    install(
        {"Scheduler": scheduler, "InprocClient": client}, StepInProcess(client, scheduler, jobs)
    )
    with pytest.raises(ZeroDivisionError):
        scheduler.reset_prefix_cache()
    assert scheduler.pause_state == "running"


def test_a_server_takes_a_patched_app_for_what_it_is():
    routes.watch_routes()
    config = uvicorn.Config(app := fastapi.FastAPI(), log_config=None)
    config.load()
    assert installed(fastapi.FastAPI, "__call__") == ["OpenCalls"]
    assert (config.interface, config.loaded_app.app) == ("asgi3", app)


def test_a_reset_of_an_in_process_engine_with_two_pools_steps_until_their_jobs_end():
    steps = []
    batch = SimpleNamespace(outputs=["reply"], scheduler_stats=None)
    scheduler, client = Scheduler(), SimpleNamespace(get_output=lambda: steps.append(1) or batch)
    scheduler.has_unfinished_requests = lambda: True
    turns = iter(range(100))
    jobs = SimpleNamespace(has_pending_work=lambda: next(turns) >= 0 and len(steps) < 3)
    for _ in range(2):
        patch = StepInProcess(client, scheduler, jobs)
        install({"Scheduler": scheduler, "InprocClient": client}, patch)
    assert (scheduler.reset_prefix_cache(), len(steps)) == ("reset", 3)
