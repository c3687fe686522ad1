"""What a gateway knows of one group's load: its last report, and the requests sent since."""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass

from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.cluster.protocol.messages import Load
from kvmesh.router.routing.decision import Decision


@dataclass(slots=True, eq=False)
class Flight:
    """One request, from when it is sent to a group until it ends there."""

    group: "GroupLoad"
    number: int  # among the `Submit`s and `Expect`s of the connection, from 0
    sequences: int
    new_tokens: int  # to compute
    room: int  # tokens of the device pool that it is to take
    blocks: list[bytes]  # the hashes of its prompt
    promised: list[bytes]  # those that the group lacked
    unreported: bool = True
    prefilled: bool = False
    active: bool = True


class BlockCounter(Counter[bytes]):
    """How many requests have each block. A block that none has is not a key."""

    def release(self, blocks: list[bytes]) -> None:
        for block in blocks:
            count = self.pop(block)
            if count > 1:
                self[block] = count - 1


class GroupLoad:
    def __init__(
        self, group_id: str, layout: CacheLayout, pool_tokens: int, max_num_seqs: int, turn: float
    ) -> None:
        self.id = group_id
        self.layout = layout
        self.pool_tokens = pool_tokens
        self.max_num_seqs = max_num_seqs
        self.turn = turn  # of equally good groups, the lowest is next
        self.load = Load()
        self.own_sequences = 0
        self.unreported_sequences = 0
        self.unreported_tokens = 0
        self.promised = BlockCounter()
        self._sent = 0
        self._unstarted = self._unstarted_room = 0  # of the flights that are not prefilled
        self._unreported: deque[Flight] = deque()

    def observe(self, load: Load, submits: int | None) -> None:
        self.load = load
        while submits and self._unreported and self._unreported[0].number < submits:
            self._reported(self._unreported.popleft())

    def expected(self, blocks: list[bytes], matched_len: int) -> int:
        """`matched_len`, or more if a request in flight is about to write the next blocks."""
        size, promised = self.layout.block_size, self.promised
        first = matched_len // size
        if first >= len(blocks) or blocks[first] not in promised:
            return matched_len
        return size * bisect_left(blocks, True, first, key=lambda block: block not in promised)

    def fullness(self, waiting: float) -> float:
        """The share of the pool that is leased, or wanted by `waiting` requests like our own."""
        wanted = waiting * self._unstarted_room / self._unstarted if self._unstarted else 0
        return (self.load.blocks.leased * self.layout.block_size + wanted) / self.pool_tokens

    def send(self, decision: Decision) -> Flight:
        matched_len = decision.chosen.match.matched_len
        blocks = decision.prompt.hashes(self.layout).blocks
        flight = Flight(
            group=self,
            number=self._sent,
            sequences=decision.choices,
            new_tokens=decision.new_tokens,
            room=decision.prompt_len - (decision.chosen.expected - matched_len),
            blocks=blocks,
            promised=[] if decision.handed else blocks[matched_len // self.layout.block_size :],
        )
        self._sent += 1
        self._unreported.append(flight)
        self.own_sequences += flight.sequences
        self.unreported_sequences += flight.sequences
        self.unreported_tokens += flight.new_tokens
        self._unstarted += flight.sequences
        self._unstarted_room += flight.room
        self.promised.update(flight.promised)
        return flight

    def prefilled(self, flight: Flight) -> None:
        if not flight.prefilled:
            flight.prefilled = True
            self._unstarted -= flight.sequences
            self._unstarted_room -= flight.room
            self.promised.release(flight.promised)

    def finish(self, flight: Flight) -> None:
        flight.active = False
        self.prefilled(flight)
        self._reported(flight)
        self.own_sequences -= flight.sequences

    def _reported(self, flight: Flight) -> None:
        if flight.unreported:
            flight.unreported = False
            self.unreported_sequences -= flight.sequences
            self.unreported_tokens -= flight.new_tokens
