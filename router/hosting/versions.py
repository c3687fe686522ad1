"""Keeps a gateway's tokenizer, template, names and adapters those of the groups it sends to."""

import asyncio
import logging
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from cachetools import TTLCache

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import RequestError, StartupError
from kvmesh.cluster.model_files.model_text import GIVEN_DEFAULTS, ModelText
from kvmesh.cluster.protocol.messages import (
    PROTOCOL_VERSION,
    GroupInfo,
    Hello,
    ModelTextReply,
    ToGateway,
)
from kvmesh.cluster.protocol.request import GenerateRequest
from kvmesh.cluster.protocol.wire import FrameReader, WireError, frame
from kvmesh.router.backend import Backend, Generation, ModelLimits, Superseded
from kvmesh.router.fleet import Fleet
from kvmesh.router.fleet.group_registry import Member
from kvmesh.router.fleet.journal import EventKind
from kvmesh.router.pipeline.service import Service, ServiceLoader

log = logging.getLogger(__name__)

_FETCH_SECONDS = 10.0
_FETCHES = 5
_CHECK_SECONDS = 0.2
_RETRY_SECONDS = 30.0


@dataclass(frozen=True)
class _Release:
    """A version, with the names and settings that one deployment gives it."""

    version: str
    deployment: str

    @classmethod
    def of(cls, member: Member) -> "_Release":
        return cls(member.info.model.version, member.listing.deployment)


class VersionBackend:
    """Implements `kvmesh.router.backend.Backend` for the requests that one tokenizer has made."""

    def __init__(self, versions: "Versions", fleet: Fleet, version: str | None) -> None:
        self.version = version  # None until a group has been ready, since only groups read weights
        self._versions = versions
        self._dispatcher = fleet.dispatcher

    def known_limits(self) -> ModelLimits | None:
        return self._dispatcher.known_limits(self.version)

    async def limits(self) -> ModelLimits:
        await self._confirm()
        if self.version is None:
            await self._dispatcher.limits()
            await self._confirm()
        if self.version is None:
            raise self._versions.unavailable()
        return await self._dispatcher.limits(self.version)

    async def generate(self, request: GenerateRequest, admitted: bool = False) -> Generation:
        try:
            return await self._dispatcher.generate(request, admitted, self.version)
        except Superseded:
            await self._confirm()
            raise self._versions.unavailable() from None

    async def _confirm(self) -> None:
        await self._versions.catch_up()
        if self._versions.backend is not self:
            raise Superseded


class Versions:
    """Holds the service that new requests are planned with, and replaces it when the groups do."""

    def __init__(
        self,
        fleet: Fleet,
        loader: ServiceLoader,
        text: ModelText,
        deployment: str,
        scratch: Path,
        own: bool = True,
    ) -> None:
        """Blocks while it loads `text`, which serves until a group says otherwise.

        It is not its deployment's `own` if it came from a group of the one before.
        """
        self._loader = loader
        self._fleet = fleet
        self._deployment = deployment
        self._scratch = scratch
        self._text, self._config = text, fleet.config
        self._own = {text.hashes(): text} if own else {}
        self._release: _Release | None = None
        # By version: why its text cannot be loaded. That may pass, as a full disk does.
        self._unusable: TTLCache[str, str] = TTLCache(64, _RETRY_SECONDS, fleet.clock.monotonic)
        self._switch: asyncio.Task[None] | None = None
        self.backend = VersionBackend(self, fleet, None)
        self._service = self._load(text, self.backend, fleet.config)

    def current(self) -> Service:
        return self._service

    async def run(self) -> None:
        """Switch without waiting for a request, until cancelled."""
        while True:
            await self.catch_up()
            await asyncio.sleep(_CHECK_SECONDS)

    async def catch_up(self) -> None:
        """Return once the version being served is loaded, or cannot be."""
        for _ in range(_FETCHES):
            if self._switch is None or self._switch.done():
                if (member := self._ahead()) is None:
                    return
                self._switch = asyncio.create_task(self._adopt(member))
            await asyncio.shield(self._switch)

    def unavailable(self) -> RequestError:
        cause = self._unusable.get(self._fleet.registry.serving() or "", "no group has given it")
        return RequestError(
            f"The gateway cannot load the model's tokenizer and template: {cause}.",
            status=503,
            code="unavailable",
            retry_after=5,
        )

    def _ahead(self) -> Member | None:
        """A group whose release should be loaded, and is not."""
        registry = self._fleet.registry
        if (version := registry.serving(but=self._unusable)) is None:
            return None
        members = registry.ready(version)
        members = [m for m in members if m.listing.deployment == self._deployment] or members
        if any(_Release.of(member) == self._release for member in members):
            return None
        return min(members, key=lambda member: member.quiet)

    async def _adopt(self, member: Member) -> None:
        release, info = _Release.of(member), member.info
        text, config, own = self._text, self._fleet.config, release.deployment == self._deployment
        try:
            if own and info.model.text in self._own:
                text = self._own[info.model.text]
            elif info.model.text:
                text = await asyncio.to_thread(fetch_text, info)
                config = config if own else text.applied_to(config)
            before = self._text.files, self._text.adapters, self._config
            same = (text.files, text.adapters, config) == before
            if same and self.backend.version in (None, release.version):
                self.backend.version = release.version
            else:
                backend = VersionBackend(self, self._fleet, release.version)
                if same:
                    self._service = replace(self._service, backend=backend)
                else:
                    self._service = await asyncio.to_thread(self._load, text, backend, config)
                self.backend = backend
                news = f"new requests go to {config.model_name}, version {release.version}"
                self._fleet.journal.note(EventKind.VERSION, news)
        except (OSError, WireError) as error:
            log.warning("group %s did not give its tokenizer: %r", member.id, error)
            await asyncio.sleep(_CHECK_SECONDS)
        except StartupError as error:
            self._unusable[release.version] = str(error)
            news = f"version {release.version} cannot be served: {error}"
            self._fleet.journal.note(EventKind.REFUSED, news)
        else:
            self._release, self._text, self._config = release, text, config

    def _load(self, text: ModelText, backend: Backend, config: ServeConfig) -> Service:
        folder = text.unpack(self._scratch)
        return self._loader.load(folder, backend, reading_from(folder, config), text.adapters)


def reading_from(folder: Path, config: ServeConfig) -> ServeConfig:
    """The settings, with a file that they name replaced by its copy in `folder`."""
    given = folder / GIVEN_DEFAULTS
    if not given.is_file():
        return config
    return config.model_copy(update={"generation_config": str(given.parent)})


def fetch_text(info: GroupInfo) -> ModelText:
    """Blocks. It has its own connection, so that a large tokenizer holds up no stream."""
    reader: FrameReader[ToGateway] = FrameReader(ToGateway)
    with socket.create_connection((info.host, info.port), _FETCH_SECONDS) as connection:
        connection.sendall(frame(Hello(info.secret, PROTOCOL_VERSION, only_text=True)))
        while data := connection.recv(2**20):
            reader.feed(data)
            while (message := reader.next()) is not None:
                if isinstance(message, ModelTextReply):
                    return message.text
    raise ConnectionError("its connection closed")
