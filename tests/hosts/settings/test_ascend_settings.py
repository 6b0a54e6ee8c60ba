"""What is refused on Ascend, and which of its settings go into the fingerprint."""

import importlib.metadata
import json
import re
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace
from types import SimpleNamespace as Fields
from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from testkit.hosts.selected import HOSTS, NEWEST, SELECTED, STABLE, between
from testkit.npu import npu_layouts as layouts
from testkit.npu.npu_layouts import PAGE
from vllm_kvpool.ascend_store import connector
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.host import fingerprint, releases, support, support_ascend
from vllm_kvpool.host.facts import CacheGroup
from vllm_kvpool.host.patches.engine import follow_on_load_failure
from vllm_kvpool.host.tensors import formats_npu

OLD, NEW = STABLE, NEWEST
PRODUCER, BOTH, CONSUMER = "kv_producer", "kv_both", "kv_consumer"
C8, FA_QUANT = {"enable_c8_quant": True}, {"enable_fa_quant": True}
SMALL_W8A8_MLA = {"mla": True, "quant": {}, "batch": 1024}
RECOMPUTES = {"recompute_scheduler_enable": True}
EXPERTS = {"parallel": {"data_parallel_size": 2, "enable_expert_parallel": True}}
ONE_RANK = {"parallel": {"data_parallel_size": 1}}
SPARSE = {"mla": True, "sparse": True}
# Under the names that either kind of release knows.
SPARSE_C8 = SMALL_W8A8_MLA | SPARSE | {"enable_sparse_sfa_c8": True, "enable_sparse_c8": True}
PIPELINE = {"parallel": {"pipeline_parallel_size": 2}, "overlap": True}
INDEXER_SLOTS = SPARSE | EXPERTS | {"graph": "FULL_DECODE_ONLY", "c8_enable_reshape_optim": True}
INDEXER_SLOTS |= {"enable_sparse_li_c8": True, "enable_sparse_c8": True}
PARALLEL_SIZES = [
    f"{kind}_parallel_size" for kind in ("pipeline", "data", "prefill_context", "decode_context")
]
NOT_PARALLEL = dict.fromkeys(PARALLEL_SIZES, 1) | {"enable_expert_parallel": False}


@pytest.fixture
def engine(monkeypatch, tmp_path):
    """Makes an engine's config on a pretended host. Other keywords go in additional_config."""
    installed = importlib.metadata.version
    monkeypatch.delenv("VLLM_ASCEND_ENABLE_MLAPO", raising=False)
    monkeypatch.setattr(support, "check_config", lambda *_: None)

    def make(
        version=NEW,
        role=BOTH,
        *,
        chip="A3",
        device="npu",
        mla=False,
        sparse=False,
        hybrid=False,
        quant=None,
        batch=8192,
        cache_dtype="auto",
        overlap=False,
        graph="PIECEWISE",
        drafts=False,
        attention=(),
        parallel=(),
        **additional,
    ):
        unpacked = version if version in SELECTED else SELECTED[-1]
        files = layouts.host_functions(
            unpacked, "quantization/utils.py", "get_model_file", Path=Path
        )
        chips = Fields(get_ascend_device_type=lambda: Fields(name=chip))
        monkeypatch.setitem(sys.modules, "vllm_ascend.utils", chips)
        monkeypatch.setitem(sys.modules, "vllm_ascend.quantization.utils", files)
        pretended = {"vllm_ascend": version, "vllm": releases.VLLM_OF[version]}
        monkeypatch.setattr(
            importlib.metadata, "version", lambda name: pretended.get(name) or installed(name)
        )
        return Fields(
            instance_id=uuid.uuid4().hex,
            device_config=Fields(device_type=device),
            kv_transfer_config=KVTransferConfig(kv_connector="AscendStoreConnector", kv_role=role),
            model_config=Fields(
                model=str(tmp_path),
                revision=None,
                quantization=None if quant is None else "ascend",
                use_mla=mla,
                is_hybrid=hybrid,
                hf_text_config=Fields(index_topk=2048) if sparse else Fields(),
            ),
            quant_config=None if quant is None else Fields(**quant),
            scheduler_config=Fields(
                max_num_batched_tokens=batch,
                async_scheduling=overlap,
                disable_hybrid_kv_cache_manager=False,
            ),
            cache_config=Fields(cache_dtype=cache_dtype, enable_prefix_caching=True),
            attention_config=Fields(**dict(attention)),
            parallel_config=Fields(**NOT_PARALLEL | dict(parallel)),
            compilation_config=Fields(cudagraph_mode=CUDAGraphMode[graph]),
            speculative_config=Fields() if drafts else None,
            additional_config=additional,
        )

    return make


def start(config, role=KVConnectorRole.SCHEDULER, **options):
    config.kv_transfer_config.kv_connector_extra_config = options
    return connector.AscendStoreConnector(config, role, Fields(kv_cache_groups=[]))._settings


def start_nested(config, **options):
    """The child is kv_both, whatever the engine's role."""
    child = {
        "kv_connector": "AscendStoreConnector",
        "kv_connector_module_path": connector.__name__,
        "kv_role": BOTH,
        "kv_connector_extra_config": options,
    }
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="MultiConnector",
        kv_role=config.kv_transfer_config.kv_role,
        kv_connector_extra_config={"connectors": [child]},
    )
    parent = MultiConnector(config, KVConnectorRole.SCHEDULER, Fields(kv_cache_groups=[]))
    return parent._connectors[0]._settings


UNSUPPORTED = [
    ("enable_kvpp.*Upgrade to 0.35", {"enable_kvpp": True, "version": "0.30.0rc2"}),
    ("mxfp8.*Upgrade", {"cache_dtype": "mxfp8", "version": "0.30.0rc2"}),
    ("prefill_context.*=2", {"parallel": {"prefill_context_parallel_size": 2}, "version": OLD}),
    ("decode_context.*=2", {"parallel": {"decode_context_parallel_size": 2}, "version": OLD}),
    ("hisparse_config", {"attention": {"hisparse_config": {}}}),
    ("sparse_kv_offload_config", {"sparse_kv_offload_config": {"enabled": True}}),
    ("hamming_sparse", {"version": OLD, "hamming_sparse": {"enabled": True}}),
    ("enable_fault_tolerance", {"parallel": {"enable_fault_tolerance": True}}),
    ("C8 .* kv_role=kv_both", {"quant": C8}),
    ("C8 .* kv_role=kv_producer", {"quant": C8, "role": PRODUCER}),
]
CANNOT_RECOMPUTE = [
    ("recompute_scheduler_enable to false", EXPERTS | RECOMPUTES | {"version": OLD}),
    ("recompute_scheduler_enable to false", EXPERTS | {"scheduler_config": RECOMPUTES}),
    (
        "recompute_scheduler_enable to false",
        ONE_RANK | RECOMPUTES | {"hybrid": True, "drafts": True, "version": OLD},
    ),
    ("enable_kv_nz to false", {"enable_kv_nz": True}),
    ("enable_kv_nz to false", {"enable_kv_nz": True, "role": BOTH}),
    ("enable_kv_nz to false", {"enable_kv_nz": "false", "version": OLD}),  # 0.23 takes it for true
    ("mlapo_keep_prefill_weights to true", SMALL_W8A8_MLA),
    ("enable_mlapo to false", SMALL_W8A8_MLA | {"version": OLD}),
    ("enable_sparse_sfa_c8 to false", SPARSE_C8 | {"version": OLD}),
    ("without kv_cache_type C8", {"quant": C8}),
    ("without fa_quant_type", {"mla": True, "quant": FA_QUANT, "version": OLD}),
    ("--kv-cache-dtype auto", {"mla": True, "quant": FA_QUANT, "cache_dtype": "int8"}),
]
SERVED = [
    EXPERTS,
    EXPERTS | {"scheduler_config": RECOMPUTES | {"decoder_append_prefill_enable": True}},
    ONE_RANK | RECOMPUTES | {"hybrid": True},
    ONE_RANK | RECOMPUTES | {"hybrid": True, "version": OLD},
    {"enable_balance_scheduling": True, "role": BOTH, "hybrid": True},
    {},
    {"enable_kvpp": True, "cache_dtype": "mxfp8"},
    {"parallel": {"prefill_context_parallel_size": 2, "decode_context_parallel_size": 2}},
    {"enable_kvpp": "false", "enable_kv_nz": "off", "sparse_kv_offload_config": {"enabled": False}},
    SMALL_W8A8_MLA | {"mlapo_keep_prefill_weights": True},
    SMALL_W8A8_MLA | {"enable_mlapo": False, "version": OLD},
    SMALL_W8A8_MLA | {"batch": 1025},
    SMALL_W8A8_MLA | {"role": BOTH},
    SMALL_W8A8_MLA | {"role": PRODUCER},
    SMALL_W8A8_MLA | {"quant": None},
    SMALL_W8A8_MLA | {"mla": False},
    SMALL_W8A8_MLA | {"chip": "A5"},
    SMALL_W8A8_MLA | {"sparse": True, "version": OLD},
    SPARSE_C8,
    {"mla": True, "quant": FA_QUANT},
    {"mla": True, "quant": FA_QUANT, "cache_dtype": "fp8", "chip": "A5"},
    {"mla": True, "quant": FA_QUANT, "version": OLD, "role": PRODUCER},
    {"device": "cpu", "enable_kvpp": True, "enable_kv_nz": True},
]


@pytest.mark.parametrize(("named", "settings"), UNSUPPORTED)
def test_what_the_pool_cannot_serve_stops_both_sides_by_name(engine, named, settings):
    for begin in (start, start_nested, lambda config: start(config, KVConnectorRole.WORKER)):
        with pytest.raises(ConfigError, match=f"{named}.*KVPOOL_USE_HOST_CONNECTOR=1"):
            begin(engine(**settings))


@pytest.mark.parametrize(("fix", "settings"), CANNOT_RECOMPUTE)
def test_a_decoder_that_cannot_recompute_is_refused_with_the_fix(engine, fix, settings):
    with pytest.raises(ConfigError, match=f"cannot recompute.*{fix}"):
        start(engine(**{"role": CONSUMER} | settings))


@pytest.mark.parametrize(("fix", "settings"), CANNOT_RECOMPUTE)
def test_under_multi_connector_it_saves_and_loads_nothing(engine, fix, settings, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        support_ascend.logger, "warning", lambda text, *args: warnings.append(text % args)
    )
    running = start_nested(engine(**{"role": CONSUMER} | settings))
    assert (running.loads, running.saves) == (False, True)
    assert fix in warnings[0]


@pytest.mark.parametrize(("fix", "settings"), CANNOT_RECOMPUTE)
def test_told_to_load_it_loads_and_fails_a_request_whose_load_fails(engine, fix, settings):
    for begin in (start, start_nested):
        config = engine(**{"role": CONSUMER} | settings)
        running = begin(config, enable_lookup=True, on_load_failure="recompute")
        scheduler = Fields(recompute_kv_load_failures=True)
        follow_on_load_failure(scheduler, running, SimpleNamespace(awaits_first_run=lambda _: True))
        assert running.loads
        assert not scheduler.recompute_kv_load_failures


@pytest.mark.parametrize(("named", "settings"), UNSUPPORTED + CANNOT_RECOMPUTE)
def test_an_idle_decoder_is_refused_only_for_fault_tolerance(engine, named, settings):
    for role in KVConnectorRole:
        config = engine(**settings | {"role": CONSUMER})
        if named == "enable_fault_tolerance":
            with pytest.raises(ConfigError, match=named):
                start(config, role, enable_lookup=False)
        else:
            assert start(config, role, enable_lookup=False).is_idle


@pytest.mark.parametrize("kind", [{"compressed": True}, {"pooled": False}])
def test_compressed_caches_and_rings_need_the_newest_release(engine, kind):
    groups = [CacheGroup(0, 128, False, {}), CacheGroup(1, 128, False, {}, **kind)]
    engine(NEW)
    support_ascend.check_groups(groups)
    engine("0.30.0rc2")
    with pytest.raises(ConfigError, match=r"Upgrade to 0\.35"):
        support_ascend.check_groups(groups)


@pytest.mark.parametrize("settings", SERVED)
def test_engines_that_can_recompute_load(engine, settings):
    for begin in (start, start_nested):
        assert begin(engine(**{"role": CONSUMER} | settings)).loads


def refusals(engine, **settings):
    """For each release that refuses the engine, its message."""
    messages = {}
    for release in releases.VLLM_OF:
        try:
            start(engine(release, **settings))
        except ConfigError as error:
            messages[release] = str(error)
    return messages


ALL = list(releases.VLLM_OF)
AS_CONSUMER = {"role": CONSUMER}
SMALL_W8A8_SPARSE = SMALL_W8A8_MLA | SPARSE
# The settings, and for each way out the releases that advise it. All other releases start.
BY_RELEASE = {
    "plain attention": ({}, {}),
    "plain MLA": ({"mla": True}, {}),
    "plain sparse MLA": (SPARSE, {}),
    "a sparse prefiller": (SMALL_W8A8_SPARSE | {"role": PRODUCER}, {}),
    "a pipeline with overlap": (PIPELINE, {"--no-async-scheduling": between("0.23.0", STABLE)}),
    "a pipeline with no overlap": (PIPELINE | {"overlap": False}, {}),
    "a prefiller's pipeline": (PIPELINE | {"role": PRODUCER}, {}),
    "a decoder's pipeline": (PIPELINE | AS_CONSUMER, {}),
    "dummy batches in a full graph": (
        INDEXER_SLOTS,
        {"c8_enable_reshape_optim to false": ["0.23.0", "0.24.0rc1", "0.25.1rc1"]},
    ),
    "dummy batches in pieces": (INDEXER_SLOTS | {"graph": "PIECEWISE"}, {}),
    "no dummy batches": (INDEXER_SLOTS | ONE_RANK, {}),
    "no indexer": (INDEXER_SLOTS | {"sparse": False}, {}),
    "plain indexer writes": (INDEXER_SLOTS | {"c8_enable_reshape_optim": False}, {}),
    "MLAPO": (
        SMALL_W8A8_MLA | AS_CONSUMER,
        {
            "enable_mlapo to false": between("0.23.0", "0.26.0rc1"),
            "mlapo_keep_prefill_weights to true": between("0.27.1rc1"),
        },
    ),
    "MLAPO, told to keep its weights": (
        SMALL_W8A8_MLA | AS_CONSUMER | {"mlapo_keep_prefill_weights": True},
        {"enable_mlapo to false": between("0.23.0", "0.26.0rc1")},
    ),
    "int8 MLA KV in the checkpoint": (
        AS_CONSUMER | {"mla": True, "quant": FA_QUANT},
        {"without fa_quant_type": between("0.23.0", "0.28.0rc1")},
    ),
    "a sparse decoder": (
        SPARSE | AS_CONSUMER,
        {"kv_role to kv_both": between("0.25.1rc1", "0.27.1rc1")},
    ),
    "a sparse decoder with C8 KV": (
        SPARSE_C8 | AS_CONSUMER,
        {
            "enable_sparse_sfa_c8 to false": between("0.23.0", STABLE),
            "enable_sparse_c8 to false": ["0.24.0rc1"],
            "kv_role to kv_both": between("0.25.1rc1", "0.27.1rc1"),
        },
    ),
    "sparse MLAPO": (
        SMALL_W8A8_SPARSE,
        {"enable_mlapo to false": between("0.25.1rc1", "0.27.1rc1")},
    ),
    "sparse MLAPO with a large batch": (SMALL_W8A8_SPARSE | {"batch": 1025}, {}),
    "sparse with no MLAPO": (SMALL_W8A8_SPARSE | {"enable_mlapo": False}, {}),
    "a recurrent decoder with drafts": (
        AS_CONSUMER | RECOMPUTES | {"hybrid": True, "drafts": True},
        {"recompute_scheduler_enable to false": between("0.23.0", "0.24.0rc1")},
    ),
    "experts, told to expect prefills": (
        AS_CONSUMER
        | EXPERTS
        | RECOMPUTES
        | {"scheduler_config": {"decoder_append_prefill_enable": True}},
        {"recompute_scheduler_enable to false": between("0.23.0", "0.30.0rc2")},
    ),
    "a switch that the section turns off": (
        AS_CONSUMER
        | EXPERTS
        | RECOMPUTES
        | {"scheduler_config": {"recompute_scheduler_enable": False}},
        {"recompute_scheduler_enable to false": between("0.23.0", "0.24.0rc1")},
    ),
    "false as text": (
        {"enable_kv_nz": "false"},
        {"enable_kv_nz to false": between("0.23.0", "0.26.0rc1")},
    ),
}


@pytest.mark.parametrize("name", BY_RELEASE)
def test_a_set_up_is_refused_on_exactly_the_releases_that_would_get_it_wrong(engine, name):
    settings, releases_by_fix = BY_RELEASE[name]
    fixes = {release: fix for fix, affected in releases_by_fix.items() for release in affected}
    refused = refusals(engine, **settings)
    assert refused.keys() == fixes.keys()
    assert [release for release, fix in fixes.items() if fix not in refused[release]] == []


def test_a_fault_of_the_host_is_refused_under_multi_connector_too(engine):
    with pytest.raises(ConfigError, match="--no-async-scheduling"):
        start_nested(engine(OLD, **PIPELINE))


def test_the_one_flag_for_both_sparse_caches_counts_only_where_it_has_an_effect(engine):
    def counts(release, **model):
        plain = fingerprint.ascend_parts(engine(release, **model))
        return fingerprint.ascend_parts(engine(release, enable_sparse_c8=True, **model)) != plain

    assert [release for release in ALL if counts(release, **SPARSE)] == ["0.24.0rc1", "0.25.1rc1"]
    assert not any(counts(release) for release in ALL)


def test_a_model_whose_scheduler_attends_both_ways_is_refused(engine):
    class Scheduler:
        def __init__(self):
            start(engine())

    with pytest.raises(ConfigError, match="attends both ways"):
        type("PrefixLMScheduler", (Scheduler,), {})()


def test_the_failure_policy_stays_out_of_the_config_where_the_host_would_refuse_it(engine):
    config = engine(hybrid=True)
    start(config)
    assert config.kv_transfer_config.kv_load_failure_policy == "fail"


def test_the_old_hosts_variable_turns_mlapo_off(engine, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_MLAPO", "0")
    assert start(engine(OLD, CONSUMER, **SMALL_W8A8_MLA)).loads


def test_a_prefiller_and_a_decoder_have_the_same_parts(engine):
    prefill = fingerprint.ascend_parts(engine(NEW, PRODUCER, **SMALL_W8A8_MLA))
    decoder = engine(NEW, CONSUMER, **SMALL_W8A8_MLA, mlapo_keep_prefill_weights=True)
    assert fingerprint.ascend_parts(decoder) == prefill != {}


def key_parts(config, settings):
    config.model_config.__dict__.update(
        hf_config=Fields(to_dict=dict),
        dtype="bfloat16",
        model_impl="auto",
        disable_sliding_window=False,
        multimodal_config=None,
        is_attention_free=False,
        seed=0,
        using_transformers_backend=lambda: False,
        architecture="",
        registry=Fields(models={}),
    )
    config.load_config, config.lora_config = Fields(load_format="dummy"), None
    config.parallel_config.tensor_parallel_size = 1
    return fingerprint.fingerprint_parts(config, settings)


@pytest.mark.parametrize("version", SELECTED)
@pytest.mark.parametrize("begin", [start, start_nested])
def test_w8a8_mix_shares_kv_only_as_the_hosts_own_hand_off_does(engine, version, begin):
    def parts(role, recipe):
        config = engine(version, role, quant={"quant_description": recipe})
        return key_parts(config, begin(config))

    # Release 0.1.0 gave every role the same key, so its objects may be of either kind.
    released = parts(BOTH, {"q_proj.weight": "W8A8", "optional": {}})
    assert released == parts(PRODUCER, None) and "activations" not in released
    mixed = {"q_proj.weight": "W8A8_MIX", "optional": {}}
    assert parts(PRODUCER, mixed) == parts(CONSUMER, mixed) == released | {"activations": "dynamic"}
    assert parts(BOTH, mixed) == released | {"activations": "static"}


@pytest.mark.parametrize(
    ("begin", "options"),
    [
        (start, {"save_decode_cache": True}),
        (start, {"consumer_is_to_put": True}),
        (start_nested, {}),
    ],
)
def test_a_w8a8_mix_consumer_saves_none_of_its_coarser_kv(engine, caplog, begin, options):
    def settings(role, scheme):
        return begin(engine(NEW, role, quant={"quant_description": {"w": scheme}}), **options)

    assert settings(CONSUMER, "W8A8").saves and settings(PRODUCER, "W8A8_MIX").saves
    assert "W8A8_MIX" not in caplog.text
    consumer = settings(CONSUMER, "W8A8_MIX")
    assert (consumer.loads, consumer.saves, consumer.save_decode) == (True, False, False)
    assert "saves nothing" in caplog.text


def test_a_w8a8_mix_engine_is_told_that_kv_both_changes_its_answers(engine, caplog):
    assert start(engine(quant={"quant_description": {"w": "W8A8_MIX"}})).saves
    assert "answers differ from those with no connector" in caplog.text


@pytest.mark.parametrize("version", SELECTED)
def test_the_host_quantizes_w8a8_mix_statically_on_every_consumer(version):
    (source,) = (HOSTS / version / "vllm_ascend/quantization").rglob("w8a8_pdmix.py")
    text = " ".join(source.read_text().split())
    assert '@register_scheme("W8A8_MIX", "linear")' in text
    assert "kv_transfer_config is not None and kv_transfer_config.is_kv_consumer " in text
    assert "if layer.is_kv_consumer: return self._static_method.apply(" in text


def test_a_cpu_engine_has_no_parts(engine):
    assert fingerprint.ascend_parts(engine(device="cpu")) == {}


@pytest.mark.parametrize(
    "change",
    [
        {"version": OLD},
        {"fp8_mode": "native"},
        {"enable_sparse_sfa_c8": True},
        {"enable_sparse_li_c8": True},
        {"attention": {"indexer_kv_dtype": "int8"}},
    ],
)
def test_settings_that_change_the_kv_change_the_parts(engine, change):
    before = fingerprint.ascend_parts(engine(quant={}))
    assert fingerprint.ascend_parts(engine(quant={}, **change)) != before


@pytest.mark.parametrize("version", SELECTED)
def test_the_quantization_recipe_counts_as_written_not_as_loaded(engine, tmp_path, version):
    def parts(recipe, **loaded):
        (tmp_path / "quant_model_description.json").write_text(json.dumps(recipe))
        return fingerprint.ascend_parts(engine(version, quant={"quant_description": loaded}))

    written = parts({"a": "W8A8", "b": "FLOAT"})
    assert parts({"b": "FLOAT", "a": "W8A8"}, renamed="W8A8") == written
    assert parts({"a": "W8A8_DYNAMIC", "b": "FLOAT"}) != written


def describe(layer, shape=(4, PAGE, 2, 64), kind="gqa", **spec):
    config = Fields(compilation_config=Fields(static_forward_context={"layer.0": layer}))
    spec = Fields(block_size=PAGE, num_kv_heads=2, **spec)
    return formats_npu.describe_layer(config, "layer.0", kind, spec, [torch.zeros(shape)], 4)


@pytest.mark.parametrize(
    "writer",
    [
        "AscendAttentionBackendImpl310",
        "AscendC8MXFPAttentionBackendImpl",
        "AscendQFA3Int8Impl",
        "AscendDSAImpl",
        "AscendMiniMaxM3SparseImpl",
        "AscendSFAKVOffloadImpl",
    ],
)
def test_an_attention_class_with_an_unknown_order_is_left_opaque(writer):
    for kind in ("gqa", "mla"):
        assert describe(layouts.attention(writer), kind=kind) is None


@pytest.mark.parametrize(
    "case",
    [
        {"compress_ratio": 4},
        {"indexer_cp_size": 2},
        {"shape": (4, PAGE, 128)},
        {"shape": (4, 8, PAGE, 16)},
        {"shape": (4, 12, 2, 64)},
    ],
)
def test_a_cache_that_is_not_a_row_for_each_token_is_left_opaque(case):
    assert describe(layouts.gqa_layer(), **case) is None


def test_a_tensor_with_too_few_pages_is_refused():
    with pytest.raises(ConfigError, match="4 pages where 8 are needed"):
        describe(layouts.gqa_layer(), shape=(4, PAGE // 2, 2, 64))


def test_spare_blocks_are_not_taken_for_kernel_blocks():
    (view,) = describe(layouts.gqa_layer(), shape=(8, PAGE, 2, 64)).views
    assert (view.kernel_blocks, view.tokens) == (1, PAGE)


@pytest.fixture(scope="module")
def wheels():
    return {
        version: {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.py")}
        for version in SELECTED
        if (root := HOSTS / version / "vllm_ascend")
    }


# What the name does in each such file, and why that suits this connector.
TESTS_FOR_OUR_NAME = {
    "distributed/kv_transfer/__init__.py": "registers the built-in pool, which the plugin skips",
    "patch/platform/patch_mamba_config.py": "turns on mamba_cache_mode=align, which we need too",
    "ascend_config.py": "allows KVPP, which we serve",
    "worker/v2/kvpp.py": "the same. With use_layerwise it asks if a layer is loaded: it always is",
    "distributed/kv_transfer/ascend_multi_connector.py": "allows HiSparse, which we refuse",
    "core/kv_cache_config_builder.py": "the same",
    "worker/worker.py": "the same",
    "utils.py": "allows MXFP8 KV with memcache, which moves as opaque pages",
    "attention/attention_c8_mxfp.py": "the same",
    "platform.py": "keeps smaller kernel blocks, whose size we read from the tensors",
    "models/minimax_m3/minimax_m3.py": "allows compact caches, whose pages we move whole",
    "models/minimax_m3/fp8_wire_cache.py": "the same",
    "worker/v2/model_runner.py": "changes DeepSeek-V4.1's speculation, which needs nothing of us",
    "observability/ms_metrics/handlers/kv_transfer.py": "labels a metric",
}


def test_each_place_where_the_host_tests_for_our_name_has_been_looked_at(wheels):
    places = {
        path
        for files in wheels.values()
        for path, text in files.items()
        if re.search(r'"AscendStoreConnector"|uses_ascend_store_memcache\(', text)
        and "/ascend_store/" not in path
    }
    assert places
    assert places - TESTS_FOR_OUR_NAME.keys() == set()


def test_a_timeout_that_a_sibling_sets_for_itself_is_not_the_pools(engine, monkeypatch):
    """The plugin's hooks run before any connector is built, and a sibling may be listed first."""
    config = engine()
    monkeypatch.setattr("vllm_kvpool.ascend_store.worker.devices._open_npu", mock.Mock())
    connector.AscendStoreConnector.reserve_device_memory(config, {"kv_role": "kv_both"})
    monkeypatch.setenv("ASCEND_TRANSFER_TIMEOUT", "33064")
    assert start(config).transfer_timeout_s == 10
    assert start(engine()).transfer_timeout_s == 33.064  # as the operator of a later engine asks
