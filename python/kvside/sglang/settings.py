"""SGLang's settings as facts. Each counts unless it is named here, so one that a later SGLang adds counts too."""

import os
import re
from importlib.metadata import version
from typing import Any

from sglang.srt.runtime_context import get_context

from ..identity import Facts, facts_of

# Where the weights come from, and how they are loaded and kept. Their contents count instead.
_LOADING = """
    model_path served_model_name download_dir load_format model_checksum delete_ckpt_after_loading random_seed
    startup_weight_load_mode custom_weight_loader weight_loader_disable_mmap weight_loader_prefetch_checkpoints
    weight_loader_prefetch_num_threads weight_loader_drop_cache_after_load engine_info_bootstrap_port
    modelexpress_config remote_instance_weight_loader_seed_instance_ip
    remote_instance_weight_loader_seed_instance_service_port remote_instance_weight_loader_send_weights_group_ports
    remote_instance_weight_loader_backend remote_instance_weight_loader_start_seed_via_transfer_engine
    checkpoint_engine_wait_weights_before_ready weight_cache_mode weight_cache_socket weight_cache_timeout
    weight_cache_transport checkpoint_prepare_on_startup enable_memory_saver enable_weights_cpu_backup
    enable_draft_weights_cpu_backup speculative_draft_model_path speculative_draft_load_format
    enable_lora_overlap_loading max_loaded_loras max_loras_per_batch lora_eviction_policy lora_drain_wait_threshold
    max_host_loras max_device_loras device_lora_eviction_policy
"""
# Processes, devices and addresses.
_PLACES = """
    base_gpu_id gpu_id_step numa_node use_ray watchdog_timeout soft_watchdog_timeout sleep_on_idle
    custom_sigquit_handler gc_threshold gc_freeze_on_idle_secs nccl_port dist_timeout dist_init_addr gated_launch_port
    nnodes node_rank dp_size load_balance_method enable_p2p_check pre_warm_nccl mooncake_ib_device disaggregation_mode
    disaggregation_decode_allocation_policy disaggregation_transfer_backend disaggregation_ib_device
    disaggregation_enable_kv_checksum disaggregation_bootstrap_port disaggregation_decode_enable_radix_cache
    disaggregation_decode_enable_offload_kvcache disaggregation_decode_retraction_backup num_reserved_decode_tokens
    disaggregation_decode_extra_slots disaggregation_decode_polling_interval
    disaggregation_decode_host_receive_threshold disaggregation_decode_first_token_stream
    disaggregation_max_top_logprobs_num enable_pd_role_switch disaggregation_decode_radix_cache_prompt_only
    optimistic_prefill_attempts encoder_transfer_backend encoder_urls encoder_bootstrap_port encoder_register_urls
    decoupled_spec_bind_endpoint decoupled_spec_connect_endpoints decoupled_spec_rank
"""
# The front end, which ends at the tokens.
_SERVING = """
    enable_response_store tokenizer_path tokenizer_mode tokenizer_backend tokenizer_worker_num detokenizer_worker_num
    skip_tokenizer_init host port fastapi_root_path enable_http_worker_reuseport smg_grpc_mode grpc_mode grpc_port
    grpc_response_timeout_secs grpc_worker_threads sidecar sidecar_args skip_server_warmup warmups enable_http2
    http2_max_concurrent_streams http2_initial_connection_window_size ssl_keyfile ssl_certfile ssl_ca_certs
    ssl_keyfile_password enable_ssl_refresh api_key admin_api_key chat_template trust_request_chat_template
    hf_chat_template_name completion_template file_storage_path enable_cache_report return_input_ids return_output_ids
    reasoning_parser default_chat_template_kwargs strip_thinking_cache enable_strict_thinking tool_call_parser
    tool_server asr_max_buffer_seconds asr_max_concurrent_sessions allow_auto_truncate stream_interval batch_notify_size
    stream_response_default_include_usage incremental_streaming_output enable_streaming_session
    enable_dynamic_batch_tokenizer dynamic_batch_tokenizer_batch_size dynamic_batch_tokenizer_batch_timeout
    enable_tokenizer_batch_encode disable_tokenizer_batch_decode inkling2_tool_call_author_name_mode
    mm_processor_worker_num mm_io_worker_num allowed_media_domains media_url_max_file_size_mb
    mm_preprocess_cache_size_mb limit_mm_data_per_request allow_private_media_hosts allowed_local_media_paths
    media_url_timeout allow_local_media_files
"""
# How the next token is chosen, and what a reply has.
_SAMPLING = """
    sampling_backend grammar_backend sampling_defaults preferred_sampling_params sampling_mask_max_tokens
    mlx_enable_sampling enable_fp32_lm_head enable_custom_logit_processor disable_outlines_disk_cache
    constrained_json_whitespace_pattern constrained_json_disable_any_whitespace constrained_json_max_whitespace_cnt
    enable_watermark watermark_config watermark_key watermark_key_b watermark_context_window
    watermark_mixing_probability watermark_max_probability watermark_default_enabled watermark_enforce_all
    watermark_algorithm watermark_keys watermark_ngram_len watermark_num_candidates watermark_context_history_size
    watermark_skip_first_ngram_calls enable_return_hidden_states return_hidden_states_mode enable_return_routed_experts
    enable_return_indexer_topk enable_prefill_weight_versions speculative_num_steps speculative_eagle_topk
    speculative_num_draft_tokens speculative_accept_threshold_single speculative_accept_threshold_acc
    speculative_use_rejection_sampling speculative_use_block_verification speculative_adaptive
    speculative_adaptive_config spec_trace_dir speculative_ngram_min_bfs_breadth speculative_ngram_max_bfs_breadth
    speculative_ngram_match_type speculative_ngram_max_trie_depth speculative_ngram_capacity
    speculative_ngram_external_corpus_path speculative_ngram_external_sam_budget
    speculative_ngram_external_corpus_max_tokens
"""
# Which requests run together, as the load also decides.
_SCHEDULING = """
    mem_fraction_static max_running_requests max_running_requests_cap _max_running_requests_explicitly_set
    max_queued_requests max_total_tokens chunked_prefill_size prefill_decode_interval prefill_decode_interval_min_bs
    enable_dynamic_chunking max_prefill_tokens prefill_max_requests schedule_policy enable_priority_scheduling
    disable_priority_preemption default_priority_value abort_on_priority_when_disabled
    schedule_low_priority_values_first priority_scheduling_preemption_threshold retraction_policy
    schedule_conservativeness swa_full_tokens_ratio _swa_full_tokens_ratio_explicitly_set disable_overlap_schedule
    num_continuous_decode_steps scheduler_recv_interval enable_mixed_chunk max_mamba_cache_size mamba_full_memory_ratio
    enable_prefill_delayer prefill_delayer_mode prefill_delayer_max_delay_passes
    prefill_delayer_token_usage_low_watermark prefill_delayer_forward_passes_buckets
    prefill_delayer_wait_seconds_buckets prefill_delayer_queue_min_ratio prefill_delayer_max_delay_ms
    prefill_delayer_fill_ratio prefill_delayer_stall_ticks prefill_delayer_ttft_ticks prefill_delayer_kv_high_watermark
    min_free_slots_delay shortest_prefill_aging_factor uniboost_gamma enable_uniboost_gamma_ada pp_max_micro_batch_size
    pp_async_batch_depth cuda_graph_config cuda_graph_backend_decode cuda_graph_backend_prefill cuda_graph_max_bs_decode
    cuda_graph_max_bs_prefill cuda_graph_max_seq_len_prefill cuda_graph_bs_decode cuda_graph_bs_prefill
    cuda_graph_prefill_max_context disable_prefill_cuda_graph disable_decode_cuda_graph disable_cuda_graph
    disable_cuda_graph_padding enable_cudagraph_gc cuda_graph_persistence cuda_graph_persistence_config
    torch_compile_max_bs
"""
# Which pages are kept, and where. The form of a page counts through its pool.
_CACHING = """
    radix_eviction_policy _radix_eviction_policy_explicitly_set radix_eviction_policy_config disable_radix_cache
    enable_session_radix_cache enable_hierarchical_cache hicache_host_memory_mode hicache_ratio hicache_size
    hicache_host_memory_fraction hicache_write_policy hicache_io_backend hicache_storage_backend
    hicache_storage_prefetch_policy hicache_storage_backend_extra_config hicache_storage_prefetch_retry_poll_interval
    hicache_storage_prefetch_retry_max_attempts
"""
_MONITORING = """
    log_level log_level_http log_requests log_requests_level log_requests_format log_requests_target
    log_schedule_decisions uvicorn_access_log_exclude_prefixes crash_dump_folder show_time_cost enable_metrics
    smg_http_sidecar_port enable_mfu_metrics enable_metrics_for_all_schedulers load_snapshot_publish_interval
    tokenizer_metrics_custom_labels_header tokenizer_metrics_allowed_custom_labels extra_metric_labels
    bucket_time_to_first_token bucket_inter_token_latency bucket_e2e_request_latency prompt_tokens_buckets
    generation_tokens_buckets gc_warning_threshold_secs decode_log_interval enable_request_time_stats_logging
    kv_events_config load_publish_endpoint enable_forward_pass_metrics forward_pass_metrics_worker_id
    forward_pass_metrics_ipc_name enable_trace trace_modules otlp_traces_endpoint otlp_service_name
    export_metrics_to_file export_metrics_to_file_dir stat_loggers debug_tensor_dump_output_folder
    debug_tensor_dump_layers enable_profile_cuda_graph enable_layerwise_nvtx_marker
    expert_distribution_recorder_buffer_size expert_balancedness_report_mode
"""
HARMLESS_ARGUMENTS = frozenset(
    (_LOADING + _PLACES + _SERVING + _SAMPLING + _SCHEDULING + _CACHING + _MONITORING).split()
)
"""The fields of ServerArgs that leave the KV as it is."""

HARMLESS_IN_MODEL_CONFIG = frozenset(
    f"ModelConfig.{each}"
    for each in """
    model_path model_weights hf_eos_token_id hf_generation_config sampling_defaults speculative_algorithm think_end_ids
    think_end_lookahead_id self_opened_think_start_ids request_selectable_think_end_id_sequences
    """.split()
)

# Addresses, folders, timers, logs, the labels of an image, and what Kubernetes sets for a service named sglang.
HARMLESS_VARIABLES = re.compile(
    r".*_(HOST|IP|PORT|ADDR|URL|DIR|TIMEOUT|API_KEY|THREADS_BIND)|.*_(SERVICE|PORT)_.*"
    r"|SGLANG_(RUN_ID|DP_RANK|IS_FIRST_RANK_ON_NODE|IMAGE_TAG|BUILD_.*|LOG_.*|LOGGING_.*|PROFILE_.*)"
)


def arguments() -> dict[str, Any]:
    """As SGLang has resolved them, and with what has changed since the start, such as the weight version."""
    return dict(get_context().resolved_server_args_dict())


def engine_facts() -> Facts:
    given = {name: value for name, value in arguments().items() if name not in HARMLESS_ARGUMENTS}
    if given["speculative_algorithm"] in (None, "NGRAM"):  # With no draft model, speculation changes no page.
        given = {name: value for name, value in given.items() if not name.lstrip("_").startswith("speculative_")}
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("SGLANG_", "SGL_")) and not HARMLESS_VARIABLES.fullmatch(name)
    }
    return facts_of({"version": version("sglang"), "args": given, "env": variables}, "sglang")


def model_facts(runner: Any, role: str) -> Facts:
    settings = {"config": runner.model_config, "kv_cache_dtype": runner.kv_cache_dtype}
    return facts_of(settings, role, HARMLESS_IN_MODEL_CONFIG)
