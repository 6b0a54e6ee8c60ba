"""Somebody has looked at each route of each release. The check itself names none of them."""

import functools
import re
from pathlib import Path

import pytest
import vllm

from testkit.hosts.selected import HOSTS, SELECTED
from tests.e2e.support.routes import EMBEDDING, GENERATING

ON_REAL_SERVERS = {route.split()[0] for route in (*GENERATING, *EMBEDDING, "/classify")}
OTHERS = {
    "FastAPI parses their JSON, and the tests have no model or package for them": "/generate "
    "/cohere/v2/chat /v1/decisions /v1/systemone",
    "FastAPI parses their form": "/v1/audio/transcriptions /v1/audio/translations",
    "the pool serves no streaming session": "/v1/realtime",
    "they run no prompt": "/abort_requests /checkpoint/prepare /checkpoint/restore /collective_rpc "
    "/cohere/v2/chat/render /detokenize /fault_tolerance/apply /finish_weight_update "
    "/inference/v1/abort_requests /init_weight_transfer_engine /is_scaling_elastic_ep /pause /ping "
    "/release_kv_cache_memory /reset_encoder_cache /reset_mm_cache /reset_prefix_cache /resume "
    "/scale_elastic_ep /set_metrics_level /shutdown_weight_transfer_engine /sleep "
    "/start_draft_weight_update /start_profile /start_weight_update /stop_profile /tokenize "
    "/update_weight_version /update_weights /v1/chat/completions/derender "
    "/v1/chat/completions/render /v1/completions/derender /v1/completions/render "
    "/v1/fault_tolerance/apply /v1/load_lora_adapter /v1/messages/count_tokens /v1/messages/render "
    "/v1/responses/render /v1/responses/{response_id}/cancel /v1/unload_lora_adapter /wake_up "
    "/weight_checker",
}
ROUTE = re.compile(r'\.(?:post|put|websocket|api_route|add_api_route)\(\s*(?:path=)?"(/[^"]*)"')
each_package = pytest.mark.parametrize("release", ["stock", *SELECTED])


@functools.cache
def sources(release, folder):
    site = Path(vllm.__file__).parents[1] if release == "stock" else HOSTS / release
    return "".join(path.read_text() for path in (site / folder).rglob("*.py"))


@each_package
def test_every_route_that_takes_a_body_is_tested_or_listed(release):
    routes = set(ROUTE.findall(sources(release, "vllm/entrypoints")))
    routes |= set(ROUTE.findall(sources(release, "vllm_ascend")))
    assert routes >= ON_REAL_SERVERS
    assert routes - ON_REAL_SERVERS - set(" ".join(OTHERS.values()).split()) == set()


@each_package
def test_both_engines_give_a_request_its_id_through_the_object_that_we_wrap(release):
    calls = re.findall(r"(\S+)\.assign_request_id\(\w", sources(release, "vllm/v1/engine"))
    assert calls == ["self.input_processor"] * 3  # offline, served, and a streaming session


@each_package
def test_run_batch_hands_each_line_to_the_function_that_we_wrap(release):
    signature = (
        r"async def run_request\(\s+serving_engine_func: Callable,\s+request: BatchRequestIn"
    )
    text = sources(release, "vllm/entrypoints")
    assert re.search(signature, text) and "await serving_engine_func(request.body)" in text


@each_package
def test_a_background_response_runs_in_a_task_that_we_know_by_its_function(release):
    text = sources(release, "vllm/entrypoints")
    assert len(re.findall(r"create_task\(\s+self\._run_background_request", text)) == 2
