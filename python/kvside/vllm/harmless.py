"""The settings of vLLM that leave a block's KV as it is. Every other one counts, also one that a later release adds.

A setting that changes only the order of a sum is harmless, since vLLM's own batching changes that from step to step.
"""


def _fields(kind: str, names: str) -> set[str]:
    return {f"{kind}.{name}" for name in names.split()}


# Whole groups of settings that never reach the forward pass. An adapter's name covers `lora_config`.
SERVING = _fields(
    "VllmConfig",
    """
    aux_output_config ec_events_config ec_manager_config ec_transfer_config instance_id kv_events_config
    kv_transfer_config logging_config lora_config model_share_config observability_config profiler_config
    reasoning_config shutdown_timeout structured_outputs_config watchdog_config watermark_config weight_transfer_config
    """,
) | _fields(
    "ModelConfig",
    """
    tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init served_model_name allowed_local_media_path
    allowed_media_domains io_processor_plugin renderer_num_workers enable_prompt_embeds
    seed generation_config override_generation_config logits_processors max_logprobs logprobs_mode masked_token_ids
    return_sampling_mask use_fp64_gumbel enable_trace_replay pooler_config
    enable_sleep_mode sleep_preserve_parameter_names sleep_mode_backend sleep_mode_offload_cudagraph
    enable_nccl_comm_suspend enable_cumem_allocator checkpoint_prepare_on_startup
    """,
)

# Where the model comes from, and where it lies. What arrives counts: the weights, and `hf_config` with its overrides.
PROVENANCE = (
    _fields("VllmConfig", "load_config offload_config")
    | _fields(
        "ModelConfig",
        "model model_weights hf_config_path revision config_format hf_token hf_overrides allow_deprecated_quantization",
    )
    | _fields(
        "SpeculativeConfig", "model revision subfolder draft_load_config target_model_config target_parallel_config"
    )
)

# How much runs at once. `settings_facts` adds the length for the models that go by it.
CAPACITY = (
    _fields("ModelConfig", "max_model_len original_max_model_len spec_target_max_model_len")
    | _fields(
        "CacheConfig",
        """
        gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override num_gpu_blocks num_cpu_blocks
        kv_cache_size_tokens kv_cache_max_concurrency enable_extensible_kv_cache _extensible_kv_cache_resolved
        kv_offloading_size kv_offloading_backend enable_prefix_caching prefix_cache_retention_interval
        user_specified_block_size _block_size_resolved
        """,
    )
    | _fields(
        "SchedulerConfig",
        """
        max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs max_num_queued_reqs
        max_num_queued_tokens max_num_encoder_input_tokens encoder_cache_size enable_chunked_prefill
        long_prefill_token_threshold long_prefill_token_threshold_adaptive policy scheduler_cls watermark
        scheduler_reserve_full_isl prefill_schedule_interval async_scheduling async_scheduling_depth stream_interval
        max_num_inflight_kv_loads max_async_kv_loads_per_step pp_microbatch_min_tokens enable_prefill_hold
        prefill_hold_ttft_weight prefill_hold_max_wait cache_aware_admission_window cache_aware_admission_threshold
        """,
    )
    | _fields(
        "MultiModalConfig",
        """
        limit_per_prompt skip_mm_profiling mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_buffer_name
        mm_shm_cache_max_object_size_mb mm_tensor_ipc mm_ipc_gpu_memory_gb
        """,
    )
    | _fields("LoRAConfig", "max_loras max_cpu_loras max_lora_rank specialize_active_lora")
)

# Which process is which, and how the processes talk.
PLACEMENT = _fields("DeviceConfig", "device") | _fields(
    "ParallelConfig",
    """
    rank node_rank nnodes master_addr master_port distributed_executor_backend worker_extension_cls placement_group
    ray_runtime_env ray_workers_use_nsight assigned_physical_gpu_ids numa_bind numa_bind_nodes numa_bind_cpus
    _numa_bind_auto distributed_timeout_seconds cpu_distributed_timeout_seconds all2all_timeout_seconds
    max_parallel_loading_workers disable_custom_all_reduce enable_shm_tensor_arena enable_batch_sharded_sampling
    data_parallel_size data_parallel_size_local data_parallel_rank data_parallel_rank_local data_parallel_index
    data_parallel_master_ip data_parallel_master_port _data_parallel_master_port_list data_parallel_rpc_port
    data_parallel_backend data_parallel_external_lb data_parallel_hybrid_lb dp_sync_interval _coord_store_port
    data_parallel_coordinator_startup_timeout_seconds disable_nccl_for_dp_synchronization
    _api_process_count _api_process_rank enable_fault_tolerance fault_tolerance_config
    enable_dbo ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
    """,
)

# Compilers, CUDA graphs and tuning, in which a prefill engine and its decode engine usually differ.
SPEED = (
    _fields("VllmConfig", "optimization_level performance_mode")
    | _fields("ModelConfig", "enforce_eager disable_cascade_attn")
    | _fields("SpeculativeConfig", "enforce_eager")
    | _fields("AttentionConfig", "flash_attn_max_num_splits_for_cuda_graph tq_max_kv_splits_for_cuda_graph")
    | _fields(
        "KernelConfig",
        """
        ir_op_priority enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune enable_cutedsl_warmup
        enable_jit_warmup enable_rocm_segmented_attn_autotune enable_rocm_aiter_gemm_warmup
        """,
    )
    | _fields(
        "CompilationConfig",
        """
        mode backend custom_ops splitting_ops ir_enable_torch_wrap pass_config inductor_compile_config
        use_inductor_graph_partition dynamic_shapes_config compile_sizes compile_ranges_endpoints compile_mm_encoder
        fast_moe_cold_start debug_dump_path cache_dir local_cache_dir compile_cache_save_format
        cudagraph_mode cudagraph_num_of_warmups cudagraph_capture_sizes max_cudagraph_capture_size cudagraph_copy_inputs
        cudagraph_specialize_lora cudagraph_mm_encoder cudagraph_decoder_replay use_breakable_cudagraph
        encoder_cudagraph_token_budgets encoder_cudagraph_max_token_budget encoder_cudagraph_max_frames_per_batch
        encoder_cudagraph_max_vision_items_per_batch decoder_replay_cudagraph_capture_sizes
        prefill_cudagraph_capture_token_sizes max_prefill_cudagraph_capture_tokens
        decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens
        enabled_custom_ops disabled_custom_ops traced_files compilation_time encoder_compilation_time
        static_forward_context static_all_moe_layers
        """,
    )
)

# How a draft's tokens are picked and accepted. Only those that were accepted have their KV saved.
DRAFTING = _fields(
    "SpeculativeConfig",
    """
    draft_sample_method draft_temperature_scale rejection_sample_method synthetic_acceptance_length
    synthetic_acceptance_rates enable_adaptive_verification use_local_argmax_reduction max_model_len
    fly_entropy_threshold fly_entropy_top_k fly_window_size
    """,
)

# How the KV is cut up and hashed. The facts of the cache's tensors cover whatever of that reaches an object.
SHAPE = (
    _fields("ParallelConfig", "tensor_parallel_size world_size")
    | _fields("SpeculativeConfig", "draft_tensor_parallel_size")
    | _fields(
        "CacheConfig",
        "block_size effective_attention_block_size hash_block_size cache_hit_alignment_tokens prefix_caching_hash_algo",
    )
)

FIELDS = frozenset(SERVING | DRAFTING | PROVENANCE | CAPACITY | PLACEMENT | SPEED | SHAPE)

# These propose tokens from the text alone, and keep no KV.
DRAFTS_WITH_NO_MODEL = ("ngram", "ngram_gpu", "suffix")
# These run the same layers for each token that they propose, so the number of those leaves the KV as it is.
DRAFTS_OF_ONE_MODULE = ("eagle", "eagle3", "draft_model")

VARIABLES = frozenset(
    """
    MAX_JOBS NVCC_THREADS CMAKE_BUILD_TYPE VERBOSE CUDA_HOME LD_LIBRARY_PATH LOCAL_RANK CUDA_VISIBLE_DEVICES NO_COLOR
    FORCE_COLOR S3_ACCESS_KEY_ID S3_SECRET_ACCESS_KEY S3_ENDPOINT_URL MOONCAKE_PREFERRED_SEGMENT
    MOONCAKE_REQUESTER_LOCAL_HOSTNAME AZURE_STORAGE_CONNECTION_STRING AZURE_STORAGE_ACCOUNT_NAME
    AZURE_STORAGE_ENDPOINT_SUFFIX AZURE_STORAGE_SAS_TOKEN AZURE_STORAGE_ACCOUNT_KEY
    """.split()
) | {
    f"VLLM_{name}"
    for name in (
        # Builds and paths. The device and the layout that two of them ask for are facts of their own.
        """
        TARGET_DEVICE KV_CACHE_LAYOUT MAIN_CUDA_VERSION USE_PRECOMPILED USE_PRECOMPILED_RUST SKIP_VERSION_SUFFIX
        SKIP_PRECOMPILED_VERSION_SUFFIX DOCKER_BUILD_CONTEXT BUILD_COMMIT BUILD_PIPELINE BUILD_URL IMAGE_TAG CONFIG_ROOT
        CACHE_ROOT ASSETS_CACHE ASSETS_CACHE_MODEL_CLEAN XLA_CACHE_PATH NCCL_SO_PATH NCCL_INCLUDE_PATH CUDART_SO_PATH
        ENABLE_CUDA_COMPATIBILITY CUDA_COMPATIBILITY_PATH USE_MODELSCOPE MODEL_REDIRECT_PATH TEST_FORCE_LOAD_FORMAT
        FASTSAFETENSORS_QUEUE_SIZE LORA_RESOLVER_CACHE_DIR LORA_RESOLVER_HF_REPO_LIST RELOAD_MODE
        """
        # Logs, statistics and checks.
        """
        USAGE_STATS_SERVER NO_USAGE_STATS DO_NOT_TRACK USAGE_SOURCE CONFIGURE_LOGGING LOGGING_CONFIG_PATH LOGGING_LEVEL
        LOGGING_STREAM LOGGING_PREFIX LOGGING_COLOR LOG_STATS_INTERVAL LOG_BATCHSIZE_INTERVAL LOG_MODEL_INSPECTION
        DISABLE_LOG_LOGO REQUEST_BODY_LOG_LEVEL DEBUG_LOG_API_SERVER_RESPONSE TRACE_FUNCTION RINGBUFFER_WARNING_INTERVAL
        PATTERN_MATCH_DEBUG DEBUG_DUMP_PATH DEBUG_WORKSPACE DEBUG_MFU_METRICS GC_DEBUG GPU_SYNC_CHECK
        PROCESS_NAME_PREFIX CUSTOM_SCOPES_FOR_PROFILING NVTX_SCOPES_FOR_PROFILING COMPUTE_NANS_IN_LOGITS
        RAISE_ON_LOGIT_NANS XLA_CHECK_RECOMPILATION KV_EVENTS_USE_INT_BLOCK_HASHES
        """
        # The server, and what it does before there are tokens or after there are logits.
        """
        API_KEY SERVER_DEV_MODE HTTP_TIMEOUT_KEEP_ALIVE HTTP_MAX_REQUEST_BODY_SIZE KEEP_ALIVE_ON_ENGINE_DEATH
        USE_RUST_FRONTEND USE_RUST_BENCH RUST_FRONTEND_PATH USE_FASTOKENS CHAT_TEMPLATE_RENDER_TIMEOUT
        CHAT_TEMPLATE_FUEL ALLOW_LONG_MAX_MODEL_LEN ALLOW_RUNTIME_LORA_UPDATING ALLOW_INSECURE_SERIALIZATION
        SKIP_MODEL_NAME_VALIDATION DISABLE_REQUEST_ID_RANDOMIZATION MAX_N_SEQUENCES MAX_COMPLETION_PROMPTS
        MAX_STOP_STRINGS MAX_STOP_TOKEN_IDS MAX_NUM_BAD_WORDS MAX_BAD_WORDS_TOTAL_TOKENS MAX_TOKENIZE_TOKENS
        V1_OUTPUT_PROC_CHUNK_SIZE V1_USE_OUTLINES_CACHE XGRAMMAR_CACHE_MB REGEX_COMPILATION_TIMEOUT_S
        TOOL_PARSE_REGEX_TIMEOUT_SECONDS ENFORCE_STRICT_TOOL_CALLING TOOL_JSON_ERROR_AUTOMATIC_RETRY
        ENABLE_RESPONSES_API_STORE ENABLE_COHERE_API USE_EXPERIMENTAL_PARSER_CONTEXT GPT_OSS_SYSTEM_TOOL_MCP_LABELS
        GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS SYSTEM_START_DATE BEAM_ALWAYS_CONSTRAIN_OUTPUT USE_FLASHINFER_SAMPLER
        XPU_USE_SAMPLER_KERNEL IMAGE_FETCH_TIMEOUT VIDEO_FETCH_TIMEOUT AUDIO_FETCH_TIMEOUT MEDIA_CACHE
        MEDIA_CACHE_MAX_SIZE_MB MEDIA_CACHE_TTL_HOURS MEDIA_FETCH_MAX_RETRIES MEDIA_URL_ALLOW_REDIRECTS
        MEDIA_LOADING_THREAD_COUNT MAX_MEDIA_DOWNLOAD_SIZE_MB MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB
        MAX_MEDIA_REQUEST_DECODE_BYTES MAX_MEDIA_PREPROCESSING_BYTES MAX_AUDIO_CLIP_FILESIZE_MB MAX_AUDIO_DECODE_BYTES
        MAX_AUDIO_PREPROCESS_WORKERS MAX_EMBED_DECODE_BYTES
        """
        # Processes, addresses and other connectors.
        """
        HOST_IP PORT LOOPBACK_IP RPC_BASE_PATH ENABLE_V1_MULTIPROCESSING WORKER_MULTIPROC_METHOD ENGINE_READY_TIMEOUT_S
        EXECUTE_MODEL_TIMEOUT_SECONDS WORKER_SHUTDOWN_TIMEOUT_SECONDS MQ_MAX_CHUNK_BYTES_MB MSGPACK_ZERO_COPY_THRESHOLD
        OBJECT_STORAGE_SHM_BUFFER_NAME USE_SPINLOOP_EXT DISTRIBUTED_USE_SPLIT_GROUP SKIP_P2P_CHECK DISABLE_PYNCCL
        USE_NCCL_SYMM_MEM ALLREDUCE_USE_SYMM_MEM GPU_NIC_PCIE_MAPPING NIC_SELECTION_VARS CPU_OMP_THREADS_BIND
        CPU_NUM_OF_RESERVED_CPU DP_RANK DP_RANK_LOCAL DP_SIZE DP_MASTER_IP DP_MASTER_PORT ELASTIC_EP_SCALE_UP_LAUNCH
        ELASTIC_EP_DRAIN_REQUESTS USE_RAY_COMPILED_DAG_CHANNEL_TYPE USE_RAY_COMPILED_DAG_OVERLAP_COMM
        USE_RAY_WRAPPED_PP_COMM USE_RAY_V2_EXECUTOR_BACKEND RAY_PER_WORKER_GPUS RAY_BUNDLE_INDICES RAY_DP_PACK_STRATEGY
        RAY_DP_PLACEMENT_NODE_IPS RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY RAY_EXTRA_ENV_VARS_TO_COPY NIXL_SIDE_CHANNEL_HOST
        NIXL_SIDE_CHANNEL_PORT P2P_SIDE_CHANNEL_HOST P2P_SIDE_CHANNEL_PORT P2P_MAX_PEERS P2P_HANDSHAKE_TIMEOUT_S
        P2P_IDLE_TIMEOUT_S P2P_TRANSFER_STALL_TIMEOUT_S EC_SIDE_CHANNEL_HOST EC_SIDE_CHANNEL_PORT
        MOONCAKE_CONNECTOR_TIMEOUT MOONCAKE_BOOTSTRAP_PORT MOONCAKE_STORE_TIER_LOG MOONCAKE_LOAD_RECV_THREADS
        MOONCAKE_DISK_STAGING_USABLE_RATIO MOONCAKE_ABORT_REQUEST_TIMEOUT MOONCAKE_STORE_SELECTIVE_LEASE
        USE_SIMPLE_KV_OFFLOAD KV_OFFLOAD_MAX_BATCH_DESCRIPTORS
        """
        # Memory, compilers and tuning.
        """
        CPU_KVCACHE_SPACE ROCM_SLEEP_MEM_CHUNK_SIZE FLASHINFER_WORKSPACE_BUFFER_SIZE DEEPEP_BUFFER_SIZE_MB
        MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY WEIGHT_OFFLOADING_DISABLE_UVA
        WSL2_ENABLE_PIN_MEMORY USE_STANDALONE_COMPILE ENABLE_PREGRAD_PASSES USE_BREAKABLE_CUDAGRAPH USE_AOT_COMPILE
        USE_BYTECODE_HOOK FORCE_AOT_LOAD USE_MEGA_AOT_ARTIFACT DISABLE_COMPILE_CACHE COMPILE_CACHE_SAVE_FORMAT
        COMPILE_ON_ONE_RANK USE_LAYERNAME ENABLE_CUDAGRAPH_GC CUDAGRAPH_WARMUP_ONCE_PER_REGIME ENABLE_STARTUP_PLAN
        ENABLE_INDUCTOR_MAX_AUTOTUNE ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING TRITON_JIT_WARMUP_NUM_THREADS
        DEEP_GEMM_WARMUP TUNED_CONFIG_FOLDER FLASHINFER_AUTOTUNE_CACHE_DIR FLASHINFER_AUTOTUNE_SKIP_OPS
        HAS_FLASHINFER_CUBIN RANDOMIZE_DP_DUMMY_INPUTS DISABLE_SHARED_EXPERTS_STREAM
        SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD MULTI_STREAM_GEMM_TOKEN_THRESHOLD LORA_DISABLE_PDL LORA_ENABLE_DUAL_STREAM
        """
    ).split()
}
