"""The one configuration model, filled by flags, the config file and `kvmesh.build_app` alike.

It has three levels, each of which holds the one before: the model's settings, a group's, and all.
A field's description is also its `--help` text.
"""

import json
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kvmesh.cluster.config.addresses import is_loopback, parse_origin
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.sizes import parse_count, parse_size
from kvmesh.cluster.config.speculative import SpeculativeConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZES = (16, 32, 64, 128, 256)

# Serve needs some upper bound, even where the user gave none.
_MOST_GROUPS = 1024
_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp8-e4m3": "fp8",
}

RoutingPolicyName = Literal[
    "kvmesh",
    "round-robin",
    "least-loaded",
    "prefix-threshold",
    "overlap-cost",
    "lmetric",
]
Size = Annotated[int, BeforeValidator(lambda v: parse_size(v) if isinstance(v, str) else v)]
Tokens = Annotated[int, BeforeValidator(lambda v: parse_count(v) if isinstance(v, str) else v)]


def json_object(value: Any) -> dict[str, Any]:
    """A mapping, or the JSON text of one."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
        found = json.loads(json.dumps(parsed, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f'should be a JSON object, like {{"name": 1}}, not {value!r}')
    return found


JsonObject = Annotated[dict[str, Any], BeforeValidator(json_object)]


def _usual_spelling(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = value.strip().lower().removeprefix("torch.").replace("_", "-")
    return _DTYPE_ALIASES.get(name, name)


class ModelSettings(BaseModel):
    """Where the model's files are, and how its text is read. Gateways and groups both need it."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    """A name on the Hugging Face hub, or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    download_dir: str | None = None
    """Where each node keeps downloaded models. Unset: the Hugging Face cache."""
    served_model_name: str | tuple[str, ...] | None = None
    """The names that clients may use; replies give the first. Unset: the model as given."""
    tokenizer: str | None = Field(default=None, min_length=1)
    """A hub name or a folder to take the tokenizer from. Unset: the model's own."""
    hf_overrides: JsonObject = {}
    """Values that replace those in the model's config.json."""

    chat_template: str | None = None
    """A Jinja file, or the template itself, to use in place of the model's."""
    default_chat_template_kwargs: JsonObject = {}
    """Variables for the chat template. A request's chat_template_kwargs win over them."""
    tool_call_parser: str | None = Field(default=None, min_length=1)
    """The format of the model's tool calls. Unset: recognised from the chat template."""
    reasoning_parser: str | None = Field(default=None, min_length=1)
    """The format of the model's thinking. Unset: recognised from the chat template."""
    generation_config: str = Field(default="auto", min_length=1)
    """Where sampling defaults come from: auto (the model), vllm (neutral ones), or a folder."""
    override_generation_config: JsonObject = {}
    """Sampling defaults that win over those of --generation-config."""

    def __hash__(self) -> int:
        return hash(tuple(value for _, value in self if not isinstance(value, dict)))

    @property
    def model_name(self) -> str:
        """The name that replies give."""
        return self.model_names[0]

    @property
    def model_names(self) -> tuple[str, ...]:
        """Every name that clients may use."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))

    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        # YAML reads `on` and `no` as booleans, which would otherwise pass for 1 and 0.
        if (
            isinstance(value, bool)
            and cls.model_fields[info.field_name or ""].annotation is not bool
        ):
            raise ValueError("is not a yes-or-no setting")
        return value

    @field_validator("model", "served_model_name")
    @classmethod
    def _showable_name(cls, value: Any) -> Any:
        if any(unicodedata.category(each) == "Cc" for each in "".join(value or "")):
            raise ValueError(f"must not hold control characters, as {value!r} does")
        return value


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
    )(_usual_spelling)

    @field_validator("quantization", mode="before")
    @classmethod
    def _made_on_load(cls, value: Any) -> str:
        name = _usual_spelling(str(value))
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
    def _holds_a_block(self) -> Self:
        if self.kv_cache_tokens is not None and self.kv_cache_tokens < self.block_size:
            raise ValueError(
                f"kv_cache_tokens {self.kv_cache_tokens} is less than block_size {self.block_size}"
            )
        return self


class ServeConfig(GroupSettings):
    """Everything that `kvmesh serve` can be told."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on; 0.0.0.0 is every interface."""
    port: int = Field(default=8000, ge=1, le=65535)
    """The HTTP port."""
    address: str | None = Field(default=None, min_length=1)
    """An existing Ray cluster to join, as HOST:PORT or auto. Unset: a private local one."""

    seed: int | None = None
    """Makes the seeds of requests that bring none repeat from run to run. Unset: random."""
    response_store_size: Size = Field(default=256 * 2**20, ge=0)
    """The most memory that stored responses may take; 0 turns storing off."""
    response_store_age: float = Field(default=86400.0, gt=0)
    """Seconds for which a stored response is kept."""

    replicas: int | None = Field(default=None, ge=0, le=_MOST_GROUPS)
    """Hold this many groups from the start, as POST /admin/scale does."""
    min_replicas: int | None = Field(default=None, ge=0, le=_MOST_GROUPS)
    """The fewest groups; at 0 a request waits for one to start. Unset: 1."""
    max_replicas: int | None = Field(default=None, ge=1, le=_MOST_GROUPS)
    """The most groups. Unset: as many as at the start."""
    upscale_delay: float = Field(default=5.0, ge=0)
    """Seconds that load must stay high before a group is added."""
    downscale_delay: float = Field(default=300.0, ge=0)
    """Seconds that load must stay low before a group is retired."""
    gateways: int = Field(default=1, ge=1)
    """Gateway processes, which handle HTTP, tokenising and routing."""
    max_waiting: int = Field(default=512, ge=0)
    """Requests that may wait for each group; any more get 429."""
    routing_policy: RoutingPolicyName = "kvmesh"
    """How a request's group is chosen. Only kvmesh schedules by deadline, and moves requests."""
    first_token_ms: float | None = Field(default=None, gt=0)
    """The target for a short prompt's first token. Unset: 1000, or more on slow hardware."""
    prompt_token_ms: float | None = Field(default=None, ge=0)
    """What each prompt token adds to that target. Unset: 0.1, or more on slow hardware."""
    token_ms: float | None = Field(default=None, gt=0)
    """The target for each later token, on average. Unset: 200, or more on slow hardware."""

    prefill_replicas: int | None = Field(default=None, ge=0, le=_MOST_GROUPS)
    """Hold this many groups that only prefill, beside the others. Unset: none, or autoscaled."""
    min_prefill_replicas: int | None = Field(default=None, ge=0, le=_MOST_GROUPS)
    """The fewest prefill groups; at 0 a long prompt starts one. Unset: 1, if there are any."""
    max_prefill_replicas: int | None = Field(default=None, ge=1, le=_MOST_GROUPS)
    """The most prefill groups. Unset: as many as at the start."""
    prefill_tensor_parallel_size: int | None = Field(default=None, ge=1)
    """Ranks that share each layer in a prefill group. Unset: as in the other groups."""

    api_key: SecretStr | None = None
    """The key that clients must send. Also read from KVMESH_API_KEY."""
    admin_key: SecretStr | None = None
    """The key for /admin. Also read from KVMESH_ADMIN_KEY. Unset: made, if there is an API key."""
    allowed_origins: tuple[str, ...] = ()
    """The origins whose web pages may call the API, such as https://chat.example.com."""

    def for_groups(self) -> GroupSettings:
        """Without the keys, and without all else that only gateways and the autoscaler use."""
        return GroupSettings(**{name: getattr(self, name) for name in GroupSettings.model_fields})

    @property
    def has_prefill_groups(self) -> bool:
        """Whether there is such a role, even if it has no group at the start."""
        counts = self.prefill_replicas, self.min_prefill_replicas, self.max_prefill_replicas
        return any(count is not None for count in counts)

    @property
    def roles(self) -> dict[Role, "ServeConfig"]:
        """For each role, the settings in which its counts and its shape have the plain names."""
        if not self.has_prefill_groups:
            return {Role.BOTH: self}
        plain = {
            "replicas": self.prefill_replicas,
            "min_replicas": self.min_prefill_replicas,
            "max_replicas": self.max_prefill_replicas,
            "tensor_parallel_size": self.prefill_tensor_parallel_size or self.tensor_parallel_size,
        }
        return {Role.BOTH: self, Role.PREFILL: self.model_copy(update=plain)}

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def replica_bounds(self) -> tuple[int, int]:
        """The range in which the autoscaler keeps the number of groups."""
        least = 1 if self.min_replicas is None else self.min_replicas
        return least, self.max_replicas or max(least, self.replicas or 1)

    @property
    def initial_groups(self) -> int:
        """Unless held at zero, one group always starts, so that a bad model is found at once."""
        return max(self.replica_bounds[0], 1) if self.replicas is None else self.replicas

    @property
    def max_groups(self) -> int:
        """The largest count that can be held."""
        return self.max_replicas or _MOST_GROUPS

    def check_hold(self, replicas: int, role: Role = Role.BOTH) -> None:
        """Raises ValueError if that many groups cannot be held."""
        own, name = self.roles[role], role.count_name
        if replicas < (own.min_replicas or 0):
            raise ValueError(f"{name} is {replicas}, below min_{name} {own.min_replicas or 0}")
        if replicas > own.max_groups:
            raise ValueError(f"{name} is {replicas}, above max_{name} {own.max_groups}")

    _policy_spelt = field_validator("routing_policy", mode="before")(_usual_spelling)

    @field_validator("api_key", "admin_key")
    @classmethod
    def _sendable_key(cls, value: SecretStr | None) -> SecretStr | None:
        if value is None:
            return None
        # A key read from a file or a Kubernetes secret often ends in a newline.
        key = value.get_secret_value().strip()
        if not key:
            raise ValueError("is empty; leave it unset to serve without a key")
        if not (key.isascii() and key.isprintable()):
            raise ValueError("must be printable ASCII, since it travels in an HTTP header")
        return SecretStr(key)

    @field_validator("api_key", mode="before")
    @classmethod
    def _one_key(cls, value: Any) -> Any:
        if isinstance(value, list) and len(value) != 1:
            raise ValueError("several keys are not supported; give one")
        return value[0] if isinstance(value, list) else value

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _json_list_or_one(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        try:
            return json.loads(value) if value.lstrip().startswith("[") else [value]
        except ValueError as error:
            raise ValueError(f"is not valid JSON: {error}") from None

    @field_validator("allowed_origins")
    @classmethod
    def _as_browsers_write_them(cls, value: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(parse_origin, value))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.admin_key is not None and self.admin_key == self.api_key:
            raise ValueError(
                "the admin key is the same as the API key, which would make every client an "
                "admin; choose another, or leave it unset"
            )
        if self.prefill_tensor_parallel_size and not self.has_prefill_groups:
            raise ValueError(
                "prefill_tensor_parallel_size is set, but there are no prefill groups; "
                "set prefill_replicas too"
            )
        for role, own in self.roles.items():
            name = role.count_name
            if (own.min_replicas or 0) > own.max_groups:
                raise ValueError(
                    f"min_{name} {own.min_replicas} is above max_{name} {own.max_replicas}"
                )
            if own.replicas is not None:
                self.check_hold(own.replicas, role)
        return self
