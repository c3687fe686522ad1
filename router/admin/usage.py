"""What each tenant has used, summed over the live gateways' counters."""

from collections.abc import Iterable

from msgspec import Struct, field

from kvmesh.router.admin.gateway_metrics import OUTCOMES
from kvmesh.router.admin.metrics import MetricFamily
from kvmesh.router.http.tenants import Tenants
from kvmesh.router.http.trail import Usage


class Counts(Struct):
    requests: dict[str, int] = field(default_factory=lambda: dict.fromkeys(OUTCOMES, 0))
    tokens: dict[str, int] = field(default_factory=lambda: Usage().by_kind)


class TenantUsage(Counts, kw_only=True):
    name: str
    weight: float | None = None  # None once it has left the file
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    models: dict[str, Counts] = {}


class UsageView(Struct):
    tenants: list[TenantUsage]
    problem: str | None  # with the tenants' file, whose last good version is in use


def usage_view(tenants: Tenants, families: Iterable[MetricFamily]) -> UsageView:
    found = {
        name: TenantUsage(**account.tenant.model_dump(exclude={"api_keys"}))
        for name, account in tenants.accounts.items()
    }
    for family in families:
        for sample in family.samples if family.name.startswith("kvmesh_tenant_") else ():
            labels, name = sample.labels, sample.labels["tenant"]
            tenant = found.setdefault(name, TenantUsage(name=name))
            for counts in (tenant, tenant.models.setdefault(labels["model"], Counts())):
                table = counts.tokens if "kind" in labels else counts.requests
                table[labels.get("kind") or labels["outcome"]] += int(sample.value)
    return UsageView([*found.values()], tenants.problem)
