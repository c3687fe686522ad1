"""Runs the real scheduler's plans on symbols in place of tensors, and checks every read and write.

The symbol of a position is a hash of the cache key and all tokens up to it. So a step that reads
the right symbols has the right keys, values and states, whatever path they took through the cache.
"""

import random
from collections import defaultdict, deque
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.hashing import pack_tokens
from kvmesh.cluster.cache.identity import CacheRepresentation, Tier
from kvmesh.cluster.cache.layout import HIDDEN_LANE, CacheLayout, Lane, LaneKind
from kvmesh.cluster.clock import VirtualClock
from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.cluster.protocol.request import Finish, TokenScore
from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.meter import Meter
from kvmesh.worker.cache.sizing import PoolSize
from kvmesh.worker.cache.work import AdapterLoaded, Demote, Remap, Report
from kvmesh.worker.sampling.interface import LogitsReturnPolicy, Sampled
from kvmesh.worker.scheduler.drafting import Drafting
from kvmesh.worker.scheduler.limits import Limits
from kvmesh.worker.scheduler.plan import DRAFTED, IN_FLIGHT, StepResult
from kvmesh.worker.scheduler.scheduler import Scheduler
from tests.support.groups import Result

BLOCK = 16
VOCABULARY = 50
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


def text(seed, length):
    """Texts of different seeds differ from their first token on."""
    return [seed + 50, *random.Random(seed).choices(range(50), k=length - 1)]


def symbols(key, tokens):
    chain = [hash(tuple(key.root_bytes()))]
    for token in tokens:
        chain.append(hash((chain[-1], token)))
    return chain[1:]


def expected_output(request, choice):
    symbol, tokens = symbols(request.cache_key, request.prompt)[-1], []
    for _ in range(request.sampling.max_tokens):
        tokens.append((symbol + choice) % VOCABULARY)
        if tokens[-1] in request.sampling.stop_token_ids:
            break
        symbol = hash((symbol, tokens[-1]))
    return tokens


def expected_scores(request):
    known = symbols(request.cache_key, request.prompt)
    return [_score(*pair) for pair in zip(known, request.prompt[1:], strict=False)]


def _score(symbol, token):
    return TokenScore(-float(hash((symbol, token)) % 1000))


class _Text:
    """What the device knows of a sequence, which may run ahead of what is committed."""

    def __init__(self, request, choice, output):
        self.tokens, self._choice = [*request.prompt, *output], choice
        self.symbols = symbols(request.cache_key, self.tokens)

    def sample(self):
        self.tokens.append(token := (self.symbols[-1] + self._choice) % VOCABULARY)
        self.symbols.append(hash((self.symbols[-1], token)))
        return token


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
        self._own, self._late = range(len(MODELS[model])), range(len(MODELS[model]), len(lanes) - 1)
        self.layout = CacheLayout(CacheFormat("weights", BLOCK), lanes, 1)
        self.clock = clock or VirtualClock()
        costs = (2, 3, 1, 2)[: len(lanes) - 1] if len(lanes) > 2 else (1,)
        sizes = (PoolSize(costs, count * sum(costs), count) for count in (blocks, host))
        self.cache = BlockCache(self.layout, *sizes, 2 * disk, self.clock, self._late)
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
        self.pull = None  # takes each fetch from a peer, if it has any
        self.counters = self.cache.counters
        self.results = defaultdict(Result)  # by sequence
        self.plans = []
        self.stalled = False  # no background work ends
        self._random = random.Random(seed)
        self._failures, self._seconds = failures, seconds
        self.memory = {Tier.DEVICE: {}, Tier.HOST: {}, Tier.DISK: {}}  # [lane, slot] -> symbols
        self._owners = {Tier.DEVICE: {}, Tier.HOST: {}}  # page -> lane, slot
        self._pages = {Tier.DEVICE: {}, Tier.HOST: {}}  # [lane, slot] -> pages
        self._tables = defaultdict(dict)
        self._seqs, self._texts, self._last_tokens, self._row_texts = {}, {}, {}, {}
        self._background = []
        self._adapters, self._row_slots = {None: None}, {}  # digests by slot, and slots by row
        self._launched, self._done = deque(), deque()

    def submit(self, request, deadline=None):
        return self.scheduler.add(request, {choice: [] for choice in range(request.n)}, deadline)

    def _note_added(self, *request):
        seqs = self._add(*request)
        self._seqs |= {seq.seq_id: seq for seq in seqs}
        return seqs

    def take_background(self):
        """For a caller that runs the plans itself. Each action returns any report of its own."""
        actions, self._background = self._background, []
        return actions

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
            if not self.step() and not self._background:
                assert not self.scheduler.running and not self.scheduler.waiting, "stuck"
                return
        raise AssertionError("no end in sight")

    def step(self):
        """One turn of the loop. False if there was nothing to launch or to commit."""
        self.clock.now += 0.01
        due = [action for action in self._background if self._random.random() < 0.4]
        for action in () if self.stalled else due:
            self._background.remove(action)
            report = action()
            self.cache.disk.hear(0, report)
            self.scheduler.hear(report)
        if (plan := self.scheduler.schedule()) is not None:
            self.plans.append(plan)
            self._launched.append(plan)
        in_flight = len(self._launched) + len(self._done)
        commits = in_flight and (plan is None or in_flight == self.scheduler.limits.depth)
        while self._launched and ((commits and not self._done) or self._random.random() < 0.3):
            self._done.append(self.run_plan(self._launched.popleft()))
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

    def _check_adapters(self, plan):
        for load in plan.loads:
            self._adapters[load.slot] = "being written"
            self._background.append(partial(self._load_adapter, load))
        self._row_slots |= {row: plan.adapted.get(row) for _, row in plan.started}
        for step in plan.inputs:
            wanted = self._seqs[step.metadata.seq_id].request.cache_key.adapter
            assert self._adapters[self._row_slots[step.kv_cache.row]] == wanted

    def _load_adapter(self, load):
        if load.adapter.digest == "broken":
            return Report(adapter=AdapterLoaded(load.slot, "it is broken"))
        self._adapters[load.slot] = load.adapter.digest
        return Report(adapter=AdapterLoaded(load.slot))

    def run_plan(self, plan):
        self.clock.now += self._seconds(plan)
        for new in plan.added:
            for each in new.seqs:
                request = self._seqs[each.seq_id].request
                self._texts[each.seq_id] = _Text(request, each.choice, each.output)
        for each in plan.work.catch_ups:
            text, end = self._row_texts[each.row], each.start + len(each.tokens) // 4
            assert each.tokens == pack_tokens(text.tokens[each.start : end])
            self._layers(self._late, each.row, each.start, text.symbols[:end], each.state)
        self._row_texts |= {row: self._texts[seq_id] for seq_id, row in plan.started}
        self._move(plan.work)
        self._check_adapters(plan)
        for write in plan.table_writes:
            self._tables[write.lane, write.row].update(enumerate(write.slots, write.column))
        assert sum(len(step.input_ids) for step in plan.inputs) <= self.scheduler.limits.step_tokens
        shared = {(lane, slot) for span in self.spans() for lane, slot in enumerate(span.device)}
        result, written = StepResult(), {}
        for step in plan.inputs:
            slots = self._compute(step, result)
            assert not slots & shared, "a sealed block was written"
            assert not slots & written.keys(), "two sequences wrote one block"
            written |= dict.fromkeys(slots, self._seqs[step.metadata.seq_id])
        return result, written

    def _move(self, work):
        device, host, disk = self.memory.values()
        for op in work.exports:
            if isinstance(op, Demote):
                self._remap(Tier.HOST, op.lane, op.host_slot, op.host_pages)
                host[op.lane, op.host_slot] = dict(device[op.lane, op.device_slot])
            else:
                block = op.block
                disk[block.lane, block.span.hash] = dict(
                    self.memory[block.tier][block.lane, block.slot]
                )
                found = Report(saves=1, found=[(block.span, block.lane)])
                self._background.append(lambda found=found: found)
        for op in work.copies:
            if isinstance(op, Remap):
                self._remap(Tier.DEVICE, op.lane, op.slot, op.pages)
            else:
                self._check_pages(op.lane, op.target)
                device[op.lane, op.target] = dict(device[op.lane, op.source])
        for fetch in work.fetches:
            for block, target in zip(fetch.blocks, fetch.targets, strict=True):
                device[block.lane, target] = {}
            self._background.append(partial(self.pull if fetch.lender else self._fetch, fetch))
        self._background += [partial(Report, job=sweep.job) for sweep in work.sweeps]

    def _remap(self, tier, lane, slot, pages):
        """Whatever had one of these pages is lost, and so is what the slot had before."""
        if lane == len(self.layout.lanes) - 1:
            return
        self._pages[tier][lane, slot] = pages
        self.memory[tier].pop((lane, slot), None)
        for page in pages:
            if (owner := self._owners[tier].get(page)) and page in self._pages[tier][owner]:
                self.memory[tier].pop(owner, None)
            self._owners[tier][page] = lane, slot

    def _check_pages(self, lane, slot):
        if len(self.cache.device[lane].costs) > 1:
            owners = {self._owners[Tier.DEVICE][p] for p in self._pages[Tier.DEVICE][lane, slot]}
            assert owners == {(lane, slot)}, "a slot was written whose pages are another's"

    def _fetch(self, fetch):
        report = Report(job=fetch.job)
        for index, (block, target) in enumerate(zip(fetch.blocks, fetch.targets, strict=True)):
            key = (block.lane, block.span.hash if block.tier is Tier.DISK else block.slot)
            if block.tier is Tier.DISK and self._random.random() < self._failures:
                report.failed.append(index)
                report.lost.append((block.span.hash, block.lane))
            else:
                self._check_pages(block.lane, target)
                self.memory[Tier.DEVICE][block.lane, target] = dict(self.memory[block.tier][key])
        return report

    def _layers(self, lanes, row, start, truth, state, drafts=0):
        """Compute from `start` to the end of `truth` in some lanes. Returns the blocks written."""
        device, end, written = self.memory[Tier.DEVICE], len(truth), set()
        for lane in lanes:
            rule = self.layout.lanes[lane]
            if rule.kind is LaneKind.STATE:
                slot = dict(state.slots)[lane]
                assert not start or device[lane, slot] == {"state": truth[start - 1]}
                slots = [slot, *state.spares.get(lane, ())]
                for slot, symbol in zip(slots, truth[end - 1 - drafts :], strict=False):
                    device[lane, slot] = {"state": symbol}
                    written.add((lane, slot))
                continue
            table = self._tables[lane, row]
            for position in range(start, end):
                written.add(slot := (lane, table[position // BLOCK]))
                device.setdefault(slot, {})[position % BLOCK] = truth[position]
            for position in range(rule.first_needed(start), end):
                assert device[lane, table[position // BLOCK]][position % BLOCK] == truth[position]
        for block in written:
            self._check_pages(*block)
        return written

    def _compute(self, step, result):
        device, meta, start = self.memory[Tier.DEVICE], step.metadata, step.kv_cache.length
        text, end = self._texts[meta.seq_id], start + len(step.input_ids)
        assert list(step.position_ids) == list(range(start, end))
        row, sure = step.kv_cache.row, end - meta.drafts
        ids = [self._last_tokens[row] if token == IN_FLIGHT else token for token in step.input_ids]
        assert ids[: sure - start] == text.tokens[start:sure]
        truth, written = text.symbols[:sure], set()
        for place in range(sure - start, len(ids)):
            if ids[place] == DRAFTED:
                right = (truth[-1] + self._seqs[meta.seq_id].choice) % VOCABULARY
                ids[place] = right + (self._random.random() < 0.3)
            truth.append(hash((truth[-1], ids[place])))
        if self._late and step.input_ids[-1:] == [DRAFTED]:
            first = start - len(meta.unseen)
            assert meta.unseen == text.tokens[first:start]
            state, guesses = step.recurrent_state, meta.drafts - 1
            written |= self._layers(self._late, row, first, truth[:-1], state, guesses)
        if step.input_ids:
            written |= self._layers(self._own, row, start, truth, step.recurrent_state, meta.drafts)
        hidden = len(self.layout.lanes) - 1
        if meta.keep_hidden:
            written.add((hidden, meta.keep_hidden))
            device[hidden, meta.keep_hidden] = {"hidden": truth[end - 1]}
        if not step.input_ids:
            assert device[hidden, meta.use_hidden] == {"hidden": truth[end - 1]}
        if meta.score_targets:
            pairs = zip(truth[start + meta.score_skip : end], meta.score_targets, strict=False)
            result.scores[meta.seq_id] = [_score(*pair) for pair in pairs]
        if step.logits_policy is not None:
            assert len(text.tokens) == sure
            sampled = [text.sample()]
            for draft in ids[sure - start :]:
                if draft != sampled[-1]:
                    break
                sampled.append(text.sample())
            self._last_tokens[row] = sampled[-1]
            result.sampled.append(Sampled(sampled))
        return written
