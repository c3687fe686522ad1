"""The routes that describe the model and its tokenizer. None waits for a group, or wakes one."""

from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from kvmesh.router.api.anthropic.fields import CountTokensRequest
from kvmesh.router.api.anthropic.messages import TokenCount
from kvmesh.router.api.model import (
    Detokenized,
    DetokenizeRequest,
    ModelCard,
    ModelList,
    Tokenized,
    TokenizeRequest,
)
from kvmesh.router.api.openai.logprobs import TokenNamer
from kvmesh.router.http.body import off_loop_if, read_body
from kvmesh.router.http.errors import json_response
from kvmesh.router.http.trail import trail
from kvmesh.router.pipeline.catalog import Catalog, Offer
from kvmesh.router.pipeline.left_out import LeftOut
from kvmesh.router.pipeline.prompts import check_ids
from kvmesh.router.pipeline.service import Service


class ModelEndpoints:
    def __init__(self, catalog: Catalog[Offer]) -> None:
        self._catalog = catalog

    async def list_models(self, request: Request) -> Response:
        cards = [_card(model, name) for name, model in self._catalog.names()]
        return json_response(ModelList(cards, has_more=False))

    async def retrieve_model(self, request: Request) -> Response:
        if not (name := request.path_params["model"]):  # the list's path, with a slash after it
            return await self.list_models(request)
        return json_response(_card(self._catalog.model(name), name))

    async def tokenize(self, request: Request) -> Response:
        body = await read_body(request, TokenizeRequest)
        service = self._service_of(body.model)
        context, key = _context_length(service), body.cache_key(trail().tenant.cache_name)

        def answer() -> Response:
            tokens = service.prompts.tokens(body.source(), key, body.add_special_tokens)
            namer = TokenNamer(service.prompts.tokenizer)
            names = list(map(namer.name, tokens)) if body.return_token_strs else None
            return json_response(Tokenized(len(tokens), context, tokens, names))

        return await off_loop_if(request.state.large, answer)

    async def detokenize(self, request: Request) -> Response:
        body = await read_body(request, DetokenizeRequest)
        service = self._service_of(body.model)
        tokenizer = service.prompts.need_tokenizer("tokens")
        limits = service.backend.known_limits()
        check_ids(body.tokens, max(tokenizer.size, limits.vocab_size if limits else 0), "tokens")
        text = await off_loop_if(request.state.large, tokenizer.decode, body.tokens)
        return json_response(Detokenized(text))

    async def count_tokens(self, request: Request) -> Response:
        body = await read_body(request, CountTokensRequest)
        service = self._service_of(body.model)
        key = body.cache_key(trail().tenant.cache_name)

        def count() -> int:
            return len(service.prompts.tokens(body.conversation(LeftOut()), key))

        return json_response(TokenCount(await off_loop_if(request.state.large, count)))

    def _service_of(self, model: str | None) -> Service:
        return self._catalog.target(model).service


def _context_length(service: Service) -> int | None:
    limits = service.backend.known_limits()
    return limits.max_model_len if limits else None


def _card(model: Offer, name: str) -> ModelCard:
    service, parent = model.service, None if name in model.names else model.names[0]
    started, context = (service.started, _context_length(service)) if service else (0, None)
    since = datetime.fromtimestamp(started, UTC)
    return ModelCard(name, started, "kvmesh", context, parent, "model", name, since)
