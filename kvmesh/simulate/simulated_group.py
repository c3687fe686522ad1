"""One simulated group: first come, first served, with chunked prefill beside the decodes.

Transfers run beside the steps, one at a time from the host and one from peers. A sequence takes
room for its whole output when it is admitted, so nothing is preempted. A stretch of steps that only
decode is advanced in closed form. A sequence that a prefill group has computed comes with its first
token, and its pull is taken to have begun with that prefill.
"""

import heapq
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Mapping
from itertools import takewhile
from typing import Protocol

from kvmesh.cluster.clock import VirtualClock
from kvmesh.cluster.protocol.messages import BlockCounts, Load, Update
from kvmesh.simulate.cache import SimulatedSpan, TieredCache
from kvmesh.simulate.request import ROOT, Sequence
from kvmesh.simulate.scenario import Scenario
from kvmesh.worker.cache.meter import Meter, Source

_METERED_STEPS = 8  # of a stretch of decoding; the meter soon forgets earlier ones anyway


class Observer(Protocol):
    def prefilled(self, sequence: Sequence) -> None: ...

    def finished(self, sequence: Sequence) -> None: ...

    def decoded(self, tokens: int, gap: float) -> None: ...


class SimulatedGroup:
    def __init__(
        self,
        scenario: Scenario,
        block_size: int,
        cache: TieredCache,
        peers: Mapping[str, "SimulatedGroup"],
        observer: Observer,
    ) -> None:
        self.cache = cache
        self.wake_at = math.inf  # when `advance` is due
        self._scenario = scenario
        self._block_size = block_size
        self._peers = peers
        self._observer = observer
        self._clock = VirtualClock()
        self._meter = Meter(self._clock)
        self._submits = self._next_event = self._expected = 0

        self._waiting: deque[Sequence] = deque()
        self._prefilling: list[Sequence] = []
        self._decoding: list[tuple[int, int, Sequence]] = []  # a heap, by the last step of each
        self._queued_tokens = 0
        self._context = 0  # of the decoding sequences
        self._steps = 0
        self._busy_until = dict.fromkeys(Source, 0.0)

        # The work under way: one step with prefill chunks, or a stretch of steps without.
        self._began = 0.0
        self._stretch = 0
        self._chunks: list[tuple[Sequence, int]] = []

    def expect(self) -> None:
        """A sequence will come from a prefill group."""
        self._submits += 1
        self._expected += 1

    def submit(self, sequence: Sequence, now: float) -> None:
        self._expected -= sequence.prefill is not None
        held = max(len(self.cache.held(sequence.chain)), self._lendable(sequence))
        sequence.to_compute = sequence.input_length - self._tokens(sequence, held)
        self._queued_tokens += sequence.to_compute
        self._waiting.append(sequence)
        self._submits += 1
        if not self._chunks:
            self._stop_by(now)

    def advance(self) -> Update:
        """Finish the work that is due at `wake_at`, and begin the next."""
        now = self._clock.now = self.wake_at
        if self._stretch:
            self._complete(now)
        while self._waiting and self._admit(self._waiting[0], now):
            self._prefilling.append(self._waiting.popleft())
        self._begin(now)
        return self._update()

    def _complete(self, now: float) -> None:
        prefill = sum(tokens for _, tokens in self._chunks)
        for _ in range(min(self._stretch, _METERED_STEPS)):
            self._meter.stepped(prefill, (now - self._began) / self._stretch)
        if self._decoding:
            gap = (now - self._began) / self._stretch
            self._observer.decoded(self._stretch * len(self._decoding), gap)
        self._steps += self._stretch
        self._context += self._stretch * len(self._decoding)
        self._queued_tokens -= prefill
        for sequence, tokens in self._chunks:
            sequence.to_compute -= tokens
            if not sequence.to_compute:
                self._first_token(sequence, now)
        while self._decoding and self._decoding[0][0] <= self._steps:
            sequence = heapq.heappop(self._decoding)[2]
            self._context -= sequence.input_length + sequence.output_length
            self.cache.release(sequence.spans, now)
            sequence.spans, sequence.finish = [], now
            self._observer.finished(sequence)

    def _first_token(self, sequence: Sequence, now: float) -> None:
        self._prefilling.remove(sequence)
        self.cache.written(sequence.spans[: len(sequence.chain)])
        made = 2 if sequence.prefill else 1
        last_step = self._steps + sequence.output_length - made
        heapq.heappush(self._decoding, (last_step, sequence.number, sequence))
        self._context += sequence.input_length + made
        sequence.first_token = now
        self._observer.prefilled(sequence)

    def _admit(self, sequence: Sequence, now: float) -> bool:
        cache, size = self.cache, self._block_size
        if len(self._prefilling) + len(self._decoding) >= self._scenario.max_num_seqs:
            return False
        held = cache.held(sequence.chain)
        blocks = math.ceil((sequence.input_length + sequence.output_length) / size)
        if blocks - sum(span.leases > 0 for span in held) > cache.device_blocks - cache.leased:
            return False

        # The trace does not say what was generated, so the output's blocks match nothing.
        output = (b"%d.%d" % (sequence.number, n) for n in range(len(sequence.chain), blocks))
        chain = [ROOT, *sequence.chain, *output]
        spans = held + [
            SimulatedSpan(
                chain[n + 1], chain[n], n * size, self._tokens(sequence, n + 1), sequence.number
            )
            for n in range(len(held), blocks)
        ]
        cached = max(len(held), self._lendable(sequence))
        sequence.host_tokens = self._fetch(Source.HOST, [s for s in held if s.on_host], now)
        began = sequence.prefill.ready_at if sequence.prefill else now
        sequence.pulled_tokens = self._fetch(Source.PEER, spans[len(held) : cached], began)
        sequence.ready_at = max([now, *(span.ready_at for span in spans[:cached])])
        if sequence.prefill:  # the last chunk cannot leave before it is computed
            last = min(sequence.pulled_tokens, self._scenario.max_num_batched_tokens)
            sequence.ready_at = max(sequence.ready_at, now + last / self._scenario.pull_rate)
        sequence.spans, sequence.cached_tokens = spans, self._tokens(sequence, cached)
        cache.lease(spans)

        estimate = sequence.to_compute
        sequence.to_compute = sequence.input_length - sequence.cached_tokens
        self._queued_tokens += sequence.to_compute - estimate
        return True

    def _lendable(self, sequence: Sequence) -> int:
        """The blocks that the lender really has, whatever the index said."""
        if sequence.lender is None:
            return 0
        spans = self._peers[sequence.lender].cache.held(sequence.chain)
        return len(list(takewhile(lambda span: span.written, spans)))

    def _tokens(self, sequence: Sequence, blocks: int) -> int:
        return min(blocks * self._block_size, sequence.input_length)

    def _fetch(self, source: Source, spans: list[SimulatedSpan], now: float) -> int:
        tokens = sum(span.end - span.start for span in spans)
        if tokens:
            scenario = self._scenario
            rate = scenario.promotion_rate if source is Source.HOST else scenario.pull_rate
            self._busy_until[source] = done = max(now, self._busy_until[source]) + tokens / rate
            self._meter.fetched({source: tokens}, done - now)
            for span in spans:
                span.ready_at = done
        return tokens

    def _begin(self, now: float) -> None:
        budget = self._scenario.max_num_batched_tokens
        self._began, self._chunks = now, []
        for sequence in self._prefilling:
            if budget and sequence.ready_at <= now:
                self._chunks.append((sequence, min(sequence.to_compute, budget)))
                budget -= self._chunks[-1][1]
        if self._chunks:
            prefill = self._scenario.max_num_batched_tokens - budget
            self._stretch = 1
            self.wake_at = now + self._decode_seconds(1) + prefill / self._scenario.prefill_rate
            return
        self._stretch = self._decoding[0][0] - self._steps if self._decoding else 0
        self.wake_at = now + self._decode_seconds(self._stretch) if self._stretch else math.inf
        if self._prefilling:
            self._stop_by(min(sequence.ready_at for sequence in self._prefilling))

    def _decode_seconds(self, steps: int) -> float:
        """Each step lengthens every decoding sequence by one token."""
        context = steps * self._context + len(self._decoding) * steps * (steps - 1) / 2
        return steps * self._scenario.step_seconds + context * self._scenario.context_seconds

    def _stop_by(self, moment: float) -> None:
        """Cut a stretch short, at the end of the step that is under way at `moment`."""
        if not self._stretch:
            self.wake_at = min(self.wake_at, moment)
            return
        steps = bisect_left(
            range(self._stretch), moment - self._began, lo=1, key=self._decode_seconds
        )
        self._stretch, self.wake_at = steps, self._began + self._decode_seconds(steps)

    def _update(self) -> Update:
        total, leased, cached = self.cache.device_blocks, self.cache.leased, self.cache.cached
        load = Load(
            running=len(self._prefilling) + len(self._decoding),
            waiting=len(self._waiting) + self._expected,
            queued_tokens=self._queued_tokens,
            blocks=BlockCounts(total, total - leased - cached, cached, leased),
            rates=self._meter.rates(),
        )
        events, self.cache.events = self.cache.events, []
        self._next_event += len(events)
        return Update(self._next_event - len(events), events, [], load, self._submits)
