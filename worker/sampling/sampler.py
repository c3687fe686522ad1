"""What the host keeps of one sequence's sampler. The rest is in its row: see `rows.py`."""

import math
from collections.abc import Sequence

from kvmesh.cluster.protocol.request import SamplingParams
from kvmesh.worker.sampling.filters import Filter, MinP, Temperature, TopK, TopP
from kvmesh.worker.sampling.grammar import GrammarState
from kvmesh.worker.sampling.interface import LogitsReturnPolicy, Readback, Sampled, Stage

MIN_TEMPERATURE = 1e-5  # below this sampling is greedy
MAX_TEMPERATURE = 1e9  # as good as uniform, and still finite in float32
MAX_CANDIDATE_TOP_K = 1024  # a larger top_k looks at full logits


class SequenceSampler:
    def __init__(
        self,
        params: SamplingParams,
        choice: int,
        prompt: Sequence[int],
        output: Sequence[int],
        vocab_size: int,
        edits: Sequence[Stage],
        grammar: GrammarState | None,
    ) -> None:
        self.params, self.choice, self.prompt = params, choice, prompt
        self.output = list(output)  # as far as it has been read
        self.edits = edits
        self.grammar = grammar
        self.row = -1
        self.unread: Readback[object] | None = None  # noted only if a stage needs that token

        greedy = params.temperature < MIN_TEMPERATURE or params.top_k == 1
        self.temperature = 0.0 if greedy else min(params.temperature, MAX_TEMPERATURE)
        self.filters = {} if greedy else _filters(params, vocab_size)
        self.top_k = params.top_k if TopK in self.filters else 0
        if self.top_k > MAX_CANDIDATE_TOP_K:
            self.policy = LogitsReturnPolicy.FULL_LOGITS
        elif self.filters or params.logprobs is not None:
            self.policy = LogitsReturnPolicy.TOP_CANDIDATES
        else:
            self.policy = LogitsReturnPolicy.ONE_CANDIDATE

    @property
    def chain(self) -> Sequence[Stage]:
        return [*self.edits, Temperature(self.temperature), *self.filters.values()]

    @property
    def ready(self) -> bool:
        return self.grammar is None or self.grammar.ready

    def forced(self) -> list[int]:
        return self.grammar.forced() if self.grammar else []

    def accept(self, token: int, peak: float) -> Sampled:
        """`peak` is not finite if the row held a NaN or an infinity, or allowed no token."""
        grammar = self.grammar
        if math.isfinite(peak):
            self.output.append(token)
            return Sampled([token], None, grammar is not None and grammar.accept(token))
        if grammar is not None and grammar.error:
            return Sampled([], error=f"the grammar failed: {grammar.error}")
        if peak == -math.inf:
            return Sampled([], error="the request's constraints leave no token to sample")
        return Sampled([], error="the model's logits are NaN or infinite")


def _filters(params: SamplingParams, vocab_size: int) -> dict[type[Filter], Filter]:
    filters: list[Filter] = []
    if 0 < params.top_k < vocab_size:
        filters.append(TopK(params.top_k))
    if params.top_p < 1:
        filters.append(TopP(params.top_p))
    if params.min_p > 0:
        filters.append(MinP(params.min_p))
    return {type(each): each for each in filters}
