"""How much is drafted, in the real scheduler on virtual time, where a step's cost is known."""

import math
import random

import pytest

from kvmesh.worker.scheduler.plan import IN_FLIGHT
from kvmesh.worker.speculative.interface import Guess, Proposer
from kvmesh.worker.speculative.model import FromModel
from kvmesh.worker.speculative.pace import Pace
from kvmesh.worker.speculative.speculator import Speculator
from tests.support.groups import request
from tests.support.symbolic import SymbolicGroup
from tests.support.symbols import expected_output, text


class Right(Proposer):
    """Each of its tokens is right with a chance that the request's seed gives, in percent."""

    def guesser(self, seq):
        rng, chance = random.Random(seq.seq_id), seq.request.sampling.seed / 100
        tokens = [token + (rng.random() > chance) for token in expected_output(seq.request, 0)]
        return lambda most: Guess(tokens[seq.n_gen :][:most], (0.6,))


def serve(chances, row, proposer=Right, tokens=300, depth=1, seqs=8):
    """A step takes 1 and `row` for each row, with drift and noise. Gives the group and the time."""
    rng, spent = random.Random(0), []

    def seconds(plan):
        spent.append(1 + row * sum(len(step.input_ids) for step in plan.inputs))
        stall = 5 if rng.random() < 0.02 else 1
        return spent[-1] * (1.5 + math.sin(plan.number / 30)) * rng.uniform(0.9, 1.1) * stall

    drafting = proposer and Speculator([proposer()], 15, Pace("cpu" if depth == 1 else "cuda"))
    sizes = {"blocks": 30 * len(chances) + 60, "step": 512, "seqs": seqs, "depth": depth}
    group = SymbolicGroup(drafting=drafting, seconds=seconds, **sizes)
    made = [request(text(n, 2), tokens, seed=chance) for n, chance in enumerate(chances)]
    assert [each.tokens for each in group.run(*made)] == [expected_output(m, 0) for m in made]
    return group, sum(spent)


def best_speedup(chance, row):
    """Of any fixed length of draft."""
    return max(
        sum(chance**n for n in range(drafts + 1)) * (1 + row) / (1 + row * (1 + drafts))
        for drafts in range(16)
    )


@pytest.mark.parametrize("row", [0.01, 0.1, 0.5, 5])
@pytest.mark.parametrize("chance", [0, 30, 70, 95])
def test_a_lone_sequence_comes_near_the_best_fixed_length_and_loses_little(chance, row):
    speedup = serve([chance], row, None, 600)[1] / serve([chance], row, Right, 600)[1]
    assert speedup > max(0.95, 0.8 * best_speedup(chance / 100, row))


def drafts_by_sequence(group):
    """In the steps that have several."""
    totals = {}
    for step in (step for plan in group.plans if plan.decodes > 1 for step in plan.inputs):
        totals[step.metadata.seq_id] = totals.get(step.metadata.seq_id, 0) + step.metadata.drafts
    return [totals[seq_id] for seq_id in sorted(totals)]


def test_rows_go_to_the_sequences_that_use_them():
    wrong, right = drafts_by_sequence(serve([5, 95], 0.05)[0])
    assert wrong < 30 and right > 200


def test_a_full_batch_drafts_next_to_nothing():
    assert serve([70] * 32, 0.5, tokens=60, seqs=32)[0].counters.draft_tokens < 0.05 * 32 * 60
    assert serve([70] * 4, 0.01, tokens=60)[0].counters.draft_tokens > 4 * 60


def test_a_draft_model_that_costs_more_than_it_gains_is_seldom_asked():
    dear, cheap = (serve([0], row, FromModel, 600)[0].counters.draft_tokens for row in (50, 0.05))
    assert dear < 60 and cheap > 600


def test_with_steps_in_flight_a_sequence_waits_for_its_token_only_to_gain_by_it():
    def waits(group, seq_id):
        steps = [s for plan in group.plans for s in plan.inputs if s.metadata.seq_id == seq_id]
        return [step.input_ids[0] != IN_FLIGHT for step in steps[2:]]

    right, wrong = (serve([chance], 0.01, depth=2)[0] for chance in (100, 0))
    assert right.counters.steps < 40 and sum(waits(wrong, 0)) < 30
    # Among many, one sequence's drafts are no reason to hold up the others.
    mixed, _ = serve([100, *[0] * 80], 1e-4, tokens=30, depth=2, seqs=81)
    assert not any(waits(mixed, 1)[1:])


def test_a_few_likely_tokens_do_not_slow_a_whole_batch():
    def drafted(chances):
        return drafts_by_sequence(serve(chances, 0.03, tokens=120, seqs=16)[0])[0]

    assert drafted([70, *[0] * 15]) < 10 < drafted([70] * 4) / 5
