"""The routes that run the model. Each reads its dialect's body, and names what writes the reply."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from kvmesh.router.api.anthropic.fields import MessagesRequest
from kvmesh.router.api.anthropic.messages import MessageWriter
from kvmesh.router.api.openai.chat import ChatRequest, ChatWriter
from kvmesh.router.api.openai.completions import CompletionRequest, CompletionWriter
from kvmesh.router.api.openai.responses import ResponseWriter
from kvmesh.router.api.openai.responses_fields import ResponsesRequest, ResponsesTurn
from kvmesh.router.api.retrieval import EmbeddingsRequest, RerankRequest
from kvmesh.router.endpoints.stored_responses import StoredResponses
from kvmesh.router.http.body import read_into
from kvmesh.router.pipeline.catalog import Catalog, Offer
from kvmesh.router.pipeline.handler import GenerationResponse, RetrievalResponse
from kvmesh.router.pipeline.spec import GenerationSpec


class GenerateEndpoints:
    def __init__(self, catalog: Catalog[Offer], stored: StoredResponses) -> None:
        self._catalog = catalog
        self._stored = stored

    async def create_completion(self, request: Request) -> Response:
        body, spec = await read_into(request, CompletionRequest, lambda body: (body, body.spec()))
        return GenerationResponse(self._catalog, request, spec, CompletionWriter, body)

    async def create_chat_completion(self, request: Request) -> Response:
        body, spec = await read_into(request, ChatRequest, lambda body: (body, body.spec()))
        return GenerationResponse(self._catalog, request, spec, ChatWriter, body)

    async def create_embedding(self, request: Request) -> Response:
        body, inputs = await read_into(request, EmbeddingsRequest, lambda b: (b, b.inputs()))
        return RetrievalResponse(self._catalog, request, inputs, body.reply)

    async def rerank(self, request: Request) -> Response:
        body, inputs = await read_into(request, RerankRequest, lambda b: (b, b.inputs()))
        return RetrievalResponse(self._catalog, request, inputs, body.reply)

    async def create_message(self, request: Request) -> Response:
        body, spec = await read_into(request, MessagesRequest, lambda body: (body, body.spec()))
        return GenerationResponse(self._catalog, request, spec, MessageWriter, body)

    async def create_response(self, request: Request) -> Response:
        def translate(body: ResponsesRequest) -> tuple[ResponsesTurn, GenerationSpec | None]:
            turn = self._stored.begin(body)
            return turn, None if turn.refers_back else turn.spec()

        turn, spec = await read_into(request, ResponsesRequest, translate)
        if spec is None:  # it may be long, however short the body was
            turn, request.state.large = await self._stored.with_history(turn), True
            spec = await asyncio.to_thread(turn.spec)
        return GenerationResponse(self._catalog, request, spec, ResponseWriter, turn)
