"""Puts the dialects' routes on the gateway's application."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from kvmesh.cluster.state.response_store import ResponseStore
from kvmesh.router.api import model, retrieval
from kvmesh.router.api.anthropic import messages
from kvmesh.router.api.anthropic.fields import CountTokensRequest, MessagesRequest
from kvmesh.router.api.openai import chat, completions
from kvmesh.router.api.openai.responses_fields import ResponsesRequest
from kvmesh.router.api.openai.responses_objects import DeletedResponse, ResponseObject
from kvmesh.router.endpoints.generate import GenerateEndpoints
from kvmesh.router.endpoints.model import ModelEndpoints
from kvmesh.router.endpoints.stored_responses import StoredResponses
from kvmesh.router.http.errors import AnthropicError, add_error_handlers
from kvmesh.router.http.openapi import add_document, operation
from kvmesh.router.pipeline.catalog import Catalog, Offer

Handler = Callable[[Request], Awaitable[Response]]


def add_routes(app: FastAPI, catalog: Catalog[Offer], store: ResponseStore | None = None) -> None:
    """Without a `store`, no response is kept."""
    kept = StoredResponses(store)
    generate, about = GenerateEndpoints(catalog, kept), ModelEndpoints(catalog)

    def add(
        path: str, handler: Handler, tag: str, described: dict[str, Any], method: str = "GET"
    ) -> None:
        extra, name = described["openapi_extra"], handler.__name__
        if variables := re.findall(r"{(\w+)", path):
            extra["parameters"] = [
                {"name": variable, "in": "path", "required": True, "schema": {"type": "string"}}
                for variable in variables
            ]
        methods = ["POST" if "requestBody" in extra else method]
        app.add_api_route(
            path, handler, methods=methods, name=name, operation_id=name, tags=[tag], **described
        )

    add("/v1/models", about.list_models, "OpenAI", operation(None, model.ModelList))
    add("/v1/models/{model:path}", about.retrieve_model, "OpenAI", operation(None, model.ModelCard))
    add(
        "/v1/completions",
        generate.create_completion,
        "OpenAI",
        operation(completions.CompletionRequest, completions.Completion, stream=True),
    )
    add(
        "/v1/chat/completions",
        generate.create_chat_completion,
        "OpenAI",
        operation(chat.ChatRequest, chat.ChatCompletion, stream=True),
    )
    add(
        "/v1/responses",
        generate.create_response,
        "OpenAI",
        operation(ResponsesRequest, ResponseObject, stream=True),
    )
    embeds = operation(retrieval.EmbeddingsRequest, retrieval.Embeddings)
    add("/v1/embeddings", generate.create_embedding, "OpenAI", embeds)
    add(
        "/v1/rerank",
        generate.rerank,
        "Cohere",
        operation(retrieval.RerankRequest, retrieval.Ranking),
    )
    app.add_api_route("/v2/rerank", generate.rerank, methods=["POST"], include_in_schema=False)
    stored = "/v1/responses/{response_id}"
    add(stored, kept.retrieve_response, "OpenAI", operation(None, ResponseObject))
    add(stored, kept.delete_response, "OpenAI", operation(None, DeletedResponse), "DELETE")
    add(
        "/v1/messages",
        generate.create_message,
        "Anthropic",
        operation(MessagesRequest, messages.MessageObject, stream=True, error=AnthropicError),
    )
    add(
        "/v1/messages/count_tokens",
        about.count_tokens,
        "Anthropic",
        operation(CountTokensRequest, messages.TokenCount, error=AnthropicError),
    )
    add("/tokenize", about.tokenize, "Tokens", operation(model.TokenizeRequest, model.Tokenized))
    add(
        "/detokenize",
        about.detokenize,
        "Tokens",
        operation(model.DetokenizeRequest, model.Detokenized),
    )
    add_error_handlers(app)
    add_document(app)
