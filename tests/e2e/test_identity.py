"""Engines and requests share KV only when it means the same."""

import base64
import io
import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from testkit import models
from testkit.engines import CHECKOUT, launch
from testkit.rig import assert_same, eventually, prompt
from vllm_kvpool.cli.engines.servers import ENV, connector

ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}


def test_weights_are_known_by_their_content_and_not_their_path(rig, gqa):
    pool, tokens, folder = rig.pool(), prompt(257), rig.path("checkpoint")
    shutil.copytree(gqa.model, folder)
    with rig.engine(gqa, pool, model=folder) as first:
        assert first.hit(tokens) == 0
    moved = folder.rename(rig.path("moved"))
    shutil.copytree(models.model("gqa", seed=1), folder)
    with rig.plain(folder) as plain, rig.engine(plain, pool) as impostor:
        assert impostor.hit(tokens) == 0
    assert rig.engine(gqa, pool, model=moved).hit(tokens) == 256


def test_a_checkpoint_with_a_few_edited_values_gets_none_of_the_originals_kv(rig, gqa):
    pool, tokens = rig.pool(), prompt(257)
    with rig.engine(gqa, pool) as original:
        assert original.hit(tokens) == 0
    edited = shutil.copytree(gqa.model, rig.path("edited"))
    weights = load_file(edited / "model.safetensors")
    rows = [token for token in tokens if token % 2 and 400 < token < 1600][:14]
    weights["model.embed_tokens.weight"][rows, :32] *= -1  # between evenly spaced samples
    save_file(weights, edited / "model.safetensors", {"format": "pt"})

    engine = rig.engine(plain := rig.plain(edited), pool)
    right, wrong = (each.complete(tokens).logprobs for each in (plain, gqa))
    assert right != pytest.approx(wrong, abs=1e-3)
    assert [engine.hit(tokens), engine.hit(tokens)] == [0, 256]


def test_an_engine_whose_link_moves_during_start_up_goes_by_its_live_weights(rig, gqa):
    pool, tokens, link = rig.pool(), prompt(257), rig.path("latest")
    link.symlink_to(gqa.model)
    # The link moves after vLLM has loaded the weights, and before the pool looks at them.
    (rig.folder / "moves_the_link.py").write_text(
        "import os\n"
        "from vllm_kvpool.ascend_store import connector\n"
        "class AscendStoreConnector(connector.AscendStoreConnector):\n"
        "    def __init__(self, *args, **kwargs):\n"
        "        if 'WORKER' in [getattr(each, 'name', '') for each in args]:\n"
        f"            os.unlink({str(link)!r})\n"
        f"            os.symlink({str(models.model('gqa', seed=1))!r}, {str(link)!r})\n"
        "        super().__init__(*args, **kwargs)\n"
    )
    kv = {"kv_connector": "AscendStoreConnector", "kv_connector_module_path": "moves_the_link"}
    env = {"PYTHONPATH": f"{rig.folder}:{CHECKOUT}"}
    engine = rig.engine(gqa, pool, model=link, kv=kv, env=env)
    assert [engine.hit(tokens), engine.hit(tokens)] == [0, 256]
    assert f"{link} changed during start-up" in engine.output()
    assert '"weights": "live ' in engine.output()


class TestOneSettingChanged:
    @pytest.fixture(scope="class")
    @staticmethod
    def filled(class_rig, gqa):
        pool, tokens = class_rig.pool(), prompt(513)
        first = class_rig.engine(gqa, pool)
        first.hit(tokens)
        return first, pool, tokens

    @pytest.mark.parametrize(
        ("flags", "options"),
        [
            pytest.param([f"--hf-overrides={json.dumps(ROPE)}"], {}, id="rope"),
            pytest.param(["--dtype=bfloat16"], {}, id="dtype"),
            pytest.param([], {"namespace": "another tenant"}, id="namespace"),
        ],
    )
    def test_it_hits_only_on_its_own(self, rig, filled, flags, options):
        first, pool, tokens = filled
        other = rig.engine(first.plain, pool, *flags, **options)
        assert other.complete(tokens).cached_tokens == 0
        other.settle()
        assert other.complete(tokens).cached_tokens == 512
        assert first.hit(tokens) == 512


def test_engines_with_separate_pools_know_nothing_of_each_other(rig, gqa):
    first, second = (rig.engine(gqa, rig.pool()) for _ in range(2))
    tokens = prompt(257)
    assert [first.hit(tokens), first.hit(tokens)] == [0, 256]
    first.stop()
    assert [second.hit(tokens), second.hit(tokens)] == [0, 256]


def test_an_adapter_is_known_by_its_content_and_not_its_name(rig):
    updating = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    plain = rig.plain(models.model("gqa"), "--enable-lora", "--max-loras=2", env=updating)
    engine = rig.engine(plain, rig.pool())
    tokens = prompt(257)

    def load(name, seed):
        shutil.copytree(models.adapter(seed), rig.folder / name, dirs_exist_ok=True)
        body = {"lora_name": name, "lora_path": str(rig.folder / name), "load_inplace": True}
        for server in (plain, engine):
            server.post("/v1/load_lora_adapter", body)

    load("a", seed=1)
    load("b", seed=2)
    names = (plain.model, "a", "b")
    assert len({tuple(plain.complete(tokens, model=name).logprobs) for name in names}) == 3
    assert [engine.hit(tokens, model=name) for name in names] == [0, 0, 0]
    assert [engine.hit(tokens, model=name) for name in names] == [256, 256, 256]
    load("a", seed=3)
    assert engine.hit(tokens, model="a") == 0
    load("renamed", seed=1)
    engine.hit(prompt(3), model="renamed")  # a worker reads an adapter when it is first used
    assert engine.hit(tokens, model="renamed") == 256


def test_a_request_that_brings_a_new_adapter_under_an_old_name_gets_no_old_kv(rig, gqa):
    def step(name, number, folder, seed=None, **fields):
        lora = {"lora_name": name, "lora_int_id": number, "lora_path": str(rig.folder / folder)}
        return seed and str(models.adapter(seed)), lora | fields

    # Each adapter that is about to be replaced has the first content, which the pool then has.
    steps = [
        (step("by id", 1, "step-1", seed=1), 0),
        (step("by id", 1, "step-1"), 256),
        (step("by id", 2, "step-2", seed=2), 0),
        (step("in place", 3, "live", seed=1, load_inplace=True), 0),
        (step("in place", 3, "live", load_inplace=True), 256),
        (step("in place", 3, "live", seed=2, load_inplace=True), 0),
        (step("dropped", 4, "reused", seed=1), 0),
        (step("dropped", 4, "reused"), 256),
        (step("takes the only slot", 5, "step-1"), 0),
        (step("dropped", 4, "reused", seed=2), 0),
    ]
    config, log = json.dumps(connector(**rig.pool().options)), rig.path("offline.log")
    argv = [sys.executable, "-m", "training_loop", gqa.model, config, models.spell(prompt(257))]
    env = os.environ | ENV | {"PYTHONPATH": f"{CHECKOUT}/tests/e2e/support:{CHECKOUT}"}
    script = launch([*argv, json.dumps([each for each, _ in steps])], env, log)
    eventually(lambda: script.poll() is not None, "the script ends")
    assert script.poll() == 0, log.read_text()

    answers = json.loads((log.parent / "answers.json").read_text())
    assert [answer["cached_tokens"] for answer, _ in answers] == [hit for _, hit in steps]
    for answer, computed in answers:
        assert_same(SimpleNamespace(**answer), SimpleNamespace(**computed))
    assert answers[0][1]["logprobs"] != answers[2][1]["logprobs"]


def test_prompt_embeddings_are_known_by_their_values(rig):
    import torch

    plain = rig.plain(models.model("gqa"), "--enable-prompt-embeds")
    engine = rig.engine(plain, rig.pool())

    def hit(embeddings):
        torch.save(embeddings, saved := io.BytesIO())
        return engine.hit(None, prompt_embeds=base64.b64encode(saved.getvalue()).decode())

    embeddings = torch.randn(385, 256, generator=torch.Generator().manual_seed(0))
    assert [hit(embeddings), hit(embeddings)] == [0, 384]
    embeddings[200] *= -1
    assert hit(embeddings) in (0, 128)
    assert engine.hit([0] * 385) == 0  # vLLM pads such a prompt's tokens with zeros


def test_a_hit_ends_before_an_image_that_differs_or_is_processed_in_another_way(rig):
    from PIL import Image

    flags = rig.image_chat_flags()
    plain = rig.plain(models.model("vision"), *flags, "--trust-request-mm-kwargs")
    engine = rig.engine(plain, pool := rig.pool())
    before, after = models.spell(prompt(200)), models.spell(prompt(200))

    def chat(server, colour, **fields):
        Image.new("RGB", (64, 64), colour).save(png := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        content = [
            {"type": "text", "text": before},
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": after},
        ]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4}
        body |= {"temperature": 0, "ignore_eos": True, "logprobs": True} | fields
        reply = server.post("/v1/chat/completions", body)
        steps = reply["choices"][0]["logprobs"]["content"]
        return SimpleNamespace(
            tokens=[step["token"] for step in steps],
            logprobs=[step["logprob"] for step in steps],
            cached=(reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens") or 0,
        )

    def hit(colour):
        answer = chat(engine, colour)
        assert_same(answer, chat(plain, colour))
        engine.settle()
        return answer.cached

    assert chat(plain, "red").logprobs != chat(plain, "blue").logprobs
    assert [hit("red"), hit("red"), hit("blue"), hit("blue")] == [0, 384, 128, 384]

    (path,) = shutil.copytree(plain.model, rig.path("edited")).glob("processor_config.json")
    settings = json.loads(path.read_text())
    settings["image_processor"]["image_mean"] = [0, 0, 0]
    path.write_text(json.dumps(settings))
    answer = chat(edited := rig.engine(plain, pool, model=path.parent), "red")
    assert answer.cached == 128
    assert answer.logprobs != pytest.approx(chat(plain, "red").logprobs, abs=1e-4)

    # New options make vLLM read the files again, which have changed under the running engine.
    def with_options(server):
        answer = chat(server, "green", mm_processor_kwargs={"image_seq_len": 4})
        server.settle()
        return answer

    settings["image_processor"]["image_mean"] = [1, 1, 1]
    path.write_text(json.dumps(settings))
    after_the_edit = with_options(edited)
    edited.stop()
    settings["image_processor"]["image_mean"] = [0, 0, 0]
    path.write_text(json.dumps(settings))
    restarted = with_options(rig.engine(plain, pool, model=path.parent))
    assert restarted.cached == 128
    assert restarted.logprobs != pytest.approx(after_the_edit.logprobs, abs=1e-4)
