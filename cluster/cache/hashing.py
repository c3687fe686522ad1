"""Content hashes of token prefixes. The disk cache stores them, so they must never change.

A span's hash is the first 16 bytes of SHA-256 over its parent's hash and its token ids, as
little-endian 32-bit integers. The first span's parent is the root, which is made of the cache
format's fingerprint and the request's cache key.

A root's first bytes say whose it is: 4 are the same for all of a tenant's, and 8 for one salt's
under every adapter. So a clear finds its blocks without knowing which salts and adapters there are.
"""

import sys
from array import array
from collections.abc import Sequence
from hashlib import sha256

from kvmesh.cluster.cache.key import CacheKey, CacheScope, WholeTenant

HASH_BYTES = 16
TOKEN_BYTES = 4
TENANT_BYTES = 4
_SALT_BYTES = 8


def pack_tokens(tokens: Sequence[int]) -> bytes:
    packed = array("I", tokens)
    if sys.byteorder == "big":
        packed.byteswap()
    return packed.tobytes()


def root_hash(fingerprint: str, key: CacheKey) -> bytes:
    return root_of_digest(sha256(fingerprint.encode()).digest(), key)


def root_of_digest(model: bytes, key: CacheKey) -> bytes:
    """`model` is the SHA-256 of the fingerprint."""
    own, owner = sha256(b"kvmesh root 1" + model + key.root_bytes()).digest(), b""
    if key.adapter is not None:
        owner = prefix_of_digest(model, key)
    elif key.tenant is not None:
        owner = prefix_of_digest(model, WholeTenant(key.tenant))
    return owner + own[len(owner) : HASH_BYTES]


def root_prefix(fingerprint: str, scope: CacheScope) -> bytes:
    """How the roots begin that a clear takes."""
    return prefix_of_digest(sha256(fingerprint.encode()).digest(), scope)


def prefix_of_digest(model: bytes, scope: CacheScope) -> bytes:
    if scope is None:
        return b""
    if isinstance(scope, CacheKey):
        return root_of_digest(model, CacheKey(tenant=scope.tenant, salt=scope.salt))[:_SALT_BYTES]
    tenant = CacheKey(tenant=scope.name).root_bytes()
    return sha256(b"kvmesh tenant 1" + model + tenant).digest()[:TENANT_BYTES]


def span_hash(parent: bytes, packed: bytes) -> bytes:
    return sha256(parent + packed).digest()[:HASH_BYTES]


class PrefixHashes:
    """A token sequence with the hash of each whole block, under one root."""

    __slots__ = ("block_size", "blocks", "packed", "root")

    def __init__(self, root: bytes, tokens: Sequence[int], block_size: int) -> None:
        self.root = root
        self.block_size = block_size
        self.packed = bytearray()
        self.blocks: list[bytes] = []
        self.extend(tokens)

    def __len__(self) -> int:
        return len(self.packed) // TOKEN_BYTES

    def copy(self) -> "PrefixHashes":
        """One that can be extended apart from this, with nothing hashed again."""
        twin = PrefixHashes(self.root, (), self.block_size)
        twin.packed, twin.blocks = self.packed.copy(), self.blocks.copy()
        return twin

    def extend(self, tokens: Sequence[int]) -> None:
        packed, blocks = self.packed, self.blocks
        packed += pack_tokens(tokens)
        stride = self.block_size * TOKEN_BYTES
        parent = blocks[-1] if blocks else self.root
        with memoryview(packed) as view:
            for end in range((len(blocks) + 1) * stride, len(packed) + 1, stride):
                parent = sha256(parent + view[end - stride : end]).digest()[:HASH_BYTES]
                blocks.append(parent)

    def parent_of(self, block: int) -> bytes:
        return self.blocks[block - 1] if block else self.root

    def between(self, start: int, end: int) -> bytes:
        return bytes(self.packed[start * TOKEN_BYTES : end * TOKEN_BYTES])

    def ending_at(self, end: int) -> bytes:
        """The hash of the span, whole or short, that ends at position `end` (at least 1)."""
        block, short = divmod(end, self.block_size)
        if not short:
            return self.blocks[block - 1]
        return span_hash(self.parent_of(block), self.between(end - short, end))
