"""A gateway among groups with no model, for faults that real ones cannot be made to show on cue.

Such a group speaks the real protocol over TCP on the test's event loop, and steps when told to.
"""

import asyncio
import contextlib
from dataclasses import dataclass

import httpx

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.environment import SYSTEM_ENVIRONMENT
from kvmesh.cluster.model_files.served_model import ServedModel
from kvmesh.cluster.protocol.messages import (
    Cancel,
    Clear,
    Cleared,
    Counters,
    Expect,
    GroupInfo,
    GroupState,
    Heartbeat,
    Hello,
    Load,
    RankInfo,
    Snapshot,
    Submit,
    ToGroup,
    Update,
    WantSnapshot,
)
from kvmesh.cluster.protocol.request import (
    Delta,
    Finish,
    GenerateRequest,
    SamplingParams,
    Stay,
    Task,
    TokenScore,
)
from kvmesh.cluster.protocol.wire import FrameReader, frame
from kvmesh.router.fleet import Fleet
from kvmesh.router.gateway import Gateway
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gateway import Scrape, StaticDirectory
from tests.support.spans import layout_of


def request(name, max_tokens=20, n=1, prompt=(1, 2, 3), **sampling):
    return GenerateRequest(name, list(prompt), SamplingParams(max_tokens, **sampling), n)


def expected(request, choice=0):
    """What any scripted group writes for a request."""
    return [request.prompt[0] + 1000 * choice + at for at in range(request.sampling.max_tokens)]


async def until(check, timeout=30):
    async with asyncio.timeout(timeout):
        while not check():
            await asyncio.sleep(0.005)


async def read_all(generation):
    """Every delta that is still to come."""
    deltas = []
    async with asyncio.timeout(60):
        while news := await generation.next():
            deltas += news
    generation.close()
    return deltas


def tokens_of(deltas, choice=0):
    return [token for delta in deltas if delta.choice == choice for token in delta.tokens]


async def listen_on_loopback(handler):
    server = await asyncio.start_server(handler, "127.0.0.1", 0)
    return server, server.sockets[0].getsockname()[1]


@dataclass
class _Sequence:
    request: GenerateRequest
    choice: int
    written: int
    begun: bool = False


class ScriptedGroup:
    """Serves one gateway connection at a time."""

    def __init__(self, listen=listen_on_loopback):
        self._listen = listen
        self.heard = []  # every message from the gateway
        self.sequences = []
        self.kept = set()  # the requests for whose hand-overs a real group would lease blocks
        self.records = {}
        self.next_event = 0
        self.state = GroupState.READY
        self.counters = Counters()
        self.frozen = False
        self.dead = False
        self.disk_works = True
        self.poison = None  # (first prompt token, output position) at which it dies
        self._submits = 0
        self._writer = None
        self._tasks = []

    async def start(self, group_id, fingerprint="weights", max_num_seqs=256, text=()):
        self._server, port = await self._listen(self._serve)
        self.info = GroupInfo(
            id=group_id,
            host="127.0.0.1",
            port=port,
            secret=f"secret of {group_id}",
            layout=layout_of(block_size=16, fingerprint=fingerprint),
            model=ServedModel.of("scripted", fingerprint, text),
            ranks=(RankInfo(0, 1, "node", (0, 1, 2)),),
            vocab_size=49152,
            max_model_len=2048,
            pool_tokens=4096,
            pool_bytes=1,
            max_num_seqs=max_num_seqs,
            device="cpu",
            dtype="float32",
            kernels="none",
        )
        self._tasks.append(asyncio.create_task(self._beat()))
        return self

    def received(self, kind):
        return [message for message in self.heard if isinstance(message, kind)]

    def keep_stepping(self):
        async def run():
            while True:
                if self.sequences:
                    self.step()
                await asyncio.sleep(0.001)

        self._tasks.append(asyncio.create_task(run()))

    def step(self, steps=1):
        for _ in range(steps):
            if any((s.request.prompt[0], s.written) == self.poison for s in self.sequences):
                return self.die()
            deltas = [self._advance(sequence) for sequence in self.sequences]
            self.sequences = [
                s for s, d in zip(self.sequences, deltas, strict=True) if not d.finish
            ]
            self._update(deltas=deltas)

    def give_back(self, choice=0):
        """Retire, and hand back that choice of each request."""
        self.state = GroupState.DRAINING
        going = [s for s in self.sequences if s.choice == choice]
        self.sequences = [s for s in self.sequences if s.choice != choice]
        self._update(deltas=[Delta(s.request.request_id, choice, [], Finish.MOVED) for s in going])

    def announce(self, records, lost=False):
        self.records.update({record.hash: record for record in records})
        if not lost:
            self._update(events=records)
        self.next_event += len(records)

    def write(self, data):
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write(data)

    def write_deltas(self, deltas):
        self._update(deltas=deltas)

    def hang_up(self):
        self.sequences = []
        if self._writer is not None:
            self._writer.close()

    def die(self):
        self.dead = True
        self._server.close()
        self.hang_up()
        for task in self._tasks:
            task.cancel()

    def _advance(self, sequence):
        request, sampling = sequence.request, sequence.request.sampling
        token = expected(request, sequence.choice)[sequence.written]
        delta = Delta(request.request_id, sequence.choice, [token])
        sequence.written += 1
        if sequence.written == sampling.max_tokens:
            delta.finish = Finish.LENGTH
        elif request.task is Task.PREFILL:
            delta.finish = Finish.PREFILLED
            self.kept.add(request.request_id)
        if sampling.logprobs is not None:
            delta.scores = [TokenScore(-token)]
        if not sequence.begun:
            sequence.begun, delta.cached_tokens, delta.stay = True, sequence.written - 1, Stay(0.0)
            if sampling.prompt_logprobs is not None and sequence.choice == 0:
                delta.prompt_scores = [TokenScore(-1.0)] * (len(request.prompt) - 1)
        return delta

    def _load(self):
        return Load(self.state, running=len(self.sequences), counters=self.counters)

    def _update(self, events=(), deltas=()):
        update = Update(self.next_event, list(events), list(deltas), self._load(), self._submits)
        self.write(frame(update))

    async def _beat(self):
        while True:
            await asyncio.sleep(0.2)
            if not self.frozen:
                self.write(frame(Heartbeat(asyncio.get_running_loop().time())))

    async def _serve(self, reader, writer):
        self._writer, self._submits, self.sequences = writer, 0, []
        frames = FrameReader(ToGroup)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while not self.dead and (data := await reader.read(1 << 16)):
                frames.feed(data)
                while (message := frames.next()) is not None:
                    self.heard.append(message)
                    if not (self.frozen or writer.is_closing()):
                        self._handle(message)

    def _handle(self, message):
        match message:
            case Hello() | WantSnapshot():
                records = list(self.records.values())
                self.write(frame(Snapshot(self.next_event, records, self._load())))
            case Submit(request=request, resume=resume):
                self._submits += 1
                self.kept.discard(request.request_id)
                for choice, output in (resume or {c: [] for c in range(request.n)}).items():
                    self.sequences.append(_Sequence(request, choice, len(output)))
            case Expect(request_id=name):
                self._submits += 1
                self.kept.add(name)
            case Cancel(request_id=name, choice=choice):
                self.kept -= {name} if choice is None else set()
                self.sequences = [
                    s
                    for s in self.sequences
                    if s.request.request_id != name or choice not in (None, s.choice)
                ]
                self._update()
            case Clear(call_id=call_id):
                self.write(frame(Cleared(call_id, len(self.records), self.disk_works)))


class Stage:
    """A gateway's fleet, and the scripted groups around it."""

    def __init__(self, env=SYSTEM_ENVIRONMENT, listen=listen_on_loopback, **settings):
        self._watch(Fleet(ServeConfig(**settings), StaticDirectory(), env), listen)

    def _watch(self, fleet, listen=listen_on_loopback):
        self._listen = listen
        self.fleet, self.directory = fleet, fleet.directory
        self.registry, self.dispatcher = fleet.registry, fleet.dispatcher
        self.groups = []

    async def __aenter__(self):
        self._task = asyncio.create_task(self.fleet.discovery.run())
        return self

    async def __aexit__(self, *error):
        assert not self._task.done(), self._task.exception()
        self._task.cancel()
        await asyncio.wait([self._task])
        for group in self.groups:
            group.die()

    async def add(
        self, group_id, fingerprint="weights", serves_from=0.0, role=Role.BOTH, **options
    ):
        group = await ScriptedGroup(self._listen).start(group_id, fingerprint, **options)
        self.groups.append(group)
        self.directory.add(group, serves_from=serves_from, role=role)
        self.registry.poll_soon()
        await until(lambda: group_id in self.registry.members and self.member(group).snapshots)
        return group

    def member(self, group):
        return self.registry.members[group.info.id]

    async def start(self, group, *requests):
        """Generations that have reached `group`, which must be the one they are routed to."""
        before = len(group.sequences)
        generations = [await self.dispatcher.generate(request) for request in requests]
        await until(lambda: len(group.sequences) == before + sum(r.n for r in requests))
        return generations

    def count(self, name, **labels):
        return self.fleet.metrics.registry.get_sample_value(f"kvmesh_{name}", labels)


class HttpStage(Stage):
    """The same with the whole gateway, which `client` calls without a socket."""

    def __init__(self, **settings):
        model = str(tiny_checkpoint(vocab_size=301))  # no tokenizer to load: prompts are token ids
        config = ServeConfig(model=model, served_model_name="tiny", **settings)
        self.gateway = Gateway(config, StaticDirectory())
        self._watch(self.gateway.hosts.current()[0].fleet)
        self.client = self.client_from("127.0.0.1")

    def count(self, name, **labels):
        return Scrape(self.gateway._monitor.metrics().decode()).total(f"kvmesh_{name}", **labels)

    def client_from(self, address, root_path=""):
        transport = httpx.ASGITransport(self.gateway.app, root_path=root_path, client=(address, 1))
        return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000")

    async def __aenter__(self):
        await self.gateway.start()
        return self

    async def __aexit__(self, *error):
        await self.gateway.stop()
        for group in self.groups:
            group.die()
