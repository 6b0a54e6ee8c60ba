"""Each setting of the tested hosts that `fingerprint/host_settings.py` does not list, and why.

declared_settings.py says how they are named. Read what a new setting does before you add it here.
"""

# In the key already, by way of these parts of the fingerprint.
IN_OTHER_PARTS = (
    # weights
    """
    VLLM_MODEL_REDIRECT_PATH VLLM_TEST_FORCE_LOAD_FORMAT VLLM_USE_MODELSCOPE load.download_dir
    load.load_format model.model model.model_weights model.revision model.seed
    """,
    # config
    """
    cache.is_attention_free cache.sliding_window model.config_format model.hf_config
    model.hf_config_path model.hf_overrides model.hf_text_config
    model.word_embeddings_untied_by_checkpoint
    """,
    # dtype, kv_dtype, quantization, implementation, device and max_model_len
    """
    VLLM_TARGET_DEVICE cache.cache_dtype cache.mamba_ssm_cache_dtype model.disable_sliding_window
    model.dtype model.max_model_len model.model_impl model.quantization model.quantization_config
    """,
    # kv_format, layers and shards
    """
    VLLM_KV_CACHE_LAYOUT VLLM_MLA_DISABLE VLLM_PP_LAYER_PARTITION VLLM_SSM_CONV_STATE_LAYOUT
    ascend.enable_kv_nz attention.backend attention.backend_per_kind cache.block_size
    cache.kv_cache_dtype_skip_layers cache.kv_cache_layout cache.mamba_block_size
    cache.mamba_cache_dtype cache.replayssm_buffer_len cache.use_kda_recoverssm cache.use_replayssm
    """,
    # media, lora_targets and lora_tower
    """
    lora.enable_tower_connector_lora lora.target_modules multimodal.media_io_kwargs
    multimodal.mm_processor_kwargs multimodal.video_pruning_rate
    """,
    # moe_capacity
    """
    VLLM_ASCEND_ENABLE_FUSED_MC2 ascend.enable_fused_mc2 ascend.mega_moe_max_tokens
    """,
    # Ascend's parts, some of them by way of the dtype that they follow from
    """
    ascend.enable_sparse_c8 ascend.enable_sparse_li_c4 ascend.enable_sparse_li_c8
    ascend.enable_sparse_sfa_c8 ascend.enable_sparse_sfa_turboquant ascend.fp8_mode
    attention.indexer_kv_dtype
    """,
)

HARMLESS = (
    # Arguments that vLLM passes on to its multimodal config, where they are classed.
    """
    model.enable_mm_embeds model.interleave_mm_strings model.language_model_only
    model.limit_mm_per_prompt model.media_io_kwargs model.mm_device_do_normalize
    model.mm_encoder_attn_backend model.mm_encoder_attn_dtype model.mm_encoder_fp8_scale_path
    model.mm_encoder_fp8_scale_save_margin model.mm_encoder_fp8_scale_save_path
    model.mm_encoder_only model.mm_encoder_tp_mode model.mm_hasher_algorithm
    model.mm_ipc_gpu_memory_gb model.mm_processor_cache_gb model.mm_processor_cache_type
    model.mm_processor_device model.mm_processor_kwargs model.mm_shm_cache_buffer_name
    model.mm_shm_cache_max_object_size_mb model.mm_tensor_ipc model.multimodal_config
    model.skip_mm_profiling model.video_pruning_method model.video_pruning_rate
    """,
    # Start-up refuses the values, or the models, with which these would change KV.
    """
    K_SCALE_CONSTANT Q_SCALE_CONSTANT VLLM_DCP_Q_REPLICATE VLLM_USE_DIRECT_DCP_A2A
    VLLM_USE_DIRECT_DCP_KV_GATHER VLLM_USE_DIRECT_DCP_Q_GATHER V_SCALE_CONSTANT
    ascend.dram_size_per_dp_GB ascend.enable_hamming_sparse ascend.enable_kvpp
    ascend.enable_pcp_embedding_lmhead_weight_sharding ascend.enable_pcp_o_proj_weight_sharding
    ascend.hamming_sparse ascend.keep_device_kv_cache ascend.kvpp_config
    ascend.sfa_dcp_force_tmajor_restore ascend.size ascend.sparse_kv_offload_config
    ascend.store_port_base ascend.topk ascend.topk_buffer_size ascend.use_fused_overlap
    attention.hisparse_config cache.calculate_kv_scales cache.mamba_cache_mode
    cache.swa_bounded_replay
    """,
    # Only for GPUs, TPUs and XPUs. The connector runs on NPUs and CPUs.
    """
    AITER_SITUV2_A8W4 CUDA_HOME CUDA_VISIBLE_DEVICES NVCC_THREADS VLLM_ALLREDUCE_USE_FLASHINFER
    VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC VLLM_ALLREDUCE_USE_SYMM_MEM VLLM_B12X_MOE_FP4_FORCE_A16
    VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD
    VLLM_CONFIDENTIAL_COMPUTE VLLM_CUDART_SO_PATH VLLM_CUDA_COMPATIBILITY_PATH VLLM_DBO_COMM_SMS
    VLLM_DEEPEPLL_NVFP4_DISPATCH VLLM_DEEPEP_BUFFER_SIZE_MB
    VLLM_DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL
    VLLM_DEEPEP_V2_ALLOW_HYBRID_MODE VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION
    VLLM_DEEPEP_V2_PREFER_OVERLAP VLLM_DEEP_GEMM_WARMUP
    VLLM_DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION VLLM_DISABLE_PYNCCL
    VLLM_ENABLE_CUDA_COMPATIBILITY VLLM_ENABLE_GEMM_RS VLLM_ENABLE_HPC_OPS
    VLLM_FLASHINFER_ALLREDUCE_BACKEND VLLM_FLASHINFER_ALLREDUCE_FUSION_THRESHOLDS_MB
    VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR VLLM_FLASHINFER_AUTOTUNE_SKIP_OPS
    VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_FREE_FULL_WEIGHTS
    VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_MEMSET_OVERLAP
    VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE VLLM_FLASHINFER_MOE_BACKEND
    VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE VLLM_FP8_MOE_REQUANT VLLM_FP8_MOE_REQUANT_ACT
    VLLM_GPU_NIC_PCIE_MAPPING VLLM_HAS_FLASHINFER_CUBIN VLLM_HUMMING_INPUT_QUANT_CONFIG
    VLLM_HUMMING_MOE_GEMM_TYPE VLLM_HUMMING_ONLINE_QUANT_CONFIG VLLM_HUMMING_USE_F16_ACCUM
    VLLM_KIMI_K3_GEMM_AR VLLM_KIMI_K3_GEMM_RS VLLM_LORA_DISABLE_PDL VLLM_MAIN_CUDA_VERSION
    VLLM_MARLIN_INPUT_DTYPE VLLM_MARLIN_USE_ATOMIC_ADD VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE
    VLLM_MOE_LOCALIZE_BACKFILL VLLM_MOE_USE_DEEP_GEMM
    VLLM_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD VLLM_MORI_EP_V2 VLLM_MXFP4_USE_MARLIN
    VLLM_NCCL_INCLUDE_PATH VLLM_NCCL_SO_PATH VLLM_NVFP4_GEMM_BACKEND
    VLLM_ROCM_AITER_FLYDSL_SPARSE_MLA_MIN_TOKENS VLLM_ROCM_AITER_MEGA_MOE_FUSE_SHARED_EXPERTS
    VLLM_ROCM_AITER_MLA_ASM_PADDING VLLM_ROCM_AITER_MLA_DCP_VERIFY
    VLLM_ROCM_AITER_MOE_DISPATCH_POLICY VLLM_ROCM_ENGRAM_HIP_VMM VLLM_ROCM_FP8_MFMA_PAGE_ATTN
    VLLM_ROCM_FP8_PADDING VLLM_ROCM_MOE_PADDING VLLM_ROCM_MONO_DECODE
    VLLM_ROCM_MUSE_MOE_ONLINE_QUANT VLLM_ROCM_MUSE_MOE_REDUCE_DTYPE VLLM_ROCM_MUSE_SP_MIN_TOKENS
    VLLM_ROCM_PARALLEL_INDEX_TOPK VLLM_ROCM_QUICK_REDUCE_CAST_BF16_TO_FP16
    VLLM_ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB VLLM_ROCM_QUICK_REDUCE_MIN_SIZE_BYTES_MB
    VLLM_ROCM_QUICK_REDUCE_QUANTIZATION VLLM_ROCM_QUICK_REDUCE_QUANTIZATION_MIN_SIZE_KB
    VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT VLLM_ROCM_SLEEP_MEM_CHUNK_SIZE VLLM_ROCM_USE_AITER
    VLLM_ROCM_USE_AITER_CUSTOM_AR VLLM_ROCM_USE_AITER_FLYDSL_SPARSE_MLA VLLM_ROCM_USE_AITER_FP4BMM
    VLLM_ROCM_USE_AITER_FP4_ASM_GEMM VLLM_ROCM_USE_AITER_FP8BMM
    VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS VLLM_ROCM_USE_AITER_LINEAR
    VLLM_ROCM_USE_AITER_LINEAR_HIPBMM VLLM_ROCM_USE_AITER_MHA VLLM_ROCM_USE_AITER_MLA
    VLLM_ROCM_USE_AITER_MOE VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4 VLLM_ROCM_USE_AITER_MOE_SITUV2
    VLLM_ROCM_USE_AITER_MOE_SITUV2_A8W4 VLLM_ROCM_USE_AITER_PAGED_ATTN VLLM_ROCM_USE_AITER_RMSNORM
    VLLM_ROCM_USE_AITER_TRITON_GEMM VLLM_ROCM_USE_AITER_TRITON_ROPE
    VLLM_ROCM_USE_AITER_TRITON_SPARSE_MLA VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION
    VLLM_ROCM_USE_SKINNY_GEMM VLLM_SKINNY_GEMM_MAX_WEIGHT_BYTES VLLM_SKIP_P2P_CHECK
    VLLM_TEST_FORCE_FP8_MARLIN VLLM_TPU_BUCKET_PADDING_GAP VLLM_TPU_MOST_MODEL_LEN
    VLLM_TPU_USING_PATHWAYS VLLM_TRITON_ATTN_USE_TD VLLM_TRITON_USE_TD VLLM_USE_DEEP_GEMM
    VLLM_USE_DEEP_GEMM_E8M0 VLLM_USE_DEEP_GEMM_TMA_ALIGNED_SCALES VLLM_USE_FBGEMM
    VLLM_USE_FLASHINFER_MOE_FP16 VLLM_USE_FLASHINFER_MOE_FP4 VLLM_USE_FLASHINFER_MOE_FP8
    VLLM_USE_FLASHINFER_MOE_INT4 VLLM_USE_FLASHINFER_MOE_MXFP4_BF16
    VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8 VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8_CUTLASS
    VLLM_USE_FLASHINFER_SAMPLER VLLM_USE_LOCALITY_DOMAINS VLLM_USE_NCCL_SYMM_MEM
    VLLM_USE_NVFP4_CT_EMULATIONS VLLM_USE_OINK_OPS VLLM_USE_TRITON_AWQ VLLM_WSL2_ENABLE_PIN_MEMORY
    VLLM_XLA_CACHE_PATH VLLM_XLA_CHECK_RECOMPILATION VLLM_XLA_USE_SPMD VLLM_XPU_ENABLE_XPU_GRAPH
    VLLM_XPU_FORCE_N_CONTIG_WEIGHT VLLM_XPU_INC_WNA16_BACKEND VLLM_XPU_PP_MICROBATCH
    VLLM_XPU_SUPPORT_FP8_QUERY VLLM_XPU_USE_SAMPLER_KERNEL
    attention.disable_flashinfer_q_quantization attention.flash_attn_max_num_splits_for_cuda_graph
    attention.flash_attn_version attention.flex_attn_block_m attention.flex_attn_block_n
    attention.flex_attn_kv_block_size attention.flex_attn_q_block_size
    attention.indexer_logits_dtype attention.indexer_sparse_logits
    attention.minimax_m3_msa_decode_backend attention.mla_prefill_backend
    attention.tokenspeed_mla_min_split_kv attention.tq_max_kv_splits_for_cuda_graph
    attention.trtllm_ragged_backend attention.use_prefill_decode_attention
    attention.use_prefill_query_quantization attention.use_trtllm_attention
    model.enable_nccl_comm_suspend model.override_attention_dtype
    """,
    # They choose kernels, graphs or fusions, whose results differ only by rounding.
    """
    COMPILE_CUSTOM_KERNELS FLA_USE_FAST_OPS SOC_VERSION TRITON_ALL_BLOCKS_PARALLEL
    VLLM_ASCEND_ENABLE_MLAPO VLLM_ASCEND_ENABLE_NZ VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK
    VLLM_ASCEND_MLA_FIA_SPLIT VLLM_ASCEND_ROPE_UB_SIZE_KB VLLM_BATCH_INVARIANT
    VLLM_CPU_ATTN_SPLIT_KV VLLM_CPU_SGL_KERNEL VLLM_DISABLED_KERNELS
    VLLM_DISABLE_SHARED_EXPERTS_STREAM VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE
    VLLM_ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING VLLM_ENABLE_INDUCTOR_MAX_AUTOTUNE
    VLLM_ENABLE_PREGRAD_PASSES VLLM_FLOAT32_MATMUL_PRECISION VLLM_GDN_DECODE_KERNEL
    VLLM_LORA_ENABLE_DUAL_STREAM VLLM_MINIMAX_M3_DECODE_INDEX_SCORE_KQ VLLM_MOE_SKIP_PADDING
    VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD VLLM_MXFP4_EMULATION_DEQUANT_AT_LOAD
    VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD
    VLLM_STRICT_QUANT_SCHEME VLLM_TRITON_FORCE_FIRST_CONFIG VLLM_TUNED_CONFIG_FOLDER
    VLLM_USE_BREAKABLE_CUDAGRAPH VLLM_USE_FUSED_MOE_GROUPED_TOPK VLLM_USE_FUSED_MQA_TOPK
    VLLM_USE_HW_AGNOSTIC VLLM_USE_LAYERNAME VLLM_USE_V2_MODEL_RUNNER VLLM_VERSION
    VLLM_ZENTORCH_WEIGHT_PREPACK ascend.ascend_compilation_config ascend.ascend_fusion_config
    ascend.c8_enable_reshape_optim ascend.enable_batch_invariant ascend.enable_mlapo
    ascend.enable_npugraph_ex ascend.enable_static_kernel ascend.enable_super_kernel
    ascend.enable_training_consistency ascend.enable_transpose_kv_cache_by_block ascend.full_mode
    ascend.fuse_allreduce_rms ascend.fuse_muls_add ascend.fuse_norm_quant ascend.fuse_qknorm_rope
    ascend.fused_op_type ascend.fusion_ops_gmmswigluquant ascend.megamoe_shared_expert_fusion
    ascend.mix_placement ascend.mlapo_keep_prefill_weights ascend.multistream_dsv4_dsa_overlap
    ascend.multistream_engram_overlap ascend.multistream_overlap_gate
    ascend.multistream_overlap_shared_expert ascend.pa_shape_list ascend.rl_config
    ascend.weight_nz_mode ascend.xlite_graph_config attention.sparse_mla_force_mqa lora.lora_dtype
    lora.specialize_active_lora lora.split_k_reduction mamba.backend
    mamba.enable_stochastic_rounding mamba.prefill_backend mamba.ssu_algorithm
    mamba.stochastic_rounding_philox_rounds model.disable_cascade_attn model.enforce_eager
    multimodal.mm_device_do_normalize multimodal.mm_encoder_attn_backend
    """,
    # They round what ranks send each other more coarsely. Prefillers and decoders choose them
    # apart.
    """
    ascend.combine_quant_mode ascend.min_numel ascend.quant_dtype ascend.quantized_all_reduce_config
    """,
    # They spread the same computation over ranks in another way.
    """
    ASCEND_RT_VISIBLE_DEVICES DYNAMIC_EPLB EXPERT_MAP_RECORD HCCL_INTRA_PCIE_ENABLE
    HCCL_INTRA_ROCE_ENABLE HCCL_OP_EXPANSION_MODE HCCL_RDMA_RETRY_CNT HCCL_RDMA_TIMEOUT HCCL_SO_PATH
    LOCAL_RANK RANK VLLM_ASCEND_ENABLE_FLASHCOMM1
    VLLM_ASCEND_ENABLE_MATMUL_ALLREDUCE VLLM_ASCEND_FLASHCOMM2_PARALLEL_SIZE
    VLLM_DISTRIBUTED_USE_SPLIT_GROUP VLLM_DP_MASTER_IP VLLM_DP_MASTER_PORT VLLM_DP_RANK
    VLLM_DP_RANK_LOCAL VLLM_DP_SIZE VLLM_ELASTIC_EP_DRAIN_REQUESTS VLLM_ELASTIC_EP_SCALE_UP_LAUNCH
    VLLM_KIMI_K3_SHARD_SP_SHARED_EXPERT VLLM_NIXL_EP_MAX_NUM_RANKS VLLM_PP_TRANSPORT
    VLLM_RANDOMIZE_DP_DUMMY_INPUTS VLLM_RAY_BUNDLE_INDICES VLLM_RAY_DP_PACK_STRATEGY
    VLLM_RAY_DP_PLACEMENT_NODE_IPS VLLM_RAY_EXTRA_ENV_VARS_TO_COPY
    VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY VLLM_RAY_PER_WORKER_GPUS VLLM_REPLICATE_EMBED
    VLLM_RESIDUAL_SP_MIN_TOKENS VLLM_STEP5_SHARD_SP_SHARED_EXPERT
    VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE VLLM_USE_RAY_COMPILED_DAG_OVERLAP_COMM
    VLLM_USE_RAY_V2_EXECUTOR_BACKEND VLLM_USE_RAY_WRAPPED_PP_COMM ascend.absolute_balance_threshold
    ascend.algorithm_execution_interval ascend.cross_node_transfer_limit ascend.dp_allreduce_on_npu
    ascend.dynamic_eplb ascend.embedding_tensor_parallel_size ascend.enable_dsa_cp
    ascend.enable_flashcomm1 ascend.enable_flashcomm2_parallel_size
    ascend.enable_matmul_allreduce ascend.enable_mc2_hierarchy_comm ascend.enable_prefill_mc2
    ascend.enable_shared_expert_dp ascend.enable_sp_by_pass ascend.eplb_config
    ascend.eplb_heat_collection_stage ascend.eplb_policy_type ascend.expert_heat_collection_interval
    ascend.expert_map_path ascend.expert_map_record_path ascend.expert_placement_path
    ascend.finegrained_tp_config ascend.gproj_tensor_parallel_size ascend.layer_sharding
    ascend.lmhead_tensor_parallel_size ascend.load_collection_phase ascend.load_risk_quantile
    ascend.load_window_bins ascend.mc2_comm_alg ascend.mlp_tensor_parallel_size
    ascend.num_head_replica ascend.num_redundant_experts ascend.olora_tensor_parallel_size
    ascend.oproj_tensor_parallel_size ascend.pd_head_ratio ascend.pd_tp_ratio
    ascend.placement_search_backtrack_limit ascend.qkv_iproj_tensor_parallel_size
    ascend.rank_transfer_limit ascend.relative_balance_threshold ascend.replica_search_beam_size
    ascend.replica_search_num_stages ascend.replica_search_radius
    ascend.shared_expert_tensor_parallel_size ascend.stair_config attention.indexer_decode_cp
    attention.minimax_m3_indexer_cp attention.sparse_mla_shard_q
    attention.sparse_mla_shard_q_min_tokens attention.sparse_mla_shard_q_mode
    lora.fully_sharded_loras multimodal.mm_encoder_tp_mode
    """,
    # They decide which tokens or items a request has, and the hash chain covers those.
    """
    VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_CHAT_TEMPLATE_FUEL VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT
    VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS VLLM_GPT_OSS_SYSTEM_TOOL_MCP_LABELS
    VLLM_LORA_RESOLVER_CACHE_DIR VLLM_LORA_RESOLVER_HF_REPO_LIST VLLM_MM_HASHER_ALGORITHM
    VLLM_SYSTEM_START_DATE VLLM_USE_FASTOKENS lora.default_mm_loras model.enable_prompt_embeds
    model.io_processor_plugin model.skip_tokenizer_init model.tokenizer model.tokenizer_mode
    model.tokenizer_revision multimodal.allow_missing_mm_embeddings multimodal.enable_mm_embeds
    multimodal.interleave_mm_strings multimodal.mm_hasher_algorithm
    """,
    # They act after the last layer, or on which draft tokens are made and accepted.
    """
    VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT
    VLLM_ENFORCE_STRICT_TOOL_CALLING VLLM_REGEX_COMPILATION_TIMEOUT_S
    VLLM_TOOL_JSON_ERROR_AUTOMATIC_RETRY VLLM_TOOL_PARSE_REGEX_TIMEOUT_SECONDS
    VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT VLLM_V1_USE_OUTLINES_CACHE VLLM_XGRAMMAR_CACHE_MB
    ascend.draft_window_size ascend.dynamic_spec_config ascend.enable_async_exponential
    ascend.enable_block_verify ascend.enable_entropy_verify ascend.enable_reduce_sample
    ascend.method ascend.method_params ascend.posterior_alpha ascend.posterior_threshold
    ascend.rejection_sampler_config cache.kv_sharing_fast_prefill model.convert
    model.enable_return_routed_experts model.enable_trace_replay model.generation_config
    model.logits_processors model.logprobs_mode model.masked_token_ids model.max_logprobs
    model.override_generation_config model.pooler_config model.return_sampling_mask model.runner
    model.spec_target_max_model_len model.use_fp64_gumbel
    """,
    # They decide what runs when, and which whole blocks the engine keeps for itself.
    """
    VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE VLLM_ASCEND_BALANCE_SCHEDULING
    VLLM_PREFIX_CACHE_RETENTION_INTERVAL ascend.SLO_limits_for_dynamic_batch
    ascend.batch_job_sched_config ascend.bubble_threshold ascend.decoder_append_prefill_enable
    ascend.dynamic_max_step ascend.dyntra_lb_config ascend.enable_balance_scheduling ascend.end_step
    ascend.long_max_wait_ms ascend.long_req_block_threshold ascend.low_available_tokens_threshold
    ascend.max_fit_chunk ascend.max_jobs ascend.min_chunk ascend.need_timing
    ascend.profiling_chunk_config ascend.recompute_scheduler_enable ascend.reserve_margin_blocks
    ascend.reserve_max_blocks ascend.scheduler_config ascend.short_decode_token_threshold
    ascend.short_request_first_config ascend.smooth_factor ascend.start_step ascend.threshold
    cache.enable_prefix_caching cache.hash_block_size cache.prefix_cache_retention_interval
    cache.prefix_caching_hash_algo
    """,
    # They follow from, or work only with, `prefix_match_unit` and the block size, which are in the
    # key.
    """
    cache.cache_hit_alignment_tokens cache.effective_attention_block_size
    cache.enable_mamba_fine_grained_prefix_cache cache.enable_mamba_shared_prefix_checkpoint
    cache.mamba_page_size_padded cache.skip_page_size_padded cache.user_specified_block_size
    cache.user_specified_mamba_block_size
    """,
    # They say how much memory is used, and where weights lie or how they get there.
    """
    PYTORCH_NPU_ALLOC_CONF RFORK_MODEL_IDENTITY_HEADERS S3_ACCESS_KEY_ID S3_ENDPOINT_URL
    S3_SECRET_ACCESS_KEY VLLM_CPU_KVCACHE_SPACE VLLM_ENABLE_CUDAGRAPH_GC
    VLLM_FASTSAFETENSORS_QUEUE_SIZE VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS VLLM_PLE_CPU_OFFLOAD
    VLLM_RELOAD_MODE VLLM_SPARSE_INDEXER_MAX_DECODE_LOGITS_MB VLLM_SPARSE_INDEXER_MAX_LOGITS_MB
    VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY VLLM_WEIGHT_OFFLOADING_DISABLE_UVA ascend.backend
    ascend.capacity ascend.contribute ascend.enable_sleep_mode_extra_cleanup ascend.endpoints
    ascend.expert_offload_config ascend.library_path ascend.listen_port ascend.local_comm_res
    ascend.num_device_experts ascend.prefetch_ratio ascend.shared_engram
    ascend.sleep_mode_extra_cleanup ascend.store_url ascend.timeout_seconds
    ascend.weight_prefetch_config ascend.world_size attention.sparse_mla_prefill_workspace_factor
    cache.enable_extensible_kv_cache cache.gpu_memory_utilization cache.kv_cache_max_concurrency
    cache.kv_cache_memory_bytes cache.kv_cache_size_tokens cache.num_cpu_blocks cache.num_gpu_blocks
    cache.num_gpu_blocks_override load.device load.ignore_patterns load.pt_load_map_location
    load.safetensors_load_strategy load.safetensors_prefetch_block_size
    load.safetensors_prefetch_num_threads load.shuffle_safetensors_files load.use_tqdm_on_load
    lora.max_cpu_loras lora.max_expert_lora_rank lora.max_lora_cls_labels lora.max_lora_rank
    lora.max_loras model.checkpoint_prepare_on_startup model.enable_cumem_allocator
    model.enable_sleep_mode model.sleep_mode_backend model.sleep_mode_offload_cudagraph
    model.sleep_preserve_parameter_names multimodal.language_model_only multimodal.mm_encoder_only
    multimodal.mm_ipc_gpu_memory_gb multimodal.mm_processor_cache_gb
    multimodal.mm_processor_cache_type multimodal.mm_shm_cache_buffer_name
    multimodal.mm_shm_cache_max_object_size_mb multimodal.mm_tensor_ipc multimodal.skip_mm_profiling
    """,
    # For connectors and their stores, which move KV and do not compute it.
    """
    ASCEND_BUFFER_POOL ASCEND_ENABLE_USE_FABRIC_MEM ASCEND_GLOBAL_RESOURCE_CONFIG
    ASCEND_TRANSFER_TIMEOUT DS_ENABLE_EXCLUSIVE_CONNECTION DS_ENABLE_REMOTE_H2D DS_WORKER_ADDR
    MF_DEVICE_UB_QOS MMC_LOCAL_CONFIG_PATH MOONCAKE_CONFIG_PATH MOONCAKE_GLOBAL_SEGMENT_SIZE
    MOONCAKE_MASTER MOONCAKE_PREFERRED_SEGMENT MOONCAKE_REQUESTER_LOCAL_HOSTNAME
    VLLM_ASCEND_ENABLE_BATCH_MEMCPY VLLM_ASCEND_KVPOOL_RANGE_DEBUG VLLM_ASCEND_LW_DEFER_LAST_SAVE
    VLLM_EC_SIDE_CHANNEL_HOST VLLM_EC_SIDE_CHANNEL_PORT VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES
    VLLM_KV_OFFLOAD_MAX_BATCH_DESCRIPTORS VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT
    VLLM_MOONCAKE_BOOTSTRAP_PORT VLLM_MOONCAKE_CONNECTOR_TIMEOUT
    VLLM_MOONCAKE_DISK_STAGING_USABLE_RATIO VLLM_MOONCAKE_LOAD_RECV_THREADS
    VLLM_MOONCAKE_STORE_SELECTIVE_LEASE VLLM_MOONCAKE_STORE_TIER_LOG VLLM_NIC_SELECTION_VARS
    VLLM_NIXL_SIDE_CHANNEL_HOST VLLM_NIXL_SIDE_CHANNEL_PORT VLLM_P2P_HANDSHAKE_TIMEOUT_S
    VLLM_P2P_IDLE_TIMEOUT_S VLLM_P2P_MAX_PEERS VLLM_P2P_SIDE_CHANNEL_HOST VLLM_P2P_SIDE_CHANNEL_PORT
    VLLM_P2P_TRANSFER_STALL_TIMEOUT_S VLLM_USE_SIMPLE_KV_OFFLOAD YR_CONFIG_PATH ascend.connectors
    ascend.kv_connector ascend.kv_pool_range_debug ascend.kv_role cache.kv_offloading_backend
    cache.kv_offloading_size
    """,
    # Switches inside vllm-ascend's sections. Each section is classed by its own name.
    """
    ascend.enable ascend.enabled ascend.mode
    """,
    # Limits and permissions. What passes them is computed as without them.
    """
    VLLM_ALLOW_INSECURE_SERIALIZATION VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_API_KEY
    VLLM_HTTP_MAX_REQUEST_BODY_SIZE VLLM_HTTP_TIMEOUT_KEEP_ALIVE VLLM_MAX_AUDIO_CLIP_FILESIZE_MB
    VLLM_MAX_AUDIO_DECODE_BYTES VLLM_MAX_AUDIO_DECODE_DURATION_S VLLM_MAX_AUDIO_PREPROCESS_WORKERS
    VLLM_MAX_BAD_WORDS_TOTAL_TOKENS VLLM_MAX_COMPLETION_PROMPTS VLLM_MAX_EMBED_DECODE_BYTES
    VLLM_MAX_IMAGE_PIXELS VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB VLLM_MAX_MEDIA_PREPROCESSING_BYTES
    VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB
    VLLM_MAX_NUM_BAD_WORDS VLLM_MAX_N_SEQUENCES VLLM_MAX_STOP_STRINGS VLLM_MAX_STOP_TOKEN_IDS
    VLLM_MAX_TOKENIZE_TOKENS VLLM_MEDIA_URL_ALLOW_REDIRECTS VLLM_SKIP_MODEL_NAME_VALIDATION
    model.allow_deprecated_quantization model.allowed_local_media_path model.allowed_media_domains
    model.hf_token model.trust_remote_code multimodal.limit_per_prompt
    """,
    # Logs, metrics and debugging.
    """
    ASCEND_LAUNCH_BLOCKING FORCE_COLOR MSMONITOR_USE_DAEMON NO_COLOR VLLM_COMPUTE_NANS_IN_LOGITS
    VLLM_CONFIGURE_LOGGING VLLM_CUSTOM_SCOPES_FOR_PROFILING VLLM_DEBUG_DUMP_PATH
    VLLM_DEBUG_LOG_API_SERVER_RESPONSE VLLM_DEBUG_MFU_METRICS VLLM_DEBUG_WORKSPACE
    VLLM_DISABLE_LOG_LOGO VLLM_DO_NOT_TRACK VLLM_GC_DEBUG VLLM_GPU_SYNC_CHECK VLLM_LOGGING_COLOR
    VLLM_LOGGING_CONFIG_PATH VLLM_LOGGING_LEVEL VLLM_LOGGING_PREFIX VLLM_LOGGING_STREAM
    VLLM_LOG_BATCHSIZE_INTERVAL VLLM_LOG_MODEL_INSPECTION VLLM_LOG_STATS_INTERVAL
    VLLM_NO_USAGE_STATS VLLM_NVTX_SCOPES_FOR_PROFILING VLLM_PATTERN_MATCH_DEBUG
    VLLM_PROCESS_NAME_PREFIX VLLM_RAISE_ON_LOGIT_NANS VLLM_REQUEST_BODY_LOG_LEVEL
    VLLM_RINGBUFFER_WARNING_INTERVAL VLLM_TRACE_FUNCTION VLLM_USAGE_SOURCE VLLM_USAGE_STATS_SERVER
    ascend.ascend_log_path ascend.dump_config ascend.dump_config_path ascend.enable_diagnostics
    ascend.msmonitor_use_daemon ascend.runtime_config ascend.runtime_config_hot_reload
    ascend.runtime_config_path ascend.runtime_dump_dir ascend.runtime_report_dir
    ascend.torch_npu_profiler_with_stack multimodal.mm_encoder_fp8_scale_save_margin
    multimodal.mm_encoder_fp8_scale_save_path
    """,
    # Building, installing and warming up, and the caches of those.
    """
    ASCEND_HOME_PATH CMAKE_BUILD_TYPE CXX_COMPILER C_COMPILER DG_JIT_CACHE_DIR DJ_JIT_CACHE_DIR
    LD_LIBRARY_PATH MAX_JOBS VERBOSE VLLM_ASSETS_CACHE VLLM_ASSETS_CACHE_MODEL_CLEAN
    VLLM_BUILD_COMMIT VLLM_BUILD_PIPELINE VLLM_BUILD_URL VLLM_CACHE_ROOT VLLM_CI_USE_S3
    VLLM_COMPILE_CACHE_SAVE_FORMAT VLLM_COMPILE_ON_ONE_RANK VLLM_CONFIG_ROOT VLLM_CPU_CI_ENV
    VLLM_DISABLE_COMPILE_CACHE VLLM_DOCKER_BUILD_CONTEXT VLLM_ENABLE_STARTUP_PLAN
    VLLM_FORCE_AOT_LOAD VLLM_IMAGE_TAG VLLM_SKIP_PRECOMPILED_VERSION_SUFFIX VLLM_SKIP_VERSION_SUFFIX
    VLLM_TRITON_JIT_WARMUP_NUM_THREADS VLLM_USE_AOT_COMPILE VLLM_USE_BYTECODE_HOOK
    VLLM_USE_MEGA_AOT_ARTIFACT VLLM_USE_PRECOMPILED VLLM_USE_PRECOMPILED_RUST
    VLLM_USE_STANDALONE_COMPILE ascend.ascend_warmup_config ascend.enable_early_kernel_warmup
    ascend.enable_early_nz_warmup ascend.refresh
    """,
    # The server, its processes and its timeouts.
    """
    VLLM_AUDIO_FETCH_TIMEOUT VLLM_CPU_NUM_OF_RESERVED_CPU VLLM_CPU_OMP_THREADS_BIND
    VLLM_DISABLE_REQUEST_ID_RANDOMIZATION VLLM_ENABLE_COHERE_API VLLM_ENABLE_RESPONSES_API_STORE
    VLLM_ENABLE_V1_MULTIPROCESSING VLLM_ENGINE_ITERATION_TIMEOUT_S VLLM_ENGINE_READY_TIMEOUT_S
    VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS VLLM_HOST_IP VLLM_IMAGE_FETCH_TIMEOUT
    VLLM_KEEP_ALIVE_ON_ENGINE_DEATH VLLM_LOOPBACK_IP VLLM_MEDIA_CACHE VLLM_MEDIA_CACHE_MAX_SIZE_MB
    VLLM_MEDIA_CACHE_TTL_HOURS VLLM_MEDIA_FETCH_MAX_RETRIES VLLM_MEDIA_LOADING_THREAD_COUNT
    VLLM_MQ_MAX_CHUNK_BYTES_MB VLLM_MSGPACK_ZERO_COPY_THRESHOLD VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME
    VLLM_PLUGINS VLLM_PORT VLLM_RPC_BASE_PATH VLLM_RUST_FRONTEND_PATH VLLM_SERVER_DEV_MODE
    VLLM_USE_RUST_BENCH VLLM_USE_RUST_FRONTEND VLLM_USE_SPINLOOP_EXT VLLM_V1_OUTPUT_PROC_CHUNK_SIZE
    VLLM_VIDEO_FETCH_TIMEOUT VLLM_WORKER_MULTIPROC_METHOD VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS
    ascend.enable_cpu_binding ascend.npu_op_timeout_seconds model.is_submodel_config
    model.renderer_num_workers model.served_model_name
    """,
)
