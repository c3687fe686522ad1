"""A prompt as the index and the router see it: a length, and hashes for each cache format."""

from collections.abc import Sequence

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.hashing import PrefixHashes, root_hash
from kvmesh.cluster.cache.key import NO_KEY, CacheKey
from kvmesh.cluster.cache.layout import CacheLayout


class Prompt:
    """Hashed once for each cache format. A rolling update has two at a time."""

    __slots__ = ("_hashes", "_tokens", "key")

    def __init__(self, tokens: Sequence[int], key: CacheKey = NO_KEY) -> None:
        self._tokens = tokens
        self.key = key
        self._hashes: dict[CacheFormat, PrefixHashes] = {}

    def __len__(self) -> int:
        return len(self._tokens)

    def hashes(self, layout: CacheLayout) -> PrefixHashes:
        form = layout.format
        hashes = self._hashes.get(form)
        if hashes is None:
            root = root_hash(form.fingerprint, self.key)
            hashes = self._hashes[form] = PrefixHashes(root, self._tokens, form.block_size)
        return hashes
