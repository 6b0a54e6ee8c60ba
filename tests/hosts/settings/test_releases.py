"""What the project takes each release to have, against that release's source."""

import ast
import functools
import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace as Fields

import pytest

import vllm_kvpool.ascend_store
from testkit.hosts.selected import HOSTS, NEWEST, between, each_release, vllm_source
from testkit.npu.npu_layouts import source
from vllm_kvpool.cli.doctor import install
from vllm_kvpool.errors import ConfigError
from vllm_kvpool.host import facts, releases, required, support, support_decoders
from vllm_kvpool.host.fingerprint import moe
from vllm_kvpool.host.tensors import formats_npu
from vllm_kvpool.settings import reading

ALL = between("0.23.0")
PRODUCT = Path(vllm_kvpool.__file__).parent


@functools.cache
def defined(release, place, owner):
    return required.defined_names(HOSTS / release / place, owner)


# The table.


@each_release
def test_a_release_is_unpacked_beside_the_vllm_that_the_table_gives_it(release):
    assert (HOSTS / release / f"vllm-{releases.VLLM_OF[release]}.dist-info").is_dir()


@each_release
def test_a_tested_release_has_every_required_feature(release):
    assert required.missing("vllm", HOSTS / release) == []
    assert required.missing("vllm_ascend", HOSTS / release) == []


@pytest.mark.parametrize("package", ["vllm", "vllm_ascend"])
def test_the_newest_release_has_all_that_a_newer_one_must(package):
    assert required.missing(package, HOSTS / NEWEST, required.REQUIRED_OF_NEWER) == []


def function(release, path, name):
    """A function's source, whether or not it is a method; empty if the release lacks it."""
    if not (HOSTS / release / "vllm_ascend" / path).exists():
        return ""
    found = re.search(
        rf"^( *)def {name}\(.*?(?=^\1(def|class) |\Z)", source(release, path), re.S | re.M
    )
    return found[0] if found else ""


def dummy_batch_keeps_slots(release):
    text = function(release, "worker/model_runner_v1.py", "_dummy_run")
    return text.find("self._build_attention_metadata(") < text.find("slot_mapping.gpu.fill_(-1)")


def sparse_prefill_needs_freed_weights(release, condition):
    """`condition` is what keeps a fused kernel to steps that only decode."""
    text = source(release, "attention/sfa_v1.py")
    return "dispose_layer(self.q_proj)" in text and condition in text


def recompute_keeps_fences(release):
    patch = "patch/platform/patch_pp_mtp.py", "_patch_scheduler_update_from_output"
    own = function(release, "core/recompute_scheduler.py", "update_from_output")
    return "next_decode_eligible_step" in function(release, *patch) and "super()" not in own


def preempts_every_request(release):
    """The balance scheduler is a copy of vLLM's, and among the last to take its mend."""
    text = source(release, "patch/platform/patch_balance_schedule.py")
    return "defer_block_free" in text and "_request_blocks_can_be_freed" not in text


def has_setting(name):
    return lambda release: name in defined(release, "vllm_ascend/ascend_config.py", "AscendConfig")


def mentions(path, text):
    return lambda release: text in source(release, path)


STATE_SPLIT_PATCH = "patch/platform/patch_mamba_block_aligned_split.py"
COORDINATOR = "patch/platform/patch_kv_cache_coordinator.py"
MOONCAKE_BACKEND = "distributed/kv_transfer/kv_pool/ascend_store/backend/mooncake_backend.py"
EVIDENCE = {
    "PARSES_TEXT_FLAGS": mentions("ascend_config.py", "TypeAdapter(bool)"),
    "HAS_SCHEDULER_SECTION": has_setting("scheduler_config"),
    "HAS_MLAPO_VARIABLE": mentions("envs.py", "VLLM_ASCEND_ENABLE_MLAPO"),
    "HAS_MLAPO_KEEP_PREFILL_WEIGHTS": has_setting("mlapo_keep_prefill_weights"),
    "HAS_DECODER_APPEND_PREFILL": mentions("ascend_config.py", "decoder_append_prefill_enable"),
    "HAS_ONE_SPARSE_C8_FLAG": has_setting("enable_sparse_c8"),
    "MLA_KV_FOLLOWS_CACHE_DTYPE": lambda release: (
        "cache_dtype" in function(release, "quantization/utils.py", "enable_fa_quant")
    ),
    "HAS_CURRENT_CACHE_KINDS": lambda release: (
        {"manager_cls", "dcp_sharded", "prefix_cacheable"}
        <= defined(release, "vllm/v1/kv_cache_interface.py", "KVCacheGroup")
    ),
    "HAS_ONE_TRANSFER_ENGINE": lambda release: (
        "ASCEND_GLOBAL_RESOURCE_CONFIG" not in source(release, MOONCAKE_BACKEND)
    ),
    "CONSUMER_NEEDS_NEW_DRIVER": mentions(
        "distributed/kv_transfer/kv_pool/ascend_store/pool_worker.py", "requires HDK 26.1.0"
    ),
    "SPARSE_C8_FREES_PREFILL_WEIGHTS": lambda release: sparse_prefill_needs_freed_weights(
        release, "self.enable_sfa_prolog_v3 and attn_metadata.attn_state in"
    ),
    "SPARSE_FREES_PREFILL_WEIGHTS": lambda release: sparse_prefill_needs_freed_weights(
        release, "attn_metadata.attn_state not in (AscendAttentionState.DecodeOnly"
    ),
    "PADS_PROMPTS_WITH_DRAFTS": lambda release: (
        "PLACEHOLDER_TOKEN_ID" in function(release, "core/recompute_scheduler.py", "add_request")
    ),
    "PRODUCER_SKIPS_TOKEN_BROADCAST": lambda release: (
        "skip_pp_pd_broadcast" in function(release, "worker/model_runner_v1.py", "sample_tokens")
    ),
    "CONSUMER_SKIPS_STATE_SPLIT": lambda release: (
        "is_kv_consumer" in function(release, STATE_SPLIT_PATCH, "_mamba_block_aligned_split")
    ),
    "DRAFTER_SKIPS_STATE_SPLIT": lambda release: (
        "< last_cache_position:" in vllm_source(release, "v1/core/sched/scheduler.py")
    ),
    "STATE_HIT_OUTRUNS_DRAFTER": lambda release: bool(
        re.search(r"if use_eagle:\s+# Eagle needs to match one more", source(release, COORDINATOR))
    ),
    "DUMMY_BATCH_KEEPS_SLOTS": dummy_batch_keeps_slots,
    "WINDOW_TRUSTS_DRAFTS": lambda release: (
        "num_in_flight_tokens" not in vllm_source(release, "v1/core/kv_cache_manager.py")
        and "patch_swa_inflight_free" not in source(release, "patch/platform/__init__.py")
    ),
    "FIXES_MOE_CAPACITY": mentions(
        "ops/fused_moe/moe_comm_method.py", f"max_output_size = {moe.PLAIN_OPERATOR_CAPACITY}"
    ),
    "RECOMPUTE_KEEPS_FENCES": recompute_keeps_fences,
    "PREEMPTS_EVERY_REQUEST": preempts_every_request,
}


@each_release
def test_a_release_has_the_traits_that_its_source_shows(release):
    traits = {name: trait for name, trait in vars(releases).items() if type(trait) is frozenset}
    assert traits.keys() == EVIDENCE.keys()
    shown = {name for name, shows in EVIDENCE.items() if shows(release)}
    assert {name for name, trait in traits.items() if release in trait} == shown


@each_release
def test_each_runner_calls_the_workers_hooks_and_saves_after_its_drafter(release):
    hooks = ("bind_connector_metadata", "start_load_kv", "wait_for_save")
    hooks += ("get_block_ids_with_load_errors", "build_connector_worker_meta")
    drivers = ["v1/worker/gpu/kv_connector.py"]
    if sample := function(release, "worker/model_runner_v1.py", "sample_tokens"):
        drivers.append("v1/worker/kv_connector_model_runner_mixin.py")
        assert 0 < sample.rfind("propose_draft_token_ids(") < sample.find("finalize_kv_connector(")
    for driver in (vllm_source(release, path) for path in drivers):
        assert [hook for hook in hooks if f".{hook}(" not in driver] == []
        assert ".get_finished(" in driver or ".get_transfer_results(" in driver
    runner = vllm_source(release, "v1/worker/gpu/model_runner.py")
    assert "kv_connector.post_forward(" in runner.rpartition("self.speculator.propose(")[2]


@each_release
def test_mlapo_has_the_limit_that_we_advise(release):
    paths = ("attention/mla_v1.py", "attention/utils.py")
    limit = f"MLAPO_MAX_SUPPORTED_TOKENS = {support_decoders.MLAPO_MAX_TOKENS}\n"
    assert any(limit in source(release, path) for path in paths)


@pytest.mark.parametrize(
    ("version", "closest"),
    [
        ("0.23.0rc1", "0.23.0"),
        ("0.23.0.post2", "0.23.0.post1"),
        ("0.24.0", "0.24.0rc1"),
        ("0.27.1rc1+vendor", "0.27.1rc1"),
        ("0.27.1rc2.dev14+g1234567", "0.27.1rc1"),
        ("0.32.0", "0.30.0rc2"),
        ("0.100.0", NEWEST),
        ("1.0", NEWEST),
    ],
)
def test_an_untested_version_is_taken_for_the_last_release_before_it(version, closest):
    assert releases.closest(version) == closest


# The names that the product reads.

# What the product calls each of vLLM's configs, in a variable or in an attribute.
CONFIG_CLASSES = {
    "VllmConfig": ("vllm_config", "_vllm_config", "config"),
    "ModelConfig": ("model_config", "model", "draft"),
    "ParallelConfig": ("parallel_config", "parallel"),
    "CacheConfig": ("cache_config", "cache"),
    "KVTransferConfig": ("kv_transfer_config", "outer"),
    "SchedulerConfig": ("scheduler_config",),
    "CompilationConfig": ("compilation_config",),
    "SpeculativeConfig": ("speculative_config", "speculation"),
    "MultiModalConfig": ("multimodal_config", "media"),
    "LoRAConfig": ("lora_config",),
    "LoadConfig": ("load_config",),
    "DeviceConfig": ("device_config",),
    "AttentionConfig": ("attention_config",),
}
CLASS_OF = {name: owner for owner, names in CONFIG_CLASSES.items() for name in names}
# Outside these files, a bare `config` or `cache` is something else.
CONFIG_READERS = [
    PRODUCT / "host/facts.py",
    *PRODUCT.glob("host/support*.py"),
    *PRODUCT.glob("host/fingerprint/*.py"),
]
# In these files, such a name stands for something else.
OTHER_MEANINGS = {
    "host/frontend/check.py": ("media",),
    "host/fingerprint/start_up.py": ("model", "config"),
    "host/weights/live.py": ("model",),
}


def config_reads():
    """Each `class.attribute` of vLLM's configs that the product reads with no default."""
    rooms = (PRODUCT / name for name in ("ascend_store", "host", "sparse"))
    for path in (path for room in rooms for path in room.rglob("*.py")):
        others = OTHER_MEANINGS.get(str(path.relative_to(PRODUCT)), ())
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                holder = ast.unparse(node.value).rpartition(".")[2]
                is_clear = holder not in ("config", "cache") or path in CONFIG_READERS
                if holder in CLASS_OF and holder not in others and is_clear:
                    yield f"{CLASS_OF[holder]}.{node.attr}"


def test_every_config_attribute_that_we_read_is_a_required_feature():
    names = {f"{need.owner}.{name}" for need in required.REQUIRED for name in need.names.split()}
    reads = set(config_reads())
    assert len(reads) > 40
    only_without_lookahead_fields = {"SpeculativeConfig.use_eagle"}
    assert reads - names == only_without_lookahead_fields


def in_config(owner):
    return "vllm/config", owner


SETTING = "vllm_ascend/ascend_config.py", "AscendConfig"
QUANTIZATION = "vllm_ascend/quantization", "AscendModelSlimConfig"
GQA = "vllm_ascend/attention/attention_v1.py", "AscendAttentionBackendImpl"
MLA = "vllm_ascend/attention/mla_v1.py", "AscendMLAImpl"
MLA_SPEC = "vllm_ascend/core/kv_cache_interface.py", "AscendMLAAttentionSpec"
INDEXER_SPEC = "vllm_ascend/core/kv_cache_interface.py", "AscendSFAIndexerCacheSpec"
CACHE_INTERFACE = "vllm/v1/kv_cache_interface.py", None
TWO_SPARSE_FLAGS = between("0.23.0", "0.23.0.post1") + between("0.26.0rc1")

# Each name that is read with a default: where it is defined, and the releases that define it.
# Where it is absent the default applies, so a misspelt or dropped name would silently read as off.
OPTIONAL = {
    "calculate_kv_scales": (in_config("CacheConfig"), between("0.23.0", "0.27.1rc1")),
    "mamba_cache_mode": (in_config("CacheConfig"), between("0.23.0", "0.30.0rc2")),
    "mamba_ssm_cache_dtype": (in_config("CacheConfig"), ALL),
    "hisparse_config": (in_config("AttentionConfig"), between("0.30.0rc1")),
    "indexer_kv_dtype": (in_config("AttentionConfig"), between("0.24.0rc1")),
    "enable_fault_tolerance": (in_config("ParallelConfig"), between("0.27.1rc1")),
    "model_weights": (in_config("ModelConfig"), ALL),
    "trust_remote_code": (in_config("ModelConfig"), ALL),
    "instance_id": (in_config("VllmConfig"), ALL),
    "quantization_config": (in_config("ModelConfig"), ALL),
    "draft_model_config": (in_config("SpeculativeConfig"), ALL),
    "target_modules": (in_config("LoRAConfig"), ALL),
    "enable_tower_connector_lora": (in_config("LoRAConfig"), ALL),
    "mm_processor_kwargs": (in_config("MultiModalConfig"), ALL),
    "media_io_kwargs": (in_config("MultiModalConfig"), ALL),
    "video_pruning_rate": (in_config("MultiModalConfig"), ALL),
    "num_hash_lookahead_tokens": (in_config("VllmConfig"), [NEWEST]),
    "num_prefill_lookahead_tokens": (in_config("VllmConfig"), [NEWEST]),
    "use_eagle": (in_config("SpeculativeConfig"), between("0.23.0", "0.30.0rc2")),
    "max_num_active_seqs": (in_config("SchedulerConfig"), [NEWEST]),
    "max_num_inflight_kv_loads": (in_config("SchedulerConfig"), [NEWEST]),
    "prefix_replay_tokens": (CACHE_INTERFACE, [NEWEST]),
    "host_resident": (CACHE_INTERFACE, between("0.30.0rc1")),
    "enable_kv_transfer": (CACHE_INTERFACE, between("0.29.0rc1")),
    "prefix_cacheable": (CACHE_INTERFACE, between("0.29.0rc1")),
    "non_causal": (CACHE_INTERFACE, between("0.24.0rc1", "0.30.0rc2")),
    "enable_kvpp": (("vllm_ascend/ascend_config.py", None), between("0.28.0rc1")),
    "hamming_sparse": (SETTING, between("0.23.0", "0.24.0rc1")),
    "sparse_kv_offload_config": (SETTING, between("0.26.0rc1")),
    "enable_kv_nz": (MLA, ALL),
    "enable_mlapo": (SETTING, ALL),
    "mlapo_keep_prefill_weights": (SETTING, between("0.27.1rc1")),
    "recompute_scheduler_enable": (("vllm_ascend/ascend_config.py", None), ALL),
    "decoder_append_prefill_enable": (("vllm_ascend/ascend_config.py", None), [NEWEST]),
    "c8_enable_reshape_optim": (
        SETTING,
        between("0.23.0", "0.27.1rc1") + between("0.29.0rc1", "0.30.0rc2"),
    ),
    "enable_sparse_c8": (SETTING, between("0.24.0rc1", "0.25.1rc1")),
    "enable_sparse_sfa_c8": (SETTING, TWO_SPARSE_FLAGS),
    "enable_sparse_li_c8": (SETTING, TWO_SPARSE_FLAGS),
    "enable_c8_quant": (QUANTIZATION, ALL),
    "quant_description": (QUANTIZATION, ALL),
    "enable_fa_quant": (QUANTIZATION, ALL),
    "fa_quant_layer": (MLA, ALL),
    "use_bnsd_kv_cache": (GQA, between("0.28.0rc1")),
    "use_hnd_kv_cache": (("vllm_ascend/attention", "AscendFlashAttentionImpl"), [NEWEST]),
    "compress_ratio": (
        ("vllm/v1/kv_cache_interface.py", "MLAAttentionSpec"),
        between("0.23.0", "0.28.0rc1"),
    ),
    "tokens_per_state": (
        ("vllm/v1/kv_cache_interface.py", "MLAAttentionSpec"),
        between("0.29.0rc1"),
    ),
    "indexer_cp_size": (INDEXER_SPEC, [NEWEST]),
    "sfa_dcp_replicated_indexer_size": (("vllm_ascend/core/kv_cache_interface.py", None), ALL),
    "cache_sparse_c8": (MLA_SPEC, between("0.24.0rc1", "0.25.1rc1")),
    "cache_sparse_sfa_c8": (MLA_SPEC, TWO_SPARSE_FLAGS),
    "cache_sparse_sfa_turboquant": (MLA_SPEC, between("0.30.0rc1")),
    "cache_sparse_sfa_hif8": (MLA_SPEC, [NEWEST]),
    "cache_sparse_li_c8": (("vllm_ascend/core/kv_cache_interface.py", None), TWO_SPARSE_FLAGS),
    "cache_sparse_li_c4": (INDEXER_SPEC, between("0.30.0rc1")),
}


def has_name(release, name, place, owner):
    """With no `owner`, the name moves between the classes of its file."""
    if owner is None:
        return bool(re.search(rf"\b{name}\b", (HOSTS / release / place).read_text()))
    return name in defined(release, place, owner)


@each_release
def test_each_name_that_we_read_with_a_default_is_in_the_releases_that_we_expect(release):
    found = {name for name, (where, _) in OPTIONAL.items() if has_name(release, name, *where)}
    assert found == {name for name, (_, expected) in OPTIONAL.items() if release in expected}


def test_no_name_that_we_read_with_a_default_goes_unchecked():
    files = ("host/support*.py", "host/fingerprint/*.py", "host/tensors/formats_npu.py")
    ours = "".join(path.read_text() for file in files for path in PRODUCT.glob(file))
    names = {
        *re.findall(r'(?:getattr|hasattr|_flag)\([\w.]+, ["\'](\w+)', ours),
        *formats_npu._RATIOS,
        *(f"cache_sparse_{packing}" for packing in formats_npu._PACKINGS),
    }
    assert len(names) > 25
    not_settings = {"impl", "auto_map"}  # of a layer, and of a checkpoint's config
    assert names - OPTIONAL.keys() == not_settings


# What the engine's package reads with a default, and a newer release is free to drop.
MAY_GO = {
    "only older releases reach it": "calculate_kv_scales mamba_cache_mode compress_ratio "
    "non_causal recomputed_reqs _max_admission_blocks_per_request use_eagle attention_groups",
    "the switch of a feature": "hisparse_config enable_fault_tolerance",
    "it costs at most speed": "max_num_active_seqs max_num_inflight_kv_loads _peeked",
    "it costs an idle engine's gauges, or a label of events": "input_queue kv_cache_event_metadata",
    "a checkpoint's own": "architectures auto_map compress_ratios index_topk",
    "Python's own": "__func__ __name__",
    "`manager_cls` chooses another branch": "kv_cache_specs",
}


def test_no_default_is_reached_by_a_newer_release_in_silence():
    ours = "".join(
        path.read_text()
        for path in (PRODUCT / "host").rglob("*.py")
        if path.parent.name in ("host", "patches", "fingerprint")
    )
    read = set(re.findall(r"""(?:getattr|hasattr)\([\w.]+, ["'](\w+)""", ours))
    needs = required.REQUIRED + required.REQUIRED_OF_NEWER
    names = {name for need in needs for name in re.split("[ |]", need.names)}
    assert read - names == set(" ".join(MAY_GO.values()).split())


# Recurrent models.


def check_recurrent(release, **settings):
    """Starts a recurrent model on a cache config that has only the release's own fields."""
    own = defined(release, "vllm/config", "CacheConfig")
    engine = Fields(
        cache_config=Fields(**{name: value for name, value in settings.items() if name in own}),
        device_config=Fields(device_type="npu"),
        model_config=Fields(),
        parallel_config=Fields(
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
            pipeline_parallel_size=1,
            tensor_parallel_size=1,
            data_parallel_size=1,
            distributed_executor_backend="mp",
        ),
    )
    state = facts.CacheGroup(0, 16, recurrent=True, specs={})
    support.check_config(engine, [state], reading.parse({"backend": "file"}))


@each_release
def test_a_recurrent_model_starts_if_it_keeps_its_states(release):
    check_recurrent(release, enable_prefix_caching=True, mamba_cache_mode="align")


@each_release
def test_one_that_keeps_none_is_told_of_flags_that_the_release_has(release):
    with pytest.raises(ConfigError, match="--enable-prefix-caching") as refusal:
        check_recurrent(release, enable_prefix_caching=False, mamba_cache_mode="none")
    arguments = vllm_source(release, "engine/arg_utils.py")
    flag = "--mamba-cache-mode"
    assert (flag in str(refusal.value)) == (f'"{flag}"' in arguments)


# Releases that are not in the table.


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A copy of what the check reads of the newest release, to be edited and given any version."""
    for place in {need.place for need in required.REQUIRED + required.REQUIRED_OF_NEWER}:
        original, copy = HOSTS / NEWEST / place, tmp_path / place
        copy.parent.mkdir(parents=True, exist_ok=True)
        if original.is_dir():
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(original, copy, ignore=skipped, dirs_exist_ok=True)
        else:
            shutil.copy(original, copy)
    monkeypatch.setattr(required, "_site", lambda package: tmp_path)
    return tmp_path


def pretend(monkeypatch, vllm, ascend):
    installed = {"vllm": vllm, "vllm_ascend": ascend}

    def version(name):
        if found := installed.get(name.replace("-", "_")):
            return found
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)


def start_up_warnings(monkeypatch, device):
    """Those of an engine with two workers, and with two pools under MultiConnector."""
    warnings = []
    monkeypatch.setattr(support.logger, "warning", lambda text, *args: warnings.append(text % args))
    support._warn_once.cache_clear()
    engine = Fields(device_config=Fields(device_type=device))
    for is_scheduler in (False, False):
        support.check_release(engine, is_scheduler=is_scheduler)
    assert warnings == []
    for is_scheduler in (True, True):
        support.check_release(engine, is_scheduler=is_scheduler)
    return warnings


@pytest.mark.parametrize(
    ("vllm", "ascend"),
    [("0.32.0+cpu", None), *((f"{vllm}+empty", name) for name, vllm in releases.VLLM_OF.items())],
)
def test_a_tested_release_starts_with_no_warning(monkeypatch, vllm, ascend):
    pretend(monkeypatch, vllm, ascend)
    assert start_up_warnings(monkeypatch, "npu" if ascend else "cpu") == []
    assert [finding.status for finding in install.check_versions()] == ["ok"]


@pytest.mark.parametrize(
    ("vllm", "ascend"),
    [("0.36.0", "0.36.0rc1"), ("0.35.1", NEWEST), ("0.30.0", NEWEST), ("0.33.0", None)],
)
def test_any_other_starts_with_one_warning(monkeypatch, vllm, ascend):
    monkeypatch.setattr(required, "missing", lambda *_: [])
    pretend(monkeypatch, vllm, ascend)
    (warning,) = start_up_warnings(monkeypatch, "npu" if ascend else "cpu")
    assert f"vLLM {vllm} is untested" in warning
    _, finding = install.check_versions()
    assert finding.status == "warn"
    assert finding.detail in warning


def test_a_newer_release_that_lacks_a_feature_is_refused_by_its_name(site, monkeypatch):
    for path, name in [
        ("vllm/v1/core/sched/scheduler.py", "recompute_kv_load_failures"),
        ("vllm_ascend/quantization/utils.py", "get_model_file"),
    ]:
        (site / path).write_text((site / path).read_text().replace(name, "renamed"))
    pretend(monkeypatch, "0.36.0", "0.36.0rc1")
    with pytest.raises(ConfigError) as refusal:
        start_up_warnings(monkeypatch, "npu")
    assert str(refusal.value).startswith(
        "vllm-ascend 0.36.0rc1 with vLLM 0.36.0 lacks what vllm-kvpool relies on: "
        "Scheduler.recompute_kv_load_failures, vllm_ascend/quantization/utils.py.get_model_file. "
        "Install vllm-ascend 0.35.0rc1 with vLLM 0.35.0"
    )
    _, finding = install.check_versions()
    assert (finding.status, finding.detail) == ("fail", str(refusal.value))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("vllm/v1/kv_cache_interface.py", "distinct_specs"),
        ("vllm/v1/kv_cache_interface.py", "dcp_sharded"),
        ("vllm/config/vllm.py", "num_hash_lookahead_tokens"),
        ("vllm/v1/core/sched/output.py", "boundary_state_offloads"),
        ("vllm/v1/core/sched/prefix_lm_scheduler.py", "PrefixLMScheduler"),
        ("vllm_ascend/quantization/configs/modelslim_config.py", "enable_c8_quant"),
    ],
)
def test_a_newer_release_is_not_taken_for_an_older_one_that_lacked_a_name(site, path, name):
    (site / path).write_text((site / path).read_text().replace(name, "renamed"))
    with pytest.raises(ConfigError, match=rf"relies on: [^,]*{name}[^,]*\. Install"):
        required.check_release("0.36.0", "0.36.0rc1")


def test_a_newer_release_may_keep_all_stages_specs_as_vllm_036_does(site):
    path = site / "vllm/v1/kv_cache_interface.py"
    text = path.read_text().replace("distinct_specs", "renamed")
    moved = "class KVCacheConfig:\n    global_kv_cache_groups: tuple\n"
    path.write_text(text.replace("class KVCacheConfig:\n", moved))
    assert "has the features" in required.check_release("0.36.0", "0.36.0rc1")


def test_a_name_may_move_to_an_ancestor_in_another_file(tmp_path):
    (tmp_path / "a.py").write_text("class Child(b.Parent):\n  field: int\n  def f(self): local = 1")
    (tmp_path / "b.py").write_text("class Parent:\n  def __init__(self): self.own = other.x = 1")
    assert required.defined_names(tmp_path, "Child") == {"field", "f", "__init__", "own"}


def test_the_installed_vllm_is_checked_without_being_imported():
    script = (
        "import sys; from vllm_kvpool.cli.doctor.install import required;"
        "print(required.check_release('0.33.0', None)); assert 'vllm' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "has the features" in done.stdout
