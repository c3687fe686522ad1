"""The request fields that all the dialects share: sampling, caching and constraints."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BeforeValidator, Field

from cluster.errors import RequestError
from cluster.grammar import Choice, Ebnf, Json, Regex, Rule
from router.api import limits
from router.api.body import Body, items
from router.text.conversation import JsonObject

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], items(limits.TOKENIZED)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
StopString = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
StopStrings = Annotated[list[StopString], items(limits.STOP_STRINGS)]
CacheSalt = Annotated[str, Field(max_length=limits.SALT_LENGTH)]
# A name goes between the markers of a call, so it may hold none of their characters.
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]


def _text_only(kind: Any) -> Any:
    media = ("image", "audio", "video", "file", "document")
    if isinstance(kind, str) and any(word in kind for word in media):
        raise ValueError(f"this server takes text only, and '{kind[:40]}' parts are not supported")
    return kind


TextOnly = BeforeValidator(_text_only)


def _few_biases(biases: Any) -> Any:
    """Pydantic would check every entry before it counted them."""
    if isinstance(biases, dict) and len(biases) > limits.LOGIT_BIASES:
        raise ValueError(f"it may have at most {limits.LOGIT_BIASES} entries")
    return biases


LogitBias = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=limits.LOGIT_BIASES),
    BeforeValidator(_few_biases),
]


@dataclass(frozen=True)
class Constraint:
    rule: Rule
    param: str  # the field that asked for it


def json_constraint(kind: str, schema: JsonObject | None, param: str) -> Constraint | None:
    """What OpenAI's three response formats mean."""
    if kind == "text":
        return None
    if kind == "json_object":
        return Constraint(Json({"type": "object"}), param)
    if schema is None:
        raise RequestError(f"'{param}' of type json_schema needs a schema.", param=param)
    return Constraint(Json(schema), param)


class StructuredOutputs(Body):
    """Exactly one constraint on the output."""

    schema_: JsonObject | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], items(limits.MESSAGES, least=1)] | None = None
    grammar: str | None = Field(None, description="GBNF or Lark.")
    json_object: bool = False
    structural_tag: None = None
    whitespace_pattern: None = None
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False

    def constraint(self) -> Constraint:
        given: dict[str, Rule] = {}
        if self.schema_ is not None:
            given["json"] = Json(self._schema())
        if self.regex is not None:
            given["regex"] = Regex(self.regex)
        if self.choice is not None:
            given["choice"] = Choice(self.choice)
        if self.grammar is not None:
            given["grammar"] = Ebnf(self.grammar)
        if self.json_object:
            given["json_object"] = Json({"type": "object"})
        if len(given) != 1:
            raise RequestError(
                "'structured_outputs' needs exactly one of json, regex, choice, grammar and "
                "json_object.",
                param="structured_outputs",
            )
        name, rule = given.popitem()
        return Constraint(rule, f"structured_outputs.{name}")

    def _schema(self) -> JsonObject:
        if not isinstance(self.schema_, str):
            return self.schema_ or {}
        try:
            return msgspec.json.decode(self.schema_, type=JsonObject)
        except (msgspec.DecodeError, RecursionError) as error:
            param = "structured_outputs.json"
            raise RequestError(f"'{param}' holds no JSON schema: {error}", param=param) from error


class GenerationFields(Body):
    """Where one of these is absent and has no default, the checkpoint's own value applies."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "chat_template": (),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "moderation": (),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "store": (False,),
        "use_beam_search": (False,),
    }

    model: str | None = None
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=100, description="0 is greedy.")
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, description="0 and -1 turn it off.")
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: LogitBias = Field({})
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    min_tokens: Count = 0
    stop: StopString | StopStrings = Field([])
    stop_token_ids: Annotated[list[TokenId], items(limits.STOP_TOKENS)] = Field([])
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Keep the prompt's last so many tokens; -1 keeps what fits."
    )
    structured_outputs: StructuredOutputs | None = None
    cache_salt: CacheSalt | None = Field(None, description="Only equal salts share cached blocks.")
    priority: int = Field(0, ge=-(2**31), lt=2**31, description="Lower runs sooner.")

    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class TemplateFields(Body):
    chat_template_kwargs: JsonObject = Field({}, description="Variables for the chat template.")
