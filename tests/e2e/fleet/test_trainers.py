"""With no option set, an engine's keys follow the weights in its memory."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from testkit import models
from testkit.engines import CHECKOUT, launch
from testkit.rig import ONE_PROCESS, assert_same, eventually, prompt
from vllm_kvpool.cli.engines.servers import ENV, connector

FLAGS = (
    '--weight-transfer-config={"backend": "folder"}',
    "--worker-extension-cls=trainer.Extension",
    "--enable-prefix-caching",
)
SUPPORT = {"PYTHONPATH": f"{CHECKOUT}/tests/e2e/support:{CHECKOUT}"}
EMBEDDING = "model.embed_tokens.weight"
PROJECTION = "model.layers.0.self_attn.v_proj.weight"  # which the CPU's kernel keeps to itself


def trained(rig, plain, name):
    """A copy of the model with another value for one weight."""
    folder = shutil.copytree(plain.model, rig.path("trained"))
    weights = load_file(folder / "model.safetensors")
    weights[name] = weights[name].flip(0).contiguous()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def with_experts(rig):
    import transformers as hf

    folder = shutil.copytree(models.model("mla"), rig.path("experts"))
    config = hf.AutoConfig.from_pretrained(folder, first_k_dense_replace=1)
    config.update({"topk_method": "noaux_tc", "scoring_func": "sigmoid"})  # which vLLM reads
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def write_one_weight(engine, folder):
    engine.post(
        "/collective_rpc", {"method": "update_named_param", "args": [EMBEDDING, str(folder)]}
    )
    engine.forget()


def reload_all_weights(engine, folder):
    engine.post("/start_weight_update")
    engine.post("/update_weights", {"update_info": {"folder": str(folder)}})
    engine.post("/finish_weight_update", {})


@pytest.mark.parametrize(
    ("name", "update"),
    [
        (EMBEDDING, write_one_weight),
        pytest.param(PROJECTION, reload_all_weights, marks=pytest.mark.soak),
    ],
)
def test_engines_share_while_their_weights_are_equal_and_only_then(rig, gqa, name, update):
    pool, folder, tokens, later = rig.pool(), trained(rig, gqa, name), prompt(257), prompt(257)
    first, second = (rig.engine(gqa, pool, *FLAGS, env=SUPPORT) for _ in range(2))
    new_plain = rig.plain(folder)
    old, new = (plain.complete(tokens, 4).logprobs for plain in (gqa, new_plain))
    assert old != pytest.approx(new, abs=0.01)
    assert first.hit(tokens) == 0

    first.post("/pause")
    first.post("/resume")
    assert first.hit(tokens) == first.count("loaded_tokens") == 256

    update(first, folder)
    first.plain = new_plain
    assert [first.hit(tokens), first.hit(later)] == [0, 0]
    assert [second.hit(tokens), second.hit(later)] == [256, 0]

    update(second, folder)
    second.plain, loaded = new_plain, second.counting("loaded_tokens")
    assert [second.hit(tokens), second.hit(later), loaded()] == [256, 256, 512]

    update(first, gqa.model)
    first.plain = gqa
    assert first.hit(later) == 256  # which the second saved with the checkpoint's weights


@pytest.mark.soak
def test_a_trainer_in_the_engines_process_gets_no_kv_of_other_weights(rig, gqa):
    folder, tokens, log = trained(rig, gqa, EMBEDDING), prompt(257), rig.path("trainer.log")
    config = json.dumps(connector(**rig.pool().options))
    arguments = gqa.model, config, models.spell(tokens), EMBEDDING, folder
    argv = [sys.executable, "-m", "colocated_trainer", *map(str, arguments)]
    script = launch(argv, os.environ | ENV | ONE_PROCESS | SUPPORT, log)
    eventually(lambda: script.poll() is not None, "the script ends")
    assert script.poll() == 0, log.read_text()

    answers = json.loads((log.parent / "answers.json").read_text())
    old, new = gqa.complete(tokens, 4), rig.plain(folder).complete(tokens, 4)
    for answer, expected in zip(answers, [old, old, new, new, old], strict=True):
        assert_same(SimpleNamespace(**answer), expected)
    assert [answer["cached_tokens"] for answer in answers] == [0, 256, 0, 256, 256]


@pytest.mark.soak
def test_an_engine_follows_the_experts_that_another_data_parallel_engine_holds(rig):
    flags = "--data-parallel-size=2", "--data-parallel-address=127.0.0.1", "--api-server-count=1"
    flags += ("--worker-extension-cls=trainer.Extension",)
    plain, tokens, first = (
        rig.plain(with_experts(rig)),
        prompt(257),
        {"X-data-parallel-rank": "0"},
    )
    engine = rig.engine(plain, rig.pool(), *flags, env=SUPPORT)
    assert [
        engine.hit(tokens, headers=rank) for rank in (first, {"X-data-parallel-rank": "1"})
    ] == [0, 256]

    def scale_experts(factor):
        engine.post("/collective_rpc", {"method": "scale_own_experts", "args": [factor]})
        engine.forget()

    scale_experts("8")
    cold = engine.complete(tokens, 4, headers=first)
    engine.forget()
    warm = engine.complete(tokens, 4, headers=first)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 256)
    assert_same(warm, cold)
    assert cold.logprobs != pytest.approx(plain.complete(tokens, 4).logprobs, abs=0.01)
    # With no reset, the idle engine must check its weights too.
    engine.post("/collective_rpc", {"method": "scale_own_experts", "args": ["0.125"]})
    assert engine.hit(tokens, headers=first) == 256
