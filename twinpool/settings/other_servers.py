"""What the flags of vLLM, SGLang and TGI mean here, where they are more than a setting's other name."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import TypeAdapter

# The settings that a flag stands for, which is none if it asks for what Twinpool does anyway.
# Text in their place is advice: the flag cannot be honoured, and this is what to do instead.
Meaning = dict[str, str] | str


@dataclass(frozen=True)
class OtherFlag:
    meaning: Callable[[str], Meaning]  # Of its value. Raises `ValueError` if that is malformed.
    is_switch: bool = False  # On a command line it needs no value.


def _switch(on: Meaning, off: Meaning | None = None) -> OtherFlag:
    def meaning(value: str) -> Meaning:
        return on if TypeAdapter(bool).validate_python(value) else off or {}

    return OtherFlag(meaning, is_switch=True)


def _choice(known: dict[str, Meaning], otherwise: Meaning) -> OtherFlag:
    return OtherFlag(lambda value: known.get(value.lower(), otherwise))


def _only(*harmless: str, advice: str) -> OtherFlag:
    """A flag with a value, of which a few describe Twinpool."""
    return _choice({value: {} for value in harmless}, advice)


def _each(names: str, other_flag: OtherFlag) -> dict[str, OtherFlag]:
    return dict.fromkeys(names.split(), other_flag)


def _config_override(key: str) -> OtherFlag:
    def meaning(value: str) -> Meaning:
        if value.lower() in ("linear", "dynamic"):  # TGI's form, which has its factor in another flag.
            return _TGI_ROPE
        return {"hf_overrides": json.dumps({key: json.loads(value)})}

    return OtherFlag(meaning)


def _speculative_config(value: str) -> Meaning:
    match json.loads(value):
        case {"method": "ngram", "num_speculative_tokens": tokens}:
            return {"speculative_tokens": str(tokens)}
        case {"model": str(model), **rest} if rest.pop("method", "draft_model") == "draft_model":
            tokens = rest.pop("num_speculative_tokens", None)
            if not rest:
                return {"speculative_model": model} | ({"speculative_tokens": str(tokens)} if tokens else {})
    return _SPECULATION


def _largest_graph(value: str) -> Meaning:
    return {"cuda_graph_max_bs": str(max(map(int, value.split(","))))}


_ALREADY = _switch(on={})
_ANY_VALUE = OtherFlag(lambda value: {})
_SPECULATION = "use `--speculative-tokens 8` or `--speculative-model`; EAGLE and MTP are not supported"
_TGI_ROPE = (
    'use `--hf-overrides \'{"rope_scaling": {"rope_type": "linear", "factor": 2}}\'`, with your factor'
)
_TGI_QUANTIZERS = {"eetq": "int8", "fp8": "fp8"} | dict.fromkeys(
    ("awq", "gptq", "marlin", "compressed-tensors"), "checkpoint"
)
_KERNELS = "leave it out; a worker chooses its kernels at start-up, and logs them"
_NO_COMPILER = "leave it out; nothing is compiled with torch, and --enforce-eager turns CUDA graphs off"
_SCHEDULER = "leave it out; steps are sized to meet --itl-slo-ms, and requests go by their `priority`"
_POOLS = "use `--mode disaggregated`, once for both pools; Twinpool moves the KV itself"
_NODES = "leave it out; for several nodes, start Twinpool once, with RAY_ADDRESS set"
_EXPERTS = "leave it out; --enable-expert-parallel divides the experts among --tensor-parallel-size ranks"
_HOST_MEMORY = "leave it out; weights stay on the device, and --kv-offload-gib sizes the KV in host memory"
_REQUEST_LIMIT = "leave it out; this limit is fixed, and docs/reliability.md lists it"
_PROXY = "do this in a proxy in front of Twinpool, and then leave it out"
_GRAMMARS = "leave it out; structured output is always on, with llguidance"
_NO_STATS = "leave it out; figures are at /metrics and /dashboard, and are not logged or sent anywhere"

OTHER_FLAGS: dict[str, OtherFlag] = {
    # They ask for what Twinpool does.
    **_each(
        "enable_auto_tool_choice trust_remote_code enable_reasoning enable_metrics enable_cache_report "
        "enable_prompt_tokens_details enable_request_id_headers enable_mixed_chunk async_scheduling "
        "disable_log_stats disable_uvicorn_access_log disable_custom_all_reduce disable_cascade_attn "
        "disable_frontend_multiprocessing disable_usage_stats use_v2_block_manager "
        "enable_priority_scheduling enable_trace",
        _ALREADY,
    ),
    **_each("allowed_methods allowed_headers max_cpu_loras", _ANY_VALUE),
    # With `true`, TGI takes every GPU unless --num-shard is given. Here that flag decides.
    "sharded": _choice({"true": {}, "false": {}}, "it should be true or false"),
    "usage_stats": _only("off", advice=_NO_STATS),
    "tokenizer_mode": _only("auto", "hf", advice="leave it out; transformers reads the tokenizer"),
    "config_format": _only("auto", "hf", advice="leave it out; the model is read from config.json"),
    "block_size": _only("16", advice="leave it out; a block has 16 tokens"),
    "page_size": _only("16", advice="leave it out; a block has 16 tokens"),
    "scheduling_policy": _only("fcfs", "priority", advice=_SCHEDULER),
    "schedule_policy": _only("fcfs", advice=_SCHEDULER),
    "stream_interval": _only("1", advice="leave it out; each token is sent at once"),
    "chat_template_content_format": _only("auto", advice="leave it out; messages are fitted to the template"),
    **_each("task runner", _only("auto", "generate", advice="only generation is served; use another server")),
    "guided_decoding_backend": _only("auto", "guidance", advice=_GRAMMARS),
    "grammar_backend": _only("llguidance", advice=_GRAMMARS),
    **_each("swap_space cpu_offload_gb", _only("0", advice=_HOST_MEMORY)),
    **_each("ep ep_size expert_parallel_size", _only("1", advice=_EXPERTS)),
    "nnodes": _only("1", advice=_NODES),
    "node_rank": _only("0", advice=_NODES),
    # They stand for settings.
    "enable_chunked_prefill": _switch(on={}, off={"max_batch_prefill_tokens": "-1"}),
    "disable_log_requests": _switch(on={"log_requests": "false"}),
    "disable_radix_cache": _switch(on={"enable_prefix_caching": "false"}),
    "json_output": _switch(on={"log_format": "json"}),
    "uvicorn_log_level": _choice({"trace": {}, "debug": {}, "info": {}}, {"log_requests": "false"}),
    "distributed_executor_backend": _choice({"ray": {"launcher": "ray"}}, otherwise={}),
    "generation_config": _choice(
        {"auto": {}, "vllm": {"model_sampling_defaults": "false"}},
        "put generation_config.json in the model's folder, and then leave it out",
    ),
    "quantize": _choice(
        {name: {"quantization": ours} for name, ours in _TGI_QUANTIZERS.items()},
        "use `--quantization int8` or `int4`, on a checkpoint that is not quantised",
    ),
    "rope_scaling": _config_override("rope_scaling"),
    "rope_theta": _config_override("rope_theta"),
    "speculative_config": OtherFlag(_speculative_config),
    **_each("cuda_graphs cuda_graph_bs cuda_graph_sizes cudagraph_capture_sizes", OtherFlag(_largest_graph)),
    # They have no counterpart.
    "seed": _only(advice="leave it out; give `seed` in a request, which then has the same answer anywhere"),
    "random_seed": _only(advice="leave it out; give `seed` in a request"),
    "override_generation_config": _only(
        advice="leave it out, and put the values in requests or in the model's generation_config.json"
    ),
    "default_chat_template_kwargs": _only(advice="leave it out, and send `chat_template_kwargs` in requests"),
    "tokenizer_revision": _only(advice="leave it out, and give --tokenizer a folder with that revision"),
    "hf_token": _only(advice="leave it out, and set HF_TOKEN"),
    "rope_factor": _only(advice="leave it out; the factor goes in --hf-overrides"),
    "watchdog_timeout": _only(advice="leave it out; --worker-timeout-s is the nearest setting"),
    **_each(
        "num_gpu_blocks_override kv_cache_memory_bytes kv_cache_memory",
        _only(advice="leave it out; --max-batch-total-tokens sizes the KV pool, in tokens"),
    ),
    **_each(
        "attention_backend sampling_backend prefill_attention_backend decode_attention_backend "
        "moe_runner_backend moe_a2a_backend all2all_backend",
        _only(advice=_KERNELS),
    ),
    **_each("disable_custom_kernels enable_p2p_check disable_flashinfer", _switch(on=_KERNELS)),
    **_each(
        "compilation_config cc o o0 o1 o2 o3 torch_compile_max_bs max_seq_len_to_capture",
        _only(advice=_NO_COMPILER),
    ),
    "enable_torch_compile": _switch(on=_NO_COMPILER),
    **_each(
        "num_scheduler_steps scheduler_delay_factor preemption_mode schedule_conservativeness "
        "max_prefill_tokens waiting_served_ratio max_waiting_tokens",
        _only(advice=_SCHEDULER),
    ),
    "disable_overlap_schedule": _switch(on=_SCHEDULER),
    **_each("kv_transfer_config disaggregation_mode", _only(advice=_POOLS)),
    **_each(
        "disaggregation_transfer_backend disaggregation_ib_device disaggregation_bootstrap_port",
        _only(advice="leave it out; KV goes over NCCL, which reads its own variables"),
    ),
    **_each(
        "dist_init_addr nccl_port master_addr master_port data_parallel_address data_parallel_rpc_port "
        "data_parallel_size_local data_parallel_start_rank",
        _only(advice=_NODES),
    ),
    "headless": _switch(on=_NODES),
    "speculative_algorithm": _only("standalone", advice=_SPECULATION),
    **_each(
        "speculative_num_steps speculative_eagle_topk speculative_num_draft_tokens ngram_prompt_lookup_max",
        _only(advice="leave it out; a step takes as many draft tokens as pay, up to --speculative-tokens"),
    ),
    "enable_eplb": _switch(on="leave it out; experts are not moved between ranks"),
    "mm_encoder_tp_mode": _only("data", advice="leave it out; each rank has the whole vision encoder"),
    "allowed_local_media_path": _only(advice="leave it out; send a file as a data: URL"),
    "enable_multimodal": _switch(on={}, off={"language_model_only": "true"}),
    "enable_hierarchical_cache": _switch(on={}),
    **_each("hicache_ratio hicache_size", _only(advice="use --kv-offload-gib, which is for each worker")),
    "kv_offloading_backend": _only("native", advice="leave it out; host memory and disk are built in"),
    **_each(
        "max_best_of max_stop_sequences max_top_n_tokens max_logprobs max_client_batch_size payload_limit",
        _only(advice=_REQUEST_LIMIT),
    ),
    **_each("validation_workers tokenizer_worker_num", _only(advice="leave it out; it is derived")),
    **_each("ssl_ca_certs ssl_cert_reqs middleware", _only(advice=_PROXY)),
    "allow_credentials": _switch(on="leave it out; keys go in a header, and no cookie is read"),
    "prometheus_port": _only(advice="leave it out; /metrics is on --port"),
    "max_log_len": _only(advice="leave it out; no prompt is logged"),
}  # fmt: skip

# For two spellings of one setting that disagree, because one of them means something else elsewhere.
AMBIGUOUS = {"max_total_tokens": "SGLang's --max-total-tokens is --max-batch-total-tokens here"}
