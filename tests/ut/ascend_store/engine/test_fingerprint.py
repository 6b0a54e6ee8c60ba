import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from testkit import models
from testkit.hosts.engine_config import engine_config
from vllm_kvpool import config
from vllm_kvpool.ascend_store.engine import fingerprint, support, versions
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.format.fingerprint import checkpoint_digest, weight_files


def tensors():
    generator = torch.Generator().manual_seed(0)
    return {f"layer{i}": torch.rand(64, 512, generator=generator) for i in range(6)}


def saved(folder, *shards):
    folder.mkdir()
    for i, shard in enumerate(shards):
        save_file(shard, folder / f"model-{i}.safetensors")
    return checkpoint_digest(weight_files(folder))


def parts(path, namespace="", **arguments):
    settings = config.parse({"namespace": namespace} if namespace else {})
    return fingerprint.fingerprint_parts(engine_config(path, **arguments), settings)


def test_a_checkpoint_is_the_same_however_it_is_sharded(tmp_path):
    items = list(tensors().items())
    split = saved(tmp_path / "two", dict(items[4:]), dict(items[:4]))
    assert saved(tmp_path / "one", tensors()) == split


@pytest.mark.parametrize("name", list(tensors()))
def test_a_change_to_one_row_of_any_tensor_of_a_small_checkpoint_shows(tmp_path, name):
    changed = tensors()
    changed[name][17] += 1
    assert saved(tmp_path / "a", tensors()) != saved(tmp_path / "b", changed)


def test_a_700_gb_checkpoint_costs_megabytes(tmp_path):
    size, count = 15_000_000, 300
    for shard in range(160):  # sparse files
        entry = {"dtype": "U8", "shape": [size]}
        header = json.dumps(
            {
                f"model.layers.{shard}.experts.{i}.weight": entry
                | {"data_offsets": [i * size, (i + 1) * size]}
                for i in range(count)
            }
        ).encode()
        path = tmp_path / f"{shard}.safetensors"
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(path, 8 + len(header) + count * size)
    files = weight_files(tmp_path)

    def bytes_read():
        with open("/proc/thread-self/io") as io:
            return int(io.readline().split()[1])

    before = bytes_read()
    checkpoint_digest(files)

    assert sum(path.stat().st_size for path in files) > 700e9
    assert bytes_read() - before < 20e6
    shutil.rmtree(tmp_path)


def test_the_path_and_settings_that_leave_kv_alone_change_no_part(tmp_path):
    moved = shutil.copytree(models.model("gqa"), tmp_path / "elsewhere")
    other = parts(moved, max_model_len=256, served_model_name="x", seed=5, max_num_seqs=3)
    assert other == parts(models.model("gqa"))


ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}


@pytest.mark.parametrize(
    ("part", "arguments"),
    [
        ("config", {"hf_overrides": ROPE}),
        ("dtype", {"dtype": "bfloat16"}),
        ("weights", {"load_format": "dummy"}),
        ("namespace", {"namespace": "tenant"}),
    ],
)
def test_each_setting_that_changes_kv_changes_its_part(part, arguments):
    assert parts(models.model("gqa"), **arguments)[part] != parts(models.model("gqa"))[part]


@pytest.mark.parametrize(
    ("overrides", "counts"),
    [
        ({"rope_parameters": ROPE["rope_parameters"] | {"rope_type": "dynamic"}}, True),
        ({"recipe": {"activation_scheme": "dynamic", "dynamic": True}}, False),
    ],
)
def test_the_length_limit_counts_only_where_rope_depends_on_it(overrides, counts):
    assert ("max_model_len" in parts(models.model("gqa"), hf_overrides=overrides)) == counts


def test_kv_dtype_quantization_and_the_draft_model_each_change_a_part():
    engine, settings = engine_config(models.model("gqa")), config.parse({})
    seen = [fingerprint.fingerprint_parts(engine, settings)]
    engine.cache_config.cache_dtype = "fp8"
    seen.append(fingerprint.fingerprint_parts(engine, settings))
    engine.model_config.quantization = "fp8"
    seen.append(fingerprint.fingerprint_parts(engine, settings))
    for seed in (0, 1):
        draft = engine_config(models.model("gqa", seed)).model_config
        engine.speculative_config = SimpleNamespace(
            draft_model_config=draft, method="draft_model", use_eagle=lambda: False
        )
        seen.append(fingerprint.fingerprint_parts(engine, settings))
    assert len({json.dumps(parts) for parts in seen}) == 5


def test_weights_that_cannot_be_read_need_a_namespace(tmp_path):
    shutil.copy(models.model("gqa") / "config.json", tmp_path)
    with pytest.raises(ConfigError, match=r"no weight file.*`namespace`"):
        parts(tmp_path)
    assert "named" in parts(tmp_path, namespace="v1")["weights"]


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [
        ("parallel_config", "decode_context_parallel_size", 2),
        ("parallel_config", "prefill_context_parallel_size", 2),
        ("cache_config", "calculate_kv_scales", True),
        ("cache_config", "mamba_cache_mode", "none"),
    ],
)
def test_what_the_pool_cannot_serve_is_refused_by_name(section, name, value):
    engine = engine_config(models.model("gqa"))
    engine.cache_config.mamba_cache_mode = "align"
    groups = [versions.CacheGroup(0, 128, True, {})]
    support.check_config(engine, groups, config.parse({}))
    object.__setattr__(getattr(engine, section), name, value)

    with pytest.raises(ConfigError, match=f"{name}={value!r}"):
        support.check_config(engine, groups, config.parse({}))


def test_an_unknown_kind_of_cache_is_refused():
    from vllm.v1 import kv_cache_interface as specs

    spec = specs.CrossAttentionSpec(block_size=16, num_kv_heads=1, head_size=8, dtype=torch.float32)
    with pytest.raises(ConfigError, match="CrossAttentionSpec"):
        support.check_cache_kinds(
            SimpleNamespace(kv_cache_groups=[specs.KVCacheGroupSpec(["a"], spec)])
        )
