"""Plans requests to embed and to rerank, and turns what the groups give into vectors and scores."""

import math
from pathlib import Path

import numpy as np
from msgspec.structs import replace as amend
from numpy.typing import NDArray

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.tenants import Tenant
from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.model_files.sentence_files import read_sentence_model
from kvmesh.cluster.protocol.request import (
    GenerateRequest,
    Pooling,
    PoolingMode,
    SamplingParams,
    Task,
    TokenScore,
)
from kvmesh.router.backend import ModelLimits
from kvmesh.router.pipeline.left_out import LeftOut
from kvmesh.router.pipeline.plan import RequestPlan
from kvmesh.router.pipeline.prompts import PromptBuilder, check_ids
from kvmesh.router.pipeline.retrieval_prompts import Inputs, RetrievalPrompts
from kvmesh.router.pipeline.run import PromptRun
from kvmesh.router.text.reply import ReplyRules

_MODES = {
    "lasttoken": PoolingMode.LAST,
    "weightedmean": PoolingMode.WEIGHTED,
    "max": PoolingMode.MAX,
}


class Retrieval:
    """`plan` blocks while it tokenises."""

    def __init__(self, folder: Path, builder: PromptBuilder, config: ServeConfig) -> None:
        self._model = read_sentence_model(folder)
        self.prompts = RetrievalPrompts(folder, self._model, builder, config.chat_template)

    def plan(
        self,
        inputs: Inputs,
        limits: ModelLimits,
        request_id: str,
        adapter: Adapter | None,
        tenant: Tenant,
    ) -> RequestPlan:
        if problem := self._model.problem:
            message = f"This model's sentence-transformers files cannot be used: {problem}."
            raise RequestError(message, param="model", code="unsupported_model")
        key = inputs.fields.cache_key(tenant.cache_name)
        made = self.prompts.made(inputs, key, limits.max_model_len)
        mode, requests = _MODES.get(self._model.mode, PoolingMode.SUM), []
        for place, prompt in enumerate(made):
            check_ids(prompt.tokens, limits.vocab_size, prompt.param)
            request = GenerateRequest(
                f"{request_id}-{place}" if place else request_id,
                prompt.tokens,
                SamplingParams(0),
                cache_key=key.under(adapter.digest if adapter else None),
                priority=inputs.fields.priority,
                resume_at=prompt.skipped or None,
                adapter=adapter,
                weight=tenant.weight,
            )
            if answers := prompt.answers:
                # With nothing else allowed, the two scores differ as the two logits do.
                check_ids(answers, limits.vocab_size, "model")
                only = SamplingParams(1, allowed_token_ids=answers, logprobs=2, processed=True)
                requests.append(amend(request, sampling=only))
            else:
                pooling = Pooling(mode, min(prompt.skipped, len(prompt.tokens) - 1))
                requests.append(amend(request, task=Task.EMBED, pooling=pooling))
        return RequestPlan(requests, ReplyRules(), LeftOut())

    def vector(self, prompt: PromptRun, dimensions: int | None = None) -> NDArray[np.float32]:
        pooling, length = prompt.request.pooling, len(prompt.request.prompt)
        assert pooling is not None and prompt.pooled is not None
        vector, count = np.frombuffer(prompt.pooled, np.float32), length - pooling.start
        if (dimensions or 0) > len(vector):
            message = f"'dimensions' may be at most {len(vector)} for this model."
            raise RequestError(message, param="dimensions")
        if not np.isfinite(vector).all():
            raise RequestError("The model's hidden states are not finite.", status=500)
        divisors = {
            "mean": count,
            "mean_sqrt_len_tokens": math.sqrt(count),
            "weightedmean": count * (pooling.start + 1 + length) / 2,
        }
        vector = vector[:dimensions] / np.float32(divisors.get(self._model.mode, 1))
        return _unit(vector) if self._model.normalized else vector

    def relevance(self, prompts: list[PromptRun], scores: list[list[TokenScore]]) -> list[float]:
        """Of each document. `scores` are those of each prompt's output."""
        if not (answers := prompts[0].request.sampling.allowed_token_ids):
            query, *documents = (_unit(self.vector(prompt)) for prompt in prompts)
            return [float(query @ document) for document in documents]
        found = [[dict(each[0].top)[token] for token in answers] for each in scores]
        return [math.exp(yes) if self._model.sigmoid else yes - no for yes, no in found]


def _unit(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    return vector / np.float32(max(float(np.linalg.norm(vector)), 1e-12))
