"""Turns a request's text or conversation into token ids, or says why this model cannot."""

from collections.abc import Collection
from dataclasses import dataclass

from kvmesh.cluster.cache.key import CacheKey, CacheScope
from kvmesh.cluster.errors import RequestError
from kvmesh.router.http import limits
from kvmesh.router.pipeline.fields import GenerationFields
from kvmesh.router.text.chat_prompts import ChatPrompt, ChatPrompts
from kvmesh.router.text.conversation import Conversation
from kvmesh.router.text.tokenizer import Side, Tokenizer

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class PromptLimit:
    """The room for a prompt, and what becomes of one that is longer."""

    context: int
    most: int  # a longer prompt is cut, or else refused
    keep: int | None = None  # what it is cut to
    side: Side = "left"
    param: str = "truncate_prompt_tokens"

    @classmethod
    def of(cls, fields: GenerationFields, context: int, output: int | None) -> "PromptLimit":
        (keep, param), side = fields.truncation_asked(), fields.truncation_side
        if not keep:
            return cls(context, context - 1)
        if keep > 0:
            keep = min(keep, context)  # a prompt that fills the context is refused, however long
            return cls(context, keep, keep, side, param)
        if output is not None and output < context:
            keep = context - max(1, output)
            return cls(context, keep, keep, side, param)
        return cls(context, context - 1, context - max(1, context // 4), side, param)

    def check(self, tokens: list[int], param: str) -> None:
        if not tokens:
            raise RequestError(f"'{param}' is empty: it must have at least one token.", param=param)
        if len(tokens) >= self.context:
            raise self.too_long(f"{len(tokens)} tokens", param)

    def too_long(self, size: str | None, param: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.context} tokens, output included, but "
            f"the prompt is too long: '{param}' has {size or f'more than {self.context} tokens'}.",
            param=param,
            code="context_length_exceeded",
        )


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer | None, chats: ChatPrompts | None) -> None:
        self.tokenizer = tokenizer
        self.chats = chats

    def clear(self, key: CacheScope) -> None:
        if self.chats:
            self.chats.encoder.clear(key)

    def need_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"'{param}' needs a tokenizer, and this model has no tokenizer.json. "
                "It serves /v1/completions with a prompt of token ids.",
                param=param,
            )
        return self.tokenizer

    def need_chat(self, param: str) -> ChatPrompts:
        self.need_tokenizer(param)
        if self.chats is None:
            raise RequestError(
                f"'{param}' needs a chat template, and this model has none. "
                "Use /v1/completions, or start the server with --chat-template.",
                param=param,
            )
        return self.chats

    def completion(
        self, given: str | list[int], special: bool, limit: PromptLimit, param: str
    ) -> list[int]:
        tokens, keep = given, limit.keep
        if isinstance(tokens, str):
            tokenizer = self.need_tokenizer(param)
            if keep:
                tokens = tokenizer.encode_part(tokens, special, limit.most + 1, limit.side)
            elif tokenizer.surely_exceeds(tokens, limit.context):
                raise limit.too_long(None, param)
            else:
                tokens = tokenizer.encode(tokens, special)
        if keep and len(tokens) > limit.most:
            tokens = tokens[-keep:] if limit.side == "left" else tokens[:keep]
        limit.check(tokens, param)
        return tokens

    def chat(
        self, chat: Conversation, special: bool, key: CacheKey, limit: PromptLimit
    ) -> ChatPrompt:
        chats = self._chats_for(chat)
        prompt = chats.prompt(chat, special, key, limit.most)
        if limit.keep and (prompt is None or len(prompt.tokens) > limit.most):
            prompt = chats.shortened(chat, special, key, limit.keep, limit.side)
            if prompt is None:
                raise RequestError(
                    f"'{limit.param}' leaves {limit.keep} tokens for the prompt, too few for "
                    f"the chat's markup, its tools and any of its text.",
                    param=limit.param,
                    code="context_length_exceeded",
                )
        if prompt is None:
            raise limit.too_long(None, chat.param)
        limit.check(prompt.tokens, chat.param)
        return prompt

    def _chats_for(self, chat: Conversation) -> ChatPrompts:
        chats = self.need_chat(chat.param)
        for name in _RESERVED_VARIABLES:
            if name in chat.variables:
                message = f"'chat_template_kwargs' may not set '{name}'."
                raise RequestError(message, param="chat_template_kwargs")
        if chat.variables.get("documents") and not chats.format.takes_documents:
            raise RequestError(
                "'documents' is not supported by this model, whose chat template has no place "
                "for them. Put their text in a message.",
                param="documents",
                code="unsupported_parameter",
            )
        return chats

    def tokens(
        self, source: Conversation | str | list[int], key: CacheKey, special: bool | None = None
    ) -> list[int]:
        """For the routes that no context length bounds. `special` defaults to true for text."""
        if isinstance(source, Conversation):
            prompt = self._chats_for(source).prompt(source, special is True, key, limits.TOKENIZED)
            if prompt is None:
                raise _over_limit(source.param)
            return prompt.tokens
        if not isinstance(source, str):
            return source
        tokenizer = self.need_tokenizer("prompt")
        if tokenizer.surely_exceeds(source, limits.TOKENIZED):
            raise _over_limit("prompt")
        return tokenizer.encode(source, special is not False)


def indexed(alone: str, count: int, listed: str | None = None) -> list[str]:
    """What errors call each of a request's inputs."""
    return [alone] if count == 1 else [f"{listed or alone}[{n}]" for n in range(count)]


def _over_limit(param: str) -> RequestError:
    return RequestError(f"'{param}' is over the limit of {limits.TOKENIZED} tokens.", param=param)


def check_ids(tokens: Collection[int], vocab_size: int, param: str) -> None:
    if (highest := max(tokens, default=0)) >= vocab_size:
        message = f"'{param}' has the token id {highest}, outside the vocabulary of {vocab_size}."
        raise RequestError(message, param=param)
