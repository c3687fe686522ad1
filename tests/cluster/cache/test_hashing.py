import random
import subprocess
import sys
from hashlib import sha256
from itertools import product

import pytest
from msgspec.structs import replace

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.hashing import PrefixHashes, root_hash, root_prefix
from kvmesh.cluster.cache.key import CacheKey, WholeTenant, covers
from kvmesh.cluster.protocol.messages import Cancel, Hello, ToGroup
from kvmesh.cluster.protocol.wire import FrameReader, WireError, frame


def test_hashes_are_as_documented():
    root = sha256(b"kvmesh root 1" + sha256(b"weights").digest() + b"\x01salt").digest()[:16]
    first = sha256(root + b"\1\0\0\0\2\1\0\0").digest()[:16]
    hashes = PrefixHashes(root_hash("weights", CacheKey(salt="salt")), [1, 258, 3], 2)
    assert hashes.blocks == [first]
    assert hashes.ending_at(3) == sha256(first + b"\3\0\0\0").digest()[:16]


def test_another_process_gets_the_same_hash():
    code = "PrefixHashes(root_hash('w', CacheKey(salt='s')), range(40), 16).ending_at(40).hex()"
    program = f"from kvmesh.cluster.cache.hashing import *; print({code})"
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert (
        printed.stdout.strip()
        == PrefixHashes(root_hash("w", CacheKey(salt="s")), range(40), 16).ending_at(40).hex()
    )


def test_models_and_cache_keys_have_their_own_roots():
    parts = [None, "", "-", "a", "b", "ab", "1:a", "\x02", "\ud800"]
    keys = [CacheKey(tenant=t, salt=s, adapter=a) for t, s, a in product(parts, repeat=3)]
    roots = {root_hash(model, key) for model in ("a", "b", "ab") for key in keys}
    assert len(roots) == 3 * len(keys)


def test_a_roots_first_bytes_say_which_clears_take_it():
    parts = [None, "", "a", "b"]
    keys = [CacheKey(tenant=t, salt=s, adapter=a) for t, s, a in product(parts, repeat=3)]
    for scope, key in product([None, *keys, *map(WholeTenant, parts[1:])], keys):
        assert root_hash("w", key).startswith(root_prefix("w", scope)) == covers(scope, key)


def test_a_format_keeps_the_weights_fingerprint_until_it_changes_the_blocks():
    plain = CacheFormat("weights", 16)
    assert plain.fingerprint == CacheFormat("weights", 64).fingerprint == "weights"
    narrow = [replace(plain, quantization="int8"), replace(plain, kv_type="int8")]
    assert len({each.fingerprint for each in [plain, *narrow]}) == 3


def test_hashing_in_pieces_equals_hashing_at_once():
    rng, pieces = random.Random(0), PrefixHashes(b"root", [], 16)
    tokens = []
    for _ in range(30):
        tokens += (more := rng.choices(range(1000), k=rng.randrange(40)))
        pieces.extend(more)
        assert pieces.blocks == PrefixHashes(b"root", tokens, 16).blocks


def test_frames_may_be_cut_anywhere():
    messages = [Hello("é", 1), Cancel("r", 2)]
    data = b"".join(map(frame, messages))
    for cut in range(len(data)):
        reader, received = FrameReader(ToGroup), []
        for piece in (data[:cut], data[cut:]):
            reader.feed(piece)
            received += iter(reader.next, None)
        assert received == messages


@pytest.mark.parametrize("data", [frame(Hello("x" * 100, 1)), frame({"type": "Pickle"})])
def test_an_oversized_or_unknown_message_is_refused(data):
    reader = FrameReader(ToGroup, limit=50)
    reader.feed(data)
    with pytest.raises(WireError):
        reader.next()
