"""What an operator might change, judged from the groups' state and their recent work."""

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.router.admin.views import ClusterView
from kvmesh.router.hosting.host import ModelState

_FEW_HITS = 0.5


def hints(
    config: ServeConfig,
    cluster: ClusterView,
    *,
    preemptions: int,
    evictions: int,
    hit_rate: float | None,
) -> list[str]:
    found = []
    scaling, groups = cluster.scaling, [g for g in cluster.groups if g.role is Role.BOTH]
    for model in cluster.models:
        if model.failure:
            whose = (
                model.name if model.state is ModelState.FAILED else f"The update of {model.name}"
            )
            found.append(f"{whose} has failed: {model.failure}.")
    if not cluster.directory_up:
        found.append("Ray's head does not answer. Requests are served, but nothing can scale.")
    if scaling.held == 0:
        found.append("The number of groups is held at 0, so requests get 503.")
    elif cluster.awaiting_group:
        found.append(f"Requests are waiting for a group to start: {cluster.awaiting_group}.")
    waiting, running = sum(g.waiting - g.incoming for g in groups), sum(g.running for g in groups)
    if waiting > running:
        if scaling.held is not None:
            found.append("More requests wait than run. Hold more groups, or let them autoscale.")
        elif len(groups) >= scaling.max_replicas:
            found.append(
                "More requests wait than run, on every group allowed. Raise --max-replicas."
            )
    prefill = [group for group in cluster.groups if group.role is Role.PREFILL]
    if sum(group.waiting for group in prefill) > 2 * len(prefill):
        found.append("Prompts are queueing for the prefill groups. Allow or hold more of those.")
    if any(g.waiting and g.adapters and not g.adapters.idle_slots for g in groups):
        found.append("Requests wait while every adapter slot is in use. Raise --max-loras.")
    if preemptions:
        found.append(
            "Sequences are being preempted for lack of blocks. "
            "Enlarge the KV pool, lower --max-num-seqs, or add groups."
        )
    if evictions and hit_rate is not None and hit_rate < _FEW_HITS:
        verb = "Enlarge" if config.disk_cache or any(g.host_blocks for g in groups) else "Add"
        found.append(
            "Blocks are being evicted and most prompt tokens are computed afresh. "
            f"{verb} --host-cache or --disk-cache if these prompts share prefixes."
        )
    return found
