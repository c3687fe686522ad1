"""How a model's cache is divided: into lanes of layers with one rule each, and over ranks.

The scheduler, index, tiers and router see lanes only, so none of them branches on the model.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from enum import StrEnum

from msgspec import Struct

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.identity import CacheBlockId, CacheRankIdentity, CacheRepresentation, Tier


class LaneKind(StrEnum):
    PAGED = "paged"  # a block for each span of tokens: keys and values, or an MLA latent
    STATE = "state"  # one recurrent state, valid only at the end of its span
    HIDDEN = "hidden"  # the last hidden state at the end of its span, for pending logits


class Lane(Struct, frozen=True):
    """Layers that share one cache rule. One slot of a lane holds one span of all its layers."""

    kind: LaneKind
    representation: CacheRepresentation | None  # None for the hidden lane
    layers: tuple[int, ...]  # global layer numbers
    heads: int  # units that ranks divide; 0 if every rank holds the same bytes
    window: int = 0  # a token sees this many positions, itself included; 0 is all

    @property
    def forgets(self) -> bool:
        """Whether a sequence leaves the lane's earlier blocks behind as it goes on."""
        return bool(self.window) or self.kind is LaneKind.STATE

    def first_needed(self, position: int) -> int:
        """The first position of a paged lane that the token at `position` attends to."""
        return max(0, position - self.window + 1) if self.window else 0

    def head_range(self, rank: int, size: int) -> range:
        return head_range(self.heads, rank, size) if self.heads else range(1)


HIDDEN_LANE = Lane(LaneKind.HIDDEN, None, (), 0)


def split(total: int, part: int, parts: int) -> range:
    """Part `part` of `total` items in `parts` runs; the first runs take the remainder."""
    size, extra = divmod(total, parts)
    start = part * size + min(part, extra)
    return range(start, start + size + (part < extra))


def head_range(heads: int, rank: int, size: int) -> range:
    """The KV heads of a rank. With more ranks than heads, neighbouring ranks hold the same one."""
    if size <= heads:
        return split(heads, rank, size)
    head = next(head for head in range(heads) if rank in split(size, head, heads))
    return range(head, head + 1)


def coordinates(rank: int, tensor_ranks: int, stages: int) -> tuple[int, int]:
    """A rank's stage, and its place among that stage's ranks."""
    return stages - 1 - rank // tensor_ranks, rank % tensor_ranks


class CacheLayout(Struct, frozen=True):
    """A group's cache. Groups with equal formats can exchange blocks, whatever their ranks.

    Ranks are numbered stage by stage from the last, so that rank 0, which schedules, also samples.
    The last stage also has a drafter's layers, and the hidden lane.
    """

    format: CacheFormat
    lanes: tuple[Lane, ...]  # the model's lanes, then HIDDEN_LANE
    ranks: int  # of all stages
    cuts: tuple[int, ...] = ()  # the first layer of each stage but the first
    expert_parallel: bool = False  # a stage's tensor ranks are its expert ranks too

    @property
    def stages(self) -> int:
        return len(self.cuts) + 1

    @property
    def tensor_ranks(self) -> int:
        return self.ranks // self.stages

    def stage_of(self, layer: int) -> int:
        return bisect_right(self.cuts, layer)

    def layers_of(self, lane: int, stage: int) -> tuple[int, ...]:
        """It may have none of a lane."""
        return tuple(layer for layer in self.lanes[lane].layers if self.stage_of(layer) == stage)

    def has_lane(self, lane: int, stage: int) -> bool:
        if self.lanes[lane].kind is LaneKind.HIDDEN:
            return stage == self.stages - 1
        return bool(self.layers_of(lane, stage))

    def ranks_of(self, stage: int) -> range:
        first = (self.stages - 1 - stage) * self.tensor_ranks
        return range(first, first + self.tensor_ranks)

    def keepers(self, lane: int) -> list[int]:
        """The ranks that store and move it off the device. Of equal copies, a stage keeps one."""
        stages = [stage for stage in range(self.stages) if self.has_lane(lane, stage)]
        count = self.tensor_ranks if self.lanes[lane].heads else 1
        return sorted(rank for stage in stages for rank in self.ranks_of(stage)[:count])

    @property
    def block_size(self) -> int:
        return self.format.block_size

    def mask_of(self, kind: LaneKind) -> int:
        """The bit mask of the lanes of that kind."""
        return sum(1 << lane for lane, rule in enumerate(self.lanes) if rule.kind is kind)

    def resumable(self, ends: Sequence[int], held: Sequence[int]) -> int:
        """How many spans of a chain a sequence can skip: the most after which all lanes resume.

        Span i is block i, ends at `ends[i]` and has the lanes in the bit mask `held[i]`.
        """
        count = len(ends)
        while count:
            usable = min(self._usable(lane, ends, held, count) for lane in range(len(self.lanes)))
            if usable == count:
                break
            count = usable
        return count

    def _usable(self, lane: int, ends: Sequence[int], held: Sequence[int], count: int) -> int:
        """`count` if the lane can resume after that many spans, else a smaller upper bound."""
        rule, bit = self.lanes[lane], 1 << lane
        if rule.kind is LaneKind.STATE:
            return next((n for n in range(count, 0, -1) if held[n - 1] & bit), 0)
        if rule.kind is LaneKind.PAGED:
            first = rule.first_needed(ends[count - 1]) // self.block_size
            return next((n for n in range(first, count) if not held[n] & bit), count)
        return count

    def block_ids(self, lane: int, session_id: int, start: int, end: int) -> Iterator[CacheBlockId]:
        """The ids that one span has in one lane: one for each layer and rank of its stage."""
        rule = self.lanes[lane]
        if rule.representation is None:
            return
        owners = [self._owners(rule, stage) for stage in range(self.stages)]
        for layer in rule.layers:
            for owner in owners[self.stage_of(layer)]:
                yield CacheBlockId(session_id, layer, rule.representation, start, end, owner)

    def has_block(self, lane: int, block: CacheBlockId) -> bool:
        """Whether the block is among the `block_ids` of its span in that lane."""
        rule = self.lanes[lane]
        return (
            block.representation == rule.representation
            and block.global_layer in rule.layers
            and block.rank in self._owners(rule, self.stage_of(block.global_layer))
        )

    def holders(self, block: CacheBlockId, tier: Tier) -> Sequence[int | None]:
        """The ranks that hold one of its `block_ids` in that tier. None stands for all."""
        if block.rank is None:
            return [None]
        ranks = self.ranks_of(block.rank.pipeline_rank or 0)
        if (share := block.rank.tensor_parallel_rank) is not None:
            return [ranks[share]]
        return ranks if tier == Tier.DEVICE else ranks[:1]

    def _owners(self, rule: Lane, stage: int) -> Sequence[CacheRankIdentity | None]:
        if rule.heads:
            return [self.rank_identity(rank) for rank in self.ranks_of(stage)]
        return [CacheRankIdentity(pipeline_rank=stage) if self.cuts else None]

    def rank_identity(self, rank: int) -> CacheRankIdentity:
        stage, share = coordinates(rank, self.tensor_ranks, self.stages)
        return CacheRankIdentity(
            pipeline_rank=stage if self.cuts else None,
            tensor_parallel_rank=share,
            expert_parallel_rank=share if self.expert_parallel else None,
            tensor_parallel_size=self.tensor_ranks,
        )
