"""The families, with the chips and flags of vllm-ascend's published launches."""

from dataclasses import replace

from testkit.families import checkpoints
from testkit.families.family import Family


def _dtypes(kv="auto", indexer=None):
    attention = {"attention_config": {"indexer_kv_dtype": indexer}} if indexer else {}
    return {"kv_cache_dtype": kv} | attention


_DEEPSEEK_V4 = Family(
    checkpoints.DEEPSEEK_V4,
    {"block_size": 32} | _dtypes(indexer="int8"),
    max_model_len=16384,
    blocks=4096,
)
_SMALL_STATE = {"mamba_ssm_cache_dtype": "bfloat16"}
_QWEN4 = _SMALL_STATE | {"engram_config": {"cpu_offload": False}}  # which would need the driver
_REPLAY = {"block_size": 128, "swa_bounded_replay": True}

FAMILIES = {
    "gqa": Family(checkpoints.GQA),
    "gqa_mxfp8": Family(checkpoints.GQA, _dtypes("mxfp8"), "A5"),
    "gqa_dflash": Family(
        checkpoints.GQA,
        {"speculative_config": {"method": "dflash", "num_speculative_tokens": 3}},
        draft=checkpoints.DFLASH_DRAFTER,
    ),
    "gdn": Family(checkpoints.GDN),
    "gdn_mxfp8": Family(checkpoints.GDN, _dtypes("mxfp8") | _SMALL_STATE, "A5"),
    "mla": Family(checkpoints.MLA),
    "glm_5": Family(checkpoints.GLM_5),
    "glm_5_int8": Family(checkpoints.GLM_5, _dtypes("int8", "int8")),
    "kimi_k3": Family(checkpoints.KIMI_K3),
    "kimi_k31": Family(
        checkpoints.KIMI_K31,
        {"block_size": 768, "language_model_only": True} | _dtypes("int8", "int8"),
    ),
    "deepseek_v4": _DEEPSEEK_V4,
    "deepseek_v4_fp8": replace(
        _DEEPSEEK_V4, flags={"block_size": 32} | _dtypes("fp8", "fp8"), chip="A5"
    ),
    "deepseek_v41": Family(checkpoints.DEEPSEEK_V41, _REPLAY | {"swa_bounded_replay": False}),
    "deepseek_v41_replay": Family(checkpoints.DEEPSEEK_V41, _REPLAY),
    "deepseek_v41_a5": Family(checkpoints.DEEPSEEK_V41, _REPLAY, "A5"),
    "glm_53_flash": Family(checkpoints.GLM_53_FLASH),
    "glm_53_flash_int8": Family(checkpoints.GLM_53_FLASH, _dtypes("int8", "int8")),
    "qwen4": Family(checkpoints.QWEN4, _QWEN4),
    "qwen4_mxfp8": Family(checkpoints.QWEN4, _QWEN4 | _dtypes("mxfp8"), "A5"),
    "step_5": Family(checkpoints.STEP_5, chip="A5", tp=4),
    "minimax_m3": Family(checkpoints.MINIMAX_M3),
    "minimax_m3_fp8": Family(checkpoints.MINIMAX_M3, _dtypes("fp8", "mxfp4"), "A5"),
    "minimax_m3_int8": Family(checkpoints.MINIMAX_M31, {"block_size": 128} | _dtypes("int8")),
    "minimax_m3_indexer_cp": Family(
        checkpoints.MINIMAX_M31,
        {
            "block_size": 128,
            "cp_kv_cache_interleave_size": 128,
            "attention_config": {"indexer_decode_cp": True},
        },
        tp=2,
    ),
}
