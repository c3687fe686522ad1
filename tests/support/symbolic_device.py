"""Runs a scheduler's plans on symbols, and checks every read and write."""

from collections import defaultdict
from functools import partial

from kvmesh.cluster.cache.hashing import pack_tokens
from kvmesh.cluster.cache.identity import Tier
from kvmesh.cluster.cache.layout import LaneKind
from kvmesh.worker.cache.work import AdapterLoaded, Demote, Remap, Report
from kvmesh.worker.sampling.interface import Sampled
from kvmesh.worker.scheduler.plan import DRAFTED, IN_FLIGHT, StepResult
from tests.support.symbols import BLOCK, VOCABULARY, score, symbols


class _Text:
    """What the device knows of a sequence, which may run ahead of what is committed."""

    def __init__(self, request, choice, output):
        self.tokens, self._choice = [*request.prompt, *output], choice
        self.symbols = symbols(request.cache_key, self.tokens)

    def sample(self):
        self.tokens.append(token := (self.symbols[-1] + self._choice) % VOCABULARY)
        self.symbols.append(hash((self.symbols[-1], token)))
        return token


class SymbolicDevice:
    """`seqs` has the sequences by id. `own` are the model's lanes, and `late` its drafter's."""

    def __init__(self, group, seqs, own, late, chance, failures, seconds):
        self.layout, self.cache, self.clock = group.layout, group.cache, group.clock
        self._spans, self._step_tokens = group.spans, group.scheduler.limits.step_tokens
        self._seqs, self._own, self._late = seqs, own, late
        self._random, self._failures, self._seconds = chance, failures, seconds
        self.pull = None  # takes each fetch from a peer, if it has any
        self.background = []  # actions that plans have begun
        self.memory = {Tier.DEVICE: {}, Tier.HOST: {}, Tier.DISK: {}}  # [lane, slot] -> symbols
        self._owners = {Tier.DEVICE: {}, Tier.HOST: {}}  # page -> lane, slot
        self._pages = {Tier.DEVICE: {}, Tier.HOST: {}}  # [lane, slot] -> pages
        self._tables = defaultdict(dict)
        self._texts, self._last_tokens, self._row_texts = {}, {}, {}
        self._adapters, self._row_slots = {None: None}, {}  # digests by slot, and slots by row

    def take_background(self):
        """For a caller that runs the plans itself. Each action returns any report of its own."""
        actions, self.background = self.background, []
        return actions

    def _check_adapters(self, plan):
        for load in plan.loads:
            self._adapters[load.slot] = "being written"
            self.background.append(partial(self._load_adapter, load))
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
        assert sum(len(step.input_ids) for step in plan.inputs) <= self._step_tokens
        shared = {(lane, slot) for span in self._spans() for lane, slot in enumerate(span.device)}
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
                self.background.append(lambda found=found: found)
        for op in work.copies:
            if isinstance(op, Remap):
                self._remap(Tier.DEVICE, op.lane, op.slot, op.pages)
            else:
                self._check_pages(op.lane, op.target)
                device[op.lane, op.target] = dict(device[op.lane, op.source])
        for fetch in work.fetches:
            for block, target in zip(fetch.blocks, fetch.targets, strict=True):
                device[block.lane, target] = {}
            self.background.append(partial(self.pull if fetch.lender else self._fetch, fetch))
        self.background += [partial(Report, job=sweep.job) for sweep in work.sweeps]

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
            result.scores[meta.seq_id] = [score(*pair) for pair in pairs]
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
