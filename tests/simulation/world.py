"""One seed's cluster, traffic and faults, and what must hold when it is over."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import count

from msgspec.structs import replace

from kvmesh.cluster.cache.key import CacheKey
from kvmesh.cluster.clock import VirtualClock
from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.environment import Environment
from kvmesh.cluster.errors import RequestError
from kvmesh.cluster.model_files.adapter import Adapter
from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.cluster.protocol.request import Finish, GenerateRequest, SamplingParams
from kvmesh.router.fleet import Fleet
from kvmesh.worker.cache.meter import WarmUp
from tests.simulation import processes
from tests.simulation.group import Group
from tests.simulation.network import Network
from tests.support.gateway import StaticDirectory
from tests.support.symbolic import MODELS, Scripted
from tests.support.symbols import expected_output, text
from tests.support.virtual import VirtualLoop

_HEALTH_SECONDS = 3
_TRAFFIC_SECONDS = 2.5
_PATIENCE = 120  # virtual seconds, for all requests to end, and again for the cluster to settle
FAULTS = (
    "kill",
    "retire",
    "freeze",
    "reset",
    "partition",
    "part peers",
    "gateway",
    "head",
    "clear",
)
_LOSSES = ("kill", "freeze", "reset", "partition")  # each may cost a request its group once
_POISON = "groups failed while running this request"


def _step_seconds(tokens):
    return 0.02 + 0.001 * tokens


class World:
    def __init__(self, seed, clock):
        self._chance = chance = random.Random(seed)
        self._clock, self._network, self._directory = clock, Network(chance), StaticDirectory()
        self._model, self._prefills = chance.choice([*MODELS]), chance.random() < 0.4
        self._config = ServeConfig.model_construct(
            health_timeout=_HEALTH_SECONDS,
            prefill_replicas=1 if self._prefills else None,
            first_token_ms=chance.choice([300, 60_000]),
        )
        self._names, self._fleets, self._tasks = count(), {}, []
        self.history, self.seen = [], Counter()  # what happened when, and how often

    async def run(self):
        chance = self._chance
        for role in [Role.BOTH] * chance.randint(2, 3) + [Role.PREFILL] * self._prefills:
            self._directory.add(self._new_group(), role=role)
        for _ in range(2):
            self._new_gateway()
        await asyncio.sleep(0.05)
        prefixes = [text(n, chance.choice([20, 70, 150])) for n in range(3)]
        faults = chance.choices(FAULTS, k=chance.randint(1, 4))
        self._may_be_poison = sum(fault in _LOSSES for fault in faults) > 2
        work = [partial(self._client, self._request(n, prefixes)) for n in range(12)]
        work += [partial(self._fault, fault) for fault in faults]
        async with asyncio.timeout(_PATIENCE), asyncio.TaskGroup() as tasks:
            for each in work:
                tasks.create_task(self._after(chance.uniform(0, _TRAFFIC_SECONDS), each))
        await self._settle()
        for fleet in self._fleets.values():
            self.seen.update(event.kind.value for event in fleet.journal.events)
        for group in self._network.groups.values():
            counters = group.core.counters
            names = "transfers failed_transfers handover_tokens preemptions pauses host_hit_tokens"
            self.seen.update(name for name in names.split() if getattr(counters, name))

    def _note(self, *event):
        self.history.append((round(self._clock.now, 6), *event))

    @staticmethod
    async def _after(seconds, work):
        await asyncio.sleep(seconds)
        await work()

    def _request(self, number, prefixes):
        chance = self._chance
        prompt = chance.choice(prefixes) + text(
            100 + chance.randrange(6), chance.choice([1, 30, 140])
        )
        adapter = chance.choice([None, None, None, "a", "b"])
        key = CacheKey(salt=chance.choice([None, None, None, "salt"])).under(adapter)
        sampling = SamplingParams(chance.choice([1, 3, 10, 25]), stop_token_ids=(7,))
        request = GenerateRequest(f"r{number}", prompt, sampling, chance.choice([1, 1, 1, 2]), key)
        return replace(request, adapter=adapter and Adapter(adapter, 1, adapter))

    def _new_group(self):
        chance = self._chance

        def guess(seq, most):
            right = expected_output(seq.request, seq.choice)[seq.n_gen :][: chance.randint(0, 3)]
            return [token + (chance.random() < 0.2) for token in right]

        return Group(
            f"g{next(self._names)}",
            self._network,
            chance,
            _step_seconds,
            model=self._model,
            blocks=chance.choice([24, 48, 96]),
            host=chance.choice([0, 32]),
            seqs=chance.choice([2, 6]),
            depth=chance.choice([1, 2]),
            drafting=Scripted(guess) if chance.random() < 0.3 else None,
            adapter_slots=1,
            warm_up=WarmUp(_step_seconds(1), 64, _step_seconds(64)),
            clock=self._clock,
        )

    def _new_gateway(self):
        name = f"gateway {next(self._names)}"
        env = Environment(self._clock, partial(self._network.connect, name), self._chance.random())
        self._fleets[name] = fleet = Fleet(self._config, self._directory, env)
        fleet.task = asyncio.create_task(fleet.discovery.run())

    async def _client(self, request):
        """It asks again if its gateway ends, and may hang up or drop a choice on the way."""
        chance = self._chance
        name, fleet = chance.choice([*self._fleets.items()])
        leaves_after = chance.uniform(0, 1) if chance.random() < 0.15 else None
        try:
            generation = await fleet.dispatcher.generate(request, admitted=True)
        except RequestError:
            assert name not in self._fleets
            return await self._client(request)
        tokens, ended = [[] for _ in range(request.n)], {}
        if request.n > 1 and chance.random() < 0.2:
            await asyncio.sleep(chance.uniform(0, 0.3))
            generation.cancel(0)
            ended[0] = None
        with suppress(TimeoutError):
            async with asyncio.timeout(leaves_after):
                while deltas := await generation.next():
                    for delta in deltas:
                        assert delta.choice not in ended, (
                            f"{request.request_id} went on after its end"
                        )
                        tokens[delta.choice] += delta.tokens
                        if delta.finish:
                            ended[delta.choice] = delta
            assert len(ended) == request.n, f"{request.request_id} has a choice with no end"
        generation.close()
        self._note(request.request_id, name, generation.group, tokens)
        for choice, made in enumerate(tokens):
            right, last = expected_output(request, choice), ended.get(choice)
            whole = last is not None and last.finish in (Finish.STOP, Finish.LENGTH)
            assert made == (right if whole else right[: len(made)]), (
                f"{request.request_id} is wrong"
            )
            if last is not None and not whole and name in self._fleets:
                assert self._may_be_poison and _POISON in last.error, last.error
        if name not in self._fleets:
            self.seen["retries"] += 1
            await self._client(request)
        return None

    async def _fault(self, fault):
        chance, network, directory = self._chance, self._network, self._directory
        ready = [
            name for name, each in directory.listings.items() if each.state is GroupState.READY
        ]
        living = [network.groups[name] for name in ready if network.groups[name].alive]
        gateway, seconds = (
            chance.choice([*self._fleets]),
            chance.choice([0.5, 2, 2 * _HEALTH_SECONDS]),
        )
        if not living:
            return
        group = chance.choice(living)
        self._note(fault, group.id, gateway, seconds)
        self.seen[fault] += 1
        if fault in ("kill", "retire"):
            await self._replace(group, fault == "retire")
        elif fault == "freeze":
            group.freeze(seconds)
        elif fault == "reset":
            for each in network.connections:
                if (each.gateway, each.group) == (gateway, group):
                    each.reset()
        elif fault in ("partition", "part peers"):
            network.cut(
                gateway if fault == "partition" else chance.choice(living).id, group.id, seconds
            )
        elif fault == "head":
            directory.away = True
            await asyncio.sleep(seconds)
            directory.away = False
        elif fault == "clear":
            with suppress(ConnectionError):
                await self._fleets[gateway].registry.link_of(group.id).clear(CacheKey(salt="salt"))
        else:
            for each in network.connections:  # nothing that it says from here on is heard
                if each.gateway == gateway:
                    each.abort()
            fleet = self._fleets.pop(gateway)
            fleet.dispatcher.stop()
            fleet.task.cancel()
            self._new_gateway()

    async def _replace(self, group, retires):
        """As Serve and the replica would."""
        listings, network = self._directory.listings, self._network
        role = listings[group.id].role

        def peers(*states):
            return [name for name, each in listings.items() if each.state in states]

        async def on(process, work, *args):
            done = asyncio.Event()
            process.spawn(lambda: (work(*args), done.set()))
            await done.wait()

        if retires:
            listings[group.id] = replace(listings[group.id], state=GroupState.DRAINING)
            await asyncio.sleep(self._chance.choice([0.1, 1.5]))
            heirs = [n for n in peers(GroupState.READY) if Role.BOTH is listings[n].role]
            await on(group, group.handover.drain, heirs, 4.0)
            await asyncio.sleep(0.05)
        group.kill()
        await asyncio.sleep(self._chance.uniform(0, 1))
        del listings[group.id]
        new = self._new_group()
        self._directory.add(new, GroupState.STARTING, role=role)
        await on(new, new.handover.warm_up, peers(GroupState.READY, GroupState.DRAINING), 2.0)
        network.groups[new.id] = new
        self._directory.add(new, role=role)

    async def _settle(self):
        self._network.faulty, deadline = False, self._clock.now + _PATIENCE
        while True:
            await asyncio.sleep(0.5)
            try:
                return self._audit()
            except AssertionError:
                if self._clock.now > deadline:
                    raise

    def _audit(self):
        living = {name: group for name, group in self._network.groups.items() if group.alive}
        for fleet in self._fleets.values():
            assert not fleet.task.done(), fleet.task.exception()
            assert fleet.dispatcher.in_flight == fleet.dispatcher.waiting == 0
            assert {*fleet.registry.members} == {*living}
            assert all(member.link for member in fleet.registry.members.values())
            assert not any(map(fleet.registry.router.requests, living)), (
                "a request is still counted"
            )
        for group in living.values():
            group.audit()
        truth = {name: _places(group.core.records()) for name, group in living.items()}
        for fleet in self._fleets.values():
            known = {each.id: _places(each.records()) for each in fleet.registry.index.capture()}
            assert known == truth, "the index has not converged"


def _places(records):
    return {
        record.hash: sorted(record.places, key=lambda p: (p.lane, p.tier)) for record in records
    }


def simulate(seed):
    """Raises if anything went wrong. The world has the run's history."""
    clock, errors = VirtualClock(), []

    async def main():
        task, world = asyncio.current_task(), World(seed, clock)

        def fail(loop, context):
            errors.append(context.get("exception") or AssertionError(context["message"]))
            task.cancel()

        asyncio.get_running_loop().set_exception_handler(fail)
        try:
            await world.run()
        except asyncio.CancelledError:
            raise errors[0] from None
        return world

    with processes.inside(clock), asyncio.Runner(loop_factory=lambda: VirtualLoop(clock)) as runner:
        return runner.run(main())
