"""The config.json of a tiny model of each family.

These are not published checkpoints. Sizes that shape a page follow the defaults and the checks in
the host's source, with fewer layers and recurrent heads. So a hybrid's blocks are smaller too.
"""

_COMMON = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "max_position_embeddings": 1 << 18,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_EXPERTS = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}
_YARN = {
    "type": "yarn",
    "factor": 4,
    "original_max_position_embeddings": 1 << 16,
    "beta_fast": 32,
    "beta_slow": 1,
}


def _checkpoint(architecture, model_type, layers, *parts, **fields):
    made = {"architectures": [architecture], "model_type": model_type, "num_hidden_layers": layers}
    for part in (_COMMON, *parts, fields):
        made |= part
    return made


GQA = _checkpoint("Qwen3ForCausalLM", "qwen3", 2, num_key_value_heads=2, head_dim=128)

_LATENT = {
    "num_key_value_heads": 8,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_INDEXER = {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
MLA = _checkpoint(
    "DeepseekV3ForCausalLM", "deepseek_v3", 4, _LATENT, _EXPERTS, first_k_dense_replace=4
)
GLM_5 = _checkpoint(
    "GlmMoeDsaForCausalLM", "glm_moe_dsa", 4, _LATENT, _EXPERTS, _INDEXER, first_k_dense_replace=4
)

_DEEPSEEK_V4 = {
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 8,
    "sliding_window": 128,
    "index_topk": 512,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "num_hash_layers": 0,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
}
DEEPSEEK_V4 = _checkpoint(
    "DeepseekV4ForCausalLM",
    "deepseek_v4",
    3,
    _DEEPSEEK_V4,
    _EXPERTS,
    compress_ratios=[0, 4, 128],
    rope_scaling=_YARN,
)
DEEPSEEK_V41 = _checkpoint(
    "DeepseekV41ForCausalLM",
    "deepseek_v41",
    4,
    _DEEPSEEK_V4,
    _EXPERTS,
    compress_ratios=[0, 2, 1, 1],
    kv_source_layer_ids=[1, 2],
    index_source_layer_ids=[1, 2, 3],
    candidate_source_layer_id=2,
    candidate_topk_blocks=2048,
    candidate_block_size=8,
    engram_layer_ids=[],
    index_n_heads=32,
    rope_parameters=_YARN | {"rope_type": "yarn", "rope_theta": 10000},
)
# Its text model's fields are nested.
DEEPSEEK_V41["text_config"] = {"max_position_embeddings": _COMMON["max_position_embeddings"]}

_GDN = {
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
}
GDN = _checkpoint("Qwen3_5ForCausalLM", "qwen3_5_text", 3, _GDN)
QWEN4 = _checkpoint(
    "Qwen4ExpForCausalLM",
    "qwen4_exp_text",
    4,
    _GDN,
    layer_types=["linear_attention", "full_attention"] * 2,
    num_experts=8,
    num_experts_per_tok=2,
    indexer_n_heads=4,
    indexer_kv_heads=1,
    indexer_head_dim=128,
    indexer_budget=2048,
    indexer_compress_ratio=4,
    output_gate_type="sigmoid",
    ple_layer_ids=[1],
    ngram_vocab_size_base=1000,
)

GLM_53_FLASH = _checkpoint(
    "Glm5NextForCausalLM",
    "glm5_next_text",
    4,
    _LATENT,
    _EXPERTS,
    _INDEXER,
    qk_rope_head_dim=0,
    qk_nope_head_dim=256,
    v_head_dim=256,
    index_kpool=4,
    mhc=True,
    mla_use_nope=True,
    indexer_rope_interleave=True,
    linear_num_heads=8,
    layer_types=["linear_attention", "full_attention"] * 2,
    mlp_layer_types=["dense"] * 4,
)

KIMI_K3 = _checkpoint(
    "KimiK3ForCausalLM",
    "kimi_linear",
    3,
    _LATENT,
    mla_use_nope=True,
    mla_use_output_gate=True,
    attn_res_block_size=2,
    linear_attn_config={
        "kda_layers": [1, 2],
        "full_attn_layers": [3],
        "num_heads": 8,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "use_full_rank_gate": True,
        "gate_lower_bound": -5.0,
    },
)
KIMI_K31 = {
    "architectures": ["KimiK31ForConditionalGeneration"],
    "model_type": "kimi_k31",
    "text_config": KIMI_K3
    | {"dsa_config": {"dsa_layers": [3], "index_head_dim": 128, "index_k_norm_type": "layernorm"}},
}

STEP_5 = _checkpoint(
    "Step5ForCausalLM",
    "step5",
    3,
    num_attention_heads=64,
    num_attention_groups=4,
    head_dim=192,
    use_head_wise_attn_gate=True,
    max_seq_len=1 << 18,
    sliding_window=512,
    layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    partial_rotary_factors=[1 / 3] * 3,
    moe_layers_enum="",
    sparse_config={"enabled": True},
)

MINIMAX_M3 = _checkpoint(
    "MiniMaxM3SparseForCausalLM",
    "minimax_m3_vl_text",
    2,
    num_attention_heads=64,
    num_key_value_heads=4,
    dense_intermediate_size=128,
    layer_types=["full_attention", "minimax_m3_sparse"],
    mlp_layer_types=["dense"] * 2,
)
MINIMAX_M31 = MINIMAX_M3 | {"layer_types": ["minimax_m3_sparse"] * 2}

DFLASH_DRAFTER = GQA | {
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 1,
    "layer_types": ["sliding_attention"],
    "use_sliding_window": True,
    "sliding_window": 512,
    "dflash_config": {"mask_token_id": 3, "target_layer_ids": [0]},
}
