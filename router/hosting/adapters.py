"""One model's adapters by name: those that its settings list, and what was changed at run time."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping
from contextlib import closing

from kvmesh.cluster.cache.key import NO_KEY
from kvmesh.cluster.errors import RequestError, StartupError
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.model_files.adapter_store import AdapterStore
from kvmesh.cluster.protocol.request import GenerateRequest, SamplingParams, Task
from kvmesh.cluster.state.directory import AdapterChange
from kvmesh.router.backend import Backend
from kvmesh.router.fleet import Fleet
from kvmesh.router.fleet.discovery import DIRECTORY_TIMEOUT
from kvmesh.router.fleet.journal import EventKind
from kvmesh.router.pipeline.service import Service

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_KEEP_SECONDS = 60.0


class Adapters:
    def __init__(self, fleet: Fleet, store: AdapterStore) -> None:
        self._fleet = fleet
        self._store = store
        self._changes: Mapping[str, AdapterChange] = {}
        self._table: tuple[Service, Mapping[str, Adapter]] | None = None
        self._refreshing = asyncio.Lock()  # or an older list could overtake a newer one

    def of(self, service: Service) -> Mapping[str, Adapter]:
        if self._table is None or self._table[0] is not service:
            table = dict(service.adapters)
            for name, change in sorted(self._changes.items()):
                if (change.base, change.listed) == (service.base, _listed(service, name)):
                    table.pop(name, None)
                    table |= {name: change.adapter} if change.adapter else {}
            self._table = service, table if self._fleet.config.adapter_slots else {}
        return self._table[1]

    async def _refresh(self) -> None:
        """Raises if the directory is away."""
        if self._fleet.config.adapter_slots:
            async with self._refreshing, asyncio.timeout(DIRECTORY_TIMEOUT):
                changes = await self._fleet.directory.adapter_changes()
                if changes != self._changes:
                    self._changes, self._table = changes, None

    async def catch_up(self) -> None:
        try:
            await self._refresh()
        except Exception as error:  # Ray's errors, which this package cannot name
            log.debug("cannot list the adapters; keeping the known ones: %r", error)

    async def follow(self) -> None:
        """Until cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.catch_up()

    async def keep_copies(self, loaded: Callable[[], Mapping[str, Adapter]]) -> None:
        """Until cancelled: of those that are loaded, and of those that requests still use."""
        while True:
            needed = {*loaded().values(), *self._fleet.dispatcher.adapters()}
            await asyncio.to_thread(self._store.keep, needed)
            await asyncio.sleep(_KEEP_SECONDS)

    async def read(self, service: Service, source: str) -> Adapter:
        """What a folder or a name on the hub holds now, once a group has shown that it runs."""
        try:
            rank = self._fleet.config.max_lora_rank
            adapter = await asyncio.to_thread(self._store.add, source, rank)
        except StartupError as error:
            problem: str | None = f"the adapter cannot be loaded: {error}"
        else:
            problem = await _trial(service.backend, adapter)
        if problem is not None:
            message = f"{problem[0].upper()}{problem[1:]}."
            raise RequestError(message, param="lora_path", code="invalid_adapter")
        return adapter

    async def change(self, service: Service, name: str, adapter: Adapter | None) -> None:
        """Have a name mean that adapter, or with None nothing. Raises if the directory is away."""
        listed = _listed(service, name)
        change = AdapterChange(adapter, service.base, listed) if adapter or listed else None
        async with asyncio.timeout(DIRECTORY_TIMEOUT):
            await self._fleet.directory.change_adapter(name, change)
        await self._refresh()
        news = f"is now version {adapter.digest[:8]}" if adapter else "is unloaded"
        self._fleet.journal.note(EventKind.ADAPTER, f"the adapter {name} {news}")


async def _trial(backend: Backend, adapter: Adapter) -> str | None:
    """Run one token. Only ranks know the model's layers, and this waits for a group if need be."""
    request = GenerateRequest(
        secrets.token_hex(12),
        [0],
        SamplingParams(max_tokens=0),
        cache_key=NO_KEY.under(adapter.digest),
        task=Task.SCORE,
        adapter=adapter,
    )
    with closing(await backend.generate(request, admitted=True)) as generation:
        return next((delta.error for delta in await generation.next()), None)


def _listed(service: Service, name: str) -> str | None:
    return adapter.digest if (adapter := service.adapters.get(name)) else None
