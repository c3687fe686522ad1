"""Checks what a request wants scored, and finds where each prompt's scores begin."""

from kvmesh.cluster.errors import RequestError
from kvmesh.router.http.limits import ECHOED
from kvmesh.router.pipeline.prompts import indexed
from kvmesh.router.pipeline.spec import GenerationSpec


def check_logprobs(spec: GenerationSpec, most: int) -> None:
    asked = (spec.logprobs_param, spec.logprobs), ("prompt_logprobs", spec.prompt_logprobs)
    for param, count in asked:
        if (count or 0) > most:
            message = f"Invalid '{param}': it may be at most {most}, the server's --max-logprobs."
            raise RequestError(message, param=param, code="invalid_value")
    if spec.prompt_logprobs is not None and spec.fields.stream:
        raise RequestError("'prompt_logprobs' cannot be streamed.", param="prompt_logprobs")
    if spec.score_from not in (None, -1) and spec.prompt_top is None:
        message = "'logprob_start_len' needs 'prompt_logprobs', or 'echo' with 'logprobs'."
        raise RequestError(message, param="logprob_start_len")


def first_scored(spec: GenerationSpec, prompts: list[list[int]]) -> list[int]:
    """For each prompt. Nothing predicts its first token, so that has no score."""
    start, firsts = spec.score_from if spec.prompt_top is not None else None, []
    for prompt, name in zip(prompts, indexed("the prompt", len(prompts), "prompt"), strict=True):
        if (start or 0) > len(prompt):
            message = f"'logprob_start_len' is beyond the {len(prompt)} tokens of {name}."
            raise RequestError(message, param="logprob_start_len")
        firsts.append(len(prompt) if start == -1 else max(1, start or 0))
    if spec.echo or spec.prompt_top is not None:
        shown = sum(
            len(p) + (len(p) - n + 1) * (spec.prompt_top or 0)
            for p, n in zip(prompts, firsts, strict=True)
        )
        if shown * spec.n > ECHOED:
            param = "echo" if spec.echo else "prompt_logprobs"
            message = (
                f"'{param}' would repeat more than the limit of {ECHOED} tokens and alternatives."
            )
            raise RequestError(message, param=param)
    return firsts
