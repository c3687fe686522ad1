"""Where a pipeline is cut, which layouts are refused, and how steps are shared out."""

import random
from itertools import combinations, pairwise

import pytest

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.worker.models import inspect_model
from kvmesh.worker.models.families.deepseek import DeepseekV3
from kvmesh.worker.models.families.llama import Llama
from kvmesh.worker.models.stages import balanced_cuts, cuts_of
from kvmesh.worker.scheduler.plan import IN_FLIGHT
from tests.support.checkpoints import tiny_checkpoint
from tests.support.groups import request
from tests.support.symbolic import SymbolicGroup
from tests.support.symbols import expected_output, text


def test_no_other_cuts_make_the_heaviest_stage_lighter():
    def heaviest(cuts):
        return max(sum(costs[start:end]) for start, end in pairwise((0, *cuts, len(costs))))

    rng = random.Random(0)
    for _ in range(200):
        costs = rng.choices([1, 2, 9], k=rng.randint(1, 9))
        stages = rng.randint(1, len(costs))
        others = [*combinations(range(1, len(costs)), stages - 1)]
        assert (cuts := balanced_cuts(costs, stages)) in others
        assert heaviest(cuts) == min(map(heaviest, others))


def test_the_output_head_dense_layers_and_a_drafter_count():
    shape = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 12}
    small, large = (Llama(**shape, intermediate_size=256, vocab_size=n) for n in (8, 8192))
    assert (cuts_of(small, 3), cuts_of(large, 2), cuts_of(small, 2, 2.6e5)) == ((4, 8), (8,), (8,))
    experts = {"n_routed_experts": 256, "moe_intermediate_size": 2048, "num_experts_per_tok": 8}
    sparse = DeepseekV3(**shape, **experts, intermediate_size=256, vocab_size=8)
    assert cuts_of(sparse, 3) == (6, 9)  # its first three layers are dense


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", {"pipeline_parallel_size": 3}, "2 layers: .* from 1 to 2"),
        ("gemma4_text", {"pipeline_parallel_size": 2}, "share keys or inputs.* must be 1"),
        ("llama", {"enable_expert_parallel": True}, "has no experts"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_can(family, settings, words):
    with pytest.raises(StartupError, match=words):
        inspect_model(ServeConfig(model=str(tiny_checkpoint(family)), **settings))


def test_steps_in_flight_share_out_the_sequences():
    group = SymbolicGroup(seqs=9, depth=3, stages=3, step=200)
    made = [request(text(n, 3), 30) for n in range(9)]
    assert [each.tokens for each in group.run(*made)] == [expected_output(m, 0) for m in made]
    steps = [{step.metadata.seq_id for step in plan.inputs} for plan in group.plans[5:70]]
    assert all(len(a | b | c) == 9 for a, b, c in zip(steps, steps[1:], steps[2:], strict=False))
    assert not any(IN_FLIGHT in step.input_ids for plan in group.plans for step in plan.inputs)


def test_the_chunks_of_one_prompt_follow_each_other_even_if_one_step_could_hold_it():
    group = SymbolicGroup(depth=2, stages=2, step=200)
    group.run(request(text(0, 200)))
    chunks = [(len(p.inputs[0].input_ids), p.number - p.committed) for p in group.plans if p.inputs]
    assert chunks == [(100, 1), (50, 2), (50, 2)]
