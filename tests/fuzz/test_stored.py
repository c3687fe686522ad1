"""A damaged block file or snapshot gives what was stored, or nothing."""

import json
import shutil
import zlib
from pathlib import Path

import msgspec
import pytest

from kvmesh import BlockIndex
from tests.support.disk import BLOCK, DiskRank, files
from tests.support.mutations import edited, outcomes, spliced

SNAPSHOTS = Path(__file__).parents[1] / "cluster/index/fixtures"
TOKENS = [*range(BLOCK + 3)]


def with_edited_header(data, count):
    size = 8 + int.from_bytes(data[:8], "little")
    for header in edited(json.loads(data[8:size]), count):
        text = json.dumps(header).encode()
        yield len(text).to_bytes(8, "little") + text + data[size:]


@pytest.mark.parametrize("indexed", [True, False])
def test_a_block_file(tmp_path, indexed):
    """`read` asserts that what it reads is right."""
    DiskRank(sound := tmp_path / "sound").save(TOKENS)
    (file,) = files(sound)
    found, data = set(), file.read_bytes()
    for damaged in (*spliced(data, 60), *with_edited_header(data, 100)):
        copy = shutil.copytree(sound, tmp_path / "copy")
        (copy / file.relative_to(sound)).write_bytes(damaged)
        if not indexed:
            (copy / "v2/index.sqlite").unlink()
        rank = DiskRank(copy)
        rank.tend()
        rank.find(TOKENS)
        found.add(rank.read(TOKENS))
        rank.save(TOKENS)
        rank.read(TOKENS)
        shutil.rmtree(copy)
    assert found >= {0, BLOCK}


@pytest.mark.parametrize("name", ["version-1.json", "version-2.json", "version-2.msgpack"])
def test_a_snapshot(name):
    data = (SNAPSHOTS / name).read_bytes()
    sound = BlockIndex.from_snapshot(data).capture()
    for index in outcomes(BlockIndex.from_snapshot, spliced(data, 1500), ValueError):
        assert index.capture() == sound


def test_a_snapshot_whose_checksum_was_made_anew():
    def sealed():
        stored = msgspec.msgpack.decode((SNAPSHOTS / "version-2.msgpack").read_bytes())
        for groups in edited(stored["groups"], 1500):
            try:
                checksum = zlib.crc32(msgspec.msgpack.encode(groups))
            except (OverflowError, UnicodeError):
                continue
            yield msgspec.msgpack.encode(stored | {"groups": groups, "checksum": checksum})

    assert [*map(len, outcomes(BlockIndex.from_snapshot, sealed(), ValueError))]
