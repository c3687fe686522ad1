"""A request's sampling fields, checked, with the checkpoint's defaults for those left out."""

from kvmesh.cluster.protocol.request import SamplingParams
from kvmesh.router.pipeline.fields import GenerationFields
from kvmesh.router.pipeline.prompts import PromptBuilder, check_ids
from kvmesh.router.text.folder import GenerationDefaults

_GREEDY_BELOW = 1e-5


def sampling_params(
    fields: GenerationFields, defaults: GenerationDefaults, vocab_size: int
) -> SamplingParams:
    """All but what differs by prompt or dialect: the limit, seed, scores and grammar."""
    biases = {int(token): bias for token, bias in fields.logit_bias.items()}
    check_ids(biases, vocab_size, "logit_bias")
    check_ids(fields.stop_token_ids, vocab_size, "stop_token_ids")
    check_ids(allowed := fields.allowed_token_ids or (), vocab_size, "allowed_token_ids")
    ends = [token for token in defaults.end_tokens if token < vocab_size]
    stop_tokens = {*fields.stop_token_ids, *(() if fields.ignore_eos else ends)}

    def chosen(name: str) -> float:
        given = getattr(fields, name) if name in fields.model_fields_set else None
        return getattr(defaults, name) if given is None else given

    # As in transformers, an end token can be suppressed, but is no bad word.
    words = [word for word in defaults.bad_words_ids if len(word) > 1 or word[0] not in ends]
    words += [(token,) for token in defaults.suppress_tokens]
    own_minimum = "min_tokens" in fields.model_fields_set
    temperature, top_p, top_k = chosen("temperature"), chosen("top_p"), int(chosen("top_k"))
    return SamplingParams(
        max_tokens=0,
        temperature=0.0 if temperature < _GREEDY_BELOW or top_p == 0 else float(temperature),
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=float(top_p or 1),
        min_p=float(chosen("min_p")),
        repetition_penalty=float(chosen("repetition_penalty")),
        presence_penalty=float(chosen("presence_penalty")),
        frequency_penalty=float(chosen("frequency_penalty")),
        logit_bias=tuple(biases.items()),
        sequence_bias=defaults.sequence_bias,
        bad_words=tuple(words),
        allowed_token_ids=tuple(allowed),
        no_repeat_ngram_size=defaults.no_repeat_ngram_size,
        min_length=0 if own_minimum else defaults.min_length,
        min_tokens=fields.min_tokens if own_minimum else defaults.min_new_tokens,
        begin_suppress_tokens=defaults.begin_suppress_tokens,
        stop_token_ids=tuple(sorted(stop_tokens)),
    )


def bad_words(
    fields: GenerationFields, builder: PromptBuilder, vocab_size: int
) -> list[tuple[int, ...]]:
    """The tokens of each, at the start of a text and after a space."""
    texts = [lead + (word.lstrip() or word) for word in fields.bad_words for lead in ("", " ")]
    spelt = builder.need_tokenizer("bad_words").encode_all(texts) if texts else []
    return [tuple(word) for word in spelt if word and max(word) < vocab_size]
