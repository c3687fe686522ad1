"""Turns a request's text or conversation into token ids, or says why this model cannot."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from starlette.requests import Request

from cluster.errors import RequestError
from router.api import limits
from router.api.body import off_loop_if, read_body
from router.api.chat_fields import ChatMessages, ConversationFields
from router.api.fields import CacheSalt, TokenIds
from router.text.chat import ChatFormat, load_chat_format
from router.text.conversation import Conversation
from router.text.tokenizer import Tokenizer, load_tokenizer

Prompts = Sequence[str | list[int]]

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


class PromptBody(ConversationFields):
    """Either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | TokenIds | None = None
    messages: ChatMessages | None = None
    add_special_tokens: bool | None = None
    cache_salt: CacheSalt | None = None


@dataclass(frozen=True)
class PromptQuery:
    tokens: list[int]
    cache_salt: str | None


class Prompter:
    def __init__(self, folder: Path, chat_template: str | None) -> None:
        self.tokenizer = load_tokenizer(folder)
        special_tokens = self.tokenizer.named if self.tokenizer else {}
        self._chat = load_chat_format(folder, chat_template, special_tokens)

    def need_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"'{param}' needs a tokenizer, and this model has no tokenizer.json. "
                "It serves /v1/completions with a prompt of token ids.",
                param=param,
            )
        return self.tokenizer

    def need_chat(self, param: str) -> ChatFormat:
        self.need_tokenizer(param)
        if self._chat is None:
            raise RequestError(
                f"'{param}' needs a chat template, and this model has none. "
                "Use /v1/completions, or start the server with --chat-template.",
                param=param,
            )
        return self._chat

    def render(self, conversation: Conversation) -> str:
        chat = self.need_chat(conversation.param)
        for name in _RESERVED_VARIABLES:
            if name in conversation.variables:
                message = f"'chat_template_kwargs' may not set '{name}'."
                raise RequestError(message, param="chat_template_kwargs")
        if conversation.effort and conversation.effort.thinks and not chat.takes_effort:
            param = conversation.effort.param
            raise RequestError(
                f"'{param}' is not supported: this model does not think.", param=param
            )
        return chat.render(conversation)

    def encode(
        self, text: str, add_special_tokens: bool, param: str, context: int | None = None
    ) -> list[int]:
        """Refuses a text that is far over the `context` length without tokenising all of it."""
        tokenizer = self.need_tokenizer(param)
        if not tokenizer.surely_exceeds(text, context or limits.TOKENIZED):
            return tokenizer.encode(text, add_special_tokens)
        if context:
            raise too_long(f"more than {context} tokens", context, param)
        raise RequestError(
            f"'{param}' is over the limit of {limits.TOKENIZED} tokens.", param=param
        )

    def conversation_tokens(self, conversation: Conversation, special: bool = False) -> list[int]:
        return self.encode(self.render(conversation), special, conversation.param)

    def tokens(self, body: PromptBody) -> list[int]:
        if body.messages is not None and body.prompt is None:
            conversation = body.conversation(body.messages)
            return self.conversation_tokens(conversation, body.add_special_tokens is True)
        if body.messages is not None or body.prompt is None:
            raise RequestError("Give either 'prompt' or 'messages'.", param="prompt")
        if isinstance(body.prompt, str):
            return self.encode(body.prompt, body.add_special_tokens is not False, "prompt")
        return body.prompt

    async def read(self, request: Request) -> PromptQuery:
        """The tokens that a completion or a chat with this request's body would start from."""
        body = await read_body(request, PromptBody)
        tokens = await off_loop_if(request.state.large, self.tokens, body)
        return PromptQuery(tokens, body.cache_salt)


def too_long(size: str, context: int, param: str) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {context} tokens, output included, "
        f"but the prompt is too long: '{param}' has {size}.",
        param=param,
        code="context_length_exceeded",
    )


def check_ids(tokens: Collection[int], vocab_size: int, param: str) -> None:
    if (highest := max(tokens, default=0)) >= vocab_size:
        message = f"'{param}' has the token id {highest}, outside the vocabulary of {vocab_size}."
        raise RequestError(message, param=param)
