"""The tenants that one gateway knows. It follows their file, and keeps the last good one."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from pydantic import TypeAdapter

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.tenants import DEFAULT_NAME, DEFAULT_TENANT, Tenant, read_tenants
from kvmesh.cluster.errors import StartupError
from kvmesh.router.http.accounts import Account

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_STORED = TypeAdapter(list[Tenant])

# By tenant: one gateway's `Account.statement`s.
Statements = dict[str, list[tuple[float, float]]]


class Tenants:
    def __init__(self, config: ServeConfig, last_good: bytes | None = None) -> None:
        """Blocks. `last_good` is what another gateway kept, for a file that is broken by now."""
        self.problem: str | None = None  # with the file
        self.accounts = {DEFAULT_NAME: Account(DEFAULT_TENANT, time.monotonic)}
        self._file = Path(config.tenants).expanduser() if config.tenants else None
        self._own_keys = config.key_digests
        self._by_key: dict[str, Account] = {}
        self._listed: list[Tenant] = []
        self._heard: dict[str, Statements] = {}  # by gateway
        try:
            self._take(self._read())
        except StartupError as error:
            if last_good is None:
                raise
            self._take(_STORED.validate_json(last_good))
            self._complain(str(error))

    @property
    def default(self) -> Account:
        return self.accounts[DEFAULT_NAME]

    def with_key(self, digest: str) -> Account | None:
        """Among the file's keys."""
        return self._by_key.get(digest)

    async def follow(self, keep: Callable[[bytes], Awaitable[None]]) -> None:
        """Until cancelled. `keep` gets each good list, for gateways that start later."""
        kept, before = None, None
        while True:
            try:
                found: list[Tenant] | str = await asyncio.to_thread(self._read)
            except StartupError as error:
                found = str(error)
            if found == before:  # or a file that is half written would lock tenants out
                if isinstance(found, str):
                    self._complain(found)
                elif found != self._listed or self.problem:
                    self._take(found)
                    log.info("took %d tenants from %s", len(found), self._file)
            if self.problem is None and kept != self._listed:
                try:
                    await keep(_STORED.dump_json(self._listed))
                    kept = self._listed
                except Exception as error:  # Ray's errors, which this package cannot name
                    log.debug("the tenants were not stored: %r", error)
            before = found
            await asyncio.sleep(_POLL_SECONDS)

    def statements(self) -> Statements:
        return {name: each.statement() for name, each in self.accounts.items() if each.limited}

    def hear(self, others: dict[str, Statements]) -> None:
        """Count what the other gateways' clients have spent."""
        for gateway, statements in others.items():
            for name in statements.keys() & self.accounts.keys():
                self.accounts[name].hear(statements[name], self._heard.get(gateway, {}).get(name))
        self._heard = others

    def _read(self) -> list[Tenant]:
        return read_tenants(self._file, self._own_keys) if self._file else []

    def _take(self, listed: Sequence[Tenant]) -> None:
        accounts = {}
        for tenant in (DEFAULT_TENANT, *listed):
            accounts[tenant.name] = self.accounts.get(tenant.name) or Account(
                tenant, time.monotonic
            )
        for tenant in {each.name: each for each in (DEFAULT_TENANT, *listed)}.values():
            accounts[tenant.name].change(tenant)
        self._by_key = {key: accounts[each.name] for each in listed for key in each.api_keys}
        self.accounts, self._listed, self.problem = accounts, [*listed], None

    def _complain(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("keeping the last good list of tenants: %s", problem)
        self.problem = problem
