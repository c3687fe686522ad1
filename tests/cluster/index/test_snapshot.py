"""Stored snapshots stay readable, and damaged ones are refused."""

import json
import zlib
from pathlib import Path

import msgpack
import msgspec
import pytest
from msgspec.structs import replace

import kvmesh
from kvmesh.cluster.cache.identity import Tier
from kvmesh.cluster.index import (
    BlockIndex,
    Match,
    Prompt,
    encode_snapshot,
)
from kvmesh.cluster.index.snapshot import SnapshotError
from tests.support.spans import FULL, STATE, announce, chain, layout_of

FIXTURES = Path(__file__).parent / "fixtures"
ENCODINGS = ["msgpack", "json"]


def sample():
    index, dense, hybrid = BlockIndex(), layout_of(ranks=2), layout_of(FULL, STATE)
    index.add_group("dense", dense, "store-1")
    index.add_group("hybrid", hybrid)
    announce(index, "dense", chain(dense, range(6), Tier.DISK, session_id=2**64 - 1))
    announce(index, "hybrid", chain(hybrid, range(4), Tier.HOST))
    return index


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_it_round_trips(encoding):
    captured = sample().capture()
    assert BlockIndex.from_snapshot(encode_snapshot(captured, encoding)).capture() == captured


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_version_1_is_still_read(encoding):
    index = BlockIndex.from_snapshot((FIXTURES / f"version-1.{encoding}").read_bytes())
    assert index.capture() == sample().capture()
    assert index.match(Prompt(range(9))) == {
        "dense": Match(6, 0, 0, 6),
        "hybrid": Match(4, 0, 4, 0),
    }


def test_a_program_with_plain_msgpack_finds_a_block_that_the_public_index_locates():
    data = encode_snapshot(sample().capture(), "msgpack")
    stored = msgpack.unpackb(data)
    assert (stored["format"], stored["version"]) == ("kvmesh-index", 1)
    assert stored["checksum"] == zlib.crc32(msgpack.packb(stored["groups"]))
    group = stored["groups"][0]
    span, lane = group["spans"][1], group["lanes"][0]
    assert (len(span["hash"]), span["places"]) == (16, [[0, 2, -1]])

    fields = {name: span[name] for name in ("session_id", "start", "end")} | {
        "global_layer": lane["layers"][1],
        "representation": lane["representation"],
        "rank": {"tensor_parallel_rank": 1, "tensor_parallel_size": group["ranks"]},
    }
    block = msgspec.msgpack.decode(msgpack.packb(fields), type=kvmesh.CacheBlockId)
    for body in (data, msgpack.packb(stored)):
        (place,) = kvmesh.BlockIndex.from_snapshot(body).locate(block)
        assert (place.group, place.rank, place.tier, place.store_id) == (
            "dense",
            1,
            "disk",
            "store-1",
        )


@pytest.mark.parametrize("rank", [None, kvmesh.CacheRankIdentity(None, 1, None, 2)])
def test_plain_msgpack_reads_an_id_and_writes_it_back(rank):
    block = kvmesh.CacheBlockId(2**64 - 1, 3, kvmesh.CacheRepresentation.KEY_VALUE, 64, 70, rank)
    plain = msgpack.unpackb(msgspec.msgpack.encode(block))
    assert plain == json.loads(msgspec.json.encode(block))
    assert (plain["session_id"], plain["representation"]) == (2**64 - 1, "key_value")
    assert msgspec.msgpack.decode(msgpack.packb(plain), type=kvmesh.CacheBlockId) == block


def test_json_may_be_reformatted_and_saved_on_windows():
    stored = json.loads(encode_snapshot(sample().capture(), "json"))
    text = json.dumps(stored, indent=2, sort_keys=True).replace("\n", "\r\n")
    assert len(BlockIndex.from_snapshot(text.encode("utf-8-sig"))) == 3


def test_a_newer_version_is_named():
    with pytest.raises(SnapshotError, match=r"version 3.*reads versions 1 to 2"):
        BlockIndex.from_snapshot(
            b'{"format": "kvmesh-index", "version": 3, "groups": "of another shape"}'
        )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_damage_anywhere_is_refused_or_changes_nothing(encoding):
    captured = sample().capture()
    data = encode_snapshot(captured, encoding)
    for offset in range(len(data)):
        with pytest.raises(SnapshotError):
            BlockIndex.from_snapshot(data[:offset])
        flipped = bytearray(data)
        flipped[offset] ^= 1 << offset % 8
        try:
            index = BlockIndex.from_snapshot(bytes(flipped))
        except SnapshotError:
            continue
        assert index.capture() == captured  # such as the padding bits of base64


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_stages_and_expert_ranks_need_version_2(encoding):
    index, layout = sample(), replace(layout_of(ranks=4), cuts=(1,), expert_parallel=True)
    index.add_group("stages", layout)
    announce(index, "stages", chain(layout, range(6)))
    data = encode_snapshot(index.capture(), encoding)
    assert getattr(msgspec, encoding).decode(data)["version"] == 2
    for stored in (data, (FIXTURES / f"version-2.{encoding}").read_bytes()):
        assert BlockIndex.from_snapshot(stored).capture() == index.capture()


def test_stages_that_the_ranks_cannot_make_are_refused():
    index = BlockIndex()
    index.add_group("g", replace(layout_of(ranks=3), cuts=(1,)))
    with pytest.raises(SnapshotError, match="wrong stages"):
        BlockIndex.from_snapshot(encode_snapshot(index.capture(), "json"))
