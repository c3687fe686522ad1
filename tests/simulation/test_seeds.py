"""Fixed seeds pass, replay exactly, and catch faults that are planted in the product."""

import logging
import os
import subprocess
import sys
import traceback
from collections import Counter
from pathlib import Path

import pytest

from kvmesh.cluster.index import BlockIndex
from kvmesh.router.fleet.dispatcher import Dispatcher
from kvmesh.router.fleet.generation import LiveGeneration
from kvmesh.worker.cache.fetch import Fetcher
from kvmesh.worker.engine.prefills import Prefills
from tests.simulation.world import FAULTS, simulate

SEEDS = range(200)


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.CRITICAL)
    yield
    logging.disable(logging.NOTSET)


def test_the_seeds_pass_and_meet_every_fault_and_feature():
    seen = Counter()
    for seed in SEEDS:
        try:
            seen.update(simulate(seed).seen.keys())
        except Exception as error:
            error.add_note(f"replay it: python -m tests.simulation {seed}")
            raise
    features = "failover retries transfers failed_transfers handover_tokens host_hit_tokens pauses"
    assert set(seen) >= {*FAULTS, *features.split()}


def test_a_seed_replays_exactly_in_another_process():
    def output(hash_seed):
        return subprocess.check_output(
            [sys.executable, "-m", "tests.simulation", "0", "20"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
        )

    assert output("1") == output("2")


def a_resumed_stream_repeats_a_token(real, generation, wire_id):
    submit = real(generation, wire_id)
    submit.resume = submit.resume and {choice: out[:-1] for choice, out in submit.resume.items()}
    return submit


def a_failed_pull_is_sealed(real, fetcher, job, valid=True):
    job.failed.clear()
    return real(fetcher, job, valid)


def a_lost_gateways_prompts_stay_leased(real, prefills):
    pass


def a_gap_in_the_events_goes_unseen(real, index, *arguments):
    real(index, *arguments)
    return False


def a_lost_groups_last_request_is_forgotten(real, dispatcher, member):
    if attempts := dispatcher._attempts.get(member):
        attempts.popitem()
    real(dispatcher, member)


@pytest.mark.parametrize(
    ("kind", "method", "fault", "symptom"),
    [
        (LiveGeneration, "submit", a_resumed_stream_repeats_a_token, "is wrong"),
        (Fetcher, "finish", a_failed_pull_is_sealed, "run_plan"),
        (Prefills, "release_all", a_lost_gateways_prompts_stay_leased, "audit_at_rest"),
        (BlockIndex, "apply", a_gap_in_the_events_goes_unseen, "has not converged"),
        (Dispatcher, "lost", a_lost_groups_last_request_is_forgotten, "TimeoutError"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, kind, method, fault, symptom):
    real = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *args, **options: fault(real, *args, **options))
    with pytest.raises((AssertionError, ExceptionGroup, KeyError, TimeoutError)) as caught:
        for seed in SEEDS:
            simulate(seed)
    assert symptom in "".join(traceback.format_exception(caught.value))
