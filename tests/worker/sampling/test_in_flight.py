"""Steps in flight, drafts and rows change no token, and the device's passes never read a result."""

import random
from collections import deque

import pytest
import torch

from kvmesh.cluster.protocol.request import SamplingParams
from kvmesh.router.grammar import compiler as g
from kvmesh.worker.distributed.collectives import SingleRank
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.sampling.batch import create_batch_sampler, sampling_bytes
from kvmesh.worker.sampling.scan import Scan
from kvmesh.worker.sampling.scan_cpu import CpuScan
from tests.support.memory import Memory
from tests.support.sampling import Fused, on_ranks, started, tokenizer_folder

VOCAB, STEPS, END = 1003, 14, 2
PROMPT = [40, 41, 42]
LAYOUTS = pytest.mark.parametrize(
    ("size", "scan"), [(1, CpuScan), (2, CpuScan), (2, Scan), (1, Fused)]
)
# A few tokens lead at every position, so that penalties and bans bite.
LOGITS = torch.randn(STEPS + 9, VOCAB, generator=torch.Generator().manual_seed(0))
LOGITS[:, 40:46] += 7

ON_THE_DEVICE = [
    {"temperature": 0},
    {"logprobs": 3},
    {"top_k": 5, "top_p": 0.9, "repetition_penalty": 1.5},
    {"top_p": 0.95, "presence_penalty": 0.5, "frequency_penalty": 1.0, "logprobs": 0},
    {"top_k": 2000, "min_p": 0.01, "repetition_penalty": 1.2, "frequency_penalty": 0.5},
    {"min_tokens": 6, "logit_bias": ((END, 50.0),)},
    {"temperature": 0, "bad_words": ((41,),), "begin_suppress_tokens": (40, 42, 43, 44, 45)},
]
ON_THE_HOST = [
    {"temperature": 0, "no_repeat_ngram_size": 2},
    {"sequence_bias": (((40, 700), 30.0), ((700, 701), 30.0)), "bad_words": ((701, 40),)},
]


def sampling(seed=0, **fields):
    return SamplingParams(99, seed=seed, stop_token_ids=(END,), **fields)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tokenizer_folder(path)
    return path


@pytest.fixture(scope="module")
def params(folder):
    compiler = g.GrammarCompiler(folder)
    rules = [g.Regex("[0-9]{5}"), g.Regex("[0-9a-z]{200}")]
    bound = [{"grammar": compiler.compile(rule, "field"), "logprobs": 1} for rule in rules]
    return [sampling(i, **fields) for i, fields in enumerate(ON_THE_DEVICE + ON_THE_HOST + bound)]


def new_samplers(batch, params):
    return started(batch, [batch.new_sampler(each, 1, PROMPT, []) for each in params])


class Text:
    """What a scheduler keeps of a sequence's results."""

    def __init__(self):
        self.tokens, self.tops, self.complete = [], [], False

    def add(self, sampled):
        if not self.complete:
            assert sampled.error is None
            self.tokens += sampled.tokens
            self.tops += [[token for token, _ in score.top] for score in sampled.scores or ()]
            self.complete = sampled.complete

    def cut(self):
        return self.tokens[:STEPS], self.tops[:STEPS], self.complete


def generate(batch, columns, params, depth):
    samplers, texts, unread = new_samplers(batch, params), [Text() for _ in params], deque()
    logits = torch.empty(len(params), columns.stop - columns.start)
    for step in range(STEPS):
        batch.prepare(samplers)
        unread.append(batch.sample(logits.copy_(LOGITS[step, columns]), samplers))
        logits.fill_(torch.nan)  # as the next forward pass may
        while len(unread) >= depth or (unread and step == STEPS - 1):
            readback = unread.popleft()
            for text, sampled in zip(texts, readback.result(), strict=True):
                text.add(sampled)
            assert readback.result() == readback.result()
    return [text.cut() for text in texts]


@pytest.fixture(scope="module")
def expected(folder, params):
    texts = on_ranks(1, VOCAB, folder, lambda batch, own: generate(batch, own, params, 1))
    assert [complete for *_, complete in texts].count(True) == 1
    return texts


@LAYOUTS
def test_ranks_may_read_at_any_depth(folder, params, expected, size, scan):
    def work(batch, columns):
        return generate(batch, columns, params, 2 if columns.start else 4)

    assert on_ranks(size, VOCAB, folder, work, scan) == expected


@LAYOUTS
def test_drafts_and_changes_of_row_leave_the_text_alone(folder, params, expected, size, scan):
    def work(batch, columns):
        rng, texts = random.Random(0), [Text() for _ in params]
        samplers, rows, accepted = new_samplers(batch, params), [], 0
        while going := [i for i, t in enumerate(texts) if len(t.tokens) < STEPS and not t.complete]:
            if not rows or rng.random() < 0.3:  # all are preempted, and resume in each other's rows
                rows = rng.sample(range(len(params)), len(params))
                batch.take_rows([(samplers[i], rows[i]) for i in going])
            drafts, logits, right = [], [], []
            for i in going:
                done, truth = len(texts[i].tokens), expected[i][0]
                draft = truth[done:-1][: rng.randrange(4)]
                right.append(rng.randint(0, len(draft) + 1))
                if right[-1] < len(draft):
                    draft[right[-1]] += 1
                right[-1] = min(right[-1], len(draft))
                drafts.append(draft)
                logits.append(LOGITS[done : done + len(draft) + 1, columns])
            step = batch.sample(torch.cat(logits), [samplers[i] for i in going], drafts).result()
            assert [len(sampled.tokens) - 1 for sampled in step] == right
            for i, sampled in zip(going, step, strict=True):
                texts[i].add(sampled)
                assert batch.last_tokens[rows[i]] == sampled.tokens[-1]
            accepted += sum(right)
        assert accepted > 30
        return [text.cut() for text in texts]

    assert on_ranks(size, VOCAB, folder, work, scan) == expected


@LAYOUTS
def test_drafts_stop_at_the_end_of_a_grammar_and_at_an_error(folder, params, expected, size, scan):
    digits, plain = expected[-2][0], expected[1][0]
    logits = torch.cat([LOGITS[:7], LOGITS[:4]])
    logits[9, 5] = torch.nan

    def work(batch, columns):
        samplers = new_samplers(batch, [params[-2], params[1]])
        step = batch.sample(logits[:, columns].clone(), samplers, [[*digits, END], plain[:3]])
        return step.result(), batch.last_tokens[-2:].tolist()

    (ended, failed), latest = on_ranks(size, VOCAB, folder, work, scan)
    assert (ended.tokens, len(ended.scores), ended.complete) == (digits, 5, True)
    assert (failed.tokens, len(failed.scores)) == (plain[:2], 2) and "NaN" in failed.error
    assert latest[1] == digits[-1] and 0 <= latest[0] < VOCAB


@LAYOUTS
def test_a_failed_row_holds_a_valid_token_and_leaves_nothing(folder, params, expected, size, scan):
    def work(batch, columns):
        samplers = new_samplers(batch, params)
        for poison in (torch.nan, -torch.inf, torch.inf):
            step = batch.sample(torch.full((len(params), VOCAB), poison)[:, columns], samplers)
            assert all(sampled.error and not sampled.tokens for sampled in step.result())
            assert 0 <= batch.last_tokens.min() <= batch.last_tokens.max() < VOCAB
        return generate(batch, columns, params, 2)

    assert on_ranks(size, VOCAB, folder, work, scan) == expected


def test_a_new_sampler_does_not_look_at_its_prompt(folder, params):
    class Unreadable:
        def __len__(self):
            return 100_000

    def work(batch, _):
        return [batch.new_sampler(each, 0, Unreadable(), []).chain[0].name for each in params]

    assert {"repetition_penalty", "bans", "grammar"} < set(on_ranks(1, VOCAB, folder, work))


class TwoRanks(SingleRank):
    size = 2

    def all_gather(self, tensor):
        return torch.stack([tensor, tensor])


@pytest.mark.parametrize("collectives", [SingleRank(), TwoRanks()])
@pytest.mark.parametrize("most", [None, *range(1, 5)])
def test_the_device_is_never_read_and_its_memory_is_bounded(tmp_path, collectives, most):
    """A tensor on the meta device has no values, so any read or choice by a value raises."""
    rows, width, meta = 256, 150_000, torch.device("meta")
    vocab = width * collectives.size
    kinds = ON_THE_DEVICE + [ON_THE_DEVICE[most] | {"logprobs": 20}] * rows if most else []
    kinds = (kinds or ON_THE_DEVICE * rows)[:rows]
    logits = torch.empty(2 * rows, width, dtype=torch.bfloat16, device=meta)
    with Memory() as memory:
        batch = create_batch_sampler(tmp_path, vocab, Topology(1, collectives), meta, rows)
        samplers = new_samplers(batch, [sampling(**fields) for fields in kinds])
        batch.prepare(samplers)
        first = batch.sample(logits[:rows], samplers)
        batch.sample(logits, samplers, [[7]] * rows)
        batch.score(logits[:8], [1] * 8, 5)
    assert 0.4 < (memory.peak - logits.nbytes) / sampling_bytes(rows, width) <= 1
    with pytest.raises(NotImplementedError, match="meta tensor"):
        first.result()
