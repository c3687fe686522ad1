"""The tenants' file: who may call the server, with which keys, and for what share of it."""

import re
from collections import Counter
from collections.abc import Collection
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
)

from kvmesh.cluster.config.file import read_entries
from kvmesh.cluster.config.values import check_showable, sendable_key
from kvmesh.cluster.errors import StartupError

DEFAULT_NAME = "default"  # of the tenant of --api-key, and of a server with no keys
_DIGEST = "sha256:"


def key_digest(key: str) -> str:
    """As a file may give it in the key's place."""
    return _DIGEST + sha256(key.encode()).hexdigest()


class Tenant(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
    )

    name: str = Field(min_length=1, max_length=128)
    api_keys: tuple[str, ...] = Field(repr=False)  # only their digests are kept
    weight: float = Field(default=1.0, ge=0.001, le=1000)
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None

    @property
    def cache_name(self) -> str | None:
        """What it adds to a cache key. The default tenant adds nothing."""
        return cache_name(self.name)

    @field_validator("name")
    @classmethod
    def _showable(cls, name: str) -> str:
        check_showable(name)
        return name

    @field_validator("api_keys", mode="before")
    @classmethod
    def _one_or_several(cls, keys: Any) -> Any:
        return [keys] if isinstance(keys, str) else keys

    @field_validator("api_keys")
    @classmethod
    def _digests(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(_digest_of, keys)))


def cache_name(tenant: str | None) -> str | None:
    return None if tenant == DEFAULT_NAME else tenant


def _digest_of(given: str) -> str:
    if not (key := sendable_key(given)).lower().startswith(_DIGEST):
        return key_digest(key)
    if not re.fullmatch("[0-9a-fA-F]{64}", key[len(_DIGEST) :]):
        raise ValueError(f"{_DIGEST} must be followed by 64 hex digits")
    if key.lower() == key_digest(""):
        raise ValueError("holds the digest of an empty key")
    return key.lower()


DEFAULT_TENANT = Tenant(name=DEFAULT_NAME, api_keys=())


def read_tenants(file: Path, taken: Collection[str] = ()) -> list[Tenant]:
    """`taken` are the digests of the server's own keys. No error shows a key."""
    tenants = []
    for number, entry in enumerate(read_entries(file), 1):
        given = {str(k).replace("-", "_"): v for k, v in entry.items() if v is not None}
        try:
            tenants.append(Tenant.model_validate(given))
        except ValidationError as error:
            raise StartupError(f"{file}, entry {number}: {_problem(error)}") from None
    if twice := [name for name, count in Counter(t.name for t in tenants).items() if count > 1]:
        raise StartupError(f"{file}: two tenants are named {twice[0]!r}")
    owners = dict.fromkeys(taken, "the server's --api-key or --admin-key")
    for tenant in tenants:
        for key in tenant.api_keys:
            if key in owners:
                raise StartupError(f"{file}: {tenant.name!r} shares a key with {owners[key]}")
            owners[key] = repr(tenant.name)
    return tenants


def _problem(error: ValidationError) -> str:
    fault = error.errors()[0]
    if fault["type"] == "extra_forbidden":  # its name might be a key that has slipped
        return f"it has a field that is none of {', '.join(Tenant.model_fields)}"
    return f"{fault['loc'][0]}: {fault['msg'].removeprefix('Value error, ')}"
