"""Follows the list of models, as they are added, updated and removed while the gateway runs.

An update gets a host of its own, just as it would get a gateway of its own in a one-model
application. The host before goes on until its last request has ended.
"""

import asyncio
import logging
from collections.abc import Sequence

from kvmesh.cluster.state.directory import Directory, ModelListing
from kvmesh.router.fleet.discovery import DIRECTORY_TIMEOUT
from kvmesh.router.hosting.host import ModelHost, Shared

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_START_SECONDS = 30.0  # that a gateway's start waits for the slowest tokenizer
_LINGER_SECONDS = 30.0  # for a request that has picked a host, and is still being tokenised


class Hosts:
    def __init__(self, directory: Directory, shared: Shared, lone: ModelHost | None) -> None:
        """With a `lone` model there is no list to follow."""
        self._directory = directory
        self._shared = shared
        self._lone = lone
        self._serving = {lone.listing.id: lone} if lone else {}  # in the order of the list
        self._coming: dict[str, ModelHost] = {}  # updates that cannot take requests yet
        self._leaving: dict[ModelHost, float] = {}  # and when each was last seen at work

    def current(self) -> list[ModelHost]:
        return [*self._serving.values()]

    def every(self) -> list[ModelHost]:
        return [*self._serving.values(), *self._coming.values(), *self._leaving]

    async def start(self) -> None:
        if self._lone is not None:
            self._lone.start()
        else:
            await self._poll()
        waits = [asyncio.create_task(host.settled.wait()) for host in self.every()]
        if waits:
            for late in (await asyncio.wait(waits, timeout=_START_SECONDS))[1]:
                late.cancel()

    async def run(self) -> None:
        """Until cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._lone is None:
                await self._poll()
                await self._stop_idle()

    async def stop(self) -> None:
        await asyncio.gather(*(host.stop() for host in self.every()))

    async def _poll(self) -> None:
        try:
            async with asyncio.timeout(DIRECTORY_TIMEOUT):
                listings = await self._directory.models()
        except Exception as error:  # Ray's errors, which this package cannot name
            log.debug("cannot list the models; keeping the known ones: %r", error)
        else:
            self._follow(listings)

    def _follow(self, listings: Sequence[ModelListing]) -> None:
        before, self._serving = self._serving, {}
        for listing in listings:
            names = {name: host for host in self.current() for name in host.names}
            host = self._serving[listing.id] = self._host_of(listing, before.pop(listing.id, None))
            update = self._coming.get(listing.id)
            host.fleet.registry.failure = (update and update.failure) or listing.failure
            if taken := [name for name in host.names if name in names]:
                owner = names[taken[0]].listing.id
                host.clash = f"the name {taken[0]} belongs to the model of {owner} already"
            else:
                host.clash = None
        for name, host in before.items():
            log.info("the model %s is removed", host.names[0])
            host.fleet.registry.failure, host.fleet.registry.removed = "it was removed", True
            self._retire(host)
            self._retire(self._coming.pop(name, None))

    def _host_of(self, listing: ModelListing, host: ModelHost | None) -> ModelHost:
        update = self._coming.pop(listing.id, None)
        if update is not None and update.listing.deployment != listing.deployment:
            self._retire(update)
            update = None
        if host is not None and host.listing.deployment == listing.deployment:
            return host
        if update is None:
            update = ModelHost(listing, self._shared, host.fleet.metrics if host else None)
            update.start()
        if host and host.service and not (update.settled.is_set() and update.service):
            self._coming[listing.id] = update
            return host
        self._retire(host)
        return update

    def _retire(self, host: ModelHost | None) -> None:
        if host is not None:
            self._leaving[host] = host.fleet.clock.monotonic()

    async def _stop_idle(self) -> None:
        for host, worked in list(self._leaving.items()):
            now, dispatcher = host.fleet.clock.monotonic(), host.fleet.dispatcher
            if dispatcher.in_flight or dispatcher.waiting:
                self._leaving[host] = now
            elif now - worked > _LINGER_SECONDS:
                del self._leaving[host]
                await host.stop()
