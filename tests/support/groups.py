"""Real groups without Ray: ranks as threads or as processes, and a client for a group's stream."""

import multiprocessing
import secrets
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from queue import SimpleQueue
from types import SimpleNamespace

from kvmesh.cluster.cache.key import CacheKey
from kvmesh.cluster.protocol.messages import (
    PROTOCOL_VERSION,
    DiskCursor,
    DiskListed,
    Hello,
    ListDisk,
    Snapshot,
    Submit,
    ToGateway,
    Update,
)
from kvmesh.cluster.protocol.request import GenerateRequest, SamplingParams, Task
from kvmesh.cluster.protocol.wire import FrameReader, frame
from kvmesh.worker.distributed.placement import GroupAddress, RankPlacement
from kvmesh.worker.engine.messages import IsSaved

DEADLINE = 300
GROUPS = {}  # by id: every running group can pull from every other
_request_ids = count()


def request(prompt, max_tokens=1, *, n=1, cache_salt=None, priority=0, **sampling):
    """Greedy unless told otherwise."""
    sampling.setdefault("temperature", 0.0)
    params = SamplingParams(max_tokens, **sampling)
    key = CacheKey(salt=cache_salt)
    name, task = f"r{next(_request_ids)}", Task.GENERATE if max_tokens else Task.SCORE
    return GenerateRequest(name, list(prompt), params, n, key, priority, task=task)


def in_thread(function, *args):
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def find_group(group):
    info = GROUPS[group].info
    return GroupAddress(info.peer_addresses, info.peer_secret)


class Rpc:
    """Concurrent calls in both directions over one pipe."""

    def __init__(self, pipe, target):
        self.target = target
        self._pipe = pipe
        self._ids = count()
        self._pending = {}
        self._outbox = SimpleQueue()
        self.reader = in_thread(self._read)
        in_thread(self._write)

    def call(self, method, *args, timeout=DEADLINE):
        call_id, future = next(self._ids), Future()
        self._pending[call_id] = future
        if self.reader.done():
            raise ConnectionError("the process has ended")
        self._outbox.put((call_id, method, args))
        return future.result(timeout)

    def _write(self):
        while (message := self._outbox.get()) is not None:
            self._pipe.send(message)

    def _read(self):
        try:
            while True:
                call_id, method, payload = self._pipe.recv()
                if method == "result":
                    self._pending.pop(call_id).set_result(payload)
                elif method == "error":
                    self._pending.pop(call_id).set_exception(payload)
                else:
                    in_thread(self._answer, call_id, method, payload)
        finally:
            self._outbox.put(None)
            for future in list(self._pending.values()):
                future.set_exception(ConnectionError("the process has ended"))

    def _answer(self, call_id, method, args):
        try:
            self._outbox.put((call_id, "result", getattr(self.target, method)(*args)))
        except Exception as error:
            self._outbox.put((call_id, "error", error))


def _rank_process(pipe, config, placement, depth):
    from kvmesh.worker.rank.process import Rank

    def find(group):
        return rpc.call("find_group", group)

    rpc = Rpc(pipe, Rank(config, placement, find, lambda line: None, depth))
    rpc.reader.exception()


class RankProcess:
    """Has the methods of `Rank`."""

    def __init__(self, config, placement, depth):
        # A fork server imports torch once for the whole test run.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["kvmesh.worker.rank.process", "tests.support.groups"])
        ours, theirs = context.Pipe()
        self._process = context.Process(
            target=_rank_process, args=(theirs, config, placement, depth), daemon=True
        )
        self._process.start()
        theirs.close()
        self._rpc = Rpc(ours, SimpleNamespace(find_group=find_group))

    def __getattr__(self, method):
        return lambda *args: self._rpc.call(method, *args)

    def stop(self):
        self._process.kill()
        self._process.join()


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list | None = None
    cached_tokens: int | None = None
    finish: object = None
    error: str | None = None


class Client:
    """Speaks to a group as a gateway does, and keeps what it has been told."""

    def __init__(self, info, secret=None, version=PROTOCOL_VERSION):
        self.socket = socket.create_connection((info.host, info.port), DEADLINE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.results = {}  # by request id, then by choice
        self.records = {}  # by span hash
        self.load = None
        self._reader = FrameReader(ToGateway)
        self.send(Hello(secret or info.secret, version))

    def send(self, *messages):
        """In one write, so that they arrive together."""
        for message in messages:
            if isinstance(message, Submit):
                choices = message.resume or range(message.request.n)
                self.results[message.request.request_id] = {choice: Result() for choice in choices}
        self.socket.sendall(b"".join(map(frame, messages)))

    def receive(self):
        while (message := self._reader.next()) is None:
            if not (data := self.socket.recv(2**20)):
                raise ConnectionError("the group closed its stream")
            self._reader.feed(data)
        if isinstance(message, Snapshot):
            self.records, self.load = {r.hash: r for r in message.records}, message.load
        elif isinstance(message, Update):
            self.load = message.load
            for record in message.events:
                self.records[record.hash] = record
                if not record.places:
                    del self.records[record.hash]
            for delta in message.deltas:
                result = self.results[delta.request_id][delta.choice]
                assert result.finish is None
                result.tokens += delta.tokens
                result.scores += delta.scores or []
                result.finish, result.error = delta.finish, delta.error
                if delta.cached_tokens is not None:
                    result.cached_tokens = delta.cached_tokens
                    result.prompt_scores = delta.prompt_scores
        return message

    def until(self, condition):
        """Heartbeats arrive every second, so the condition may be about anything."""
        while self.load is None or not condition():
            self.receive()

    def on_disk(self):
        """The records of all that the group's disk cache holds, by span hash."""
        records, cursor, more = {}, DiskCursor(), True
        while more:
            self.send(ListDisk(0, cursor))
            while not isinstance(answer := self.receive(), DiskListed):
                pass
            records |= {record.hash: record for record in answer.changes.records}
            cursor, more = answer.changes.cursor, answer.changes.more
        return records

    def generate(self, requests):
        submits = [r if isinstance(r, Submit) else Submit(r) for r in requests]
        self.send(*submits)
        results = [list(self.results[s.request.request_id].values()) for s in submits]
        self.until(lambda: all(choice.finish for choices in results for choice in choices))
        return results

    def close(self):
        self.socket.close()


class Group:
    def __init__(self, ranks, info):
        self.ranks = ranks
        self.info = info
        self.pids = [rank.pid for rank in info.ranks]

    @contextmanager
    def client(self):
        client = Client(self.info)
        try:
            yield client
        finally:
            client.close()

    def generate(self, requests):
        """Requests or `Submit`s -> for each, a `Result` for each choice."""
        with self.client() as client:
            return client.generate(requests)

    def run(self, prompt, max_tokens=1, *, pull_from=None, **options):
        """One greedy request's `Result`."""
        submit = Submit(request(prompt, max_tokens, **options), None, pull_from)
        return self.generate([submit])[0][0]

    def load(self):
        return self.ranks[0].load()

    def saved(self):
        """Whether no write to the disk cache is left to do. For ranks that are threads."""
        return self.ranks[0]._leader.inbox.ask(IsSaved())

    def warm_up(self, peers, timeout=60):
        return self.ranks[0].warm_up(peers, timeout)

    def drain(self, peers=(), timeout=60):
        self.ranks[0].drain(list(peers), timeout)


@contextmanager
def running_group(
    config, group_id="g", processes=False, threads=1, depth=None, folders=None, scratch=None
):
    """Leaving the block stops the group without draining; call `drain` for a clean stop.

    With `folders`, each rank is as if on a node of its own, which has that disk cache.
    """
    from kvmesh.worker.rank.process import Rank

    size, ranks = config.group_size, []
    device = "cuda" if config.device == "cuda" else "cpu"
    config, secret = config.for_groups(), secrets.token_hex()
    try:
        for rank in range(size):
            node = "node" if folders is None else f"node {rank}"
            if folders is not None:
                config = config.model_copy(update={"disk_cache": str(folders[rank])})
            where = (group_id, rank, size, node, "127.0.0.1", device, threads)
            placement = RankPlacement(*where, scratch=scratch, peer_secret=secret)
            if processes:
                ranks.append(RankProcess(config, placement, depth))
            else:
                ranks.append(Rank(config, placement, find_group, lambda line: None, depth))
        port = ranks[0].rendezvous()
        started = [in_thread(rank.start, "127.0.0.1", port) for rank in ranks]
        infos = [future.result(DEADLINE) for future in started]
        GROUPS[group_id] = Group(ranks, infos[0])
        yield GROUPS[group_id]
    finally:
        GROUPS.pop(group_id, None)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda rank: rank.stop(), ranks))
