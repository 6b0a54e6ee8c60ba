"""From a config and registered tensors to the stored bytes, Ascend engines do as released.

Each has `migrate_from`, and so also names the objects of release 0.1.0.
"""

import json
import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace as Fields

import pytest
import torch
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from testkit.npu import npu_layouts
from testkit.npu.npu_layouts import LAYOUTS, NEW, OLD, PAGE
from tests.release import recorded
from tests.release.npu_engine import NpuEngine, checkpoint, hf_config, request
from vllm_kvpool._copy import checksum
from vllm_kvpool.backends import Context
from vllm_kvpool.backends.file import FileBackend
from vllm_kvpool.format import header

HEADER_BYTES = 1024
TOKENS = list(range(2 * PAGE + 5))
each_host = pytest.mark.parametrize("host", [OLD, NEW])


@pytest.fixture
def new_engine(tmp_path, monkeypatch):
    for name in ("ASCEND_CONNECT_TIMEOUT", "ASCEND_TRANSFER_TIMEOUT"):
        monkeypatch.setenv(name, "60000")
    with ExitStack() as stack:

        def make(host=NEW, layout=None, **settings):
            layout = layout or LAYOUTS[f"{host[:4]} gqa"]
            engine = NpuEngine(tmp_path, host, layout, migrate_from="0.1.0", **settings)
            return stack.enter_context(engine)

        yield make


def as_released(objects, fingerprint):
    """The keys and bytes that release 0.1.0 gave this KV: its own key, in a header if any."""
    released = {}
    for key, value in objects.items():
        older = recorded.older_key(key, fingerprint)
        if key.encode() in value[:HEADER_BYTES]:
            value = (
                value[:HEADER_BYTES].replace(key.encode(), older.encode()) + value[HEADER_BYTES:]
            )
            at = value.index(b'"crc32c":"') + 10
            value = value[:at] + b"%08x" % checksum(value[at + 8 :]) + value[at + 8 :]
        released[older] = value
    return released


def describe(objects):
    values = recorded.digest(objects[key] for key in sorted(objects))
    return recorded.describe_keys(objects) | {"bytes": values}


@pytest.fixture
def assert_stores_as_released(caplog):
    """Runs one prompt, and compares the fingerprint, its parts, the keys and the objects: the
    present ones with format 5, and those that `migrate_from` reads with release 0.1.0."""

    def check(topic, case, engine, prompt=None):
        engine.start()
        engine.prefill(prompt)
        objects = engine.objects()
        (older,) = recorded.logged_older_fingerprints(caplog.text)
        found = older | describe(as_released(objects, older["fingerprint"]))
        recorded.assert_unchanged(topic, case, found)
        present = recorded.logged_fingerprint(caplog.text) | describe(objects)
        recorded.assert_format_5(f"{topic}: {case}", present, older)

    logger = logging.getLogger("vllm.kvpool")
    with pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.INFO, logger.name):
        patch.setattr(logger, "handlers", [caplog.handler])
        patch.setattr(logger, "propagate", False)
        yield check


def host_of(layout_name):
    return OLD if layout_name.startswith("0.23") else NEW


# Layouts, shards and bands.

PLACEMENTS = {
    "staged": {},
    "staged, TP 2": {"tp": 2},
    "zero-copy, TP 2": {"tp": 2, "zero_copy": True},
}
SPLITS = {
    "zero-copy, TP 1": {"zero_copy": True},
    "replicated heads": {"heads": 2, "tp": 4},
    "replicated heads, zero-copy": {"heads": 2, "tp": 4, "zero_copy": True},
    "12 heads, TP 3": {"heads": 12, "tp": 3},
    "16 heads": {"heads": 16},
    "PP 2": {"layers": 2, "pp": 2},
    "PP 2, TP 2, zero-copy": {"layers": 2, "pp": 2, "tp": 2, "zero_copy": True},
    "behind a PP 2 prefiller": {"layers": 2, "prefill_pp_size": 2},
}
UNEVEN_BANDS = {
    "PP 3": {"pp": 3},
    "behind a PP 3 prefiller": {"prefill_pp_size": 3},
    "behind a prefiller's own partition": {"prefill_pp_layer_partition": "8,1,2"},
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", sorted({case.split(": ")[0] for case in recorded.read("layouts")}))
def test_each_layout_is_stored_as_released(new_engine, assert_stores_as_released, name, placement):
    engine = new_engine(host_of(name), LAYOUTS[name], **PLACEMENTS[placement])
    assert_stores_as_released("layouts", f"{name}: {placement}", engine)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", ["0.23 gqa, mtp", "0.23 mla, mtp", "0.35 gqa, HND", "0.35 mla"])
def test_shards_and_bands_are_cut_as_released(new_engine, assert_stores_as_released, name, split):
    engine = new_engine(host_of(name), LAYOUTS[name], **SPLITS[split])
    assert_stores_as_released("splits", f"{name}: {split}", engine)


@pytest.mark.parametrize("split", UNEVEN_BANDS)
def test_uneven_bands_are_cut_as_released(new_engine, assert_stores_as_released, split):
    layout = partial(npu_layouts.old_gqa, names=(*range(11), "mtp.0.attn"))
    engine = new_engine(OLD, layout, layers=11, **UNEVEN_BANDS[split])
    assert_stores_as_released("splits", f"11 layers: {split}", engine)


@pytest.mark.parametrize("name", ["0.23 gqa, mtp", "0.23 hybrid", "0.35 gqa, HND", "0.35 mla"])
def test_device_buffers_know_the_released_keys_and_add_only_a_header_to_the_released_bytes(
    new_engine, assert_stores_as_released, caplog, name
):
    released = recorded.read("layouts")[f"{name}: zero-copy, TP 2"]
    engine = new_engine(host_of(name), LAYOUTS[name], tp=2, backend="device_memory")
    engine.start()
    engine.prefill()
    sealed, zero_copy = recorded.logged_older_fingerprints(caplog.text)
    assert sealed["parts"] == released["parts"] | {"transfer": "sealed"}
    objects = engine.objects()
    bare = {key: value[HEADER_BYTES:] for key, value in objects.items()}
    assert zero_copy | describe(as_released(bare, zero_copy["fingerprint"])) == released
    recorded.assert_unchanged("format_6", name, {"bytes": describe(objects)["bytes"]})
    # Format 5 differs only in the kind of its check, and both kinds are read.
    in_format_5 = {key: bytearray(value) for key, value in objects.items()}
    for key, value in in_format_5.items():
        view = memoryview(value)
        assert header.is_whole(view, key)
        header.complete(view, key, header.read_labels(view))
    present = recorded.logged_fingerprint(caplog.text) | describe(in_format_5)
    recorded.assert_format_5(f"device buffers: {name}", present, sealed)


def test_files_lie_where_the_release_put_them(tmp_path):
    paths = recorded.read("requests")["files"]["paths"]
    backend = FileBackend(Context({"fs_storage_path": str(tmp_path)}))
    backend.connect()
    for path in paths:
        backend.put([Path(path).stem], [memoryview(bytearray(1))], [1])
    backend.close()
    files = sorted(tmp_path.rglob("*.safetensors"))
    assert [str(file.relative_to(tmp_path)) for file in files] == paths


# The parts of the fingerprint that only some engines have. Each function edits an engine's config.


def many_tensors(config, folder):
    """So many that each gets few samples."""
    config.model_config.model = checkpoint(folder / "many", num_tensors=400, tensor_bytes=8192)


def pickled_weights(config, folder):
    (folder / "model/model.safetensors").unlink()
    (folder / "model/pytorch_model.bin").write_bytes(recorded.noise("pickle", 100_000))


def dummy_weights(config, folder):
    config.load_config.load_format = "dummy"


def weights_named_by_the_namespace(config, folder):
    config.model_config.model_weights = "s3://bucket/model"
    config.kv_transfer_config.kv_connector_extra_config["namespace"] = 'ténant "a"'


def other_dtypes_and_implementation(config, folder):
    vars(config.cache_config).update(cache_dtype="fp8", mamba_ssm_cache_dtype="float32")
    vars(config.model_config).update(
        dtype=torch.float16, model_impl="transformers", disable_sliding_window=True
    )


def rope_that_depends_on_the_length_limit(config, folder):
    rope = {"rope_type": "longrope", "factors": [1.0, 2.5], "name_or_path": "/anywhere"}
    config.model_config.hf_config = hf_config(rope_parameters=rope, ids={2, 1}, window=None)


def online_quantization(config, folder):
    vars(config.model_config).update(quantization="fp8", quantization_config={"scheme": "block"})


def media(config, folder):
    config.model_config.multimodal_config = Fields(
        mm_processor_kwargs={"max_pixels": 1024},
        media_io_kwargs={"video": {"num_frames": 8}},
        video_pruning_rate=0.5,
        mm_processor_cache_gb=4,
    )


def lora(config, folder):
    config.lora_config = Fields(target_modules=["v", "k"], enable_tower_connector_lora=True)


def ngram(config, folder):
    _speculate(config, "ngram", config.model_config)


def mtp(config, folder):
    _speculate(config, "mtp", Fields(**vars(config.model_config)))


def quantized_eagle(config, folder):
    draft = Fields(**vars(config.model_config) | {"model": checkpoint(folder / "draft")})
    _quantize(draft, {"layers.0.weight": "W4A8"})
    _speculate(config, "eagle3", draft)


def modelslim(config, folder):
    _quantize(config.model_config, {"version": "1.0", "layers.0.weight": "W8A8", "group_size": 0})
    config.quant_config = Fields()


def modelslim_recipe_in_config_json(config, folder):
    config.model_config.quantization, config.quant_config = "ascend", Fields()
    config.additional_config["fp8_mode"] = "block"


def quantized_sparse_caches(config, folder):
    config.additional_config |= {"enable_sparse_sfa_c8": True, "enable_sparse_li_c8": "true"}
    config.attention_config.indexer_kv_dtype = "int8"


def _speculate(config, method, draft):
    config.speculative_config = Fields(
        method=method,
        draft_model_config=draft,
        draft_load_config=None,
        num_speculative_tokens=1,
        use_eagle=lambda: method != "ngram",
    )


def _quantize(model_config, recipe):
    model_config.quantization = "ascend"
    Path(model_config.model, "quant_model_description.json").write_text(json.dumps(recipe))


SETTINGS = [
    many_tensors,
    pickled_weights,
    dummy_weights,
    weights_named_by_the_namespace,
    other_dtypes_and_implementation,
    rope_that_depends_on_the_length_limit,
    online_quantization,
    media,
    lora,
    ngram,
    mtp,
    quantized_eagle,
    modelslim,
    modelslim_recipe_in_config_json,
    quantized_sparse_caches,
]


@each_host
@pytest.mark.parametrize("edit", SETTINGS)
def test_each_setting_reaches_the_fingerprint_as_released(
    new_engine, assert_stores_as_released, monkeypatch, host, edit
):
    if edit is lora:  # the worker wraps this method of vLLM's for good
        from vllm.lora.worker_manager import WorkerLoRAManager

        monkeypatch.setattr(WorkerLoRAManager, "_load_adapter", WorkerLoRAManager._load_adapter)
    engine = new_engine(host)
    edit(engine.config, engine.folder)
    assert_stores_as_released("settings", f"{host}: {edit.__name__}", engine)


# Block hashes.


def images(*offsets):
    return [
        MultiModalFeatureSpec(None, "image", f"{at:064x}", PlaceholderRange(offset=at, length=3))
        for at in offsets
    ]


def embeddings():
    values = torch.arange(len(TOKENS) * 4).view(-1, 4)
    return values.to(torch.bfloat16)


REQUESTS = {
    "plain": lambda: request(TOKENS),
    "large token ids": lambda: request([token + (1 << 17) for token in TOKENS]),
    "salt": lambda: request(TOKENS, cache_salt="sälz"),
    "salt with a lone surrogate": lambda: request(TOKENS, cache_salt="\ud800"),
    "image across blocks": lambda: request(TOKENS, mm_features=images(PAGE - 1)),
    "images at a block's start and in the tail": lambda: request(
        TOKENS, mm_features=images(PAGE, 2 * PAGE + 1)
    ),
    "embeddings": lambda: request(None, prompt_embeds=embeddings()),
    "embeddings among tokens": lambda: request(
        TOKENS, prompt_embeds=embeddings(), prompt_is_token_ids=[n % 3 > 0 for n in TOKENS]
    ),
}


@pytest.mark.parametrize("lookahead", [0, 1, 2])
@pytest.mark.parametrize("name", REQUESTS)
def test_blocks_and_tails_are_hashed_as_released(new_engine, name, lookahead):
    engine = new_engine(layout=LAYOUTS["0.35 mla"])
    engine.config.num_hash_lookahead_tokens = lookahead
    engine.start()
    engine.prefill(REQUESTS[name]())
    hashes = sorted(key.rpartition(":")[2] for key in engine.objects())
    recorded.assert_unchanged("requests", f"{name}, lookahead {lookahead}", {"hashes": hashes})


# The rest of docs/api.md that takes an engine to see.


@pytest.mark.parametrize(("value", "is_saved"), [(False, False), (True, True), (None, True)])
def test_kvpool_store_decides_whether_a_request_is_saved(new_engine, value, is_saved):
    engine = new_engine()
    engine.start()
    engine.prefill(request(TOKENS, {"kvpool_store": value}))
    assert bool(engine.objects()) == is_saved


def test_each_whole_block_is_announced_with_the_medium_of_its_store(new_engine):
    engine, prompt = new_engine(), request(TOKENS)
    engine.config.kv_events_config = Fields(enable_kv_cache_events=True)
    prompt.block_hashes = [b"first", b"second"]
    engine.start()
    engine.prefill(prompt)
    announced = [(type(event).__name__, event.medium) for event in engine.events]
    assert announced == [("BlockStored", "STORAGE")] * 2
