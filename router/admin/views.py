"""The JSON that describes groups to operators. A group's address and secret stay out of it."""

from msgspec import Struct

from kvmesh.cluster.protocol.messages import BlockCounts, Counters, GroupState, RankInfo, Rates
from kvmesh.router.fleet import Fleet
from kvmesh.router.fleet.group_registry import Member


class EngineView(Struct):
    device: str
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    kernels: str
    speculation: str | None  # its method
    block_size: int
    max_model_len: int
    max_num_seqs: int
    pool_tokens: int
    pool_bytes: int


class GroupView(Struct):
    id: str
    state: GroupState
    pid: int
    running: int
    waiting: int
    blocks: BlockCounts
    ranks: tuple[RankInfo, ...]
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


class Scaling(Struct):
    held: int | None
    min_replicas: int
    max_replicas: int


class ClusterView(Struct):
    model: str
    system_fingerprint: str | None  # of the version that new requests go to
    groups: list[GroupView]
    scaling: Scaling
    routing_policy: str
    gateway: str
    directory_up: bool
    awaiting_group: int


def cluster_view(fleet: Fleet) -> ClusterView:
    config, registry = fleet.config, fleet.registry
    return ClusterView(
        model=config.model_name,
        system_fingerprint=registry.serving(),
        groups=[_group_view(fleet, member) for member in registry.members.values()],
        scaling=Scaling(registry.held, *config.replica_bounds),
        routing_policy=config.routing_policy,
        gateway=fleet.gateway_id,
        directory_up=registry.directory_up,
        awaiting_group=fleet.dispatcher.waiting,
    )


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
            speculation=info.speculation,
            block_size=info.layout.block_size,
            max_model_len=info.max_model_len,
            max_num_seqs=info.max_num_seqs,
            pool_tokens=info.pool_tokens,
            pool_bytes=info.pool_bytes,
        )
    return GroupView(
        id=member.id,
        state=member.state,
        pid=member.listing.pid,
        running=load.running,
        waiting=load.waiting,
        blocks=load.blocks,
        ranks=info.ranks if info else (),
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
    )
