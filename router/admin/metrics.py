"""Prometheus series for the whole cluster.

A group's series come from its load reports, which every gateway has. A gateway's own series travel
to the other gateways as `MetricFamily` values. A sample is labelled with its group or gateway, and
with its model if it has one.
"""

import json
from collections.abc import Iterable, Iterator

from msgspec import Struct
from prometheus_client import CollectorRegistry, Metric, generate_latest

from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.cluster.version import VERSION
from kvmesh.router.admin.gateway_metrics import GatewayMetrics
from kvmesh.router.admin.views import GroupView, group_views
from kvmesh.router.fleet import Fleet
from kvmesh.router.hosting.host import ModelHost


class MetricSample(Struct, array_like=True):
    name: str
    labels: dict[str, str]
    value: float


class MetricFamily(Struct, array_like=True):
    name: str
    type: str
    help: str
    samples: list[MetricSample]


_HELP = {
    "build_info": "1, with kvmesh's version as a label.",
    "model_info": "1, with the version of the model that new requests go to as a label.",
    "tenants_broken": "1 while the tenants' file cannot be used, and its last good version is.",
    "groups": "Groups, by state.",
    "model_failed": "1 while a model, or its latest update, cannot start.",
    "adapters": "Adapters that requests can name.",
    "adapters_resident": "Adapters in a group's slots.",
    "adapter_loads_total": "Adapters that a group has put into a slot.",
    "adapter_load_failures_total": "Adapters that a group could not load.",
    "sequences_running": "Sequences in the running batch.",
    "sequences_waiting": "Sequences queued in a group.",
    "queued_tokens": "Prompt tokens that a group has yet to compute.",
    "device_blocks": "Blocks of the device pool, by state.",
    "tier_blocks": "Blocks that hold tokens, by tier.",
    "prefix_cache_hit_tokens_total": "Prompt tokens reused, by where they were found.",
    "prefill_tokens_total": "Tokens computed in prefill.",
    "decode_tokens_total": "Tokens sampled.",
    "steps_total": "Engine steps.",
    "spec_decode_num_drafts_total": "Drafts verified: at most one for each sequence in a step.",
    "spec_decode_num_draft_tokens_total": "Draft tokens verified.",
    "spec_decode_num_accepted_tokens_total": "Draft tokens that were kept.",
    "pending_logit_hits_total": "First tokens sampled with no pass through the decoder layers.",
    "preemptions_total": "Sequences set aside for lack of blocks.",
    "pauses_total": "Streams that were ahead of their deadlines, and waited in the host tier.",
    "evictions_total": "Blocks that left the device pool.",
    "transfers_total": "Moves of blocks between tiers or groups.",
    "failed_transfers_total": "Moves of blocks that failed.",
    "group_role": "1, with the group's role as a label.",
    "sequences_incoming": "Waiting sequences whose prompts are still on a prefill group.",
    "handover_tokens_total": "Prompt tokens pulled from the prefill groups that computed them.",
    "early_handover_tokens_total": "Those of them asked for before the prompt's first token.",
    "expert_tokens_total": "Tokens routed to an expert of a layer.",
    "requests_in_flight": "Prompts that a gateway has admitted and groups have yet to finish.",
    "requests_awaiting_group": "Requests held by a gateway because no group can take them.",
    "directory_up": "1 while a gateway can list the groups through Ray.",
    "index_spans": "Spans of a group in a gateway's index.",
    "index_lag_seconds": "How far a gateway runs behind a group's stream of events.",
    "index_snapshots_total": "Snapshots loaded: one for each connection and each gap in events.",
}


def _family(name: str, value: float, **labels: str) -> MetricFamily:
    kind = "counter" if name.endswith("_total") else "gauge"
    full = f"kvmesh_{name}"
    return MetricFamily(
        full.removesuffix("_total"), kind, _HELP[name], [MetricSample(full, labels, float(value))]
    )


def _collected(registry: CollectorRegistry) -> list[MetricFamily]:
    return [
        MetricFamily(
            metric.name,
            metric.type,
            metric.documentation,
            [
                MetricSample(sample.name, dict(sample.labels), sample.value)
                for sample in metric.samples
                if not sample.name.endswith("_created")
            ],
        )
        for metric in registry.collect()
    ]


def _labelled(families: list[MetricFamily], **labels: str) -> list[MetricFamily]:
    for family in families:
        for sample in family.samples:
            sample.labels |= labels
    return families


def gateway_families(
    gateway: str, counted: GatewayMetrics, hosts: Iterable[ModelHost], tenants_broken: bool
) -> list[MetricFamily]:
    families = _collected(counted.registry)
    families += _family("build_info", 1, version=VERSION), _family("tenants_broken", tenants_broken)
    for host in _named(hosts):
        families += _labelled(_fleet_families(host.fleet), model=host.names[0])
    return _labelled(families, gateway=gateway)


def _named(hosts: Iterable[ModelHost]) -> list[ModelHost]:
    """Two with one name would give the same series twice."""
    return [host for host in hosts if not host.clash]


def _fleet_families(fleet: Fleet) -> list[MetricFamily]:
    families = _collected(fleet.metrics.registry)
    families += [
        _family("requests_in_flight", fleet.dispatcher.in_flight),
        _family("requests_awaiting_group", fleet.dispatcher.waiting),
        _family("directory_up", int(fleet.registry.directory_up)),
    ]
    for group, member in fleet.registry.members.items():
        if member.link is not None:
            families += [
                _family("index_spans", fleet.registry.index.spans(group), group=group),
                _family("index_lag_seconds", member.link.lag, group=group),
                _family("index_snapshots_total", member.snapshots, group=group),
            ]
    return families


def model_families(hosts: Iterable[ModelHost]) -> Iterator[MetricFamily]:
    for host in _named(hosts):
        families = [
            _family("model_failed", int(host.failure is not None)),
            _family("adapters", len(host.adapters)),
            *_group_families(group_views(host)),
        ]
        if version := host.fleet.registry.serving():
            families.append(_family("model_info", 1, system_fingerprint=version))
        yield from _labelled(families, model=host.names[0])


def _group_families(groups: list[GroupView]) -> Iterator[MetricFamily]:
    for state in GroupState:
        yield _family("groups", sum(view.state is state for view in groups), state=state.value)
    for view in groups:
        if view.engine is None:
            continue
        group, blocks, counters = view.id, view.blocks, view.counters
        for name, value in (
            ("sequences_running", view.running),
            ("sequences_waiting", view.waiting),
            ("queued_tokens", view.queued_tokens),
            ("prefill_tokens_total", counters.prefill_tokens),
            ("decode_tokens_total", counters.generated_tokens),
            ("steps_total", counters.steps),
            ("spec_decode_num_drafts_total", counters.drafts),
            ("spec_decode_num_draft_tokens_total", counters.draft_tokens),
            ("spec_decode_num_accepted_tokens_total", counters.accepted_draft_tokens),
            ("pending_logit_hits_total", counters.pending_logit_hits),
            ("preemptions_total", counters.preemptions),
            ("pauses_total", counters.pauses),
            ("evictions_total", counters.evictions),
            ("transfers_total", counters.transfers),
            ("failed_transfers_total", counters.failed_transfers),
            ("sequences_incoming", view.incoming),
            ("handover_tokens_total", counters.handover_tokens),
            ("early_handover_tokens_total", counters.early_handover_tokens),
        ):
            yield _family(name, value, group=group)
        yield _family("group_role", 1, group=group, role=view.role.value)
        if slots := view.adapters:
            yield _family("adapters_resident", len(slots.resident), group=group)
            yield _family("adapter_loads_total", slots.loads, group=group)
            yield _family("adapter_load_failures_total", slots.failures, group=group)
        for use in ("free", "cached", "leased"):
            yield _family("device_blocks", getattr(blocks, use), group=group, state=use)
        for tier, held in (
            ("device", blocks.cached + blocks.leased),
            ("host", view.host_blocks),
            ("disk", view.disk_blocks),
        ):
            yield _family("tier_blocks", held, group=group, tier=tier)
        for tier, tokens in counters.hit_tokens.items():
            yield _family("prefix_cache_hit_tokens_total", tokens, group=group, tier=tier)


class _Merged:
    """A collector in which each metric appears once, with the samples of all its sources."""

    def __init__(self, families: Iterable[MetricFamily]) -> None:
        self._metrics: dict[str, Metric] = {}
        for family in families:
            if family.name not in self._metrics:
                self._metrics[family.name] = Metric(family.name, family.help, family.type)
            for sample in family.samples:
                self._metrics[family.name].add_sample(sample.name, sample.labels, sample.value)

    def collect(self) -> Iterable[Metric]:
        return self._metrics.values()


def exposition(families: Iterable[MetricFamily]) -> bytes:
    return generate_latest(_Merged(families))


def expert_exposition(hosts: Iterable[ModelHost]) -> bytes:
    """Written directly: a group may have 15,000 series, and the gateway's loop waits for them."""
    name, lines = "kvmesh_expert_tokens_total", list[str]()
    for host, member in ((h, m) for h in _named(hosts) for m in h.fleet.registry.members.values()):
        group, model = (json.dumps(x, ensure_ascii=False) for x in (member.id, host.names[0]))
        for layer, counts in sorted(member.link.experts.items()) if member.link else ():
            rest = f'group={group},layer="{layer}",model={model}'
            lines += (f'{name}{{expert="{n}",{rest}}} {count}\n' for n, count in enumerate(counts))
    head = f"# HELP {name} {_HELP['expert_tokens_total']}\n# TYPE {name} counter\n"
    return "".join([head, *lines]).encode() if lines else b""
