"""A group's own check of a request. Gateways check all this too, but one bad id would end it."""

from kvmesh.cluster.protocol.request import GenerateRequest, Task


def problem_with(
    request: GenerateRequest,
    outputs: dict[int, list[int]],
    context: int,
    vocab_size: int,
    adapters: bool,
) -> str | None:
    if not request.prompt:
        return "the prompt is empty"
    if request.adapter is not None and not adapters:
        return "this group was started without --enable-lora"
    if request.cache_key.adapter != (request.adapter and request.adapter.digest):
        return "the cache key does not name the request's adapter"
    longest = len(request.prompt) + max(map(len, outputs.values()), default=0)
    if longest + request.samples > context:
        return f"{longest} tokens leave no room in this group's context of {context}"
    if not 0 <= (request.reads_from or 0) < len(request.prompt):
        return "the first position to score or to pool is outside the prompt"
    if (request.task is Task.EMBED) != (request.pooling is not None):
        return "a request has a pooling only if it is to embed"
    sampling = request.sampling
    biased = [token for token, _ in sampling.logit_bias]
    texts = request.prompt, request.prediction, *outputs.values()
    for tokens in (*texts, sampling.stop_token_ids, sampling.allowed_token_ids, biased):
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
            return f"a token id is outside the vocabulary of {vocab_size}"
    return None
