"""Loading and unloading adapters while the server runs, as in vLLM. They need the admin key."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from kvmesh.cluster.config.adapters import AdapterName
from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.router.admin.notices import AdaptersChanged, Notices
from kvmesh.router.backend import Superseded
from kvmesh.router.hosting.host import ModelHost
from kvmesh.router.http.body import Body, read_body
from kvmesh.router.http.errors import head_is_away
from kvmesh.router.http.openapi import operation
from kvmesh.router.pipeline.catalog import Catalog
from kvmesh.router.pipeline.service import Service


class UnloadAdapterRequest(Body):
    lora_name: AdapterName


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str = Field(
        pattern=r"^[^\x00-\x1f]+$", max_length=4096, description="A folder, or a name on the hub."
    )
    load_inplace: bool = Field(False, description="Replace an adapter that has this name.")
    model: str | None = Field(None, description="Its base, if several models take adapters.")


class AdapterRoutes:
    def __init__(self, catalog: Catalog[ModelHost], notices: Notices) -> None:
        self._catalog = catalog
        self._notices = notices

    def add_to(self, app: FastAPI) -> None:
        for handler, body in (
            (self.load_lora_adapter, LoadAdapterRequest),
            (self.unload_lora_adapter, UnloadAdapterRequest),
        ):
            path, described = f"/v1/{handler.__name__}", operation(body, str)
            app.add_api_route(path, handler, methods=["POST"], tags=["Operating"], **described)

    async def load_lora_adapter(self, request: Request) -> Response:
        """Serve an adapter under a name. It answers once every gateway does."""
        body = await read_body(request, LoadAdapterRequest)
        service, adapter = await self._read(body)
        await self._change(self._base_of(body), service, body.lora_name, adapter)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload_lora_adapter(self, request: Request) -> Response:
        """Stop serving an adapter. Its requests that are under way finish."""
        name = (await read_body(request, UnloadAdapterRequest)).lora_name
        host = next((host for host in self._catalog.models() if name in host.adapters), None)
        if host is None or host.service is None:
            message = f"No adapter is named '{name}'."
            raise RequestError(message, param="lora_name", status=404, code="model_not_found")
        await self._change(host, host.service, name, None)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def _read(self, body: LoadAdapterRequest) -> tuple[Service, Adapter]:
        """If the model is updated meanwhile, it is tried on the new version."""
        while True:
            host = self._base_of(body)
            service = self._catalog.target(host.names[0]).service
            try:
                return service, await host.adapter_table.read(service, body.lora_path)
            except Superseded:
                if self._catalog.target(host.names[0]).service is service:
                    raise

    def _base_of(self, body: LoadAdapterRequest) -> ModelHost:
        """Raises unless the name is free there. That can change while an adapter is being read."""
        name, owner = body.lora_name, dict(self._catalog.names()).get(body.lora_name)
        hosts = [self._catalog.model(body.model)] if body.model else self._catalog.models()
        able = [host for host in hosts if host.fleet.config.adapter_slots]
        if owner is not None and (name in owner.names or owner not in able):
            raise RequestError(f"The name '{name}' belongs to another model.", param="lora_name")
        if owner is not None and not body.load_inplace:
            message = f"The adapter '{name}' is loaded already. To replace it, set 'load_inplace'."
            raise RequestError(message, param="lora_name")
        if not able:
            raise RequestError("The model takes no adapters. Start it with --enable-lora.")
        if owner is None and len(able) > 1:
            names = ", ".join(f"'{host.names[0]}'" for host in able)
            message = f"'model' is required, since several take adapters: {names}."
            raise RequestError(message, param="model", code="missing_parameter")
        return owner or able[0]

    async def _change(
        self, host: ModelHost, service: Service, name: str, adapter: Adapter | None
    ) -> None:
        try:
            await host.adapter_table.change(service, name, adapter)
        except Exception as error:  # Ray's errors, which this package cannot name
            raise head_is_away(error) from error
        await self._notices.give(AdaptersChanged())
