"""What a gateway knows of one group's load: its last report, and the requests sent since."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.cluster.protocol.messages import AdapterLoad, Load, Queued
from kvmesh.router.routing.decision import Decision
from kvmesh.router.routing.speeds import Speeds

_UNMEASURED_LOAD_STEPS = 5
_DISPLACING = 3.0  # loads that one counts as if it displaces an adapter, which may be wanted again


@dataclass(slots=True, eq=False)
class Flight:
    """One request, from when it is sent to a group until it ends there."""

    group: "GroupLoad"
    number: int  # among the `Submit`s and `Expect`s of the connection, from 0
    sequences: int
    new_tokens: int  # to compute
    room: int  # tokens of the device pool that it is to take
    due: float  # seconds from when it was sent
    blocks: list[bytes]  # the hashes of its prompt
    promised: list[bytes]  # those that the group lacked
    adapter: str | None = None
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
        self._landmarks = BlockCounter()  # of this gateway's requests here
        self._awaited_adapters: Counter[str] = Counter()  # by requests with no token yet
        self._sent = 0
        self._unreported_room = 0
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

    def adapter_wait(self, digest: str, speeds: Speeds) -> float:
        """The seconds until an adapter is in a slot. This gateway's requests in flight count."""
        slots = self.load.adapters or AdapterLoad()
        if digest in slots.resident or digest in self._awaited_adapters:
            return 0.0
        coming = len(self._awaited_adapters.keys() - set(slots.resident))
        loading = slots.load_seconds or _UNMEASURED_LOAD_STEPS * speeds.step_seconds
        if slots.empty_slots > coming:
            return loading
        ending = speeds.reply_tokens / 2 * speeds.step_seconds
        return _DISPLACING * loading + (0.0 if slots.idle_slots > coming else ending)

    def sharers(self, blocks: list[bytes], matched_len: int) -> int:
        """How many of this gateway's requests here have at least half of that prefix."""
        own = _landmarks(blocks[: matched_len // self.layout.block_size])
        return self._landmarks.get(own[-1], 0) if own else 0

    def fullness(self, gateways: float = 1.0) -> float:
        """The share of the pool that is leased or wanted, if so many gateways send as we do."""
        wanted = self.load.waiting_tokens + gateways * self._unreported_room
        return (self.load.blocks.leased * self.layout.block_size + wanted) / self.pool_tokens

    def queue(self, gateways: float) -> Sequence[Queued]:
        """The prefill that it has yet to do, in the order of deadlines."""
        reported = self.load.backlog.queue
        if not self.unreported_tokens:
            return reported
        flights = (flight for flight in self._unreported if flight.unreported)
        sent = [Queued(flight.due, round(gateways * flight.new_tokens)) for flight in flights]
        return sorted([*reported, *sent], key=attrgetter("due"))

    def send(self, decision: Decision) -> Flight:
        matched_len = decision.chosen.match.matched_len
        blocks = decision.prompt.hashes(self.layout).blocks
        flight = Flight(
            group=self,
            number=self._sent,
            sequences=decision.choices,
            new_tokens=decision.new_tokens,
            room=decision.prompt_len - (decision.chosen.expected - matched_len),
            due=decision.due,
            blocks=blocks,
            promised=[] if decision.handed else blocks[matched_len // self.layout.block_size :],
            adapter=decision.prompt.key.adapter,
        )
        if flight.adapter is not None:
            self._awaited_adapters[flight.adapter] += 1
        self._sent += 1
        self._unreported.append(flight)
        self.own_sequences += flight.sequences
        self.unreported_sequences += flight.sequences
        self.unreported_tokens += flight.new_tokens
        self._unreported_room += flight.room
        self.promised.update(flight.promised)
        self._landmarks.update(_landmarks(blocks))
        return flight

    def prefilled(self, flight: Flight) -> None:
        if not flight.prefilled:
            flight.prefilled = True
            self.promised.release(flight.promised)
            if flight.adapter is not None:
                self._awaited_adapters -= Counter([flight.adapter])

    def finish(self, flight: Flight) -> None:
        flight.active = False
        self.prefilled(flight)
        self._reported(flight)
        self._landmarks.release(_landmarks(flight.blocks))
        self.own_sequences -= flight.sequences

    def _reported(self, flight: Flight) -> None:
        if flight.unreported:
            flight.unreported = False
            self.unreported_sequences -= flight.sequences
            self.unreported_tokens -= flight.new_tokens
            self._unreported_room -= flight.room


def _landmarks(blocks: list[bytes]) -> list[bytes]:
    """The first, second, fourth and so on."""
    return [blocks[2**power - 1] for power in range(len(blocks).bit_length())]
