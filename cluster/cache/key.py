"""What a request adds to the root of its prefix hashes."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace


class CacheKey(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Requests share blocks only if their keys are equal."""

    tenant: str | None = None
    salt: str | None = None  # the request's `cache_salt`, which is a secret
    adapter: str | None = None  # the digest of its content

    def under(self, adapter: str | None) -> "CacheKey":
        return replace(self, adapter=adapter)

    def root_bytes(self) -> bytes:
        """Distinct for each key. Disk caches are rooted in these bytes, so they never change."""
        if self.tenant is None and self.adapter is None:
            return b"" if self.salt is None else b"\x01" + _utf8(self.salt)
        return b"\x02" + b"".join(map(_delimited, (self.tenant, self.salt, self.adapter)))


NO_KEY = CacheKey()


class WholeTenant(NamedTuple):
    name: str


# What a clear takes: a key's blocks under every adapter, a tenant's under every salt, or all.
CacheScope = CacheKey | WholeTenant | None


def covers(scope: CacheScope, key: CacheKey) -> bool:
    if isinstance(scope, CacheKey):
        return (scope.tenant, scope.salt) == (key.tenant, key.salt)
    return scope is None or scope.name == key.tenant


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _delimited(part: str | None) -> bytes:
    if part is None:
        return b"-"
    data = _utf8(part)
    return b"%d:%b" % (len(data), data)
