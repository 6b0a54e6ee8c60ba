"""The tested releases of vllm-ascend and vLLM, and how those of vllm-ascend differ.

`kvpool doctor` reads this module too, so it imports neither of them.
"""

import functools

from vllm_kvpool import versions

# Each tested release of vllm-ascend, oldest first, with the vLLM that it is built for.
VLLM_OF = {
    "0.23.0": "0.23.0",
    "0.23.0.post1": "0.23.0",
    "0.24.0rc1": "0.24.0",
    "0.25.1rc1": "0.25.1",
    "0.26.0rc1": "0.26.0",
    "0.27.1rc1": "0.27.1",
    "0.28.0rc1": "0.28.0",
    "0.29.0rc1": "0.29.0",
    "0.30.0rc1": "0.30.0",
    "0.30.0rc2": "0.30.0",
    "0.35.0rc1": "0.35.0",
}
CPU_VLLM = "0.32.0"  # tested on its own, as a CPU engine

Trait = frozenset[str]
"""Something that only some releases of vllm-ascend do, as the set of those releases."""


def _releases(first: str, last: str | None = None) -> Trait:
    """From `first` to `last`, or to the newest."""
    names = list(VLLM_OF)
    return frozenset(names[names.index(first) : names.index(last) + 1 if last else None])


# How `--additional-config` is read.

# The text "false" is false. Older releases take any text for true.
PARSES_TEXT_FLAGS = _releases("0.27.1rc1")
# The scheduler's switches may lie in a section, `scheduler_config`.
HAS_SCHEDULER_SECTION = _releases("0.25.1rc1")
# `VLLM_ASCEND_ENABLE_MLAPO` gives the default of `enable_mlapo`.
HAS_MLAPO_VARIABLE = _releases("0.23.0", "0.26.0rc1")
HAS_MLAPO_KEEP_PREFILL_WEIGHTS = _releases("0.27.1rc1")
HAS_DECODER_APPEND_PREFILL = _releases("0.35.0rc1")
# `enable_sparse_c8` stands for both `enable_sparse_sfa_c8` and `enable_sparse_li_c8`.
HAS_ONE_SPARSE_C8_FLAG = _releases("0.24.0rc1", "0.25.1rc1")
# `--kv-cache-dtype` turns on int8 MLA KV. In older releases the checkpoint alone does.
MLA_KV_FOLLOWS_CACHE_DTYPE = _releases("0.29.0rc1")

# Which caches the pool can serve.

# Compressed rows, rings, mxfp8, PCP, DCP and KVPP work as the pool expects. In older releases
# some are missing, and others differ: a block's size counts rows, or PCP deals out its tokens.
HAS_CURRENT_CACHE_KINDS = _releases("0.35.0rc1")

# How it reaches a store.

# `ASCEND_GLOBAL_RESOURCE_CONFIG` configures the process's shared Mooncake transfer engine. In later
# releases it gives a store one of its own.
HAS_ONE_TRANSFER_ENGINE = _releases("0.23.0", "0.27.1rc1")
# The built-in pool refuses a kv_consumer on a driver before HDK 26.1.
CONSUMER_NEEDS_NEW_DRIVER = _releases("0.35.0rc1")

# What a consumer cannot compute.

# Sparse attention with C8 KV frees the weights that a prefill needs.
SPARSE_C8_FREES_PREFILL_WEIGHTS = _releases("0.23.0", "0.24.0rc1")
# Sparse attention frees those weights for each of its fused kernels, and no prefill runs on one.
SPARSE_FREES_PREFILL_WEIGHTS = _releases("0.25.1rc1", "0.27.1rc1")
# The recompute scheduler pads a prompt of any length with draft tokens. Recurrent layers then
# take the whole rest of that prompt for one speculative step.
PADS_PROMPTS_WITH_DRAFTS = _releases("0.23.0", "0.24.0rc1")

# Faults that give wrong KV.

# On a producer, the last pipeline stage does not tell the others which token it sampled.
PRODUCER_SKIPS_TOKEN_BROADCAST = _releases("0.23.0", "0.23.0.post1")
# On a consumer, kv_both included, a prefill step may end inside a recurrent block.
CONSUMER_SKIPS_STATE_SPLIT = _releases("0.27.1rc1", "0.30.0rc2")
# With a drafter, a prefill step may end inside a prompt's last whole recurrent block.
DRAFTER_SKIPS_STATE_SPLIT = _releases("0.23.0", "0.26.0rc1")
# With a drafter, the engine's own hit on a recurrent model may be one block too long.
STATE_HIT_OUTRUNS_DRAFTER = frozenset({"0.24.0rc1"})
# An idle rank's dummy batch derives its indexer's slots from those of the last real batch.
DUMMY_BATCH_KEEPS_SLOTS = frozenset({"0.23.0", "0.24.0rc1", "0.25.1rc1"})
# With async scheduling, a window's blocks are freed as if every draft in flight were right. 0.23
# mends that itself, but only where vLLM reports its version as exactly 0.23.0.
WINDOW_TRUSTS_DRAFTS = _releases("0.23.0", "0.24.0rc1")
# Only MegaMoe reads `mega_moe_max_tokens`. The other fused MoE operator has a fixed limit.
FIXES_MOE_CAPACITY = _releases("0.35.0rc1")

# Faults that stall an engine.

# In a pipeline, the recompute scheduler never lets a request take a second decode step.
RECOMPUTE_KEEPS_FENCES = _releases("0.24.0rc1", "0.27.1rc1")
# With a consumer and batches in flight, one preemption takes every running request. On 0.30, only
# the balance and dyntra schedulers do that.
PREEMPTS_EVERY_REQUEST = _releases("0.24.0rc1", "0.30.0rc2")


@functools.cache
def closest(ascend_version: str) -> str:
    """The release whose traits a version is taken to have: the last one that is not newer."""
    not_newer = [name for name in VLLM_OF if is_at_least(ascend_version, name)]
    return not_newer[-1] if not_newer else next(iter(VLLM_OF))


def is_at_least(version: str, release: str) -> bool:
    return versions.parse(version) >= versions.parse(release)


def text_is_true(text: str, ascend_version: str) -> bool:
    """How a version reads a switch in `--additional-config` whose value is in quotes."""
    if closest(ascend_version) in PARSES_TEXT_FLAGS:
        return text.lower() in ("1", "on", "t", "true", "y", "yes")  # as pydantic reads text
    return bool(text)


def is_tested(vllm_version: str, ascend_version: str | None) -> bool:
    """`ascend_version` is None for vLLM on its own. A build's label, such as +cpu, is ignored."""
    vllm_release = vllm_version.partition("+")[0]
    if ascend_version is None:
        return vllm_release in (CPU_VLLM, *VLLM_OF.values())
    return VLLM_OF.get(ascend_version.partition("+")[0]) == vllm_release
