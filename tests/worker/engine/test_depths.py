"""Real ranks give the same tokens however many steps are in flight."""

import pytest

from kvmesh.worker.scheduler.plan import IN_FLIGHT
from kvmesh.worker.scheduler.scheduler import Scheduler
from tests.support.traffic import check

pytestmark = pytest.mark.slow


@pytest.fixture
def plans(monkeypatch):
    made, schedule = [], Scheduler.schedule

    def noted(scheduler):
        if plan := schedule(scheduler):
            made.append(plan)
        return plan

    monkeypatch.setattr(Scheduler, "schedule", noted)
    return made


@pytest.mark.parametrize("depth", [1, 2, 4])
@pytest.mark.parametrize(
    ("family", "seed", "ranks"),
    [("llama", 0, 1), ("llama", 1, 2), ("gemma3_text", 2, 1), ("qwen3_5_text", 3, 2)],
)
def test_the_same_tokens_under_stops_aborts_preemption_and_grammars(
    family, seed, ranks, depth, plans
):
    check(family, seed, ranks, depth)
    assert max(plan.number - plan.committed for plan in plans) == depth
    assert any(step.input_ids == [IN_FLIGHT] for plan in plans for step in plan.inputs) == (
        depth > 1
    )
