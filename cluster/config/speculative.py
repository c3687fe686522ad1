"""`--speculative-config`: where draft tokens come from, and how many a step may verify.

It also takes the objects that are written for vLLM, wherever they can mean the same.
"""

import difflib
import os
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Method = Literal["ngram", "suffix", "draft_model", "mtp"]

# A lookup's drafts cost nothing to make. A model's cost a pass each, and a head's soon go wrong.
_USUAL_TOKENS: dict[Method, int] = {"ngram": 15, "suffix": 15, "draft_model": 7, "mtp": 3}
MOST_TOKENS = 63

_LOOKUPS = ("ngram", "suffix")
_LOOKUPS_AS_MODELS = {"ngram": "ngram", "[ngram]": "ngram", "suffix": "suffix"}

ADAPTS = "a draft's length adapts to its acceptance and to the batch"
MATCHES = "a lookup weighs matches of every length"
SAME_RANKS = "drafts are made on the model's own ranks, with its settings"
_EXACT = "a draft token is kept only if the model samples it too"
_CHAIN = "a draft is one chain of tokens"

# Keys of vLLM's that change no reply, each with what kvmesh does.
IDLE_KEYS = {
    key: fact
    for fact, keys in {
        MATCHES: "prompt_lookup_max prompt_lookup_min suffix_decoding_max_tree_depth",
        ADAPTS: "disable_by_batch_size suffix_decoding_max_spec_factor "
        "suffix_decoding_min_token_prob",
        "earlier requests are kept in bounded memory": "suffix_decoding_max_cached_requests",
        SAME_RANKS: "draft_tensor_parallel_size max_model_len enforce_eager quantization "
        "attention_backend moe_backend",
        "a checkpoint's code is never run": "code_revision",
        "logprobs are those of plain decoding": "disable_logprobs",
        _EXACT: "acceptance_method rejection_sample_method posterior_threshold posterior_alpha",
        "it tunes a part of vLLM that kvmesh does not have": "disable_padded_drafter_batch "
        "disable_mqa_scorer use_local_argmax_reduction",
    }.items()
    for key in keys.split()
}
_REFUSED_KEYS = {"speculative_token_tree": _CHAIN, "parallel_drafting": "drafts are made in order"}


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    method: Method | None = None
    model: str | None = Field(default=None, min_length=1)
    revision: str | None = None
    num_speculative_tokens: int | None = Field(default=None, ge=0, le=MOST_TOKENS)

    def most_tokens(self, method: Method) -> int:
        """In one sequence's draft. Its length adapts below that."""
        asked = self.num_speculative_tokens
        return _USUAL_TOKENS[method] if asked is None else asked

    @model_validator(mode="before")
    @classmethod
    def _in_our_words(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        ours = {key: value for key, value in given.items() if _is_ours(key, value)}
        if "method" in ours:
            ours["method"] = _method(ours["method"])
        if isinstance(model := ours.get("model"), os.PathLike):
            ours["model"] = os.fspath(model)
        elif (lookup := _LOOKUPS_AS_MODELS.get(str(model))) and (
            ours.setdefault("method", lookup) == lookup
        ):
            del ours["model"]
        return ours

    @field_validator("num_speculative_tokens", mode="before")
    @classmethod
    def _no_boolean(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("should be a number; 0 turns speculation off")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.method in _LOOKUPS and self.model is not None:
            raise ValueError(
                f"method {self.method} uses no model; leave out model, or use method draft_model"
            )
        if self.method == "draft_model" and self.model is None:
            raise ValueError("method draft_model needs a model: a name on the hub, or a folder")
        if self.revision is not None and self.model is None:
            raise ValueError("revision is that of the draft model, and no model is given")
        return self


def _is_ours(key: Any, value: Any) -> bool:
    """Raises ValueError for a key that is unknown, or that asks for what cannot be had."""
    if key in SpeculativeConfig.model_fields:
        return value is not None
    if key == "suffix_decoding_max_cached_requests" and value == 0:
        raise ValueError(f"{key} cannot be 0; method ngram keeps no earlier requests")
    if key in _REFUSED_KEYS and value:
        raise ValueError(f"{key} is not supported: {_REFUSED_KEYS[key]}")
    if key not in IDLE_KEYS and key not in _REFUSED_KEYS:
        known = [*SpeculativeConfig.model_fields]
        nearest = difflib.get_close_matches(str(key), [*known, *IDLE_KEYS], n=1, cutoff=0.55)
        hint = f"did you mean {nearest[0]}?" if nearest else f"the keys are {', '.join(known)}"
        raise ValueError(f"unknown key {key!r}; {hint}")
    return False


def _method(given: Any) -> str:
    name = str(given).strip().lower().replace("-", "_")
    if name.endswith("_mtp"):  # vLLM has one for each family
        return "mtp"
    if (name := name.removesuffix("_gpu")) not in get_args(Method):
        raise ValueError(
            f"method {given!r} is not supported; use one of {', '.join(get_args(Method))}"
        )
    return name
