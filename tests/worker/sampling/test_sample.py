"""Samples equal a plain, slow statement of the rules, on any number of ranks and in any batch."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from kvmesh.cluster.cache.layout import split
from kvmesh.cluster.protocol.request import SamplingParams
from kvmesh.worker.distributed.collectives import TorchCollectives
from kvmesh.worker.sampling import choose
from kvmesh.worker.sampling.cutoff import Unranked
from kvmesh.worker.sampling.filters import TopK, TopP
from kvmesh.worker.sampling.interface import LogitsReturnPolicy
from kvmesh.worker.sampling.noise import gumbel_of_bits, host_key, random_bits, token_codes
from kvmesh.worker.sampling.scan import Scan
from kvmesh.worker.sampling.scan_cpu import CpuScan
from kvmesh.worker.sampling.vocabulary import VocabShard
from tests.support import models
from tests.support.sampling import (
    Fused,
    filtered_probabilities,
    next_tokens,
    on_ranks,
    sample_once,
    started,
)

ONE, TOP, FULL = LogitsReturnPolicy
VOCAB = 7001  # splits unevenly, and leaves three ranks enough for the CPU's shortcuts
LAYOUTS = pytest.mark.parametrize(
    ("size", "scan"),
    [(1, CpuScan), (2, CpuScan), (3, CpuScan), (1, Scan), (2, Scan), (3, Scan), (2, Fused)],
)


def sampling(**fields):
    return SamplingParams(max_tokens=99, **fields)


def random_logits(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def reference(logits, params, prompt, output):
    z = logits.double().numpy().copy()
    for token, bias in params.logit_bias:
        z[token] += bias
    for token in {*prompt, *output}:
        z[token] *= params.repetition_penalty ** (-1 if z[token] > 0 else 1)
    for token, count in Counter(output).items():
        z[token] -= params.presence_penalty + params.frequency_penalty * count
    if len(output) < params.min_tokens:
        z[list(params.stop_token_ids)] = -np.inf
    if params.temperature == 0:
        return int(z.argmax())
    filters = params.temperature, params.top_k, params.top_p, params.min_p
    kept = filtered_probabilities(torch.from_numpy(z), *filters).nonzero()[0]
    key = host_key(params.seed, 0, len(prompt) + len(output))
    noise = gumbel_of_bits(random_bits(token_codes(len(z)), key))
    return int(kept[(z[kept] / params.temperature + noise[kept]).argmax()])


def random_params(rng, favourites):
    options = {
        "top_k": rng.choice([1, 2, 40, 300, 2000, 10**9]),
        "top_p": rng.choice([0.01, 0.6, 0.95]),
        "min_p": rng.choice([0.001, 0.2, 1.0]),
        "repetition_penalty": rng.choice([0.5, 2.0]),
        "presence_penalty": rng.choice([-1.0, 1.5]),
        "frequency_penalty": rng.choice([-0.5, 0.75]),
        "logit_bias": ((favourites[0], -100.0), (rng.randrange(VOCAB), 6.0)),
        "min_tokens": 3,
        "logprobs": 2,
    }
    return sampling(
        seed=rng.getrandbits(64),
        temperature=rng.choice([0, 0.05, 0.7, 1.0, 3.0]),
        stop_token_ids=tuple(favourites[1:3]),
        **{name: value for name, value in options.items() if rng.random() < 0.3},
    )


@LAYOUTS
def test_a_mixed_batch_follows_the_rules_row_by_row(tmp_path, size, scan):
    rng, rows, steps = random.Random(1), 60, 2 if scan is Fused else 6
    spread = torch.tensor([rng.choice([0.1, 2, 5]) for _ in range(rows)])[:, None]
    # The same logits at every step, so that penalties bite; bf16, so that ties abound.
    logits = (random_logits(rows, VOCAB) * spread).bfloat16()
    favourites = logits.float().topk(4).indices.tolist()
    params = [random_params(rng, each) for each in favourites]

    def work(batch, columns):
        samplers = [
            batch.new_sampler(p, 0, f[2:], []) for p, f in zip(params, favourites, strict=True)
        ]
        started(batch, samplers)
        sampled = [next_tokens(batch, logits[:, columns], samplers) for _ in range(steps)]
        return [[step[row] for step in sampled] for row in range(rows)], batch.counts

    outputs, counts = on_ranks(size, VOCAB, tmp_path, work, scan)
    for row, output in enumerate(outputs):
        prompt = favourites[row][2:]
        assert output == [
            reference(logits[row], params[row], prompt, output[:step]) for step in range(steps)
        ], params[row]
    assert {*+counts.samples} == ({FULL} if scan is Fused else {ONE, TOP, FULL})
    assert 0 < counts.fallbacks < counts.samples[FULL] if scan.may_read else not counts.fallbacks


def test_a_resumed_sampler_continues_as_the_first_would_have(tmp_path):
    logits = random_logits(1, 50)
    params = sampling(
        seed=3,
        repetition_penalty=1.5,
        frequency_penalty=0.5,
        min_tokens=12,
        stop_token_ids=(7,),
        logit_bias=((7, 50.0),),
    )

    def continued(output):
        def work(batch, _):
            samplers = started(batch, [batch.new_sampler(params, 2, [1, 2], output)])
            return [
                next_tokens(batch, logits.clone(), samplers)[0] for _ in range(13 - len(output))
            ]

        return output + on_ranks(1, 50, tmp_path, work)

    whole = continued([])
    assert whole.index(7) == 12
    assert all(continued(whole[:cut]) == whole for cut in range(1, 13))


def test_the_chain_holds_only_what_was_asked_for_in_order(tmp_path):
    elaborate = sampling(
        top_k=5,
        top_p=0.5,
        min_p=0.1,
        repetition_penalty=1.1,
        presence_penalty=1,
        logit_bias=((1, 1.0),),
        min_tokens=1,
        stop_token_ids=(2,),
    )

    def work(batch, _):
        samplers = [batch.new_sampler(each, 0, [0], []) for each in (sampling(), elaborate)]
        return [" ".join(stage.name for stage in sampler.chain) for sampler in samplers]

    assert on_ranks(1, 50, tmp_path, work) == [
        "temperature",
        "logit_bias repetition_penalty presence_frequency_penalty min_tokens "
        "temperature top_k top_p min_p",
    ]


@pytest.mark.parametrize(
    ("fields", "spread", "policy", "fallbacks", "most_exchanged"),
    [
        ({"temperature": 0, "top_p": 0.5}, 1, ONE, 0, 3),
        ({"presence_penalty": 1.0}, 1, ONE, 0, 3),
        ({"top_k": 10**12}, 1, ONE, 0, 3),
        ({"top_k": 20}, 1, TOP, 0, 100),
        ({"top_p": 0.9}, 6, TOP, 0, 600),
        ({"logprobs": 5}, 1, TOP, 0, 100),
        ({"top_p": 0.9}, 0.1, FULL, 1, 2 * VOCAB),
        ({"top_k": 5000}, 1, FULL, 0, VOCAB),
    ],
)
def test_ranks_exchange_only_what_the_policy_says(
    tmp_path, monkeypatch, fields, spread, policy, fallbacks, most_exchanged
):
    sent, all_gather = Counter(), TorchCollectives.all_gather

    def counted(self, tensor):
        sent[self.rank] += tensor.numel()
        return all_gather(self, tensor)

    monkeypatch.setattr(TorchCollectives, "all_gather", counted)
    _, counts = sample_once(random_logits(1, VOCAB) * spread, [sampling(**fields)], tmp_path, 2)
    assert (counts.samples, counts.fallbacks) == ({policy: 1}, fallbacks)
    assert 0 < sent[0] <= most_exchanged


@pytest.mark.parametrize("size", [1, 2])
def test_a_nucleus_of_a_thousand_tokens_needs_no_full_logits(tmp_path, size):
    logits = random_logits(1, 40_000).expand(20, -1) * 3
    params = [sampling(top_p=0.9, seed=seed) for seed in range(20)]
    assert 500 < np.count_nonzero(filtered_probabilities(logits[0], top_p=0.9)) < 4000
    sampled, counts = sample_once(logits, params, tmp_path, size)
    assert [each.tokens[0] for each in sampled] == [
        reference(logits[0], p, [0], []) for p in params
    ]
    assert counts.samples == {TOP: 20}


@LAYOUTS
def test_ties_go_to_the_lowest_ids(tmp_path, size, scan):
    logits = torch.zeros(42, VOCAB)
    logits[:, 3000::2] = 1.0
    params = [sampling(top_k=3, seed=seed) for seed in range(40)]
    params += [sampling(temperature=0), sampling(temperature=1e-9, logprobs=3)]
    sampled, _ = sample_once(logits, params, tmp_path, size, scan)
    assert {each.tokens[0] for each in sampled[:40]} == {3000, 3002, 3004}
    assert [each.tokens[0] for each in sampled[40:]] == [3000, 3000]
    assert [token for token, _ in sampled[-1].scores[0].top] == [3000, 3002, 3004]


@LAYOUTS
@pytest.mark.parametrize("poison", [math.nan, -math.nan, math.inf])
def test_a_broken_row_fails_alone(tmp_path, size, scan, poison):
    kinds = [{"temperature": 0}, {}, {"top_p": 0.5}, {"top_k": 5000}, {"top_k": 9, "logprobs": 1}]
    params = [sampling(**fields) for fields in kinds for _ in range(3)]
    logits = random_logits(len(params), VOCAB) * 4
    healthy, _ = sample_once(logits, params, tmp_path)
    logits[1::3, VOCAB - 5] = poison
    logits[2::3] = poison
    sampled, _ = sample_once(logits, params, tmp_path, size, scan)
    assert [(d.tokens, d.error) for d in sampled[::3]] == [(d.tokens, None) for d in healthy[::3]]
    assert all("NaN or infinite" in each.error for each in sampled[1::3] + sampled[2::3])


@LAYOUTS
def test_extreme_parameters_still_sample(tmp_path, size, scan):
    logits = random_logits(1, VOCAB).expand(6, -1) * 5
    best = int(logits[0].argmax())
    sharp = [{"temperature": 1e-300}, {"temperature": 2e-5}, {"top_p": 1e-300}, {"min_p": 1.0}]
    params = [sampling(**fields) for fields in sharp]
    params += [sampling(temperature=1e300, top_p=0.5), sampling(repetition_penalty=1e-300)]
    sampled, _ = sample_once(logits, params, tmp_path, size, scan, prompt=[best])
    assert [each.error for each in sampled] == [None] * 6
    assert [each.tokens[0] for each in sampled[:4]] == [best] * 4


@pytest.mark.parametrize("size", [1, 3])
def test_padding_ids_are_never_sampled(tmp_path, size):
    Tokenizer(WordLevel({str(i): i for i in range(40)})).save(str(tmp_path / "tokenizer.json"))
    kinds = [{"temperature": 0}, {}, {"top_p": 0.9}, {"logit_bias": ((99, 100.0),)}]
    params = [sampling(seed=seed, **fields) for fields in kinds for seed in range(25)]
    logits = torch.zeros(100, 100)
    logits[:, 40:] = 30
    sampled, _ = sample_once(logits, params, tmp_path, size)
    assert all(each.error is None and each.tokens[0] < 40 for each in sampled)


def test_a_row_with_every_token_banned_is_an_error(tmp_path):
    params = sampling(min_tokens=1, stop_token_ids=tuple(range(8)))
    [sampled], _ = sample_once(torch.zeros(1, 8), [params], tmp_path, 2)
    assert "no token" in sampled.error


@LAYOUTS
def test_scores_come_from_the_raw_logits(tmp_path, size, scan):
    logits = random_logits(3, VOCAB) * 3
    expected = logits.log_softmax(1)
    params = [
        sampling(top_k=1, logprobs=5),
        sampling(temperature=0.5, logit_bias=((6999, 100.0),), logprobs=0),
        sampling(),
    ]
    (first, second, third), _ = sample_once(logits, params, tmp_path, size, scan)
    top = expected[0].topk(5)
    assert [token for token, _ in first.scores[0].top] == top.indices.tolist()
    assert [value for _, value in first.scores[0].top] == pytest.approx(
        top.values.tolist(), abs=1e-5
    )
    assert first.scores[0].top[0] == (first.tokens[0], first.scores[0].logprob)
    assert (second.tokens[0], second.scores[0].top, third.scores) == (6999, (), None)
    assert second.scores[0].logprob == pytest.approx(expected[1, 6999].item(), abs=1e-5)

    logits[2, 17] = math.nan
    targets = [0, VOCAB - 1, 5000]
    scores = on_ranks(
        size,
        VOCAB,
        tmp_path,
        lambda batch, own: batch.score(logits[:, own], targets, 1).result(),
        scan,
    )
    for row in (0, 1):
        assert scores[row].logprob == pytest.approx(expected[row, targets[row]].item(), abs=1e-5)
        assert scores[row].top[0][0] == logits[row].argmax()
    assert math.isnan(scores[2].logprob)


# What the first release sampled. A seed must go on giving its text.
PINNED = [
    ({"temperature": 0.8}, [6788, 11193, 17569, 4986, 16362, 3082, 16362, 16362, 3118, 18812]),
    ({"top_k": 40}, [16362, 14030, 11487, 12387, 12066, 16308, 3118, 10766, 3118, 11487]),
    (
        {"top_k": 3000, "top_p": 0.95, "temperature": 2.0},
        [6960, 6830, 17526, 4746, 12526, 12044, 24, 12173, 3866, 17026],
    ),
    ({"top_p": 0.7}, [13871, 1054, 3082, 3118, 3447, 13119, 7242, 19462, 11487, 11487]),
    (
        {"top_p": 0.9, "temperature": 3.0},
        [2666, 4746, 10806, 17181, 15755, 16239, 5681, 4787, 9400, 9496],
    ),
    ({"min_p": 0.02}, [5656, 3118, 7282, 11487, 12089, 3447, 16155, 1488, 6569, 19451]),
    (
        {
            "top_p": 0.8,
            "temperature": 0.3,
            "repetition_penalty": 1.1,
            "presence_penalty": 0.25,
            "frequency_penalty": 0.125,
        },
        [3118, 16362, 11487, 12869, 16957, 19462, 10766, 3447, 3082, 7282],
    ),
]


@LAYOUTS
def test_a_seed_gives_the_text_that_it_always_gave(tmp_path, size, scan):
    logits = torch.from_numpy(np.random.RandomState(0).standard_normal(20011) * 3).bfloat16()

    def work(batch, columns):
        samplers = [
            batch.new_sampler(sampling(seed=2**63 + choice, **fields), choice, [5, 6, 7], [])
            for choice, (fields, _) in enumerate(PINNED)
        ]
        started(batch, samplers)
        steps = [next_tokens(batch, logits[columns].repeat(7, 1), samplers) for _ in range(10)]
        return np.transpose(steps).tolist()

    assert on_ranks(size, len(logits), tmp_path, work, scan) == [text for _, text in PINNED]


@pytest.mark.parametrize("size", [1, 3])
def test_a_cutoff_without_a_sort_keeps_exactly_what_a_sort_keeps(size):
    levels = torch.tensor([-math.inf, -3.0, -1e-40, -0.0, 0.0, 1e-40, 1.0, 1.0 + 2**-23])
    tied = levels[torch.randint(8, (24, VOCAB), generator=torch.Generator().manual_seed(0))]
    logits = torch.cat([tied, random_logits(24, VOCAB) * 2, random_logits(24, VOCAB) - 9])
    rng = random.Random(0)
    cases = [(rng.choice([1, 900, 3000, 6000]), rng.choice([1e-9, 0.3, 0.99, 1])) for _ in logits]

    def work(collectives):
        ids = split(VOCAB, collectives.rank, size)
        rows = Unranked(collectives, logits[:, ids.start : ids.stop], torch.ones(len(logits), 1))
        for kind, values in zip((TopK, TopP), torch.from_numpy(np.transpose(cases)), strict=True):
            rows.drop(kind.cut(rows, values[:, None]))
        return rows.logits > -math.inf

    kept = torch.cat(models.on_ranks(size, work), 1)
    for row, mask, (top_k, top_p) in zip(logits, kept, cases, strict=True):
        order = row.argsort(descending=True, stable=True)
        count = np.count_nonzero(filtered_probabilities(row, 1.0, top_k, top_p))
        assert mask.nonzero()[:, 0].tolist() == sorted(order[:count].tolist()), (top_k, top_p)


@pytest.mark.parametrize("scan", [Scan, CpuScan])
@pytest.mark.parametrize("count", [1, 20, 256, 3000])
def test_the_best_columns_are_those_of_a_stable_sort(scan, count):
    logits = (random_logits(4, VOCAB) * torch.tensor([[0], [1], [30], [1]])).round()
    logits[3, :-7] = -math.inf
    best = scan(VocabShard(VOCAB, range(VOCAB), logits.device)).top(logits, count)
    assert best.equal(logits.argsort(dim=1, descending=True, stable=True)[:, :count])


def test_rows_that_are_filtered_a_few_at_a_time_get_the_same_tokens(tmp_path, monkeypatch):
    logits = random_logits(9, VOCAB)
    params = [sampling(seed=seed, top_p=0.9 if seed else 1) for seed in range(9)]
    monkeypatch.setattr(choose, "SELECTED_AT_ONCE", 2 * VOCAB)
    monkeypatch.setattr(choose, "_SORTED_AT_ONCE", 3 * VOCAB)
    expected = [[reference(row, each, [0], [])] for row, each in zip(logits, params, strict=True)]
    for scan in (Scan, CpuScan):
        sampled, _ = sample_once(logits, params, tmp_path, 2, scan)
        assert [each.tokens for each in sampled] == expected
