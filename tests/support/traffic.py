"""Mixed requests for a small group, whose answers must equal those of one request at a time."""

import random
from functools import cache

import pytest
from msgspec.structs import replace

from kvmesh.cluster.protocol.messages import Cancel, Submit
from kvmesh.cluster.protocol.request import Finish
from kvmesh.router.grammar import compiler as g
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import B, tiny_config
from tests.support.groups import request, running_group

END = 2
LETTERS = range(81, 107)  # a to z, to which a bias confines most replies so that they repeat


@cache
def grammars():
    compiler = g.GrammarCompiler(tiny_checkpoint())
    return [compiler.compile(g.Regex(rule), "field") for rule in (r"[a-z]{9}", r"([a-z]\d){3,40}")]


def traffic(seed):
    """Requests, and for some of them after how many tokens their client hangs up."""
    rng, made = random.Random(seed), []
    stems = [rng.choices(range(100, 999), k=3 * B) for _ in range(2)]
    for number in range(24):
        prompt = rng.choice(stems)[: rng.choice([1, B, 3 * B, rng.randint(1, 3 * B)])]
        prompt = prompt + rng.choices(range(100, 999), k=rng.choice([0, 1, 20]))
        fields = rng.choice([{}, {"temperature": 1.0}, {"temperature": 0.8, "top_p": 0.8}])
        fields |= [
            {"grammar": rng.choice(grammars()), "stop_token_ids": (END,)},
            {"stop_token_ids": tuple(LETTERS[:4]), "min_tokens": rng.choice([0, 5])},
            {"frequency_penalty": 0.3, "repetition_penalty": 1.2, "logprobs": 1},
            {"no_repeat_ngram_size": 2, "prompt_logprobs": 0},
        ][number % 4]
        if "grammar" not in fields:
            fields["logit_bias"] = tuple((token, 15.0) for token in LETTERS)
        length, choices = rng.choice([1, 2, 20, 45]), rng.choice([1, 1, 2])
        hang_up = rng.choice([None] * 4 + [rng.randint(0, 6)])
        made.append((request(prompt, length, n=choices, seed=number, **fields), hang_up))
    return made


def traffic_for(family, seed):
    """Beside large states, only a full batch of long replies outgrows the room that it had."""
    crowd = [(request([n], 80), None) for n in range(100, 106) if family == "qwen3_5_text"]
    return crowd + traffic(seed)


def serve(group, made):
    """Each request's results, once the group is at rest with every block returned."""
    with group.client() as client:
        client.send(*(Submit(each) for each, _ in made))
        results = [list(client.results[each.request_id].values()) for each, _ in made]
        unfinished = dict(enumerate(made))
        while unfinished:
            client.receive()
            for place, (each, hang_up) in list(unfinished.items()):
                if all(choice.finish for choice in results[place]):
                    del unfinished[place]
                elif hang_up is not None and len(results[place][0].tokens) >= hang_up:
                    client.send(Cancel(each.request_id))
                    del unfinished[place]
        client.until(lambda: not (client.load.running or client.load.waiting))
        client.until(lambda: not client.load.blocks.leased)
    for pool in group.ranks[0]._leader.engine._scheduler.cache.device:
        assert pool.available == pool.total
    return results


def config_of(folder, **options):
    return tiny_config(model=str(folder), max_num_seqs=6, **options)


@cache
def one_at_a_time(folder, family, seed, **options):
    off = {"num_speculative_tokens": 0}
    with running_group(config_of(folder, speculative_config=off, **options)) as group:
        return [group.generate([each])[0] for each, _ in traffic_for(family, seed)]


def with_prediction(made, reply):
    """With a few tokens changed, left out or added."""
    rng = random.Random(made.sampling.seed)
    edits = (rng.choices([[token], [99], [], [token, 98]], [8, 1, 1, 1])[0] for token in reply)
    return replace(made, prediction=[token for edit in edits for token in edit])


def check(
    family,
    seed,
    ranks,
    depth,
    folder=None,
    speculation=None,
    predicted=False,
    layout=None,
    **options,
):
    """Returns the counters of a group that is short of blocks."""
    folder, made = folder or tiny_checkpoint(family), traffic_for(family, seed)
    expected = one_at_a_time(folder, family, seed, **options)
    made = [
        (with_prediction(each, alone[0].tokens) if predicted else each, hang_up)
        for (each, hang_up), alone in zip(made, expected, strict=True)
    ]
    blocks = {"gemma3_text": 8, "qwen3_5_text": 4}.get(family, 10)  # lanes share the pool
    options |= {"kv_cache_tokens": blocks * B, "max_model_len": 10 * B}
    options |= {"max_num_batched_tokens": 24, "tensor_parallel_size": ranks, **(layout or {})}
    config = config_of(
        folder, speculative_config=speculation or {"num_speculative_tokens": 0}, **options
    )
    with running_group(config, depth=depth) as group:
        results, counters = serve(group, made), group.load().counters
    assert counters.preemptions
    finishes = set()
    for (_, hang_up), choices, alone in zip(made, results, expected, strict=True):
        for got, wanted in zip(choices, alone, strict=True):
            finishes.add(got.finish)
            if got.finish is None:
                assert hang_up is not None and got.tokens == wanted.tokens[: len(got.tokens)]
                continue
            assert (got.tokens, got.finish) == (wanted.tokens, wanted.finish)
            for kind in ("scores", "prompt_scores"):
                ours, theirs = ([s.logprob for s in getattr(r, kind) or ()] for r in (got, wanted))
                assert ours == pytest.approx(theirs, abs=1e-3)
    assert finishes == {Finish.STOP, Finish.LENGTH, None}
    return counters
