"""A drafter's lanes rest and travel with its target's, whatever the order of their kinds."""

from functools import partial

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import checked_group
from tests.support.models import VOCAB, random_tokens

PROMPT = random_tokens(107)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "draft"), [("mistral", "qwen3_next"), ("qwen3_5_text", "deepseek_v3")]
)
def test_from_a_peer_the_disk_and_the_host_tier(family, draft, tmp_path):
    asked = {"model": str(tiny_checkpoint(draft, vocab_size=VOCAB))}
    start = partial(checked_group, family, speculative_config=asked, disk_cache=str(tmp_path))
    longer = PROMPT + random_tokens(7, seed=1)
    with start(2, name="first") as first:
        first.ask(PROMPT)
        small = {"disk_cache": None, "kv_cache_tokens": 160, "host_cache": 2**24}
        with start(1, name="peer", **small) as peer:
            assert peer.ask(PROMPT, pull_from="first").cached_tokens == len(PROMPT)
            for seed in (2, 3, 4):
                peer.ask(random_tokens(100, seed))
            assert peer.ask(longer).cached_tokens == len(PROMPT)
            assert peer.counters.peer_hit_tokens and peer.counters.host_hit_tokens
        first.group.drain()
    with start(1, name="plain", speculative_config=None) as plain:
        assert plain.ask(longer).cached_tokens == 0
    with start(1, name="again") as again:
        assert again.ask(longer).cached_tokens == len(PROMPT)
        assert again.counters.disk_hit_tokens
