"""The settings of a group: its shape, its weights' types, its cache and its adapters."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from kvmesh.cluster.config.adapters import LoraModules
from kvmesh.cluster.config.model import ModelSettings
from kvmesh.cluster.config.speculative import SpeculativeConfig
from kvmesh.cluster.config.values import Size, Tokens, json_object, usual_spelling

BLOCK_SIZES = (16, 32, 64, 128, 256)


class GroupSettings(ModelSettings):
    """All that a group's replica and ranks are told."""

    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of the weights; bf16, fp16 and fp32 work too."""
    quantization: Literal["auto", "int8", "int4", "fp8"] = "auto"
    """Quantise a 16-bit checkpoint as it loads; auto keeps weights as they are stored."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where ranks run; auto is cuda if any node of the cluster has a GPU."""
    kernels: Literal["auto", "torch"] = "auto"
    """The tuned kernels for the device, or the plain torch reference."""
    max_model_len: Tokens | None = Field(default=None, ge=2)
    """The most tokens of prompt plus output. Unset: the model's limit, or what the pool holds."""
    load_format: Literal["auto", "dummy"] = "auto"
    """With dummy the weights are random and none are downloaded, for benchmarks."""
    enforce_eager: bool = False
    """Run every step afresh, with no CUDA graphs and no replay of recorded CPU steps."""

    tensor_parallel_size: int = Field(default=1, ge=1)
    """Ranks that share each layer. A group has this many for each stage."""
    pipeline_parallel_size: int = Field(default=1, ge=1)
    """Stages in each group, each of which holds a run of the layers."""
    enable_expert_parallel: bool = False
    """Give each of a stage's ranks whole experts, in place of a slice of every expert."""
    max_num_seqs: int = Field(default=256, ge=1)
    """The most sequences that a group runs at once."""
    max_num_batched_tokens: Tokens | None = Field(default=None, ge=1)
    """The token budget of one step. Unset: chosen for the device."""
    gpus_per_rank: float = Field(default=1.0, ge=0.01, le=1)
    """The share of a GPU that each rank takes."""
    cpus_per_rank: int | None = Field(default=None, ge=1)
    """Cores reserved for each rank. Unset: the ranks on a node divide its cores."""
    drain_timeout: float = Field(default=30.0, ge=0)
    """Seconds that a retiring group has to finish its streams and hand over its cache."""
    health_timeout: float = Field(default=30.0, gt=0)
    """Seconds that a rank may be unresponsive, or a step stuck, before its group is replaced."""

    speculative_config: SpeculativeConfig | None = None
    """Speculative decoding, as JSON: method, model, num_speculative_tokens (0 is off)."""

    enable_lora: bool = False
    """Serve LoRA adapters beside the model. --lora-modules turns this on too."""
    lora_modules: LoraModules = ()
    """Adapters to serve, each as NAME=PATH, with a PEFT folder or a name on the hub."""
    max_loras: int = Field(default=8, ge=1, le=256)
    """The adapters that a group holds at once, and so can mix in a batch."""
    max_lora_rank: int = Field(default=16, ge=1, le=512)
    """The largest rank of any adapter."""

    block_size: int = 64
    """Tokens in a KV block: 16, 32, 64, 128 or 256."""
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = "auto"
    """The type of keys and values in every tier; auto is that of the weights."""
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    """The part of a rank's GPU memory that weights, activations and KV may fill."""
    kv_cache_tokens: Tokens | None = Field(default=None, ge=16)
    """Tokens in a group's device pool. Unset: derived from free memory."""
    host_cache: Size | None = Field(default=None, ge=0)
    """Host memory for each group's evicted blocks, such as 8GB; 0 turns it off."""
    disk_cache: str | None = None
    """A folder for blocks that outlive groups and restarts. Unset: none."""
    disk_cache_size: Size = Field(default=20 * 2**30, ge=0)
    """The most that the disk cache folder may hold."""
    kv_transport: Literal["auto", "tcp", "nixl"] = "auto"
    """What carries blocks between groups; auto is tcp, and nixl needs kvmesh[nixl]."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe log lines to write; debug adds tracebacks and Ray's own lines."""
    log_format: Literal["text", "json"] = "text"
    """Plain lines, or one JSON object a line."""

    @property
    def group_size(self) -> int:
        """The ranks of a group."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def adapter_slots(self) -> int:
        """0 if no adapters are served."""
        return self.max_loras if self.enable_lora or self.lora_modules else 0

    _spelt = field_validator(
        "dtype",
        "kv_cache_dtype",
        "device",
        "kernels",
        "load_format",
        "kv_transport",
        "log_level",
        "log_format",
        mode="before",
    )(usual_spelling)

    @field_validator("quantization", mode="before")
    @classmethod
    def _made_on_load(cls, value: Any) -> str:
        name = usual_spelling(str(value))
        if name not in ("auto", "none", "int8", "int4", "fp8"):
            raise ValueError(
                f"must be int8, int4 or fp8, not {value!r}; "
                "a checkpoint that is already quantised needs no such setting"
            )
        return "auto" if name == "none" else name

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _object_or_its_text(cls, value: Any) -> Any:
        parsed = value is None or isinstance(value, Mapping | SpeculativeConfig)
        return value if parsed else json_object(value)

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _as_much_as_fits(cls, value: Any) -> Any:
        return None if str(value).strip().lower() in ("-1", "auto") else value

    @field_validator("block_size")
    @classmethod
    def _known_block_size(cls, value: int) -> int:
        if value not in BLOCK_SIZES:
            raise ValueError(f"must be one of {', '.join(map(str, BLOCK_SIZES))}, not {value}")
        return value

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        for module in self.lora_modules:
            if module.name in self.model_names:
                raise ValueError(f"the adapter {module.name!r} has the name of the model itself")
        return self

    @model_validator(mode="after")
    def _holds_a_block(self) -> Self:
        if self.kv_cache_tokens is not None and self.kv_cache_tokens < self.block_size:
            raise ValueError(
                f"kv_cache_tokens {self.kv_cache_tokens} is less than block_size {self.block_size}"
            )
        return self
