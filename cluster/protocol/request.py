"""The one internal request that every HTTP dialect becomes, and what comes back for it."""

from enum import StrEnum

from msgspec import Struct

from kvmesh.cluster.cache.key import NO_KEY, CacheKey
from kvmesh.cluster.model_files.adapter import Adapter

# Priority moves a request at most this many seconds ahead or behind, so none starves.
_MOST_SHIFT = 60.0


class Grammar(Struct, frozen=True):
    """A constraint on the output, which a gateway has checked."""

    source: str  # llguidance's serialised form
    tenant: str = ""  # each has its own compiled copy, or its speed would tell of another's use


class SamplingParams(Struct, frozen=True, omit_defaults=True):
    """How a request samples tokens. The gateway has validated these and filled in the defaults."""

    max_tokens: int
    seed: int = 0  # unsigned, 64 bits
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    # These four look at the prompt and the output as one text.
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()  # on each one's last token
    bad_words: tuple[tuple[int, ...], ...] = ()  # sequences that are never completed
    no_repeat_ngram_size: int = 0  # 0 is off
    min_length: int = 0  # until then no stop token is sampled
    min_tokens: int = 0  # the same, for the output alone
    begin_suppress_tokens: tuple[int, ...] = ()  # never the output's first token
    stop_token_ids: tuple[int, ...] = ()  # with the model's end tokens, unless it ignores them
    allowed_token_ids: tuple[int, ...] = ()  # if any, nothing else is sampled
    logprobs: int | None = None  # how many alternatives beside each sampled token's own
    processed: bool = False  # those are of the distribution that is sampled, not the raw logits
    prompt_logprobs: int | None = None  # the same for the prompt's tokens, which are always raw
    score_from: int = 1  # the first of those that is scored
    grammar: Grammar | None = None


class Task(StrEnum):
    """What a group does with a request's prompt, once it is computed and cached."""

    GENERATE = "generate"
    SCORE = "score"  # sample nothing; give the prompt's scores, if `prompt_logprobs` asks for them
    EMBED = "embed"  # sample nothing; pool the prompt's hidden states
    PREFILL = "prefill"  # sample the first token, and keep the blocks for another group to pull


class PoolingMode(StrEnum):
    LAST = "last"
    SUM = "sum"
    WEIGHTED = "weighted"  # a sum, by positions that count from 1
    MAX = "max"


class Pooling(Struct, frozen=True, array_like=True):
    mode: PoolingMode = PoolingMode.LAST
    start: int = 0  # the first position that counts


class GenerateRequest(Struct, frozen=True, omit_defaults=True):
    """One prompt. Its choices share the prompt's blocks, and differ in what they sample."""

    request_id: str  # made by the gateway
    prompt: list[int]
    sampling: SamplingParams
    n: int = 1
    cache_key: CacheKey = NO_KEY
    priority: int = 0  # lower runs sooner
    # How many of the prompt's tokens the conversation's next turn is expected to share, where that
    # is short of the whole prompt. A recurrent model keeps its state there.
    resume_at: int | None = None
    task: Task = Task.GENERATE
    prediction: list[int] = []  # what the client expects much of the output to be
    # After a failed hand-over: any more of the prompt was computed for this request, and is no hit.
    cached_at_most: int | None = None
    adapter: Adapter | None = None  # its digest is in `cache_key` too
    weight: float = 1.0  # of its tenant, in a group's fair shares
    pooling: Pooling | None = None  # for `Task.EMBED`

    @property
    def samples(self) -> bool:
        return self.task not in (Task.SCORE, Task.EMBED)

    @property
    def reads_from(self) -> int | None:
        """The first position whose hidden state it needs, for which no cache can stand in."""
        if self.sampling.prompt_logprobs is not None:
            return self.sampling.score_from - 1
        pooling = self.pooling
        return pooling.start if pooling and pooling.mode is not PoolingMode.LAST else None

    @property
    def shift(self) -> float:
        """The seconds by which its priority puts it behind others, or if negative, ahead."""
        return _MOST_SHIFT * self.priority / (abs(self.priority) + 5)


class Deadline(Struct, frozen=True, array_like=True):
    """When a request's tokens are due, in seconds from when a group gets it. See `shift` too."""

    next_token: float
    token_seconds: float  # for each one after that, on average
    last_resort: float  # from then on, running sequences give way to it whatever that costs
    pauses: bool = True  # as a stream, it may pause while it is ahead
    early: float = 0.0  # its turn comes this much before its deadline


class Finish(StrEnum):
    STOP = "stop"  # a stop token, which is the last of the tokens, or the end of a grammar
    LENGTH = "length"
    CANCELLED = "cancelled"
    ERROR = "error"
    MOVED = "moved"  # a retiring group gives the sequence back; the gateway continues it elsewhere
    RECALLED = "recalled"  # the same, as the gateway asked
    PREFILLED = "prefilled"  # `Task.PREFILL` is done; the gateway continues it likewise


class TokenScore(Struct, frozen=True, array_like=True):
    """A token's log-probability, and the likeliest tokens, best first."""

    logprob: float
    top: tuple[tuple[int, float], ...] = ()


class Stay(Struct, frozen=True, array_like=True, gc=False):
    """The seconds before a choice's first token at which its group began each of these."""

    prefill: float
    pull: float | None = None


class Delta(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one choice of a request gained. Lists continue where its previous delta ended."""

    request_id: str
    choice: int
    tokens: list[int]
    finish: Finish | None = None
    scores: list[TokenScore] | None = None  # one for each of `tokens`
    # These two come whole and once, in a choice's first delta.
    cached_tokens: int | None = None
    prompt_scores: list[TokenScore] | None = None  # for prompt[score_from:]; choice 0 only
    error: str | None = None
    accepted_drafts: int = 0  # of `tokens`, those that were drafted
    rejected_drafts: int = 0  # drafted tokens that were verified, and dropped
    stay: Stay | None = None  # in a choice's first delta
    pooled: bytes | None = None  # float32, for `Task.EMBED`
