"""The one configuration model, filled by flags, the config file and `kvmesh.build_app` alike.

It has three levels, each of which holds the one before: the model's settings, a group's, and all.
A field's description is also its `--help` text.
"""

import json
from typing import Any, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from kvmesh.cluster.config.addresses import is_loopback, parse_origin
from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.tenants import key_digest
from kvmesh.cluster.config.values import Size, sendable_key, usual_spelling

# Serve needs some upper bound, even where the user gave none.
_MOST_GROUPS = 1024
MOST_LOGPROBS = 1024

# These belong to the endpoint, and all others to each model.
ENDPOINT_SETTINGS = {
    *("host", "port", "address", "gateways", "models", "response_store_size", "response_store_age"),
    *("api_key", "tenants", "admin_key", "allowed_origins"),
}
# One model's value of these cannot be the default for others.
_IDENTITY = ("model", "revision", "served_model_name", "lora_modules")

RoutingPolicyName = Literal[
    "kvmesh",
    "round-robin",
    "least-loaded",
    "prefix-threshold",
    "overlap-cost",
    "lmetric",
]


def _several(keys: SecretStr | tuple[SecretStr, ...] | None) -> tuple[SecretStr, ...]:
    return (keys,) if isinstance(keys, SecretStr) else keys or ()


class ServeConfig(GroupSettings):
    """Everything that `kvmesh serve` can be told."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on; 0.0.0.0 is every interface."""
    port: int = Field(default=8000, ge=1, le=65535)
    """The HTTP port."""
    address: str | None = Field(default=None, min_length=1)
    """An existing Ray cluster to join, as HOST:PORT or auto. Unset: a private local one."""

    models: tuple[dict[str, Any], ...] | None = None
    """Several models in place of MODEL. Each is a name, or the settings in which it differs."""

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

    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    """Whether a reply's logprobs are of the raw logits, or of the distribution that was sampled."""
    max_logprobs: int = Field(default=20, ge=0, le=MOST_LOGPROBS)
    """The most alternatives that a request may ask for at each token."""

    api_key: SecretStr | tuple[SecretStr, ...] | None = None
    """The key that clients must send, or several. Also read from KVMESH_API_KEY, with commas."""
    tenants: str | None = Field(default=None, min_length=1)
    """A YAML list of tenants, with their keys, weights and limits. Changes to it are taken live."""
    admin_key: SecretStr | None = None
    """The key for /admin. Also read from KVMESH_ADMIN_KEY. Unset: made, if clients need keys."""
    allowed_origins: tuple[str, ...] = ()
    """The origins whose web pages may call the API, such as https://chat.example.com."""

    @property
    def served(self) -> tuple["ServeConfig", ...]:
        """The whole settings of each model."""
        if self.models is None:
            return (self,)
        shared = {name: getattr(self, name) for name in self.model_fields_set - {"models"}}
        return tuple(ServeConfig(**shared | entry) for entry in self.models)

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
    def api_keys(self) -> tuple[SecretStr, ...]:
        return _several(self.api_key)

    @property
    def key_digests(self) -> list[str]:
        """Of the API keys and the admin key, which no tenant may have."""
        keys = *self.api_keys, *_several(self.admin_key)
        return [key_digest(key.get_secret_value()) for key in keys]

    @property
    def needs_key(self) -> bool:
        return self.api_key is not None or self.tenants is not None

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

    _policy_spelt = field_validator("routing_policy", mode="before")(usual_spelling)

    @field_validator("api_key", "admin_key")
    @classmethod
    def _sendable_keys(cls, value: Any) -> Any:
        if value == ():
            raise ValueError("is empty; leave it unset to serve without a key")
        keys = [SecretStr(sendable_key(key.get_secret_value())) for key in _several(value)]
        return tuple(keys) if len(keys) > 1 else next(iter(keys), None)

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

    @field_validator("models", mode="before")
    @classmethod
    def _names_or_settings(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        return [{"model": entry} if isinstance(entry, str) else entry for entry in value]

    @model_validator(mode="after")
    def _distinct_models(self) -> Self:
        if self.models is None:
            return self
        for name in _IDENTITY:
            if getattr(self, name) and name in self.model_fields_set:
                raise ValueError(f"{name} is set beside models; put it in one of their entries")
        for number, entry in enumerate(self.models, 1):
            if shared := sorted(entry.keys() & ENDPOINT_SETTINGS):
                raise ValueError(f"{shared[0]} is the same for all models; set it beside the list")
            if "model" not in entry:
                raise ValueError(f"entry {number} of models names no model")
        names = [
            name
            for each in self.served
            for name in (*each.model_names, *(module.name for module in each.lora_modules))
        ]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two models are named {twice[0]!r}; give one a served_model_name")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.admin_key in self.api_keys:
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
