"""The operator's HTTP routes. `http.access` has checked the caller before any of them runs."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, ConfigDict, Field

from kvmesh.cluster.cache.identity import CacheBlockId
from kvmesh.cluster.cache.key import CacheKey, CacheScope, WholeTenant
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.tenants import DEFAULT_NAME, cache_name
from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.index import Location, Prompt, encode_snapshot
from kvmesh.cluster.state.response_store import SharedResponses
from kvmesh.cluster.version import VERSION
from kvmesh.router.admin.clearing import clear
from kvmesh.router.admin.monitor import Monitor
from kvmesh.router.admin.notices import CacheCleared, Notices
from kvmesh.router.admin.usage import UsageView
from kvmesh.router.admin.views import ClusterView
from kvmesh.router.api.model import PromptBody
from kvmesh.router.hosting.host import ModelHost, ModelState
from kvmesh.router.http.body import off_loop_if, read_body, read_struct
from kvmesh.router.http.errors import head_is_away
from kvmesh.router.http.openapi import operation
from kvmesh.router.pipeline.catalog import Catalog

_MSGPACK_TYPES = ("application/msgpack", "application/x-msgpack", "application/vnd.msgpack")
_BLOCKS_A_TURN = 1024
_HEALTHY = ModelState.READY, ModelState.RESTING, ModelState.ASLEEP


class ScaleRequest(BaseModel):
    # A misspelt field must not pass for a role that is left as it is.
    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(default=None, description="Needed if there are several.")
    replicas: int | None = Field(
        default=None, strict=True, description="Null returns it to the autoscaler."
    )
    prefill_replicas: int | None = Field(
        default=None, strict=True, description="The same, for the prefill groups."
    )


class ClearRequest(BaseModel):
    # A misspelt field must not read as absent, which would clear everyone's blocks.
    model_config = ConfigDict(extra="forbid")

    tenant: str = Field(
        default=DEFAULT_NAME, description="Alone, it takes all that tenant's salts."
    )
    cache_salt: str | None = Field(
        default=None, description="Null is the blocks with no salt. Without it, all blocks go."
    )


class MatchRequest(PromptBody):
    tenant: str | None = None


class Version(Struct):
    version: str


class Health(Struct):
    status: str


class HeldBlock(Struct):
    id: CacheBlockId
    location: Location


class GroupMatch(Struct):
    group: str
    matched_len: int
    blocks: list[HeldBlock]


class Matches(Struct):
    prompt_tokens: int
    matches: list[GroupMatch]


class Locations(Struct):
    locations: list[Location]


class ClearedSpans(Struct):
    cleared_spans: dict[str, int]  # by group


class AdminRoutes:
    def __init__(
        self,
        config: ServeConfig,
        catalog: Catalog[ModelHost],
        monitor: Monitor,
        responses: SharedResponses,
        notices: Notices,
    ) -> None:
        self._has_tenants = config.tenants is not None
        self._catalog = catalog
        self._monitor = monitor
        self._responses = responses
        self._notices = notices

    def add_to(self, app: FastAPI) -> None:
        def add(path: str, handler: Callable[..., Any], body: type | None, reply: type) -> None:
            method = "GET" if body is None else "POST"
            app.add_api_route(
                path, handler, methods=[method], tags=["Operating"], **operation(body, reply)
            )

        add("/health", self.health, None, Health)
        add("/version", self.version, None, Version)
        add("/admin/usage", self.usage, None, UsageView)
        add("/admin/cluster", self.cluster, None, ClusterView)
        add("/admin/index", self.index, None, dict)
        add("/admin/match", self.match, MatchRequest, Matches)
        add("/admin/locate", self.locate, CacheBlockId, Locations)
        add("/admin/scale", self.scale, ScaleRequest, ScaleRequest)
        add("/admin/cache/clear", self.clear, ClearRequest, ClearedSpans)
        app.add_api_route(
            "/metrics", self.metrics, tags=["Operating"], response_class=PlainTextResponse
        )
        app.add_api_route("/admin/overview", self.overview, include_in_schema=False)

    async def health(self) -> Response:
        """200 if some model would serve a request, at once or once a group wakes; else 503."""
        states = {host.state for host in self._catalog.models()} or {ModelState.STARTING}
        best = next(state for state in ModelState if state in states)
        return _json(Health(best), 200 if best in _HEALTHY else 503)

    async def version(self) -> Response:
        """The release of kvmesh."""
        return _json(Version(VERSION))

    async def usage(self) -> Response:
        """Each tenant's requests and tokens, since the gateways that now run were started."""
        return _json(self._monitor.usage())

    async def metrics(self) -> Response:
        """Prometheus text for the whole cluster."""
        return Response(self._monitor.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def cluster(self, model: str | None = None) -> Response:
        """The models, and their groups with ranks, load and blocks."""
        return _json(self._monitor.cluster(self._catalog.model(model) if model else None))

    async def overview(self, model: str | None = None) -> Response:
        """What the live page shows. Its shape may change between releases."""
        hosts = self._catalog.models()
        named = (host for host in hosts if model in host.names)
        return _json(self._monitor.overview(next(named, hosts[0] if hosts else None)))

    async def index(self, request: Request, model: str | None = None) -> Response:
        """A model's block index, as JSON, or as msgpack if `Accept` asks for it."""
        accepted = request.headers.get("accept", "").lower()
        packed = next((kind for kind in _MSGPACK_TYPES if kind in accepted), None)
        captured = self._catalog.model(model).fleet.registry.index.capture()
        body = await asyncio.to_thread(encode_snapshot, captured, "msgpack" if packed else "json")
        return Response(body, media_type=packed or "application/json", headers={"vary": "accept"})

    async def match(self, request: Request) -> Response:
        """Which groups hold how much of a `prompt` or of `messages`, longest first."""
        body = await read_body(request, MatchRequest)
        name = self._known(body.model)
        target, registry = self._catalog.target(name), self._catalog.model(name).fleet.registry
        builder, key = target.service.prompts, body.cache_key(cache_name(body.tenant))
        tokens = await off_loop_if(
            request.state.large,
            lambda: builder.tokens(body.source(), key, body.add_special_tokens),
        )
        digest = target.adapter.digest if target.adapter else None
        prompt = Prompt(tokens, key.under(digest))
        found = registry.index.match(prompt)
        matches = []
        for group in sorted(found, key=lambda group: -found[group].matched_len):
            member, length = registry.members.get(group), found[group].matched_len
            if member is not None and member.link is not None:  # else it has gone meanwhile
                blocks = await _gather_blocks(registry.index.blocks(group, prompt, length))
                matches.append(GroupMatch(group, length, blocks))
        return _json(Matches(len(prompt), matches))

    async def locate(self, request: Request) -> Response:
        """Every place where a block rests. The body is an `id` that /admin/match lists."""
        block = await read_struct(request, CacheBlockId)
        indexes = [host.fleet.registry.index for host in self._catalog.models()]
        return _json(Locations([place for index in indexes for place in index.locate(block)]))

    async def scale(self, request: Request) -> Response:
        """Hold the number of groups of either role, or return it to the autoscaler."""
        body = await read_body(request, ScaleRequest)
        fleet, given = self._catalog.model(body.model).fleet, body.model_dump(exclude_unset=True)
        config = fleet.config
        holds = {role: given[role.count_name] for role in Role if role.count_name in given}
        if not holds:
            raise RequestError("Give replicas or prefill_replicas.", param="replicas")
        for role, replicas in holds.items():
            try:
                if role not in config.roles:
                    raise ValueError("The server was started without --prefill-replicas")
                if replicas is not None:
                    config.check_hold(replicas, role)
            except ValueError as error:
                raise RequestError(f"{error}.", param=role.count_name) from None
        try:
            for role, replicas in holds.items():
                await fleet.discovery.hold(replicas, role)
        except Exception as error:  # Ray's errors, which this package cannot name
            raise head_is_away(error) from error
        return _json(given)

    async def clear(self, request: Request) -> Response:
        """Drop blocks in every tier, and stored responses, for a tenant, a salt or all."""
        body = await read_body(request, ClearRequest) if await request.body() else ClearRequest()
        key = self._scope(body)
        await self._notices.give(CacheCleared(key))  # first, or one could send a group old work
        fleets = [host.fleet for host in self._catalog.models()]
        return _json(ClearedSpans(await clear(fleets, self._responses, key)))

    def _scope(self, body: ClearRequest) -> CacheScope:
        named, tenant = "tenant" in body.model_fields_set, cache_name(body.tenant)
        if "cache_salt" in body.model_fields_set:
            if self._has_tenants and not named:
                raise RequestError("Say whose salt it is, with 'tenant'.", param="tenant")
            return CacheKey(tenant=tenant, salt=body.cache_salt)
        if named and tenant is None:
            raise RequestError(
                "The default tenant's blocks are known only by their salts. "
                "Give a 'cache_salt', or clear everything.",
                param="cache_salt",
            )
        return None if tenant is None else WholeTenant(tenant)

    def _known(self, name: str | None) -> str | None:
        """A lone model is meant by any name that is none of its adapters'."""
        models = self._catalog.models()
        return name if len(models) != 1 or name in models[0].adapters else None


async def _gather_blocks(found: Iterator[tuple[CacheBlockId, Location]]) -> list[HeldBlock]:
    """A long prompt has a block for every span, layer and rank, so streams get turns meanwhile."""
    blocks = []
    for block_id, location in found:
        blocks.append(HeldBlock(block_id, location))
        if len(blocks) % _BLOCKS_A_TURN == 0:
            await asyncio.sleep(0)
    return blocks


def _json(content: Any, status: int = 200) -> Response:
    headers = {"cache-control": "no-store"}
    return Response(msgspec.json.encode(content), status, headers, "application/json")
