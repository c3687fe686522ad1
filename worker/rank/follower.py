"""The loop of every rank but rank 0: run each plan that it sends."""

from collections import deque
from collections.abc import Iterable

from kvmesh.worker.executor.executor import Executor, Ticket
from kvmesh.worker.executor.stages import EarlierStage
from kvmesh.worker.rank.control import RankLost
from kvmesh.worker.scheduler.plan import StepPlan


def follow(plans: Iterable[StepPlan], executor: Executor) -> None:
    in_flight: deque[Ticket] = deque()
    for plan in plans:
        # Every rank samples the same tokens. Its samplers must know those that the plan builds on.
        while in_flight and in_flight[0].number <= plan.committed:
            executor.collect(in_flight.popleft())
        in_flight.append(ticket := executor.forward(plan))
        executor.sample(ticket)
    raise RankLost("rank 0 has ended")


def follow_early(plans: Iterable[StepPlan], stage: EarlierStage) -> None:
    for plan in plans:
        stage.run(plan)
    raise RankLost("rank 0 has ended")
