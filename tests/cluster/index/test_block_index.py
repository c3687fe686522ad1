"""The index equals the groups' truth, and its lookups equal a plain search of that truth."""

import random
from collections import Counter, defaultdict

import pytest
from msgspec.structs import replace

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.identity import CacheBlockId, CacheRankIdentity, CacheRepresentation, Tier
from kvmesh.cluster.cache.key import CacheKey
from kvmesh.cluster.cache.layout import LaneKind
from kvmesh.cluster.index import BlockIndex, CopyAdvice, Location, Match, Prompt, records
from kvmesh.cluster.protocol.messages import Copies, Load, Place, Snapshot
from tests.support.spans import FULL, LATENT, STATE, WINDOW, announce, chain, layout_of, update

LAYOUTS = {
    "full": layout_of(FULL),
    "two full": layout_of(FULL, LATENT),
    "full and window": layout_of(WINDOW, FULL),
    "window": layout_of(WINDOW),
    "narrow window": layout_of(replace(WINDOW, window=2)),
    "hybrid": layout_of(FULL, STATE),
    "recurrent": layout_of(STATE),
}


def random_tokens(rng):
    return [int(rng.random() < 0.08) for _ in range(rng.randint(1, 22))]


class Truth:
    """A group that gains, moves and drops spans at random."""

    def __init__(self, layout, rng):
        self.layout, self.rng = layout, rng
        self.records = {}
        self.next_event = 0

    def step(self):
        rng = self.rng
        if self.records and rng.random() < 0.4:
            victims = rng.sample(list(self.records.values()), min(4, len(self.records)))
            events = [replace(record, places=()) for record in victims]
        else:
            events = [
                replace(record, places=self.places(), session_id=rng.choice([0, 7, 2**64 - 1]))
                for record in chain(self.layout, random_tokens(rng))
            ]
        for event in events:
            self.records[event.hash] = event
        self.records = {span: record for span, record in self.records.items() if record.places}
        self.next_event += len(events)
        return update(self.next_event - len(events), events)

    def places(self):
        return tuple(
            Place(lane, tier, self.rng.randrange(100))
            for lane, rule in enumerate(self.layout.lanes)
            if self.rng.random() < (0.3 if rule.kind is LaneKind.STATE else 0.92)
            for tier in self.rng.sample(list(Tier), self.rng.randint(1, 2))
        )

    def blocks(self):
        for r in self.records.values():
            for place in r.places:
                for block in self.layout.block_ids(place.lane, r.session_id, r.start, r.end):
                    yield block, place

    def snapshot(self):
        return Snapshot(self.next_event, list(self.records.values()), Load())

    def match(self, prompt):
        """Try every length, longest first."""
        size, hashes = self.layout.block_size, prompt.hashes(self.layout)
        hidden = len(self.layout.lanes) - 1
        for length in range(len(prompt), 0, -1):
            ends = [*range(size, length, size), length]
            records = [self.records.get(hashes.ending_at(end)) for end in ends]
            places = [[p for p in r.places if p.lane != hidden] if r else [] for r in records]
            held = [sum({1 << place.lane for place in own}) for own in places]
            if held[-1] and self.layout.resumable(ends, held) == len(ends):
                tokens = [0, 0, 0]
                for block, own in enumerate(places):
                    nearest = [min(q.tier for q in own if q.lane == p.lane) for p in own]
                    tokens[max(nearest, default=0)] += ends[block] - block * size
                return Match(length, *tokens)
        return None


def assert_agree(index, truths, rng):
    held = {spans.id: {r.hash: r for r in spans.records()} for spans in index.capture()}
    assert held == {group: truth.records for group, truth in truths.items()}
    for _ in range(5):
        prompt = Prompt(random_tokens(rng))
        expected = {group: m for group, truth in truths.items() if (m := truth.match(prompt))}
        assert index.match(prompt) == expected
    places = defaultdict(Counter)
    for group, truth in truths.items():
        for block, place in truth.blocks():
            slot = None if place.tier == Tier.DISK else place.slot
            places[block][group, place.tier.name.lower(), slot] += 1
    for block in rng.sample(list(places), min(3, len(places))):
        for sought in (block, replace(block, session_id=7), replace(block, end=block.end + 1)):
            found = Counter((each.group, each.tier, each.slot) for each in index.locate(sought))
            assert found == places[sought]


@pytest.mark.parametrize("name", LAYOUTS)
def test_lookups_equal_a_plain_search_while_groups_come_and_go(name):
    rng, index, truths = random.Random(name), BlockIndex(CopyAdvice()), {}
    layouts = [
        LAYOUTS[name],
        replace(LAYOUTS[name], ranks=2),
        replace(LAYOUTS[name], format=CacheFormat("weights", 3)),
    ]
    for turn in range(300):
        group = f"g{rng.randrange(5)}"
        if group not in truths:
            truths[group] = Truth(rng.choice(layouts), rng)
            index.add_group(group, truths[group].layout)
        elif rng.random() < 0.03:
            del truths[group]
            index.remove_group(group)
        else:
            assert not index.apply(group, truths[group].step())
        if turn % 5 == 0:
            assert_agree(index, truths, rng)


@pytest.mark.parametrize("seed", range(20))
def test_it_equals_the_truth_after_lost_repeated_and_reordered_messages(seed):
    rng, index = random.Random(seed), BlockIndex()
    truth = Truth(LAYOUTS["hybrid" if seed % 2 else "full"], rng)
    index.add_group("g", truth.layout)
    wire, asked = [], 0

    def deliver():
        nonlocal asked
        message = wire.pop(rng.randrange(min(3, len(wire))))
        if (index.load if isinstance(message, Snapshot) else index.apply)("g", message):
            asked += 1
            wire.append(truth.snapshot())

    for _ in range(80):
        wire += [truth.step()] * rng.choices([0, 1, 2], [1, 6, 1])[0]
        while len(wire) > 3:
            deliver()
    wire.append(update(truth.next_event, []))  # a later update reveals a loss at the very end
    while wire:
        deliver()
    assert asked and index.apply("g", update(truth.next_event + 1, []))  # no request is still open
    assert_agree(index, {"g": truth}, rng)


def test_a_gap_asks_for_one_snapshot_and_repeats_change_nothing():
    layout, index = layout_of(), BlockIndex()
    first, second, third = chain(layout, range(12))
    index.add_group("g", layout)
    assert not index.apply("g", update(0, [first, replace(first, places=())]))
    assert not index.apply("g", update(0, [first]))
    assert len(index) == 0
    assert index.apply("g", update(3, [second]))
    assert not index.apply("g", update(5, [third]))
    assert index.load("g", Snapshot(4, [], Load()))  # too old to mend the gap
    assert not index.load("g", Snapshot(6, [first, second], Load()))
    assert index.match(Prompt(range(12)))["g"].matched_len == 8
    assert index.apply("g", update(7, []))  # the next gap asks again


def test_a_follow_up_finds_a_conversation_shorter_than_a_block():
    layout, index = layout_of(block_size=64), BlockIndex()
    for group, tokens in {"a": range(30), "b": range(100, 130), "c": range(20)}.items():
        index.add_group(group, layout)
        announce(index, group, chain(layout, tokens))
    assert index.match(Prompt(range(90))) == {"a": Match(30, 30, 0, 0), "c": Match(20, 20, 0, 0)}


def test_no_hit_under_another_salt_other_weights_or_another_beginning():
    index, layout = BlockIndex(), layout_of()
    index.add_group("old", layout)
    index.add_group("new", layout_of(fingerprint="other weights"))
    for group in ("old", "new"):
        announce(index, group, chain(layout, range(10), salt="tenant"))
    assert list(index.match(Prompt(range(10), CacheKey(salt="tenant")))) == ["old"]
    assert not index.match(Prompt(range(10), CacheKey(salt="another")))
    assert not index.match(Prompt(range(10)))
    assert not index.match(Prompt([9, *range(1, 10)], CacheKey(salt="tenant")))


def test_block_ids_and_locations_are_derived_for_every_layer_and_rank():
    index, layout = BlockIndex(), layout_of(ranks=2)
    index.add_group("a", layout)
    index.add_group("b", layout, store_id="folder")
    announce(index, "a", chain(layout, range(6), session_id=2**63 + 1))
    announce(index, "b", chain(layout, range(4), Tier.DISK, session_id=2**63 + 1))

    blocks = dict(index.blocks("a", Prompt(range(9)), 6))
    assert len(blocks) == 2 * 2 * 2
    assert {(block.start, block.end) for block in blocks} == {(0, 4), (4, 6)}
    block = CacheBlockId(2**63 + 1, 1, CacheRepresentation.KEY_VALUE, 0, 4, layout.rank_identity(1))
    assert blocks[block] == Location("a", 1, "device", 1, None)
    assert index.locate(block) == [blocks[block], Location("b", 1, "disk", None, "folder")]
    assert index.locate(replace(block, session_id=3)) == []
    assert index.holders(chain(layout, range(4))[0].hash) == {"a": Tier.DEVICE, "b": Tier.DISK}


def test_locating_reads_a_few_records_however_long_the_session_and_full_the_index(monkeypatch):
    index, layout = BlockIndex(), layout_of()
    index.add_group("g", layout)
    chains = [chain(layout, range(n, n + 4000), session_id=n) for n in range(5)]
    announce(index, "g", [record for each in chains for record in each])
    read, unpack = [], records._unpack
    monkeypatch.setattr(records, "_unpack", lambda packed: read.append(packed) or unpack(packed))

    block = next(layout.block_ids(0, 3, 2000, 2004))
    assert index.locate(block) == [Location("g", 0, "device", 501, None)]
    assert 1 <= len(read) <= 16

    announce(index, "g", [replace(record, places=()) for each in chains for record in each])
    assert index.locate(block) == [] and not index._groups["g"].records._buckets


def test_a_latent_block_belongs_to_no_rank():
    index, layout = BlockIndex(), layout_of(LATENT, ranks=2)
    index.add_group("g", layout)
    announce(index, "g", chain(layout, range(4)))
    found = list(index.blocks("g", Prompt(range(4)), 4))
    assert [(block.rank, location.rank) for block, location in found] == [(None, None)] * 2


def test_advice_follows_the_copies_in_memory():
    advice, layout = CopyAdvice(), layout_of()
    index = BlockIndex(advice)
    (record,) = chain(layout, range(4))
    spare, sole = Copies(spare=[record.hash]), Copies(sole=[record.hash])
    for group in "abc":
        index.add_group(group, layout)

    announce(index, "a", [record])
    announce(index, "c", chain(layout, range(4), Tier.DISK))
    assert advice.take() == {}
    announce(index, "b", chain(layout, range(4), Tier.HOST))
    assert advice.take() == {"a": spare, "b": spare}
    announce(index, "b", [record])
    assert advice.take() == {}
    announce(index, "c", [record])
    assert advice.take() == {"c": spare}
    announce(index, "b", chain(layout, range(4), Tier.DISK))
    assert advice.take() == {"b": sole}
    index.remove_group("c")
    assert advice.take() == {"a": sole}


def test_in_a_pipeline_a_block_is_only_on_the_ranks_of_its_stage():
    index, kind = BlockIndex(), CacheRepresentation.KEY_VALUE
    layout = replace(layout_of(ranks=4), cuts=(1,), expert_parallel=True)
    index.add_group("g", layout)
    index.add_group("plain", layout_of())
    announce(index, "g", chain(layout, range(4), session_id=7))
    assert len(index._tables) == 1

    found = {block: at.rank for block, at in index.blocks("g", Prompt(range(4)), 4)}
    assert found == {
        CacheBlockId(7, stage, kind, 0, 4, CacheRankIdentity(stage, share, share, 2)): rank
        for rank, (stage, share) in enumerate([(1, 0), (1, 1), (0, 0), (0, 1)])
    }
    for block, rank in found.items():
        assert [at.rank for at in index.locate(block)] == [rank]
        assert not index.locate(replace(block, global_layer=1 - block.global_layer))


@pytest.mark.parametrize(("tier", "ranks"), [(Tier.DEVICE, [2, 3]), (Tier.HOST, [2])])
def test_in_a_pipeline_a_latent_block_belongs_to_its_stage(tier, ranks):
    index, layout = BlockIndex(), replace(layout_of(LATENT, ranks=4), cuts=LATENT.layers[-1:])
    index.add_group("g", layout)
    announce(index, "g", chain(layout, range(4), tier, session_id=7))
    block = CacheBlockId(7, LATENT.layers[0], LATENT.representation, 0, 4, CacheRankIdentity(0))
    assert [at.rank for at in index.locate(block)] == ranks
    assert not index.locate(replace(block, rank=None))
