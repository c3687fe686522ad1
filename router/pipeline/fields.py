"""The request fields that all the dialects share: sampling, caching and truncation."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, WrapValidator

from kvmesh.cluster.cache.key import CacheKey
from kvmesh.cluster.config.serve import MOST_LOGPROBS
from kvmesh.router.http import limits
from kvmesh.router.http.body import Body, Hint, in_slices, items
from kvmesh.router.pipeline.constraints import ConstraintFields
from kvmesh.router.text.conversation import JsonObject
from kvmesh.router.text.tokenizer import Side

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], items(limits.TOKENIZED), WrapValidator(in_slices)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Priority = Annotated[int, Field(ge=-(2**31), lt=2**31, description="Lower runs sooner.")]
TopLogprobs = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
StopString = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
StopStrings = Annotated[list[StopString], items(limits.STOP_STRINGS)]
BadWord = Annotated[str, Field(min_length=1, max_length=limits.BAD_WORD_LENGTH)]
CacheSalt = Annotated[str, Field(max_length=limits.SALT_LENGTH)]
# A name goes between the markers of a call, so it may hold none of their characters.
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]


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


# Fields of OpenAI, vLLM and SGLang without which a reply would not be what was asked for.
_NEVER = (
    *("logprob_token_ids", "prompt_logprobs", "prompt_embeds", "input_ids"),
    *("guided_choice", "guided_grammar", "guided_json", "guided_regex", "structural_tag"),
    *("guided_whitespace_pattern", "chat_template", "moderation", "task", "watermark"),
    *("lora_path", "session_params", "custom_logit_processor", "repetition_detection"),
    *("extra_key", "bootstrap_host", "bootstrap_port", "bootstrap_room"),
)
_ONLY_IF_EMPTY = (
    *("logits_processors", "stop_regex", "custom_params", "vllm_xargs"),
    *("kv_transfer_params", "use_beam_search", "max_repetition_pattern_size"),
    *("return_hidden_states", "return_routed_experts", "return_meta_info", "return_sampling_mask"),
    *("return_input_ids_in_sglext", "return_output_ids_in_sglext"),
    *("return_prompt_text", "ec_transfer_params"),
)


class CacheFields(Body):
    cache_salt: CacheSalt | None = Field(None, description="Only equal salts share cached blocks.")

    def cache_key(self, tenant: str | None) -> CacheKey:
        """The server says whose the request is; no field can."""
        return CacheKey(tenant=tenant, salt=self.cache_salt)


class GenerationFields(ConstraintFields, CacheFields):
    """Where one of these is absent and has no default, the checkpoint's own value applies."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(_NEVER, ()),
        **dict.fromkeys(_ONLY_IF_EMPTY, (False, [], {})),
        "best_of": (1,),
        "length_penalty": (1,),
        "separate_reasoning": (True,),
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
    allowed_token_ids: Annotated[list[TokenId], items(limits.ALLOWED_TOKENS, 1)] | None = None
    bad_words: Annotated[list[BadWord], items(limits.BAD_WORDS)] = Field([])
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    min_tokens: Count = 0
    stop: StopString | StopStrings = Field([])
    stop_token_ids: Annotated[list[TokenId], items(limits.STOP_TOKENS)] = Field([])
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = Field(False, description="As include_stop_str_in_output.")
    skip_special_tokens: bool = True
    include_reasoning: bool = True
    truncate_prompt_tokens: int | None = Field(
        None, ge=-1, description="Cut the prompt to so many tokens; -1 cuts it to what fits."
    )
    truncation_side: Side = Field("left", description="The end of the prompt that is cut off.")
    priority: Priority = 0
    context_management: Hint = None
    service_tier: Hint = None
    store: Hint = None
    thinking_token_budget: Hint = None

    @property
    def keeps_stop(self) -> bool:
        return self.include_stop_str_in_output or self.no_stop_trim

    def truncation_asked(self) -> tuple[int | None, str]:
        """As `truncate_prompt_tokens`, with the name of the field that asks."""
        return self.truncate_prompt_tokens, "truncate_prompt_tokens"

    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class TemplateFields(Body):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"chat_template": ()}

    chat_template_kwargs: JsonObject = Field({}, description="Variables for the chat template.")
