"""Each kind of layer's cache rule: when it can resume, and how much memory it holds."""

import pytest
import torch

from kvmesh.cluster.cache.identity import CacheRepresentation
from kvmesh.cluster.cache.layout import LaneKind
from kvmesh.worker.cache.blocks import BlockCache
from tests.support.checkpoints import WINDOW, tiny_checkpoint
from tests.support.disk import size_of
from tests.support.families import CHUNK, RECURRENT, WINDOWED, checked_group
from tests.support.models import BLOCK, VOCAB, load, random_tokens

pytestmark = pytest.mark.slow
both_sizes = pytest.mark.parametrize("ranks", [1, 2])


@both_sizes
@pytest.mark.parametrize("family", RECURRENT)
def test_a_recurrent_model_keeps_its_state_where_prompts_branch(family, ranks):
    prefix = random_tokens(75)
    with checked_group(family, ranks) as group:
        results = [group.ask([*prefix, n, *random_tokens(20, seed=n)]) for n in range(10)]
    assert [result.cached_tokens for result in results[2:]] == [len(prefix)] * 8


@pytest.mark.parametrize("family", RECURRENT)
def test_a_burst_of_recurrent_requests_prefills_their_prefix_once(family):
    prefix = random_tokens(75)
    with checked_group(family) as group:
        results = group.together([[*prefix, n, *random_tokens(20, seed=n)] for n in range(10)])
    assert [result.cached_tokens for result in results[2:]] == [len(prefix)] * 8


@both_sizes
@pytest.mark.parametrize("family", WINDOWED)
def test_prompts_around_the_window_then_a_branch_from_the_middle(family, ranks):
    with checked_group(family, ranks) as group:
        for length in (WINDOW - 1, WINDOW, WINDOW + 1, 3 * WINDOW):
            prompt = [length, *random_tokens(length - 1, seed=length)]
            assert [group.ask(prompt).cached_tokens for _ in range(2)] == [0, length]
            middle = length // 2
            assert group.ask(prompt[:middle] + [1] * 30).cached_tokens == middle


def test_a_hit_needs_the_whole_window_behind_it_and_nothing_before():
    prompt = random_tokens(30 * BLOCK)
    with checked_group("mistral", kv_cache_tokens=10 * BLOCK, max_model_len=600) as group:
        group.ask(prompt)
        with group.group.client() as client:
            client.until(lambda: True)
            held = {r.start // BLOCK for r in client.records.values() if r.end % BLOCK == 0}
        assert len(held) <= 10
        assert group.ask([*prompt, 1, 1]).cached_tokens == len(prompt)

        # The block before this branch is held, but the window also reaches into one that is not.
        block = max(n for n in held if n and n - 1 not in held)
        branch = (block + 1) * BLOCK
        assert group.ask([*prompt[:branch], 1, 1]).cached_tokens < block * BLOCK


KEYS_AND_VALUES = 2 * 3 * 16 * 4  # bytes of a token in a layer: 3 KV heads of 16 float32 values
LATENT = (32 + 16) * 4  # kv_lora_rank + qk_rope_head_dim
STATE = (6 * 16 * 32 + 3 * (2 * 3 * 16 + 6 * 32)) * 4  # the matrices, and 3 past inputs
# For each lane: its window, and the bytes of one slot.
SLOTS = {
    "llama": [(0, 2 * BLOCK * KEYS_AND_VALUES)],
    "qwen2": [(0, 2 * BLOCK * KEYS_AND_VALUES)],
    "qwen3": [(0, 2 * BLOCK * 2 * KEYS_AND_VALUES)],
    "qwen3_moe": [(0, 2 * BLOCK * KEYS_AND_VALUES)],
    "mixtral": [(0, 2 * BLOCK * KEYS_AND_VALUES)],
    "mistral": [(WINDOW, 2 * BLOCK * KEYS_AND_VALUES)],
    "gemma3_text": [(0, BLOCK * KEYS_AND_VALUES), (WINDOW, 2 * BLOCK * KEYS_AND_VALUES)],
    # Two of its four layers hold nothing, and the full one has one head of 32.
    "gemma4_text": [(0, BLOCK * 2 * 32 * 4), (WINDOW, BLOCK * KEYS_AND_VALUES)],
    "llama4_text": [(0, BLOCK * KEYS_AND_VALUES), (WINDOW, BLOCK * KEYS_AND_VALUES)],
    "deepseek_v2": [(0, 2 * BLOCK * LATENT)],
    "deepseek_v3": [(0, 2 * BLOCK * LATENT)],
} | {family: [(0, BLOCK * 2 * KEYS_AND_VALUES), (0, 2 * STATE)] for family in RECURRENT}


@pytest.mark.parametrize("family", SLOTS)
def test_a_slot_has_the_bytes_that_the_architecture_promises(family):
    model, _ = load(tiny_checkpoint(family, vocab_size=VOCAB), kernels="auto")
    slots = [
        model.new_store(lane, 1, BLOCK).read(torch.tensor([0])) for lane in range(len(model.lanes))
    ]
    sizes = [sum(part.nbytes for part in parts) for parts in slots]
    assert [(rule.window, n) for rule, n in zip(model.lanes, sizes, strict=True)] == SLOTS[family]


@pytest.mark.parametrize("family", WINDOWED + RECURRENT)
def test_memory_stops_growing_on_windowed_and_recurrent_layers(family, monkeypatch):
    most, allocate = {}, BlockCache.allocate

    def held(cache, pool, lane):
        spans = (span for some in cache.spans.slices() for span in some)
        cached = sum(span.device[lane] and not span.leases[lane] for span in spans)
        return sum(map(bool, pool.pages[lane])) - len(pool._idle[lane]) - cached

    def watched(cache, lane):
        slot, pool = allocate(cache, lane), cache.device[lane]
        most[lane] = max(most.get(lane, 0), held(cache, pool, lane))
        return slot

    monkeypatch.setattr(BlockCache, "allocate", watched)
    # Drafts hold slots of their own for a step.
    with checked_group(family, speculative_config={"num_speculative_tokens": 0}) as group:
        group.ask(random_tokens(25 * BLOCK), max_tokens=5 * BLOCK)
    for lane, rule in enumerate(group.group.info.layout.lanes[:-1]):
        if rule.kind is LaneKind.STATE:
            assert most[lane] <= 2  # the running state, and a checkpoint while it is copied
        elif rule.window:
            assert most[lane] <= (WINDOW + CHUNK) // BLOCK + 1
        else:
            assert most[lane] == 30


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_two_ranks_save_the_latent_once(family, tmp_path):
    tokens = 20 * BLOCK
    with checked_group(family, 2, disk_cache=str(tmp_path)) as group:
        group.ask(random_tokens(tokens), max_tokens=1)
        group.group.drain()
    ids = list(group.group.info.layout.block_ids(0, 1, 0, BLOCK))
    latent = CacheRepresentation.COMPRESSED_LATENT_ROTARY
    assert [(block.representation, block.rank) for block in ids] == [(latent, None)] * 2
    saved = size_of(tmp_path)
    assert 1 <= saved / (tokens * 2 * LATENT) < 1.2


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_5_moe", "llama4"])
def test_a_vision_model_serves_text(family):
    with checked_group(family, 2) as group:
        assert [group.ask(random_tokens(50)).cached_tokens for _ in range(2)] == [0, 50]
