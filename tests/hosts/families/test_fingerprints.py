"""Which engines share opaque pages. Each pair has one checkpoint, so only its caches can differ."""

from dataclasses import replace

import pytest

from testkit.families import FAMILIES
from tests.hosts.families.engine import Model, pool


def share(folder, *models):
    with pool(folder) as start:
        return len({start(model).fingerprint for model in models}) == 1


DCP = {"tp": 2, "dcp": 2}
KVPP = {"additional": {"enable_kvpp": True}}
DIFFERENT = {
    "rows in a page": ("deepseek_v4", {}, {"block_size": 64}),
    "heads in a page": ("gqa_mxfp8", {}, {"tp": 2}),
    "DCP or none": ("mla", {"tp": 2}, DCP),
    "DCP size": ("mla", DCP, {"tp": 4, "dcp": 4}),
    "tiles that no shape shows": (
        "mla",
        DCP | {"role": "kv_consumer"},
        DCP | {"role": "kv_consumer", "additional": {"enable_kv_nz": True}},
    ),
    "state cut by TP or by PCP": ("glm_53_flash", {"tp": 2}, {"pcp": 2}),
    "KVPP or none": ("mla", {"tp": 2}, {"tp": 2} | KVPP),
    "KVPP's owners": ("mla", {"tp": 2} | KVPP, {"tp": 4} | KVPP),
    "indexer cut by token": ("minimax_m3_indexer_cp", {}, {"attention_config": {}}),
    "window stored or replayed": ("deepseek_v41", {}, {"swa_bounded_replay": True}),
}


@pytest.mark.parametrize(("family", "one", "other"), DIFFERENT.values(), ids=DIFFERENT)
def test_engines_whose_pages_differ_in_layout_or_cut_do_not_share(tmp_path, family, one, other):
    assert not share(tmp_path, Model(family, **one), Model(family, **other))


@pytest.mark.parametrize("name", ["deepseek_v4", "minimax_m3"])
def test_pages_of_one_shape_from_two_chips_are_not_shared(tmp_path, name):
    models = [Model(replace(FAMILIES[name], chip=chip)) for chip in ("A2", "A3")]
    assert not share(tmp_path, *models)


def test_pages_of_one_shape_from_two_classes_are_not_shared(tmp_path):
    models = [Model("gqa"), Model("gqa")]
    for model, name in zip(models, ("OneImpl", "OtherImpl"), strict=True):
        for layer in model.layers.values():
            layer.impl.__class__ = type(name, (type(layer.impl),), {})
    assert not share(tmp_path, *models)


@pytest.mark.parametrize("family", ["deepseek_v4_fp8", "qwen4_mxfp8"])
def test_the_size_of_the_cache_and_the_role_play_no_part(tmp_path, family):
    other = Model(family, "kv_producer", blocks=140, max_num_seqs=4, max_model_len=96)
    assert share(tmp_path, Model(family), other)


def test_tp_sizes_share_once_each_rank_has_one_head(tmp_path):
    family = FAMILIES["minimax_m3_int8"]
    heads = {"num_key_value_heads": 1, "index_n_heads": 1}
    one_head = replace(family, checkpoint=family.checkpoint | heads)
    assert share(tmp_path, Model(one_head), Model(one_head, tp=2))
