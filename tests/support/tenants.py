"""Tenants' files, and requests that a gateway would have made for a tenant."""

import yaml
from msgspec.structs import replace

from kvmesh.cluster.cache.key import CacheKey
from tests.support.groups import request


def write_tenants(file, **tenants):
    """Each has the key "NAME-key", unless its fields give others."""
    entries = [{"name": n, "api_keys": [f"{n}-key"]} | fields for n, fields in tenants.items()]
    file.write_text(yaml.safe_dump(entries))
    return str(file)


def key_of(name):
    return {"authorization": f"Bearer {name}-key"}


def request_of(tenant, *args, weight=1.0, salt=None, **options):
    key = CacheKey(tenant=tenant, salt=salt)
    return replace(request(*args, **options), cache_key=key, weight=weight)
