"""New weights as in SGLang, and sleep as in vLLM. They need the admin key."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

from fastapi import FastAPI, Request, Response
from msgspec import Struct
from pydantic import Field

from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.state.orders import Announced, Control, Trainer
from kvmesh.router.hosting.host import ModelHost
from kvmesh.router.http.body import Body, items, read_body
from kvmesh.router.http.errors import head_is_away, json_response
from kvmesh.router.http.openapi import operation
from kvmesh.router.pipeline.catalog import Catalog

_MOST_TENSORS = 2**18
_MOST_NUMBERS = 2**36  # in one of them
_LINK_SECONDS = 10.0

Name = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$", max_length=4096)]
Shape = Annotated[list[Annotated[int, Field(ge=0, lt=2**40)]], items(8)]


class ModelRequest(Body):
    model: str | None = Field(None, description="Needed if there are several.")


class FromDiskRequest(ModelRequest):
    model_path: Name = Field(description="A folder that every node has, or a name on the hub.")


class TrainerRequest(ModelRequest):
    group_name: Name = "weight_update_group"


class JoinRequest(TrainerRequest):
    master_address: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,255}$")]
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(ge=1)
    world_size: int = Field(ge=2, le=2**16)
    backend: Literal["nccl", "gloo"] = "nccl"


class ReceiveRequest(TrainerRequest):
    unsupported = {"load_format": ()}  # noqa: RUF012 (a class variable of `Body`)

    names: Annotated[list[Name], items(_MOST_TENSORS, 1)]
    dtypes: Annotated[list[Name], items(_MOST_TENSORS)]
    shapes: Annotated[list[Shape], items(_MOST_TENSORS)]
    flush_cache: bool = Field(True, description="False says that more tensors will follow.")

    def tensors(self) -> list[Announced]:
        if not len(set(self.names)) == len(self.names) == len(self.dtypes) == len(self.shapes):
            message = "Each of 'names' must be there once, with one of 'dtypes' and of 'shapes'."
            raise RequestError(message, param="names")
        if max(map(math.prod, self.shapes)) > _MOST_NUMBERS:
            raise RequestError(f"A tensor has more than {_MOST_NUMBERS} numbers.", param="shapes")
        return [*map(Announced, self.names, self.dtypes, map(tuple, self.shapes))]


class Done(Struct):
    success: bool
    message: str
    system_fingerprint: str | None = None  # that new requests get, if this changed it


class Sleeping(Struct):
    is_sleeping: bool


class WeightRoutes:
    def __init__(self, catalog: Catalog[ModelHost]) -> None:
        self._catalog = catalog

    def add_to(self, app: FastAPI) -> None:
        for handler, body in (
            (self.update_weights_from_disk, FromDiskRequest),
            (self.init_weights_update_group, JoinRequest),
            (self.update_weights_from_distributed, ReceiveRequest),
            (self.destroy_weights_update_group, TrainerRequest),
            (self.sleep, None),
            (self.wake_up, None),
        ):
            path, described = f"/{handler.__name__}", operation(body, Done)
            app.add_api_route(path, handler, methods=["POST"], tags=["Training"], **described)
        app.add_api_route(
            "/is_sleeping", self.is_sleeping, tags=["Training"], **operation(None, Sleeping)
        )

    async def update_weights_from_disk(self, request: Request) -> Response:
        """Serve a checkpoint's weights. It answers when new requests get them."""
        body = await read_body(request, FromDiskRequest)
        host = await self._with_a_group(body.model)
        with _control_of(host) as control:
            await control.load(body.model_path)
        return await _done(host, "The weights are updated.")

    async def init_weights_update_group(self, request: Request) -> Response:
        """Join a trainer's process group, as its ranks from `rank_offset` on."""
        body = await read_body(request, JoinRequest)
        if body.rank_offset >= body.world_size:
            raise RequestError("'rank_offset' must be below 'world_size'.", param="rank_offset")
        with _control_of(await self._with_a_group(body.model)) as control:
            await control.join(Trainer(**body.model_dump(exclude={"model"})))
        return json_response(Done(True, "The process group is joined."))

    async def update_weights_from_distributed(self, request: Request) -> Response:
        """Receive tensors that the trainer broadcasts, and after the last ones serve them."""
        body = await read_body(request, ReceiveRequest)
        with _control_of(host := self._catalog.model(body.model)) as control:
            if not await control.receive(body.group_name, body.tensors(), body.flush_cache):
                return json_response(Done(True, "The tensors are kept until the rest have come."))
        return await _done(host, "The weights are updated.")

    async def destroy_weights_update_group(self, request: Request) -> Response:
        """Leave a trainer's process group."""
        body = await read_body(request, TrainerRequest)
        with _control_of(self._catalog.model(body.model)) as control:
            await control.leave(body.group_name)
        return json_response(Done(True, "The process group is left."))

    async def sleep(self, model: str | None = None) -> Response:
        """Let the requests under way finish, and then free the groups' memory."""
        return await self._change(model, asleep=True)

    async def wake_up(self, model: str | None = None) -> Response:
        """Load the current weights again. It answers when requests are served."""
        return await self._change(model, asleep=False)

    async def is_sleeping(self, model: str | None = None) -> Response:
        """Whether /sleep was called last."""
        with _control_of(self._catalog.model(model)) as control:
            return json_response(Sleeping(await control.is_sleeping()))

    async def _change(self, model: str | None, asleep: bool) -> Response:
        with _control_of(host := self._catalog.model(model)) as control:
            await control.sleep(asleep)
        return await _done(host, "The groups sleep." if asleep else "The groups are awake.")

    async def _with_a_group(self, model: str | None) -> ModelHost:
        """Only a group can tell whether weights fit."""
        host = self._catalog.model(model)
        if not host.fleet.registry.members:
            await host.fleet.dispatcher.wait_for_group()
        return host


@contextmanager
def _control_of(host: ModelHost) -> Iterator[Control]:
    try:
        yield host.listing.directory.control(host.listing.deployment)
    except RequestError:
        raise
    except Exception as error:  # Ray's errors, which this package cannot name
        raise head_is_away(error) from error


async def _done(host: ModelHost, message: str) -> Response:
    await host.fleet.discovery.linked(_LINK_SECONDS)
    return json_response(Done(True, message, host.fleet.registry.serving()))
