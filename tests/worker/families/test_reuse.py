"""Every family matches transformers through a real group, wherever its prefix comes from."""

from functools import partial

import pytest
import torch

from kvmesh.worker.kernels.select import select_kernels
from tests.support.checkpoints import FAMILIES, WINDOW
from tests.support.families import CHUNK, RECURRENT, checked_group
from tests.support.models import BLOCK, CPU, random_tokens

# The other families differ from these in arithmetic, and not in what they cache.
EVERY_WAY = """llama qwen2 qwen3 qwen3_moe mixtral mistral gemma3_text deepseek_v2 deepseek_v3
qwen3_5_text qwen3_5_moe_text qwen3_next"""
CASES = [(family, *way) for family in EVERY_WAY.split() for way in ((1, "torch"), (2, "auto"))]
# Sinks beside windows, chunks, and layers that share keys and values.
CASES += [(family, 2, "auto") for family in ("gpt_oss", "llama4_text", "gemma4_text")]
CROSSED = [(family, *way) for family in EVERY_WAY.split() for way in ((2, "torch"), (1, "auto"))]
OTHERS = [(family, 2, "auto") for family in FAMILIES if family not in {case[0] for case in CASES}]
pytestmark = pytest.mark.slow
cases = partial(pytest.mark.parametrize, ("family", "ranks", "kernels"))
PROMPT = random_tokens(107)


@pytest.fixture
def start(family, kernels):
    description = select_kernels(CPU, torch.float32, 1, kernels).description
    if "unavailable" in description:
        pytest.skip(description)
    return partial(checked_group, family, kernels=kernels)


@cases(CASES + CROSSED + OTHERS)
def test_cold_in_chunks_then_warm_then_at_a_branch(start, family, ranks):
    with start(ranks) as group:
        cold = group.ask(PROMPT)
        assert cold.cached_tokens == 0
        decodes = len(cold.tokens) - 1 - group.counters.accepted_draft_tokens
        assert group.counters.steps == -(-len(PROMPT) // CHUNK) + decodes

        assert group.ask(PROMPT).cached_tokens == len(PROMPT)
        assert group.counters.prefill_tokens == len(PROMPT)

        # The reply's last token was drawn, but never went through the model.
        conversation = PROMPT + cold.tokens
        assert group.ask(conversation + random_tokens(9, 1)).cached_tokens == len(conversation) - 1

        first, second = (group.ask(PROMPT[:53] + [tail] * 12) for tail in (1, 2))
        assert first.cached_tokens == (0 if family in RECURRENT else 53)
        assert second.cached_tokens == 53

        # A chat whose template drops each prompt's last 4 tokens.
        turn = random_tokens(50, seed=2)
        group.ask(turn, resume_at=46)
        assert group.ask(turn[:46] + random_tokens(9, seed=3)).cached_tokens == 46


@cases(CASES)
@pytest.mark.halved
def test_after_preemption(start, family, ranks):
    # The prompts fit the pool together, and their replies do not.
    with start(ranks, kv_cache_tokens=96, max_num_batched_tokens=64) as group:
        group.together([random_tokens(9 + n, seed=n) for n in range(4)], max_tokens=60)
        assert group.counters.preemptions > 0


@cases(CASES)
@pytest.mark.halved
def test_after_a_pull_and_a_restart_with_another_size(start, family, ranks, tmp_path):
    # If every layer has a window, only the blocks within it have to travel.
    skipped = (len(PROMPT) - WINDOW + 1) // BLOCK * BLOCK if family == "mistral" else 0
    longer = PROMPT + random_tokens(7, seed=1)
    with start(ranks, name="first", disk_cache=str(tmp_path)) as first:
        first.ask(PROMPT)
        with start(3 - ranks, name="peer") as peer:
            assert peer.ask(PROMPT, pull_from="first").cached_tokens == len(PROMPT)
            assert peer.counters.peer_hit_tokens == len(PROMPT) - skipped
            assert peer.ask(longer).cached_tokens == len(PROMPT)
        first.group.drain()
    with start(3 - ranks, name="again", disk_cache=str(tmp_path)) as again:
        assert again.ask(longer).cached_tokens == len(PROMPT)
        assert again.counters.disk_hit_tokens == len(PROMPT) - skipped
        assert again.ask(PROMPT).cached_tokens == len(PROMPT)
