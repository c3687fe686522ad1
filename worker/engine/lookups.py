"""Looks each request's prompt up in the disk cache, on its way from the stream to the loop.

So a request reaches the scheduler together with what the disk holds of it, and no step waits for a
disk. A gateway's other messages pass through here too, to keep their order.
"""

import threading
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from queue import Empty, SimpleQueue

from kvmesh.cluster.cache.hashing import PrefixHashes, root_hash
from kvmesh.cluster.protocol.messages import Expect, Submit
from kvmesh.worker.cache.blocks import BlockCache
from kvmesh.worker.cache.work import Stored
from kvmesh.worker.engine.messages import FoundOnDisk, FromGateway
from kvmesh.worker.inbox import Inbox
from kvmesh.worker.transfer.faults import attempt
from kvmesh.worker.transfer.tiers.disk.catalog import Catalog

_PATIENCE_SECONDS = 5.0
_TOGETHER_SECONDS = 0.02  # requests that came together go on together, if that takes no longer


class Lookups:
    def __init__(self, catalog: Catalog, cache: BlockCache, inbox: Inbox) -> None:
        self._catalog = catalog
        self._format = cache.layout.format
        self._spans = cache.spans
        self._now = cache.clock.monotonic
        self._inbox = inbox
        self._messages: SimpleQueue[FromGateway | None] = SimpleQueue()
        self._reader = futures.ThreadPoolExecutor(1, "kvmesh-lookup")
        self._overdue: futures.Future[bool] | None = None
        threading.Thread(target=self._run, name="kvmesh-lookups", daemon=True).start()

    def put(self, message: FromGateway) -> None:
        self._messages.put(message)

    def find(self, root: bytes, texts: Sequence[Sequence[int]]) -> FoundOnDisk:
        """For any thread. While one lookup is overdue, as on a disk that hangs, none is tried."""
        asked_at = self._now()
        found: list[Stored] = []

        def look() -> None:
            for tokens in texts:
                prompt = PrefixHashes(root, tokens, self._format.block_size)
                found.extend(self._catalog.find(prompt, self._is_known))

        if self._overdue is None or self._overdue.done():
            with suppress(RuntimeError):  # the group has stopped
                lookup = self._reader.submit(attempt, "a lookup in the disk cache", look)
                if futures.wait([lookup], _PATIENCE_SECONDS).not_done:
                    self._overdue = lookup
        return FoundOnDisk(found.copy(), asked_at)

    def close(self) -> None:
        self._messages.put(None)
        self._reader.shutdown(wait=False)

    def _is_known(self, span_hash: bytes) -> bool:
        """It only reads the span table, and an answer that is out of date costs only time."""
        span = self._spans.get(span_hash)
        return bool(span and span.disk and span.in_memory)

    def _run(self) -> None:
        while (message := self._messages.get()) is not None:
            ready, until = [self._look_up(message)], self._now() + _TOGETHER_SECONDS
            with suppress(Empty):
                while self._now() < until and (message := self._messages.get_nowait()):
                    ready.append(self._look_up(message))
            for each in ready:
                self._inbox.put(each)
            if message is None:
                return

    def _look_up(self, arrival: FromGateway) -> FromGateway:
        if isinstance(submit := arrival.message, Submit) and not submit.cleared:
            request = submit.request
            outputs = {tuple(output) for output in (submit.resume or {0: []}).values()}
            root = root_hash(self._format.fingerprint, request.cache_key)
            arrival.found = self.find(root, [[*request.prompt, *output] for output in outputs])
        elif isinstance(expect := arrival.message, Expect):
            root = root_hash(self._format.fingerprint, expect.cache_key)
            arrival.found = self.find(root, [expect.prompt])
        return arrival
