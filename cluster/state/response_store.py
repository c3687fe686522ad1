"""Stored responses, in a key-value store that all gateways share. Nothing here imports Ray.

A record rests under the prefix of its tenant and salt, so that a clear is one call. Before it is
written, an entry for it is appended to a numbered log, and copied under the hash of its name for
readers. Each gateway replays the log, so it knows the total size and the oldest records at the
cost of what is new. A sweep now and then compares that knowledge with the store.

Entries hold no text. A cleared record's entry stays, and counts, until it is the oldest.
"""

import asyncio
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from hashlib import sha256
from math import inf
from typing import Any, Protocol, TypeVar

from msgspec import Struct, msgpack

from kvmesh.cluster.cache.key import CacheKey, CacheScope

log = logging.getLogger(__name__)

T = TypeVar("T")

_ANSWER_SECONDS = 2.0
_SCAN_SECONDS = 60.0  # for a call that walks over the store
_SWEEP_SECONDS = 60.0
# Ray's head walks over all its keys whenever the groups are listed.
_MOST_RECORDS = 50_000
_MARK_SECONDS = 6 * 3600.0  # longer than any request
_RECORD, _NAME, _LOG, _LAST, _CLEARED = "record/", "name/", "log/", "last", "cleared/"
_ALL = "all"  # in place of an owner


class ResponseStore(Protocol):
    """Each method raises `ConnectionError` if the store does not answer within about 2 s."""

    async def put(
        self,
        name: str,
        salt: str | None,
        record: bytes,
        began: float = inf,
        tenant: str | None = None,
    ) -> None:
        """`name` is a secret. Raises `ValueError` if the record alone is over the bound.

        So it does if the salt was cleared after `began`, the Unix time when its request came.
        """

    async def get(self, name: str) -> bytes | None:
        """None if it is unknown, expired, evicted or cleared."""

    async def delete(self, name: str) -> bool:
        """Whether there was such a record."""


class KeyValues(Protocol):
    """Its methods block, may be called from any thread, and raise `ConnectionError`."""

    def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        """The values of those keys that exist."""

    def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        """Whether the key is new."""

    def delete(self, key: str) -> None: ...

    def delete_under(self, prefix: str) -> int:
        """Delete every key that begins with `prefix`, and count them."""

    def names(self, prefix: str) -> list[str]:
        """The rest of each key that begins with `prefix`."""


class _Entry(Struct, array_like=True, gc=False):
    number: int
    digest: str
    owner: str
    size: int
    stored_at: float

    @property
    def tenant(self) -> str:
        """How `owner` begins."""
        return self.owner[: self.owner.find(".") + 1]

    @property
    def place(self) -> str:
        return f"{self.owner}/{self.digest}"


class SharedResponses:
    """Implements `ResponseStore` for one gateway, within `size` bytes and `age` seconds for all."""

    def __init__(
        self, values: KeyValues, size: int, age: float, clock: Callable[[], float] = time.time
    ) -> None:
        self._values, self._size, self._age, self._clock = values, size, age, clock
        self._readers = ThreadPoolExecutor(4, "kvmesh-responses")
        self._writer = ThreadPoolExecutor(1, "kvmesh-responses")  # it alone uses what follows
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # by digest, the oldest first
        self._bytes = 0
        self._shares: Counter[str] = Counter()  # by tenant, in bytes
        self._next: int | None = None  # the first entry not yet read; None before the first sweep

    async def put(
        self,
        name: str,
        salt: str | None,
        record: bytes,
        began: float = inf,
        tenant: str | None = None,
    ) -> None:
        if len(record) > self._size:
            raise ValueError(f"its {len(record)} bytes are more than the store's {self._size}")
        digest, owner = _digest(name), _owner(CacheKey(tenant=tenant, salt=salt))
        await _call(self._writer, _ANSWER_SECONDS, self._put, digest, owner, record, began)

    async def get(self, name: str) -> bytes | None:
        found = await _call(self._readers, _ANSWER_SECONDS, self._read, _digest(name))
        return found[1] if found else None

    async def delete(self, name: str) -> bool:
        return await _call(self._writer, _ANSWER_SECONDS, self._delete, _digest(name))

    async def clear(self, key: CacheScope) -> int:
        """Delete a salt's records, a tenant's, or all. Returns how many."""
        return await _call(self._readers, _SCAN_SECONDS, self._clear, key)

    async def run(self) -> None:
        """Delete what expires, until cancelled."""
        while True:
            try:
                await _call(self._writer, _SCAN_SECONDS, self._sweep)
            except ConnectionError as error:
                log.debug("stored responses were not swept: %s", error)
            await asyncio.sleep(max(0.1, min(_SWEEP_SECONDS, self._age / 2)))

    def _put(self, digest: str, owner: str, content: bytes, began: float) -> None:
        if self._next is None:
            self._sweep()
        values, unread = self._values, self._next or 0
        entry = _Entry(max(unread, self._logged()), digest, owner, len(content), self._clock())
        while not values.put(f"{_LOG}{entry.number}", msgpack.encode(entry), overwrite=False):
            entry.number += 1
        values.put(_LAST, b"%d" % entry.number)
        for earlier in self._fetch(range(unread, entry.number)):
            self._learn(earlier)
        self._learn(entry)
        self._next = entry.number + 1
        self._trim()
        values.put(_NAME + digest, msgpack.encode(entry))
        values.put(_RECORD + entry.place, content)
        # A clear marks and then deletes, so either it takes the record or this sees the mark.
        marks = values.get([_CLEARED + each for each in (owner, entry.tenant + _ALL, _ALL)])
        if any(float(at) > began for at in marks.values()):
            self._drop(entry)
            raise ValueError("the cache was cleared while its request ran")

    def _read(self, digest: str) -> tuple[_Entry, bytes] | None:
        data = self._value(_NAME + digest)
        entry = msgpack.decode(data, type=_Entry) if data else None
        if entry is None or self._expired(entry.stored_at):
            return None
        content = self._value(_RECORD + entry.place)
        return None if content is None else (entry, content)

    def _delete(self, digest: str) -> bool:
        if found := self._read(digest):
            self._drop(found[0])
        return found is not None

    def _clear(self, key: CacheScope) -> int:
        if isinstance(key, CacheKey):
            owner = _owner(key)
            prefix = f"{owner}/"
        else:
            prefix = _tenant_part(key and key.name)
            owner = prefix + _ALL
        self._values.put(_CLEARED + owner, repr(self._clock()).encode())
        return self._values.delete_under(_RECORD + prefix)

    def _sweep(self) -> None:
        """Learn what others have deleted, and delete what is too old or has lost its entry."""
        # The log last: what has no entry by then has lost it, and is not merely new.
        logged = self._logged()
        digests, places = self._values.names(_NAME), self._values.names(_RECORD)
        numbers = set(map(int, self._values.names(_LOG)))
        entries = [entry for entry in self._entries.values() if entry.number in numbers]
        entries += self._fetch(list(numbers - {entry.number for entry in entries}))
        self._entries, self._bytes, self._shares = OrderedDict(), 0, Counter()
        for entry in sorted(entries, key=lambda entry: entry.number):
            self._learn(entry)
        self._next = max(logged, max(numbers, default=-1) + 1)
        for digest in set(digests) - self._entries.keys():
            self._values.delete(_NAME + digest)
        for place in set(places) - {entry.place for entry in self._entries.values()}:
            self._values.delete(_RECORD + place)
        self._trim()
        marks = [_CLEARED + owner for owner in self._values.names(_CLEARED)]
        for mark, at in (self._values.get(marks) if marks else {}).items():
            if self._clock() - float(at) > _MARK_SECONDS:
                self._values.delete(mark)

    def _logged(self) -> int:
        """Nearly how many entries there have been, so that a deleted one's number is not reused."""
        return int(self._value(_LAST) or -1) + 1

    def _value(self, key: str) -> bytes | None:
        return self._values.get([key]).get(key)

    def _fetch(self, numbers: Sequence[int]) -> list[_Entry]:
        keys = [f"{_LOG}{number}" for number in numbers]
        found = self._values.get(keys) if keys else {}
        return [msgpack.decode(found[key], type=_Entry) for key in keys if key in found]

    def _learn(self, entry: _Entry) -> None:
        if replaced := self._entries.pop(entry.digest, None):
            self._count(replaced, -1)
            self._values.delete(f"{_LOG}{replaced.number}")
        self._entries[entry.digest] = entry
        self._count(entry, 1)

    def _trim(self) -> None:
        while oldest := next(iter(self._entries.values()), None):
            fits = self._bytes <= self._size and len(self._entries) <= _MOST_RECORDS
            if not self._expired(oldest.stored_at):
                if fits:
                    return
                ((largest, _),) = self._shares.most_common(
                    1
                )  # so that no flood costs others theirs
                oldest = next((e for e in self._entries.values() if e.tenant == largest), oldest)
            self._drop(oldest)

    def _count(self, entry: _Entry, sign: int) -> None:
        self._bytes += sign * entry.size
        self._shares[entry.tenant] += sign * (entry.size + self._size // _MOST_RECORDS)

    def _drop(self, entry: _Entry) -> None:
        for key in (_RECORD + entry.place, _NAME + entry.digest, f"{_LOG}{entry.number}"):
            self._values.delete(key)
        if known := self._entries.pop(entry.digest, None):
            self._count(known, -1)

    def _expired(self, stored_at: float) -> bool:
        return self._clock() - stored_at > self._age


async def _call(thread: Executor, seconds: float, function: Callable[..., T], *args: Any) -> T:
    try:
        async with asyncio.timeout(seconds):
            return await asyncio.get_running_loop().run_in_executor(thread, function, *args)
    except TimeoutError:
        raise ConnectionError(f"the store did not answer within {seconds:g} s") from None


def _digest(name: str) -> str:
    return sha256(name.encode(errors="surrogatepass")).hexdigest()


def _owner(key: CacheKey) -> str:
    return _tenant_part(key.tenant) + (
        "" if key.salt is None else _digest(f"kvmesh salt {key.salt}")
    )


def _tenant_part(tenant: str | None) -> str:
    return "" if tenant is None else _digest(f"kvmesh tenant {tenant}")[:32] + "."
