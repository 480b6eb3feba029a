"""Every setting, declared once. Flags, YAML keys, help and docs/settings.md all come from here."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from cluster.protocol.worker_config import DEFAULT_DISK_GIB
from cluster.topology import TopologyConfig
from twinpool.settings.value_types import (
    UNSET_IF_AUTO,
    WITH_MULTIPLES,
    CollectorUrl,
    Count,
    Fraction,
    HostAndPort,
    Hosts,
    JsonObject,
    Key,
    ModalityLimits,
    NamedAdapters,
    Names,
    Origins,
    PathPrefix,
    Port,
    Positive,
    Ranks,
    Text,
    Workers,
    among,
    one_of,
)
from twinpool.text.formats import REASONING_FORMATS, REASONING_PARSERS, TOOL_CALL_PARSERS, TOOL_FORMATS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_IMAGES = 32

_Part = TypeVar("_Part")


@dataclass(frozen=True)
class About:
    group: str
    text: str
    unset: str | None = None  # What happens without it, where that is not a plain default.
    also: tuple[str, ...] = ()  # Other servers' names for the same idea.
    secret: bool = False  # No message shows its value.


_DTYPE_NAMES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
}
_LOAD_FORMAT_NAMES = dict.fromkeys(("auto", "hf", "fastsafetensors"), "safetensors")
_Quantization = Literal["none", "int8", "fp8", "int4", "checkpoint"]
# Other servers are told a checkpoint's format, or a kernel for it.
_QUANTIZATION_NAMES = dict.fromkeys(
    (
        *(
            "awq",
            "awq_marlin",
            "gptq",
            "gptq_marlin",
            "moe_wna16",
            "compressed-tensors",
            "compressed_tensors",
        ),
        *("modelopt", "modelopt_fp4", "modelopt_fp8", "mxfp4", "fbgemm_fp8", "w8a8_fp8"),
    ),
    "checkpoint",
)

_MODEL = "Model"
_ADAPTERS = "LoRA adapters"
_IMAGES = "Images"
_SERVER = "Server"
_TEXT = "Text"
_CLUSTER = "Workers"
_RANKS = "Models larger than one GPU"
_FAULTS = "Failures and deadlines"
_STEP = "Each step"
_LONG = "Long prompts"
_MEMORY = "Requests and memory"
_TIERS = "KV behind the pool"


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    # fmt: off
    model: Annotated[str, Field(min_length=1), About(
        _MODEL, "A name on the Hugging Face hub, or a folder. Also the command's one argument.",
        also=("model_id", "model_path"),
    )] = DEFAULT_MODEL
    revision: Annotated[str | None, Field(min_length=1), About(
        _MODEL, "A branch, tag or commit of the model on the hub. It is resolved to a commit at the start, "
        "and every worker loads that one.", "main",
    )] = None
    hf_overrides: Annotated[JsonObject | None, About(
        _MODEL, "Keys to change in the model's config.json, such as `rope_scaling`. Objects are merged.",
        "none", also=("json_model_override_args",),
    )] = None
    model_impl: Annotated[
        Literal["auto", "native", "transformers"], one_of({"vllm": "native", "sglang": "native"}),
        About(_MODEL, "Whose code runs the layers. `auto` is Twinpool's own for the families that it has, "
        "and transformers' for the rest."),
    ] = "auto"
    tokenizer: Annotated[Text | None, About(
        _MODEL, "A hub name or a folder to take the tokenizer and chat template from.", "MODEL",
        also=("tokenizer_path",),
    )] = None
    download_dir: Annotated[Text | None, About(
        _MODEL, "The folder that holds downloads from the hub, on every node.", "huggingface_hub's cache",
        also=("huggingface_hub_cache",),
    )] = None

    lora_modules: Annotated[NamedAdapters, About(
        _ADAPTERS, "Adapters to serve, each as NAME=PATH, with a folder or a hub name. A request gives "
        "NAME as its model.", "none", also=("lora_paths", "lora_adapters"),
    )] = ()
    enable_lora: Annotated[bool | None, About(
        _ADAPTERS, "Keep room for adapters that are added while serving.", "on with any flag of this group",
    )] = None
    max_loras: Annotated[Ranks | None, About(
        _ADAPTERS, "The most adapters at a time. Every worker keeps memory for all of them. It is raised to "
        "the number of --lora-modules.", "four more than --lora-modules", also=("max_loras_per_batch",),
    )] = None
    max_lora_rank: Annotated[Annotated[int, Field(ge=1, le=1024)] | None, About(
        _ADAPTERS, "The largest rank of an adapter.", "that of --lora-modules, and at least 16",
    )] = None

    language_model_only: Annotated[bool, About(
        _IMAGES, "Refuse images, and leave the vision encoder's memory to the KV pool.", "off",
    )] = False
    limit_mm_per_prompt: Annotated[ModalityLimits | None, About(
        _IMAGES, 'The most images in one request, as `{"image": 4}`.', f"{_MAX_IMAGES} images",
        also=("limit_mm_data_per_request",),
    )] = None
    mm_processor_kwargs: Annotated[JsonObject | None, About(
        _IMAGES, "Options of the model's image processor, such as `size` or `do_image_splitting`. They "
        "decide how many tokens an image takes.", "the model's",
    )] = None
    allowed_media_domains: Annotated[Hosts, About(
        _IMAGES, "Hosts from which an image may be downloaded, each with or without a port.",
        "only data: URLs are read",
    )] = ()

    host: Annotated[Text, About(_SERVER, "The address to listen on.", also=("hostname",))] = "127.0.0.1"
    port: Annotated[Port, About(_SERVER, "The port to listen on. 0 takes a free one.", also=("p",))] = 8000
    grpc_port: Annotated[Port | None, About(
        _SERVER, "A port for the gRPC API, on the same address.", "none",
    )] = None
    ssl_certfile: Annotated[Text | None, About(
        _SERVER, "A PEM certificate and its chain. With it, HTTP and gRPC are served over TLS alone.",
        "no TLS",
    )] = None
    ssl_keyfile: Annotated[Text | None, About(
        _SERVER, "The certificate's PEM key, without a password.", "it is in --ssl-certfile",
    )] = None
    allowed_origins: Annotated[Origins, About(
        _SERVER, "Origins whose pages may call the API from a browser (CORS), or `*` for any.", "none",
        also=("cors_allow_origin",),
    )] = ()
    root_path: Annotated[PathPrefix, About(
        _SERVER, "The path at which a proxy shows the server. Routes answer both with it and without.", "/",
        also=("fastapi_root_path",),
    )] = ""
    api_key: Annotated[Names, Field(repr=False), About(
        _SERVER, "Keys that may call anything but /health, /metrics, /docs, /openapi.json and the empty "
        "/dashboard. Also read from TWINPOOL_API_KEY, which other users of the machine cannot see. Keys do "
        "not share cached prefixes.",
        "no key is needed",
        secret=True,
    )] = ()
    admin_key: Annotated[Names, Field(repr=False), About(
        _SERVER, "Keys that may also add, drain and re-role workers, change weights and adapters, and see "
        "every request. Also read from TWINPOOL_ADMIN_KEY.",
        "nobody may", secret=True,
    )] = ()
    tenants_file: Annotated[Text | None, About(
        _SERVER, "A YAML file of named tenants, with their keys, limits and shares. It is read again when it "
        "changes.", "each --api-key is a tenant with no limits",
    )] = None
    served_model_name: Annotated[Names, About(
        _SERVER, "What requests call the model. Replies use the first name.", "MODEL",
    )] = ()
    max_concurrent_requests: Annotated[Count, About(
        _SERVER, "Requests in the cluster, running or waiting; each choice counts. One more gets 429.",
    )] = 4096
    front_ends: Annotated[Annotated[int, Field(ge=0, le=256)] | None, About(
        _SERVER, "Run this many front ends on the one port, and the controller, each in a process of its own "
        "that is replaced if it dies or freezes. 0 runs the controller alone, at --controller-address.",
        "one process does both", also=("api_server_count",),
    )] = None
    controller_address: Annotated[HostAndPort | None, About(
        _SERVER, "HOST:PORT of a controller that runs apart. Only front ends are started, and join it; "
        "or with --front-ends 0, only that controller.", "the controller is started here",
    )] = None
    cluster_key: Annotated[Key | None, Field(repr=False), About(
        _SERVER, "What front ends prove to the controller at --controller-address. Also read from "
        "TWINPOOL_CLUSTER_KEY.", "none", secret=True,
    )] = None
    log_format: Annotated[Literal["text", "json"], one_of(), About(_SERVER, "Of the log's lines.")] = "text"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"], one_of({"warn": "warning"}),
        About(_SERVER, "The least severe lines that are logged."),
    ] = "info"
    log_requests: Annotated[bool, About(
        _SERVER, "Log each request, without its text.", "on", also=("enable_log_requests",),
    )] = True
    otlp_traces_endpoint: Annotated[CollectorUrl | None, About(
        _SERVER, "An OpenTelemetry collector that gets a trace for each request: HOST:4317 for gRPC, or "
        "http://HOST:4318/v1/traces.", "no traces", also=("otlp_endpoint",),
    )] = None
    otlp_service_name: Annotated[Text | None, About(
        _SERVER, "The service's name in those traces.", "OTEL_SERVICE_NAME, or twinpool",
    )] = None

    chat_template: Annotated[Text | None, About(
        _TEXT, "A Jinja file, or the template's own text.", "the tokenizer's",
    )] = None
    model_sampling_defaults: Annotated[bool, About(
        _TEXT, "Where a request is silent, take temperature, top_k, top_p, min_p and repetition_penalty from "
        "the model's generation_config.json.", "on",
    )] = True
    tool_call_parser: Annotated[str, among(("auto", *TOOL_CALL_PARSERS)), About(
        _TEXT, f"The model's format for tool calls: {', '.join(TOOL_FORMATS)}, or vLLM's or SGLang's name "
        "for one of those. auto goes by the chat template.",
    )] = "auto"
    reasoning_parser: Annotated[str, among(("auto", "none", *REASONING_PARSERS)), About(
        _TEXT, "The model's format for reasoning, which then gets a field of its own: "
        f"{', '.join(REASONING_FORMATS)}, or vLLM's or SGLang's name for one of those. auto goes by the chat "
        "template, and none leaves it in the answer.",
    )] = "auto"

    mode: Annotated[Literal["auto", "colocated", "disaggregated"], one_of(), About(
        _CLUSTER, "Colocated workers run both phases. Disaggregated ones form a prefill pool and a "
        "decode pool. auto starts colocated on one node and in pools on several, "
        "and then follows the load.",
    )] = "auto"
    workers: Annotated[Workers | None, About(
        _CLUSTER, "Workers in all.", "1, or 2 when disaggregated; on a Ray cluster, one for each GPU, "
        "or else for each node", also=("data_parallel_size", "dp_size", "dp"),
    )] = None
    prefill_workers: Annotated[Workers | None, About(
        _CLUSTER, "Workers in the prefill pool.", "half of --workers, rounded down",
    )] = None
    decode_workers: Annotated[Workers | None, About(
        _CLUSTER, "Workers in the decode pool.", "the rest",
    )] = None
    min_workers: Annotated[Workers | None, About(
        _CLUSTER, "With --max-workers, the fewest workers.", "1",
    )] = None
    max_workers: Annotated[Workers | None, About(
        _CLUSTER, "Add and remove workers as the load changes, up to this many. A Ray cluster's autoscaler "
        "is asked for the nodes.", "the number stays as it is",
    )] = None
    launcher: Annotated[Literal["ray", "local"] | None, one_of(), About(
        _CLUSTER, "Ray actors, on the cluster in RAY_ADDRESS or an embedded one; or plain processes "
        "on this node.", "local for one worker, ray for several",
    )] = None
    device: Annotated[Literal["auto", "cpu", "cuda", "rocm", "xpu", "npu"], one_of(), About(
        _CLUSTER, "cuda is NVIDIA's GPUs, rocm AMD's, xpu Intel's and npu Ascend's NPUs. auto is the "
        "accelerator that is there, or else the CPU. Workers that outnumber the GPUs share them.",
    )] = "auto"
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], one_of(_DTYPE_NAMES), About(
        _CLUSTER, "The type of weights and KV, and on a GPU of arithmetic. A CPU computes in float32, but "
        "AMD's from Zen 4 on multiply bfloat16 as it is, and faster. auto is float32 on a CPU and 16 bits on "
        "a GPU.",
    )] = "auto"
    quantization: Annotated[_Quantization, one_of(_QUANTIZATION_NAMES), About(
        _CLUSTER, "int8, fp8 and int4 round the weights as they are loaded, which saves memory and speeds up "
        "small batches. A quantised checkpoint is served as it is; `checkpoint` insists on one.", also=("q",),
    )] = "none"
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], one_of({"fp8_e4m3": "fp8", "fp8_e4m3fn": "fp8"}), About(
        _CLUSTER, "fp8 keeps one byte for each value of KV, in the pool and in transfers. auto is --dtype.",
    )] = "auto"
    load_format: Annotated[Literal["safetensors", "dummy"], one_of(_LOAD_FORMAT_NAMES), About(
        _CLUSTER, "dummy makes random weights, for measuring speed. MODEL may then also be a built-in shape: "
        "llama-3.1-8b, llama-3.1-70b or qwen3-0.6b.",
    )] = "safetensors"
    cpu_threads: Annotated[Workers | None, About(
        _CLUSTER, "Threads for each worker's kernels.", "the node's cores, divided among its workers",
    )] = None

    tensor_parallel_size: Annotated[Ranks, About(
        _RANKS, "Ranks that share each layer of a worker. They are on one node, unless either of the next "
        "two is on.",
        also=("tp", "tp_size", "num_shard"),
    )] = 1
    enable_expert_parallel: Annotated[bool, About(
        _RANKS, "Each of those ranks holds some of the experts whole, and not a slice of each.", "off",
        also=("enable_ep_moe",),
    )] = False
    enable_dp_attention: Annotated[bool, About(
        _RANKS, "Each of those ranks has sequences and KV of its own, and only the experts are divided. "
        "Limits on a step, on sequences and on the KV pool are then for each rank.", "off",
    )] = False
    pipeline_parallel_size: Annotated[Ranks, About(
        _RANKS, "Stages that a worker's layers are divided into. They may be on several nodes.",
        also=("pp", "pp_size"),
    )] = 1
    prefill_tensor_parallel_size: Annotated[Ranks | None, About(
        _RANKS, "The same for the prefill pool.", "--tensor-parallel-size",
    )] = None
    prefill_pipeline_parallel_size: Annotated[Ranks | None, About(
        _RANKS, "The same for the prefill pool.", "--pipeline-parallel-size",
    )] = None
    decode_tensor_parallel_size: Annotated[Ranks | None, About(
        _RANKS, "The same for the decode pool.", "--tensor-parallel-size",
    )] = None
    decode_pipeline_parallel_size: Annotated[Ranks | None, About(
        _RANKS, "The same for the decode pool.", "--pipeline-parallel-size",
    )] = None
    prefill_enable_expert_parallel: Annotated[bool | None, About(
        _RANKS, "The same for the prefill pool.", "--enable-expert-parallel",
    )] = None
    prefill_enable_dp_attention: Annotated[bool | None, About(
        _RANKS, "The same for the prefill pool.", "--enable-dp-attention",
    )] = None
    decode_enable_expert_parallel: Annotated[bool | None, About(
        _RANKS, "The same for the decode pool.", "--enable-expert-parallel",
    )] = None
    decode_enable_dp_attention: Annotated[bool | None, About(
        _RANKS, "The same for the decode pool.", "--enable-dp-attention",
    )] = None

    worker_timeout_s: Annotated[float, Field(ge=2, le=1e6), About(
        _FAULTS, "A worker that sends no heartbeat for this long is replaced. A step or a piece of KV may be "
        "late by three times as much.",
    )] = 10
    outage_timeout_s: Annotated[float, Field(ge=0, le=1e8), About(
        _FAULTS, "How long a request waits while there is no worker at all.",
    )] = 300
    shutdown_grace_s: Annotated[float | None, Field(ge=0, le=1e8), About(
        _FAULTS, "How long requests may go on after SIGTERM to the front end, or to the last worker.",
        "25; 1.5 in a Ray job, which is killed after 3",
    )] = None
    request_timeout_s: Annotated[Positive | None, About(
        _FAULTS, "A request that has not finished this long after it arrived fails with 504.", "no limit",
    )] = None
    client_timeout_s: Annotated[float, Field(gt=0, le=1e6), About(
        _FAULTS, "How long a client may take to send its body, or leave its stream unread.",
    )] = 300
    handoff_timeout_s: Annotated[Positive | None, About(
        _FAULTS, "How long a prefill worker holds a prompt's KV for a decode worker that has no room. "
        "After that the decode worker recomputes it.", "60",
    )] = None

    ttft_slo_ms: Annotated[Positive | None, About(
        _STEP, "The SLO for time to first token (TTFT). Placement and early refusal go by it.",
        "2000 on a GPU and 10000 on a CPU",
    )] = None
    early_refusal: Annotated[bool | None, About(
        _STEP, "Answer 429 to a request that the queue would make miss --ttft-slo-ms.",
        "on in --mode auto if --ttft-slo-ms is given",
    )] = None
    itl_slo_ms: Annotated[Positive | None, About(
        _STEP, "The SLO for inter-token latency (ITL). Each step is sized to stay under it.",
        "50 on a GPU and 250 on a CPU, or three decode steps if that is longer",
    )] = None
    max_num_batched_tokens: Annotated[Count | None, WITH_MULTIPLES, About(
        _STEP, "Tokens in a step, decodes and prompt chunks together. Decodes are served first.",
        "--max-batch-prefill-tokens + --max-num-seqs",
    )] = None
    max_batch_prefill_tokens: Annotated[int | None, Field(ge=-1, lt=2**31), WITH_MULTIPLES, About(
        _STEP, "Prompt tokens in a step. It bounds activation memory and never rejects a request. "
        "-1 turns chunking off.", "--max-num-batched-tokens if given; else half a second of work on a "
        "CPU, and 2048, 4096 or 8192 by GPU memory (2048 when colocated)", ("chunked_prefill_size",),
    )] = None
    dynamic_chunking_smooth_factor: Annotated[float | None, Field(ge=0, le=1), About(
        _STEP, "How far chunks deep in a prompt shrink towards the time of the first: 0 not at all, "
        "1 fully.", "0.75",
    )] = None
    speculative_tokens: Annotated[int | None, Field(ge=0, le=64), About(
        _STEP, "The most draft tokens for a stream in a step. They come from n-gram lookup in its prompt and "
        "output, and from any draft model. The output stays the same. Try 8.", "0, or 8 with a draft model",
        ("speculate", "num_speculative_tokens"),
    )] = None
    speculative_model: Annotated[Text | None, About(
        _STEP, "A hub name or a folder: a far smaller model with the same tokenizer, which drafts tokens "
        "while that pays.", "none", also=("speculative_draft_model_path",),
    )] = None
    cuda_graph_max_bs: Annotated[int | None, Field(ge=0, le=65536), About(
        _STEP, "The largest decode batch that gets a CUDA graph. Graphs take memory from the KV pool.",
        "--max-num-seqs, up to 256", also=("max_cudagraph_capture_size",),
    )] = None
    enforce_eager: Annotated[bool | None, About(
        _STEP, "Use no CUDA graphs.", "off", also=("disable_cuda_graph",),
    )] = None

    long_prefill_token_threshold: Annotated[int | None, Field(ge=0, lt=2**31), About(
        _LONG, "A prompt with more uncached tokens than this is long, and short ones may pass it.",
        "4% of --max-model-len",
    )] = None
    max_num_partial_prefills: Annotated[Count | None, About(
        _LONG, "Prompts that may be part-way through prefill at once.", "--max-long-partial-prefills + 1",
    )] = None
    max_long_partial_prefills: Annotated[Count | None, About(
        _LONG, "How many of those may be long. They divide their part of each step evenly.", "1",
    )] = None

    max_model_len: Annotated[int | None, Field(ge=2, lt=2**31), WITH_MULTIPLES, UNSET_IF_AUTO, About(
        _MEMORY, "Prompt plus output, for one request.", "the model's context, or the KV pool if smaller",
        ("max_total_tokens", "context_length"),
    )] = None
    max_input_tokens: Annotated[Count | None, WITH_MULTIPLES, About(
        _MEMORY, "The longest prompt.", "--max-model-len - 1", ("max_input_length",),
    )] = None
    max_num_seqs: Annotated[int | None, Field(ge=1, le=65536), About(
        _MEMORY, "Sequences on one worker at once.", "256 on a GPU, 64 on a CPU",
        also=("max_running_requests", "max_batch_size"),
    )] = None
    max_batch_total_tokens: Annotated[Count | None, WITH_MULTIPLES, About(
        _MEMORY, "Tokens in one worker's KV pool, rounded up to blocks of 16.",
        "the memory that is left; on a CPU, at most an eighth of memory unless a fraction is given",
    )] = None
    gpu_memory_utilization: Annotated[Fraction | None, About(
        _MEMORY, "The fraction of device memory for everything. On a CPU, of the node's or container's.",
        "0.9", also=("cuda_memory_fraction",),
    )] = None
    mem_fraction_static: Annotated[Fraction | None, About(
        _MEMORY, "The fraction of device memory for weights and KV pool alone.", "no separate limit",
    )] = None
    kv_admission: Annotated[Literal["optimistic", "reserve"] | None, one_of(), About(
        _MEMORY, "optimistic admits on the prompt, and preempts if the pool runs out. reserve admits "
        "only if prompt plus max_tokens fits, and never preempts.", "optimistic",
    )] = None
    enable_prefix_caching: Annotated[bool | None, About(
        _MEMORY, "Reuse the KV of prompts that begin alike.", "on",
    )] = None

    kv_offload_gib: Annotated[float | None, Field(ge=0, le=1e6), About(
        _TIERS, "Host memory for each worker's copies of cached KV, which its peers may also pull. 0 turns "
        "every tier off.", "on a GPU, half of the node's or container's memory, divided among its workers; "
        "on a CPU, only what --kv-disk-path needs", also=("kv_offloading_size",),
    )] = None
    kv_disk_path: Annotated[Text | None, About(
        _TIERS, "A folder on every node for cached KV, which then outlives a restart.", "none",
    )] = None
    kv_disk_gib: Annotated[Positive | None, About(
        _TIERS, "The most that each worker keeps there.", str(DEFAULT_DISK_GIB),
    )] = None
    # fmt: on

    @field_validator("max_batch_prefill_tokens")
    @classmethod
    def _not_zero(cls, value: int | None) -> int | None:
        if value == 0:
            raise ValueError("it should be positive, or -1 to turn chunking off")
        return value

    @model_validator(mode="after")
    def _agree(self) -> Self:
        self._require_order(
            "max_num_seqs", "max_num_batched_tokens", "each running sequence takes a token of every step"
        )
        self._require_order(
            "max_long_partial_prefills", "max_num_partial_prefills", "the long ones count among all"
        )
        self._require_order(
            "max_input_tokens", "max_model_len", "a prompt needs room for one more token", spare=1
        )
        for pool in ("prefill_workers", "decode_workers"):
            self._require_order(pool, "workers", "the other pool needs a worker too", spare=1)
            if self.mode == "colocated" and getattr(self, pool):
                raise ValueError(f"--mode colocated has no pools: give --workers, not {flag(pool)}")
        if (
            self.workers
            and self.prefill_workers
            and self.decode_workers
            and self.workers != self.prefill_workers + self.decode_workers
        ):
            raise ValueError(
                f"--workers {self.workers} is not --prefill-workers {self.prefill_workers} + "
                f"--decode-workers {self.decode_workers}"
            )
        if self.mode == "disaggregated" and self.workers == 1:
            raise ValueError("--mode disaggregated needs a worker in each pool, but --workers is 1")
        self._check_elastic()
        self._check_shapes()
        self._check_adapters()
        self._check_tiers()
        self._check_draft_model()
        if self.grpc_port and self.grpc_port == self.port:
            raise ValueError(f"--port and --grpc-port are both {self.port}")
        if self.front_ends == 0 and not self.controller_address:
            raise ValueError(
                "--front-ends 0 needs --controller-address, at which front ends find the controller"
            )
        if self.controller_address and not self.cluster_key:
            raise ValueError("--controller-address needs --cluster-key, or TWINPOOL_CLUSTER_KEY")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        return self

    def _check_elastic(self) -> None:
        if self.min_workers and not self.max_workers:
            raise ValueError("--min-workers needs --max-workers")
        if self.max_workers and self.mode == "disaggregated":
            raise ValueError(
                "--mode disaggregated has pools of a fixed size; --max-workers needs auto or colocated"
            )
        if self.max_workers and (self.prefill_workers or self.decode_workers):
            raise ValueError("with --max-workers the router sizes the pools; give --workers for the start")
        for smaller, larger in (
            ("min_workers", "max_workers"),
            ("min_workers", "workers"),
            ("workers", "max_workers"),
        ):
            self._require_order(smaller, larger, "the number of workers stays within the two bounds")

    def _check_shapes(self) -> None:
        topology = self.part(TopologyConfig)
        for given, cannot in (
            (self.mode == "colocated", "--mode colocated"),
            (self.workers == 1, "--workers 1"),
            (self.max_workers, "--max-workers"),
        ):
            if given and topology.shapes_differ:
                shapes = f"{topology.parallel('prefill')} and {topology.parallel('decode')}"
                raise ValueError(f"{cannot} needs one shape of worker, but the pools' are {shapes}")

    def _check_tiers(self) -> None:
        topology = self.part(TopologyConfig)
        if (
            topology.parallel("prefill").data
            and topology.parallel("decode").data
            and (self.kv_disk_path or self.kv_offload_gib)
        ):
            raise ValueError("--kv-offload-gib and --kv-disk-path cannot go with --enable-dp-attention")
        if self.kv_disk_gib and not self.kv_disk_path:
            raise ValueError("--kv-disk-gib needs --kv-disk-path")
        if self.kv_disk_path and self.kv_offload_gib == 0:
            raise ValueError(
                "--kv-disk-path is read and written through host memory, but --kv-offload-gib is 0"
            )
        if self.enable_prefix_caching is False and (self.kv_disk_path or self.kv_offload_gib):
            raise ValueError("--kv-offload-gib and --kv-disk-path cannot go with --no-enable-prefix-caching")

    def _check_draft_model(self) -> None:
        decode = self.part(TopologyConfig).parallel("decode")
        for given, cannot in (
            (self.speculative_tokens == 0, "--speculative-tokens 0"),
            (decode.pipeline > 1, "--pipeline-parallel-size in the workers that decode"),
            (decode.data, "--enable-dp-attention in the workers that decode"),
        ):
            if given and self.speculative_model:
                raise ValueError(f"--speculative-model cannot go with {cannot}")

    def _check_adapters(self) -> None:
        if len(self.adapters) < len(self.lora_modules):
            raise ValueError("--lora-modules gives one name twice")
        if self.lora_modules and self.enable_lora is False:
            raise ValueError("--lora-modules cannot go with --no-enable-lora")

    @property
    def adapters(self) -> dict[str, str]:
        """The source of each, by its name."""
        return dict(each.split("=", 1) for each in self.lora_modules)

    @property
    def serves_adapters(self) -> bool:
        by_default = bool(self.lora_modules or self.max_loras or self.max_lora_rank)
        return by_default if self.enable_lora is None else self.enable_lora

    @property
    def max_images(self) -> int:
        return 0 if self.language_model_only else (self.limit_mm_per_prompt or {}).get("image", _MAX_IMAGES)

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def refuses_early(self) -> bool:
        by_default = self.mode == "auto" and self.ttft_slo_ms is not None
        return by_default if self.early_refusal is None else self.early_refusal

    def _require_order(self, smaller: str, larger: str, why: str, spare: int = 0) -> None:
        low, high = getattr(self, smaller), getattr(self, larger)
        if low and high and low + spare > high:
            raise ValueError(f"{flag(smaller)} {low} is too large for {flag(larger)} {high}: {why}")

    @property
    def has_keeper(self) -> bool:
        """Whether `serve` is more than one process, besides the workers."""
        return self.front_ends not in (None, 1 if self.controller_address else None)

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.tenants_file)

    def part(self, cls: type[_Part]) -> _Part:
        """The settings that a component uses, as its own small dataclass."""
        declared: Any = cls
        return cls(**{each.name: getattr(self, each.name) for each in fields(declared)})


ABOUT = {
    name: next(each for each in field.metadata if isinstance(each, About))
    for name, field in Settings.model_fields.items()
}

LISTS = {name for name, field in Settings.model_fields.items() if field.default == ()}
SWITCHES = {name for name, field in Settings.model_fields.items() if field.annotation in (bool, bool | None)}


def flag(name: str) -> str:
    return ("--" if len(name) > 1 else "-") + name.replace("_", "-")
