"""The flags of `vllm serve` that are not kvmesh's own, in one table.

Each is translated to a setting, accepted where it asks for what kvmesh does anyway, or refused.
None is ignored. The table also serves the keys of a file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from kvmesh.cluster.config.speculative import ADAPTS, MATCHES, SAME_RANKS
from kvmesh.cluster.config.values import json_object

Takes = Literal["nothing", "one", "many"]


@dataclass(frozen=True)
class VllmFlag:
    takes: Takes
    fact: str  # what kvmesh does: the reason for a note and for a refusal alike
    # The settings that a value means; none if it changes nothing, and None if it cannot be had.
    means: Callable[[Any], dict[str, Any] | None]


def translate(name: str, value: Any) -> dict[str, Any]:
    """Raises ValueError if kvmesh cannot do as asked. The message leaves the value out."""
    flag = VLLM_FLAGS[name]
    if flag.takes == "nothing":
        value = _read(bool, value, "true or false")
    if (meant := flag.means(value)) is None:
        how = "cannot be turned off" if value is False else "is not supported"
        raise ValueError(f"{how}: {flag.fact}")
    return meant


def _read(kind: type, value: Any, wanted: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise ValueError(f"should be {wanted}, not {value!r}") from None


def _is(setting: str, convert: Callable[[Any], Any] = lambda value: value) -> VllmFlag:
    return VllmFlag("one", f"it is {setting}", lambda value: {setting: convert(value)})


def _when(fact: str, fine: Callable[[Any], bool], takes: Takes = "one") -> VllmFlag:
    return VllmFlag(takes, fact, lambda value: {} if fine(value) else None)


def _any(fact: str, takes: Takes = "one") -> VllmFlag:
    return _when(fact, lambda value: True, takes)


def _only(fact: str, *values: str, takes: Takes = "one") -> VllmFlag:
    """With no `values`, it is always refused. vLLM reads None as unset."""
    return _when(fact, lambda value: str(value).lower() in (*values, "none"), takes)


def _on(fact: str) -> VllmFlag:
    return _when(fact, lambda value: value, "nothing")


def _off(fact: str) -> VllmFlag:
    return _when(fact, lambda value: not value, "nothing")


def _each(flag: VllmFlag, names: str) -> dict[str, VllmFlag]:
    return dict.fromkeys(names.split(), flag)


def _log_level(level: Any) -> Any:
    return {"trace": "debug", "critical": "error"}.get(str(level).lower(), level)


def _load_format(value: Any) -> dict[str, Any] | None:
    name = str(value).strip().lower()
    if name in ("auto", "dummy"):
        return {"load_format": name}
    return {} if name in ("hf", "safetensors", "fastsafetensors") else None


def _structured_outputs(value: Any) -> dict[str, Any] | None:
    options = {key: each for key, each in json_object(value).items() if key != "backend"}
    return options if options.keys() <= {"reasoning_parser"} else None


def _speculative(key: str) -> VllmFlag:
    return VllmFlag(
        "one",
        f"it leaves the {key} of --speculative-config unset",
        lambda value: {} if str(value).lower() == "none" else {"speculative_config": {key: value}},
    )


def _everything(value: Any) -> bool:
    return "".join(str(value).split()).strip("[]\"'") == "*"


_TLS = "kvmesh speaks plain HTTP; put a proxy with TLS in front of it"
_TEXT = "only text is served"
_TASKS = "a decoder generates, embeds and reranks, as each request asks"
_NO_CODE = "a checkpoint's code is never run"
_LOGS = "each request gets a line in the log, without its text; --log-level warning drops it"
_KERNELS = "kvmesh chooses its own kernels; see --kernels and --enforce-eager"
_SPLIT = "a group is split only by tensor, pipeline and expert parallelism"
_NODES = "Ray places the ranks; join a cluster of several nodes with --address"
_GRAMMARS = "llguidance enforces every grammar"
_PLUGINS = "plugins are not loaded"
_POOL = "the pool is sized by --kv-cache-tokens or --gpu-memory-utilization"
_OWN_WAY = "it tunes a part of vLLM that kvmesh does not have"
_CACHE = "prefixes are always cached"

VLLM_FLAGS: dict[str, VllmFlag] = {
    # Other names for kvmesh's settings.
    "data_parallel_size": _is("replicas"),
    "api_server_count": _is("gateways"),
    "shutdown_timeout": _is("drain_timeout"),
    "uvicorn_log_level": _is("log_level", _log_level),
    "kv_offloading_size": _is("host_cache", lambda gib: f"{gib}GiB"),
    "rope_scaling": _is("hf_overrides", lambda value: {"rope_scaling": json_object(value)}),
    "rope_theta": _is(
        "hf_overrides", lambda value: {"rope_theta": _read(float, value, "a number")}
    ),
    "load_format": VllmFlag(
        "one", "weights are read from safetensors files, or made up with dummy", _load_format
    ),
    # The model.
    "trust_remote_code": _any(_NO_CODE, "nothing"),
    "code_revision": _any(_NO_CODE),
    "tokenizer_mode": _only("the Hugging Face tokenizer is used", "auto", "hf", "slow"),
    "tokenizer_revision": _only("download that revision, and give its folder with --tokenizer"),
    "skip_tokenizer_init": _off("a checkpoint's tokenizer is always loaded"),
    "config_format": _only("the model is read from config.json", "auto", "hf"),
    "hf_config_path": _only("the model's own config.json is read; see --hf-overrides"),
    "hf_token": _only("export HF_TOKEN, since any user can read a command line", takes="many"),
    "model_impl": _only("kvmesh has its own implementation of each family", "auto", "vllm"),
    "disable_sliding_window": _off("a model's sliding window is always applied"),
    **_each(_only(_TASKS, "auto", "generate", "embed", "pooling", "score"), "task runner convert"),
    "quantization_config": _only("the checkpoint's own is read; see --quantization"),
    "max_cpu_loras": _any("each node keeps the adapters' files, and reads them on demand"),
    "lora_dtype": _only("adapters are held as wide as the weights", "auto"),
    "fully_sharded_loras": _any("ranks split an adapter as they split its layers", "nothing"),
    "language_model_only": _any(_TEXT, "nothing"),
    "limit_mm_per_prompt": _when(_TEXT, lambda value: not any(json_object(value).values())),
    **_each(_only(_TEXT), "mm_processor_kwargs allowed_local_media_path"),
    **_each(_any(_TEXT), "mm_encoder_tp_mode mm_processor_cache_gb mm_processor_cache_type"),
    "enable_prompt_embeds": _off(_TEXT),
    # Speculation, from before vLLM had --speculative-config.
    "speculative_model": _speculative("model"),
    "num_speculative_tokens": _speculative("num_speculative_tokens"),
    **_each(_any(MATCHES), "ngram_prompt_lookup_max ngram_prompt_lookup_min"),
    "speculative_disable_by_batch_size": _any(ADAPTS),
    **_each(_any(SAME_RANKS), "speculative_draft_tensor_parallel_size speculative_max_model_len"),
    # Replies.
    "enable_auto_tool_choice": _any("a model may always choose to call a tool", "nothing"),
    "enable_reasoning": _any("thinking is always told apart from the answer", "nothing"),
    **_each(_only(_PLUGINS), "tool_parser_plugin reasoning_parser_plugin middleware"),
    "logits_processors": _only(_PLUGINS, takes="many"),
    "tool_server": _only("tools are run by the client"),
    "chat_template_content_format": _only("templates get content as text", "auto", "string"),
    "response_role": _only("replies have the role assistant", "assistant"),
    "enable_prompt_tokens_details": _any("usage always has cached_tokens", "nothing"),
    "enable_force_include_usage": _off("a stream has usage if its request asks for it"),
    "return_tokens_as_token_ids": _off("a request must ask for that itself"),
    "guided_decoding_backend": _any(_GRAMMARS),
    "structured_outputs_config": VllmFlag(
        "one", f"{_GRAMMARS}, with the options of each request", _structured_outputs
    ),
    "exclude_tools_when_tool_choice_none": _off("tools stay in the prompt, which stays cached"),
    "trust_request_chat_template": _off("a request cannot bring its own template"),
    # Shape and scheduling.
    **_each(
        _only(_SPLIT, "1"),
        "decode_context_parallel_size prefill_context_parallel_size",
    ),
    **_each(_off(_SPLIT), "enable_eplb"),
    **_each(
        _only(_NODES, "ray", "mp", "uni"), "distributed_executor_backend data_parallel_backend"
    ),
    "nnodes": _only(_NODES, "1"),
    "node_rank": _only(_NODES, "0"),
    "headless": _off(_NODES),
    **_each(_only(_NODES), "data_parallel_size_local data_parallel_address data_parallel_rank"),
    "enable_chunked_prefill": _on("prefill is always chunked; see --max-num-batched-tokens"),
    "scheduling_policy": _only("--routing-policy decides the order", "fcfs", "priority"),
    **_each(
        _any(_OWN_WAY, "nothing"),
        "async_scheduling use_v2_block_manager disable_hybrid_kv_cache_manager "
        "disable_frontend_multiprocessing disable_async_output_proc use_tqdm_on_load",
    ),
    **_each(
        _any(_OWN_WAY),
        "num_scheduler_steps long_prefill_token_threshold max_num_partial_prefills "
        "max_long_partial_prefills stream_interval mamba_cache_mode tokenizer_pool_size "
        "max_parallel_loading_workers safetensors_load_strategy",
    ),
    "enable_sleep_mode": _any("/sleep always works", "nothing"),
    **_each(
        _any(_KERNELS),
        "compilation_config optimization_level attention_backend max_seq_len_to_capture "
        "max_cudagraph_capture_size moe_backend",
    ),
    "cudagraph_capture_sizes": _any(_KERNELS, "many"),
    **_each(_any(_KERNELS, "nothing"), "disable_custom_all_reduce disable_cascade_attn"),
    # The cache.
    "enable_prefix_caching": _on(f"{_CACHE}; a request's cache_salt keeps its own apart"),
    "prefix_caching_hash_algo": _any(f"{_CACHE}, under a cryptographic hash"),
    "calculate_kv_scales": _any("8-bit keys are scaled by token, or as the model says", "nothing"),
    "swap_space": _any("blocks that leave the device go to host memory, as --host-cache says"),
    "cpu_offload_gb": _only("weights stay on the device", "0", "0.0"),
    **_each(_only(_POOL), "kv_cache_memory_bytes num_gpu_blocks_override"),
    **_each(
        _only("groups share their blocks by themselves; see --host-cache and --disk-cache"),
        "kv_transfer_config kv_events_config",
    ),
    # HTTP and logs.
    **_each(_only(_TLS), "ssl_keyfile ssl_certfile ssl_ca_certs ssl_ciphers"),
    "ssl_cert_reqs": _only(_TLS, "0"),
    "enable_ssl_refresh": _off(_TLS),
    "uds": _only("the server listens on --host and --port"),
    "root_path": _only("routes start at /; let the proxy strip its prefix", "", "/"),
    "allow_credentials": _off("a page sends its key in a header, and no cookies"),
    **_each(
        _when("the --allowed-origins may use every method and header", _everything),
        "allowed_methods allowed_headers",
    ),
    "enable_request_id_headers": _any("every response has x-request-id", "nothing"),
    **_each(
        _any(_LOGS, "nothing"),
        "disable_log_requests enable_log_requests disable_uvicorn_access_log",
    ),
    **_each(_any(_LOGS), "max_log_len disable_access_log_for_endpoints"),
    "log_config_file": _only("see --log-level and --log-format"),
    "disable_fastapi_docs": _any("there is no /docs, and /openapi.json needs the key", "nothing"),
    "enable_log_outputs": _off("replies are never logged"),
    "disable_log_stats": _any("statistics go to /metrics, and not to the log", "nothing"),
    "otlp_traces_endpoint": _only("traces are not exported; see /metrics"),
}

SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rank": "-dpn",
    "data_parallel_backend": "-dpb",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
    "enable_expert_parallel": "-ep",
    "api_server_count": "-asc",
    "quantization": "-q",
    "speculative_config": "-sc",
    "compilation_config": "-cc",
    "optimization_level": "-O",
    "nnodes": "-n",
    "node_rank": "-r",
}
