"""What a gateway knows of one group's load: its last report, and the requests sent since."""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass

from cluster.layout import CacheLayout
from cluster.messages import Load


@dataclass(slots=True, eq=False)
class Flight:
    """One request, from when it is sent to a group until it ends there."""

    group: "GroupView"
    number: int  # among the `Submit`s of the connection, from 0
    sequences: int
    new_tokens: int
    blocks: list[bytes]  # the hashes of its prompt
    promised: list[bytes]  # those that the group lacked; empty once it is prefilled
    unreported: bool = True
    active: bool = True


class BlockCounter(Counter[bytes]):
    """How many requests have each block. A block that none has is not a key."""

    def release(self, blocks: list[bytes]) -> None:
        for block in blocks:
            count = self.pop(block)
            if count > 1:
                self[block] = count - 1


class GroupView:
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

    def send(self, blocks: list[bytes], matched_len: int, new_tokens: int, choices: int) -> Flight:
        promised = blocks[matched_len // self.layout.block_size :]
        flight = Flight(self, self._sent, choices, new_tokens, blocks, promised)
        self._sent += 1
        self._unreported.append(flight)
        self.own_sequences += choices
        self.unreported_sequences += choices
        self.unreported_tokens += new_tokens
        self.promised.update(promised)
        return flight

    def prefilled(self, flight: Flight) -> None:
        self.promised.release(flight.promised)
        flight.promised = []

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
