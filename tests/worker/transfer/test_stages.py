"""A prefix that one layout has cached is a hit under every other, by a pull and from disk."""

from contextlib import ExitStack, contextmanager
from itertools import permutations

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import VOCABULARY, B, assert_like_transformers, tiny_config, tokens
from tests.support.groups import running_group
from tests.worker.transfer.test_tiers import push_out
from tests.worker.transfer.test_transports import BY_TCP, carriers, needs_nixl  # noqa: F401

LAYOUTS = {
    "one": {},
    "p2": {"pipeline_parallel_size": 2},
    "p3": {"pipeline_parallel_size": 3},
    "t2 p2": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    "experts": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}
# In all but the dense model, some stage has no layer of some lane.
MODELS = {
    "qwen3_moe": {"num_hidden_layers": 5},
    "gemma3_text": {},
    "deepseek_v3": {"num_hidden_layers": 3},
    "qwen3_5_moe_text": {},
}
LENGTH = 3 * B + 5


def model_of(family):
    return str(tiny_checkpoint(family, vocab_size=VOCABULARY, **MODELS[family]))


@contextmanager
def groups_of(family, names, **options):
    options |= {"model": model_of(family), "max_num_seqs": 4, "max_num_batched_tokens": 40}
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(running_group(tiny_config(**options, **LAYOUTS[name]), name))
            for name in names
        }


def layouts_of(family):
    return [name for name in LAYOUTS if name != "experts" or family != "gemma3_text"]


def assert_hit(family, group, prompt, **options):
    """The first token comes from the pending logits, and the others from every lane."""
    result = group.run(prompt, 3, logprobs=2, **options)
    assert result.cached_tokens == len(prompt)
    assert_like_transformers(model_of(family), prompt, result)


def wait_until_saved(group):
    with group.client() as client:
        client.until(group.saved)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.halved
def test_by_a_pull(family, carriers):  # noqa: F811
    with groups_of(family, layouts_of(family)) as groups:
        for seed, (holder, puller) in enumerate(permutations(groups, 2)):
            groups[holder].run(prompt := tokens(seed, LENGTH))
            assert_hit(family, groups[puller], prompt, pull_from=holder)
    assert carriers == BY_TCP


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.halved
def test_from_disk(family, tmp_path):
    with groups_of(family, layouts_of(family), disk_cache=str(tmp_path)) as groups:
        pairs = list(enumerate(permutations(groups.values(), 2)))
        for seed, (writer, _) in pairs:
            writer.run(tokens(seed, LENGTH))
        for group in groups.values():
            wait_until_saved(group)
        for seed, (_, reader) in pairs:
            assert_hit(family, reader, tokens(seed, LENGTH))


@pytest.mark.parametrize("transport", ["tcp", pytest.param("nixl", marks=needs_nixl)])
@pytest.mark.full
def test_8_bit_blocks_and_a_drafters_lanes(transport, carriers):  # noqa: F811
    draft = {"model": str(tiny_checkpoint("qwen3_next", vocab_size=VOCABULARY))}
    options = {"kv_transport": transport, "kv_cache_dtype": "int8", "speculative_config": draft}
    with groups_of("qwen3_moe", ["one", "p3", "t2 p2"], **options) as groups:
        for seed, (holder, puller) in enumerate(permutations(groups, 2)):
            groups[holder].run(prompt := tokens(seed, LENGTH))
            pulled = groups[puller].run(prompt, 3, logprobs=0, pull_from=holder)
            own = groups[holder].run(prompt, 3, logprobs=0)
            assert (pulled.cached_tokens, pulled.tokens) == (LENGTH, own.tokens)
            ours, theirs = ([score.logprob for score in each.scores] for each in (pulled, own))
            assert ours == pytest.approx(theirs, abs=1e-2)  # later keys may round apart
    assert carriers == (BY_TCP if transport == "tcp" else {"nixl"})


def test_from_the_host_tier_of_a_stage_and_of_a_peers():
    family, prompt = "qwen3_5_moe_text", tokens(200, LENGTH)
    options = {"kv_cache_tokens": 8 * B, "host_cache": 2**23}
    with groups_of(family, ["p3", "t2 p2"], **options) as groups:
        groups["t2 p2"].run(prompt)
        for _ in range(2):
            push_out(groups["t2 p2"])
        assert_hit(family, groups["p3"], prompt, pull_from="t2 p2")
        assert_hit(family, groups["t2 p2"], prompt)
        assert groups["t2 p2"].load().counters.host_hit_tokens


def test_a_warm_up_and_a_hand_off():
    family, first, second = "deepseek_v3", tokens(0, LENGTH), tokens(1, LENGTH)
    with groups_of(family, ["p3", "t2 p2"]) as groups:
        groups["p3"].run(first)
        groups["t2 p2"].warm_up(["p3"])
        assert_hit(family, groups["t2 p2"], first)
        groups["t2 p2"].run(second)
        groups["t2 p2"].drain(["p3"])
        assert_hit(family, groups["p3"], second)


def test_stages_with_folders_of_their_own(tmp_path):
    """Rank 0's folder has no layer of the first lane, nor all the layers of the state."""
    family, prompt = "qwen3_5_moe_text", tokens(0, LENGTH)
    config = tiny_config(model=model_of(family), **LAYOUTS["p3"])
    folders = [tmp_path / str(rank) for rank in range(3)]
    with running_group(config, folders=folders) as group:
        assert not group.info.layout.has_lane(0, 2)
        group.run(prompt)
        group.drain()
    with running_group(config, folders=folders) as group:
        assert_hit(family, group, prompt)
    with running_group(tiny_config(model=model_of(family), disk_cache=str(folders[0]))) as alone:
        assert alone.run(prompt).cached_tokens == 0
        assert not alone.load().counters.failed_transfers
    with running_group(config, folders=[folders[0], tmp_path / "new", folders[2]]) as group:
        result = group.run(prompt, 3, logprobs=2)
        assert result.cached_tokens == 0
        assert_like_transformers(model_of(family), prompt, result)
