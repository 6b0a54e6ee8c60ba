"""Each family's pages go from one engine's memory into other blocks of another's.

The bytes of a page are a function of its layer, its block and the part of the KV that its rank
holds. This module says which part that is from the host's source, and not from the product.
"""

import zlib

import numpy as np
import pytest
import torch

from testkit.families import FAMILIES
from tests.hosts.families.engine import Model, pool
from vllm_kvpool.format.header import HEADER_BYTES

# isort: split
from vllm_ascend.core.kv_cache_placement import map_kvpp_layers_to_owners

SAVER_CANARY, LOADER_CANARY = 0xEE, 0xDD  # no byte of a page has its top bit set
NUM_BLOCKS = 2  # of each group
KVPP = {"additional": {"enable_kvpp": True}}


def part_held(rank, name, group):
    """Equal on ranks whose pages of this layer are equal. None where KVPP has only scratch."""
    config, place, spec = rank.model.config, rank.place, group.kv_cache_specs[name]
    tp_size = config.parallel_config.tensor_parallel_size
    if config.additional_config.get("enable_kvpp"):
        owner = map_kvpp_layers_to_owners(config, rank.caches)[name]
        return "all" if owner == place.pcp * tp_size + place.tp else None
    if "Mamba" in group.manager_cls.__name__:
        return "state", place.tp, place.pcp
    if getattr(spec, "indexer_cp_size", 1) > 1:
        return "tokens", place.tp
    if config.model_config.use_mla or "index" in name or "summary" in name:
        return "tokens", place.dcp
    num_heads = config.model_config.get_total_num_kv_heads()
    return "heads", place.tp * num_heads // tp_size


def fill(rank, block_ids):
    """Writes the pages that the rank holds of these blocks."""
    for number, ids in block_ids.items():
        group = rank.cache_config.kv_cache_groups[number]
        for name in group.layer_names:
            if (part := part_held(rank, name, group)) is None:
                continue
            for index, block_id in enumerate(ids):
                random = np.random.default_rng(zlib.crc32(repr((name, part, index)).encode()))
                for page in rank.pages(name, block_id):
                    data = np.frombuffer(random.bytes(page.nbytes), np.uint8) & 0x7F
                    page.copy_(torch.from_numpy(data).view(page.dtype).view(page.shape))


def checksums(engine):
    return [[zlib.crc32(tensor.numpy()) for tensor in rank.memory] for rank in engine.ranks]


def choose_blocks(model, candidates):
    """Groups overlay one memory, so each gets blocks of its own. A ring gets none."""
    free = iter(candidates)
    return {
        number: [next(free) for _ in range(NUM_BLOCKS)]
        for number, group in enumerate(model.groups)
        if group.prefix_cacheable
    }


def round_trip(folder, source, target=None, *, on_device=False):
    """Returns how many objects a block has, in each group that the pool keeps."""
    target = target or source
    saved = choose_blocks(source, range(1, source.cache_configs[0].num_blocks))
    loaded = choose_blocks(target, reversed(range(target.cache_configs[0].num_blocks)))
    with pool(folder, on_device=on_device) as start:
        saver, loader = start(source, SAVER_CANARY), start(target, LOADER_CANARY)
        for rank in saver.ranks:
            fill(rank, saved)
        for rank in loader.ranks:
            fill(rank, loaded)
        expected = checksums(loader)
        for rank in loader.ranks:
            for tensor in rank.memory:
                tensor.fill_(LOADER_CANARY)

        assert not any(saver.save(saved))
        assert not any(loader.load(loaded))
        assert checksums(loader) == expected, "a page is wrong, or a canary was overwritten"
    bands = saver.workers.bands
    assert bands.keys() == saved.keys()
    shards = [sum(band.num_shards for band in bands[number]) for number in saved]
    objects = start.objects()
    assert len(objects) == NUM_BLOCKS * sum(shards)
    assert not any(SAVER_CANARY in data[HEADER_BYTES:] for data in objects), "a canary was stored"
    return shards


def case(family, shards, **settings):
    words = [
        "kvpp" if name == "additional" else f"{name}{value}" for name, value in settings.items()
    ]
    return pytest.param(family, settings, shards, id="-".join([family, *words]))


CASES = [
    case("gqa", [2], pcp=2),
    case("gqa_dflash", [2, 2]),
    case("gqa_mxfp8", [2], tp=4),
    case("gdn", [2, 2, 2], tp=2),
    case("gdn_mxfp8", [2, 2, 2], tp=2),
    case("mla", [2], tp=2, pcp=2, dcp=2),
    case("mla", [4], tp=2, pcp=2, dcp=4),
    case("mla", [4], tp=2, pp=2, **KVPP),
    case("glm_5", [2], pcp=2, dcp=2),
    case("glm_5", [2], pcp=2, **KVPP),
    case("glm_5_int8", [2], tp=2, dcp=2),
    case("kimi_k3", [2, 2, 2], tp=2, dcp=2),
    case("kimi_k31", [2, 2, 2], pcp=2, dcp=2),
    case("deepseek_v4", [1] * 7, pcp=2),
    case("deepseek_v4_fp8", [1] * 7, tp=2),
    case("deepseek_v41", [1, 1, 1], tp=2),
    case("deepseek_v41_replay", [1], pcp=2),
    case("deepseek_v41_a5", [1], tp=2),
    case("glm_53_flash", [1, 2], pcp=2),
    case("glm_53_flash", [2, 2], tp=2, dcp=2),
    case("glm_53_flash_int8", [1, 2], tp=2),
    case("qwen4", [2, 4, 4], tp=4),
    case("qwen4", [1, 2, 2], pcp=2),
    case("qwen4_mxfp8", [2, 2, 2], tp=2),
    case("step_5", [4, 4, 4]),
    case("minimax_m3", [2], tp=2),
    case("minimax_m3_fp8", [1]),
    case("minimax_m3_int8", [2], tp=2),
    case("minimax_m3_indexer_cp", [2, 2]),
]


def test_every_family_has_a_case():
    assert {each.values[0] for each in CASES} == FAMILIES.keys()


@pytest.mark.parametrize(("family", "settings", "shards"), CASES)
def test_each_distinct_page_is_stored_once_and_nothing_else_moves(
    tmp_path, family, settings, shards
):
    assert round_trip(tmp_path, Model(family, **settings)) == shards


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen4_mxfp8", "minimax_m3_int8"])
def test_device_buffers_move_the_same_pages(tmp_path, family):
    round_trip(tmp_path, Model(family), on_device=True)


@pytest.mark.parametrize("family", ["deepseek_v4", "deepseek_v41"])
def test_a_decoder_without_pcp_loads_from_a_prefiller_with_it(tmp_path, family):
    prefiller = Model(family, "kv_producer", pcp=2)
    decoder = Model(family, "kv_consumer", tp=2, blocks=150)
    round_trip(tmp_path, prefiller, decoder)


@pytest.mark.parametrize(("family", "shards"), [("gqa", [4]), ("mla", [1])])
def test_an_attention_class_that_nobody_knows_shares_only_as_its_spec_allows(
    tmp_path, family, shards
):
    model = Model(family, tp=4)
    for rank in model.ranks:
        with model.family.as_worker(model.config, rank):
            for layer in model.layers.values():
                if impl := getattr(layer, "impl", None):
                    impl.__class__ = type("NextYearsImpl", (type(impl),), {})
    assert round_trip(tmp_path, model) == shards
