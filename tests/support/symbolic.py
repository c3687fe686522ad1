"""The real scheduler and block cache, driven step by step over a symbolic device."""

import random
from collections import defaultdict, deque
from copy import deepcopy
from dataclasses import dataclass

from msgspec.structs import replace

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.identity import CacheRepresentation
from kvmesh.cluster.cache.layout import HIDDEN_LANE, CacheLayout, Lane, LaneKind
from kvmesh.cluster.clock import VirtualClock
from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.cluster.protocol.request import Finish
from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.meter import Meter
from kvmesh.worker.cache.sizing import PoolSize
from kvmesh.worker.sampling.interface import LogitsReturnPolicy
from kvmesh.worker.scheduler.drafting import Drafting
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.scheduler import Scheduler
from tests.support.groups import Result
from tests.support.symbolic_device import SymbolicDevice
from tests.support.symbols import BLOCK

MOST_DRAFTS = 2 * BLOCK
_KV = CacheRepresentation.KEY_VALUE
FULL = Lane(LaneKind.PAGED, _KV, (0,), 2)
WINDOWED = Lane(LaneKind.PAGED, _KV, (1,), 2, window=24)
STATE = Lane(LaneKind.STATE, CacheRepresentation.RECURRENT_STATE, (2,), 2)
MODELS = {
    "dense": (FULL,),
    "windowed": (WINDOWED,),
    "mixed": (FULL, WINDOWED),
    "recurrent": (FULL, STATE),
}
# The lanes of draft models.
DRAFT_MODELS = {
    name: tuple(replace(rule, layers=(3 + n,)) for n, rule in enumerate(lanes))
    for name, lanes in MODELS.items()
}


@dataclass
class PlainSampler:
    chain: tuple = ()
    policy: LogitsReturnPolicy = LogitsReturnPolicy.ONE_CANDIDATE
    ready: bool = True


class Scripted(Drafting):
    """Drafts what `guess(seq, most)` gives, for all that wait for it: `patient` of the time."""

    def __init__(self, guess, patient=lambda: True):
        self._guess, self._patient = guess, patient

    def waiting(self, running):
        return {seq for seq in running if seq.in_flight and not seq.prefilling and self._patient()}

    def propose(self, ready, batch, rows):
        for seq in ready:
            most = min(rows, MOST_DRAFTS, seq.max_tokens - seq.n_gen - 1)
            if drafts := self._guess(seq, most)[:most]:
                rows -= len(drafts)
                yield seq, drafts


class SymbolicGroup:
    """Background work ends after a random number of steps, and a disk read fails at `failures`.

    The device runs a step at any time between its launch and its collection, which takes `seconds`.
    """

    def __init__(
        self,
        model="dense",
        blocks=64,
        host=0,
        disk=False,
        step=64,
        seqs=8,
        seed=0,
        failures=0.0,
        depth=1,
        stages=1,
        drafting=None,
        draft_model=None,
        seconds=lambda plan: 0.0,
        warm_up=None,
        adapter_slots=0,
        clock=None,
    ):
        lanes = (*MODELS[model], *DRAFT_MODELS.get(draft_model, ()), HIDDEN_LANE)
        own, late = range(len(MODELS[model])), range(len(MODELS[model]), len(lanes) - 1)
        self.layout = CacheLayout(CacheFormat("weights", BLOCK), lanes, 1)
        self.clock = clock or VirtualClock()
        costs = (2, 3, 1, 2)[: len(lanes) - 1] if len(lanes) > 2 else (1,)
        sizes = (PoolSize(costs, count * sum(costs), count) for count in (blocks, host))
        self.cache = BlockCache(self.layout, *sizes, 2 * disk, self.clock, late)
        self.scheduler = Scheduler(
            self.cache,
            Limits(
                blocks * BLOCK,
                seqs,
                step,
                depth,
                MOST_DRAFTS if drafting else 0,
                stages,
                adapter_slots,
            ),
            lambda new: [PlainSampler() for _ in new.seqs],
            drafting,
            Meter(self.clock, warm_up),
        )
        self._add, self.scheduler.add = self.scheduler.add, self._note_added
        self.counters = self.cache.counters
        self.results = defaultdict(Result)  # by sequence
        self.plans = []
        self.stalled = False  # no background work ends
        self._random = random.Random(seed)
        self._seqs = {}
        self.device = SymbolicDevice(self, self._seqs, own, late, self._random, failures, seconds)
        self._launched, self._done = deque(), deque()

    def submit(self, request, deadline=None):
        return self.scheduler.add(request, {choice: [] for choice in range(request.n)}, deadline)

    def _note_added(self, *request):
        seqs = self._add(*request)
        self._seqs |= {seq.seq_id: seq for seq in seqs}
        return seqs

    def cancel(self, seq):
        self.scheduler.end(seq, Finish.CANCELLED)

    def run(self, *requests):
        """The first choice's result, for each request."""
        seqs = [self.submit(request) for request in requests]
        self.settle()
        return [self.results[choices[0]] for choices in seqs]

    def clear(self, key):
        return sum(self.scheduler.clear(key))

    def spans(self):
        return [span for some in self.cache.spans.slices() for span in some]

    def records(self):
        return [record for span in self.spans() if (record := span.record()).places]

    def settle(self):
        for _ in range(20_000):
            if not self.step() and not self.device.background:
                assert not self.scheduler.running and not self.scheduler.waiting, "stuck"
                return
        raise AssertionError("no end in sight")

    def step(self):
        """One turn of the loop. False if there was nothing to launch or to commit."""
        self.clock.now += 0.01
        due = [action for action in self.device.background if self._random.random() < 0.4]
        for action in () if self.stalled else due:
            self.device.background.remove(action)
            report = action()
            self.cache.disk.hear(0, report)
            self.scheduler.hear(report)
        if (plan := self.scheduler.schedule()) is not None:
            self.plans.append(plan)
            self._launched.append(plan)
        in_flight = len(self._launched) + len(self._done)
        commits = in_flight and (plan is None or in_flight == self.scheduler.limits.depth)
        while self._launched and ((commits and not self._done) or self._random.random() < 0.3):
            self._done.append(self.device.run_plan(self._launched.popleft()))
        if not commits:
            return bool(in_flight)
        result, written = self._done.popleft()
        for (lane, slot), seq in written.items():
            columns = seq.table._lanes[lane]
            if slot not in seq.table._spares.slots.get(lane, ()):
                assert columns.spans[columns.slots.index(slot)] is None, "given away in flight"
        self.scheduler.commit(result)
        for seq, delta in self.scheduler.take_deltas():
            result = self.results[seq]
            result.tokens += delta.tokens
            result.finish = delta.finish
            if delta.cached_tokens is not None:
                result.cached_tokens, result.prompt_scores = (
                    delta.cached_tokens,
                    delta.prompt_scores,
                )
        return True

    def load(self):
        return self.scheduler.load(GroupState.READY)

    def audit_at_rest(self):
        """Every page is free or belongs to exactly one span, and nothing is leased."""
        spans = self.spans()
        assert all(span.held and not any(span.leases) and not span.loading for span in spans)
        for pools, tier in ((self.cache.device, "device"), (self.cache.host, "host")):
            for pool in map(deepcopy, {*pools}):
                held = [
                    page
                    for lane in pool.costs
                    for span in spans
                    for page in pool.pages[lane][getattr(span, tier)[lane]]
                ]
                assert len(held) == pool.cached.pages
                free = [pool._take_page() for _ in range(pool.free)]
                assert sorted(held + free) == list(range(pool.total))
        assert not self.cache.spare_pages
        load = self.load()
        assert (load.running, load.waiting, load.queued_tokens, load.blocks.leased) == (0, 0, 0, 0)
