"""Clears what one cache key has left, or all of it: in groups, on disks and in stored responses."""

import asyncio
import logging
from collections.abc import Collection, Sequence

from kvmesh.cluster.cache.key import CacheScope, WholeTenant
from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.protocol.messages import Cleared
from kvmesh.cluster.state.response_store import SharedResponses
from kvmesh.router.fleet import Fleet
from kvmesh.router.fleet.group_registry import Member

log = logging.getLogger(__name__)

_LINK_SECONDS = 2.0
_LIST_SECONDS = 2.0
_DISK_SECONDS = 120.0


async def clear(
    fleets: Sequence[Fleet], responses: SharedResponses, key: CacheScope
) -> dict[str, int]:
    """How many spans each group dropped. If any place is missed, the rest are still cleared."""
    faults = []
    spans, missed = await _clear_groups(fleets, key)
    if missed or sum(len(fleet.registry.members) for fleet in fleets) > 1:
        # A group that was cleared may have taken blocks from one that was not yet, in a pull or
        # through a shared folder. Now none has any to give.
        again, missed = await _clear_groups(fleets, key)
        spans |= {group: spans.get(group, 0) + count for group, count in again.items()}
    if missed:
        faults.append(f"These groups could not be cleared: {', '.join(missed)}.")
    for fleet in fleets:
        if fleet.config.disk_cache is not None:
            faults += await _clear_other_disks(fleet, key, spans)
    await asyncio.gather(*(fleet.discovery.disks.catch_up(_LIST_SECONDS) for fleet in fleets))
    try:
        stored = await responses.clear(key)
    except ConnectionError as error:
        stored = 0
        faults.append(f"Stored responses could not be cleared ({error}).")
    counts = f"{sum(spans.values())} spans, {stored} records of stored responses"
    if faults:
        log.warning("cleared only part of %s: %s. %s", _whose(key), counts, " ".join(faults))
        raise RequestError(" ".join(faults), status=503, code="unavailable", retry_after=5)
    log.info("cleared %s: %s", _whose(key), counts)
    return spans


def _whose(key: CacheScope) -> str:
    """A salt is a secret, and stays out of the log."""
    if key is None:
        return "the whole cache"
    if isinstance(key, WholeTenant):
        return f"the cache of tenant {key.name}"
    whose = "the cache with no salt" if key.salt is None else "the cache of one salt"
    return whose + (f" of tenant {key.tenant}" if key.tenant else "")


async def _clear_groups(
    fleets: Sequence[Fleet], key: CacheScope
) -> tuple[dict[str, int], list[str]]:
    await asyncio.gather(*(fleet.discovery.linked(_LINK_SECONDS) for fleet in fleets))
    members = [
        member
        for fleet in fleets
        for member in fleet.registry.members.values()
        if member.link is not None or (member.listed and member.listing.info is not None)
    ]
    answers = await asyncio.gather(*(_ask(member, key) for member in members))
    results = {member.id: answer for member, answer in zip(members, answers, strict=True)}
    spans = {group: answer.spans for group, answer in results.items() if answer}
    return spans, [group for group, answer in results.items() if not (answer and answer.whole)]


async def _clear_other_disks(fleet: Fleet, key: CacheScope, cleared: Collection[str]) -> list[str]:
    """A node's folder outlives the groups that wrote it."""
    try:
        async with asyncio.timeout(_DISK_SECONDS):
            nodes = await fleet.directory.purge_disks(key, but=cleared)
    except Exception as error:  # Ray's errors, which this package cannot name
        return [f"The disk cache of nodes with no group could not be cleared ({error!r})."]
    return [f"The disk cache of node {node} could not be cleared." for node in nodes]


async def _ask(member: Member, key: CacheScope) -> Cleared | None:
    try:
        return await member.link.clear(key) if member.link else None
    except ConnectionError:
        return None
