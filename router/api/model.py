"""The bodies and replies of the routes that describe the model and its tokenizer."""

from datetime import datetime

from msgspec import Struct

from kvmesh.cluster.errors import RequestError
from kvmesh.router.api.openai.chat_fields import ChatMessages, ConversationFields
from kvmesh.router.http.body import Body
from kvmesh.router.pipeline.fields import CacheFields, TokenIds
from kvmesh.router.pipeline.left_out import LeftOut
from kvmesh.router.text.conversation import Conversation


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    max_model_len: int | None  # None until the first group has loaded
    parent: str | None  # an adapter's model
    type: str  # from here on, the fields of Anthropic's model list
    display_name: str
    created_at: datetime


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]
    has_more: bool


class PromptBody(ConversationFields, CacheFields):
    """Either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | TokenIds | None = None
    messages: ChatMessages | None = None
    add_special_tokens: bool | None = None

    def source(self) -> Conversation | str | list[int]:
        if self.messages is not None and self.prompt is None:
            return self.conversation(self.messages, LeftOut())
        if self.messages is not None or self.prompt is None:
            raise RequestError("Give either 'prompt' or 'messages'.", param="prompt")
        return self.prompt


class TokenizeRequest(PromptBody):
    """Either `prompt` or `messages`."""

    return_token_strs: bool = False


class Tokenized(Struct):
    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds


class Detokenized(Struct):
    prompt: str
