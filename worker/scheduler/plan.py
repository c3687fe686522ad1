"""What the scheduler tells every rank to do in one step, and what the step gave.

Ranks get a request's prompt once, in `StepPlan.added`, and after that only differences.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.protocol.request import Pooling, SamplingParams, TokenScore
from kvmesh.worker.cache.work import CacheWork, RecurrentStateHandle, TableWrite
from kvmesh.worker.sampling.interface import LogitsReturnPolicy, Sampled

# In `input_ids`: the token that the sequence's previous step samples. Only the device has it yet.
IN_FLIGHT = -1
# And a draft that the ranks make as the step begins, with a draft model or head.
DRAFTED = -2


class KVCacheHandle(Struct, array_like=True, gc=False):
    """A sequence's paged cache: a row of the ranks' block tables, and of their sampler state."""

    row: int
    length: int  # positions that are written before this step


class StepMetadata(Struct, array_like=True, gc=False):
    seq_id: int
    drafts: int = 0  # the last this many of `input_ids` are guesses, which the step verifies
    use_hidden: int = 0  # slot of a kept hidden state that stands in for the forward pass
    keep_hidden: int = 0  # slot in which to keep the last position's hidden state
    score_targets: list[int] | None = None  # tokens to score, one for each position
    score_skip: int = 0  # positions before the first of those
    score_top: int = 0
    unseen: list[int] | None = None  # the tokens before `input_ids` that the draft model lacks
    pool: Pooling | None = None  # of this input's positions, or of its kept hidden state


class DecodeInput(Struct, array_like=True, gc=False):
    """One sequence's input to a step: a token, a prefill chunk, or none if logits are pending."""

    request_id: str
    input_ids: list[int]
    kv_cache: KVCacheHandle
    recurrent_state: RecurrentStateHandle | None
    position_ids: Sequence[int]
    metadata: StepMetadata
    logits_policy: LogitsReturnPolicy | None  # None if the step samples no token for it

    @property
    def batch_size(self) -> int:
        """The sequences in this input. A step is a list of inputs, so it is always 1."""
        return 1


class NewSequence(Struct, array_like=True):
    seq_id: int
    choice: int
    output: list[int]  # what it produced on another group


class NewRequest(Struct, array_like=True):
    sampling: SamplingParams
    prompt: list[int]
    seqs: list[NewSequence]


class LoadAdapter(Struct, array_like=True):
    """Fill a slot beside the steps. No sequence uses it until every rank has reported."""

    slot: int
    adapter: Adapter


class StepPlan(Struct, omit_defaults=True):
    number: int
    committed: int  # the steps up to this number are no longer in flight
    added: list[NewRequest] = []
    removed: list[int] = []
    started: list[tuple[int, int]] = []  # sequences that take a row, and that row
    adapted: dict[int, int] = {}  # those of the rows that have an adapter, with its slot
    loads: list[LoadAdapter] = []
    work: CacheWork = field(default_factory=CacheWork)
    table_writes: list[TableWrite] = []
    inputs: list[DecodeInput] = []  # single tokens and drafts, then chunks, then those with none
    decodes: int = 0  # how many of those only sample, from one token and its drafts


class StepResult(Struct):
    sampled: list[Sampled] = []  # for each input that has a `logits_policy`, in their order
    scores: dict[int, list[TokenScore]] = {}  # of prompt tokens, by `seq_id`
    pooled: dict[int, bytes] = {}  # float32, likewise
