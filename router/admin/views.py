"""The JSON that describes groups to operators. A group's address and secret stay out of it."""

from collections.abc import Sequence

from msgspec import Struct, field

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.protocol.messages import (
    AdapterLoad,
    BlockCounts,
    Counters,
    GroupInfo,
    GroupState,
    Rates,
)
from kvmesh.router.fleet import Fleet
from kvmesh.router.fleet.group_registry import Member
from kvmesh.router.hosting.host import ModelHost, ModelState


class EngineView(Struct):
    device: str
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    kernels: str
    kernel_faults: dict[str, str]
    speculation: str | None  # its method
    block_size: int
    max_model_len: int
    max_num_seqs: int
    pool_tokens: int
    pool_bytes: int
    adapter_slots: int


class RankView(Struct):
    rank: int
    pid: int
    node: str
    kv_heads: tuple[int, ...]
    layers: tuple[int, ...]
    pipeline_rank: int | None  # None where the group has no such axis, as in a block's id
    tensor_parallel_rank: int | None
    expert_parallel_rank: int | None


class GroupView(Struct):
    id: str
    role: Role
    state: GroupState
    pid: int
    running: int
    waiting: int
    incoming: int  # of those, sequences whose prompts are still on a prefill group
    blocks: BlockCounts
    ranks: list[RankView]  # from the first stage to the last
    responsive: bool
    queued_tokens: int
    host_blocks: int
    disk_blocks: int
    indexed_spans: int
    rates: Rates
    counters: Counters
    engine: EngineView | None  # this and the next two are None until it has loaded
    model: str | None
    system_fingerprint: str | None
    refusal: str | None  # why it does not join
    adapters: AdapterLoad | None  # None if it takes none


class Scaling(Struct):
    held: int | None
    min_replicas: int
    max_replicas: int


class AdapterView(Struct):
    name: str
    digest: str
    rank: int
    source: str
    groups: list[str]  # that have it in a slot


class ModelView(Struct):
    name: str
    state: ModelState
    failure: str | None
    system_fingerprint: str | None = None  # of the version that new requests go to
    groups: list[str] = []
    scaling: Scaling = field(default_factory=lambda: Scaling(None, 0, 0))
    prefill_scaling: Scaling | None = None  # None if there is no such role
    routing_policy: str = ""
    awaiting_group: int = 0
    adapters: list[AdapterView] = []


class ClusterView(Struct):
    """The fields that `ModelView` has too are those of the model asked for, or of the first."""

    model: str
    system_fingerprint: str | None
    groups: list[GroupView]  # of the model asked for, or of all
    scaling: Scaling
    prefill_scaling: Scaling | None
    routing_policy: str
    gateway: str
    directory_up: bool
    awaiting_group: int
    models: list[ModelView]


def cluster_view(gateway: str, hosts: Sequence[ModelHost], only: ModelHost | None) -> ClusterView:
    models = {host: _model_view(host) for host in hosts}
    shown = [only] if only else hosts
    first = models[shown[0]] if shown else ModelView("", ModelState.STARTING, None)
    return ClusterView(
        model=first.name,
        system_fingerprint=first.system_fingerprint,
        groups=[view for host in shown for view in group_views(host)],
        scaling=first.scaling,
        prefill_scaling=first.prefill_scaling,
        routing_policy=first.routing_policy,
        gateway=gateway,
        directory_up=all(host.fleet.registry.directory_up for host in hosts),
        awaiting_group=first.awaiting_group,
        models=[*models.values()],
    )


def _model_view(host: ModelHost) -> ModelView:
    config, registry = host.fleet.config, host.fleet.registry
    prefill = config.roles.get(Role.PREFILL)
    slots = {group: m.load.adapters for group, m in registry.members.items() if m.load.adapters}
    return ModelView(
        name=host.names[0],
        state=host.state,
        failure=host.failure,
        system_fingerprint=registry.serving(),
        groups=[*registry.members],
        scaling=Scaling(registry.held, *config.replica_bounds),
        prefill_scaling=Scaling(registry.prefill_held, *prefill.replica_bounds)
        if prefill
        else None,
        routing_policy=config.routing_policy,
        awaiting_group=host.fleet.dispatcher.waiting,
        adapters=[
            AdapterView(
                *(name, adapter.digest, adapter.rank, adapter.source),
                [group for group, held in slots.items() if adapter.digest in held.resident],
            )
            for name, adapter in host.adapters.items()
        ],
    )


def group_views(host: ModelHost) -> list[GroupView]:
    return [_group_view(host.fleet, member) for member in host.fleet.registry.members.values()]


def _rank_views(info: GroupInfo) -> list[RankView]:
    views = []
    for rank in info.ranks:
        identity = info.layout.rank_identity(rank.rank)
        views.append(
            RankView(
                rank=rank.rank,
                pid=rank.pid,
                node=rank.node,
                kv_heads=rank.kv_heads,
                layers=rank.layers,
                pipeline_rank=identity.pipeline_rank,
                tensor_parallel_rank=identity.tensor_parallel_rank,
                expert_parallel_rank=identity.expert_parallel_rank,
            )
        )
    return sorted(views, key=lambda view: (view.pipeline_rank or 0, view.rank))


def _group_view(fleet: Fleet, member: Member) -> GroupView:
    load, info = member.load, member.listing.info
    engine = None
    if info is not None:
        engine = EngineView(
            device=info.device,
            dtype=info.dtype,
            quantization=info.quantization,
            kv_cache_dtype=info.layout.format.kv_type or info.dtype,
            kernels=info.kernels,
            kernel_faults=info.kernel_faults,
            speculation=info.speculation,
            block_size=info.layout.block_size,
            max_model_len=info.max_model_len,
            max_num_seqs=info.max_num_seqs,
            pool_tokens=info.pool_tokens,
            pool_bytes=info.pool_bytes,
            adapter_slots=info.adapter_slots,
        )
    return GroupView(
        id=member.id,
        role=member.listing.role,
        state=member.state,
        pid=member.listing.pid,
        running=load.running,
        waiting=load.waiting,
        incoming=load.expected,
        blocks=load.blocks,
        ranks=_rank_views(info) if info else [],
        responsive=not member.quiet,
        queued_tokens=load.queued_tokens,
        host_blocks=load.host_blocks,
        disk_blocks=load.disk_blocks,
        indexed_spans=fleet.registry.index.spans(member.id) if member.link else 0,
        rates=load.rates,
        counters=load.counters or Counters(),
        engine=engine,
        model=info.model.name if info else None,
        system_fingerprint=member.listing.version,
        refusal=member.listing.refusal,
        adapters=load.adapters,
    )
