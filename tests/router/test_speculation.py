"""Every method of speculation, over HTTP with OpenAI's SDK, beside a server with no drafts."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from kvmesh.cli.commands import build_cli
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.worker.speculative.row_cost import RowCost
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import draft_for, with_draft_head
from tests.support.gateway import (
    StaticDirectory,
    cluster_groups,
    eventually,
    running_gateway,
    scrape,
)
from tests.support.groups import running_group
from tests.support.scripted import clients_of

pytestmark = pytest.mark.slow

OFF = {"num_speculative_tokens": 0}
ASK = [{"role": "user", "content": "Tell me of the old mill by the river."}]
# A random model seldom repeats itself, unless it is left with few words.
FEW_WORDS = {"logit_bias": dict.fromkeys(map(str, (260, 282, 284, 288)), 30)}
GREEDY, SEEDED = {"temperature": 0}, {"temperature": 0.8, "seed": 5, "n": 2}


def configure(speculative, model=None):
    return ServeConfig(
        model=str(model or tiny_checkpoint()),
        served_model_name="tiny",
        dtype="float32",
        kv_cache_tokens=2048,
        speculative_config={"num_speculative_tokens": 5} | speculative,
    )


@contextlib.contextmanager
def serving(speculative, model=None):
    config = configure(speculative, model)
    with (
        running_group(config) as group,
        running_gateway(config, [group]) as url,
        clients_of(url) as clients,
    ):
        yield clients


@pytest.fixture(autouse=True)
def cheap_rows(monkeypatch):
    """In ranks that are threads, what is drafted then does not depend on how long steps take."""
    monkeypatch.setattr(RowCost, "share", lambda self, batch: 1e-4)
    monkeypatch.setattr(RowCost, "measured", lambda self, batch: True)


@pytest.fixture(scope="module")
def plain():
    with serving(OFF) as server:
        yield server


class Reply:
    """What a client gets, whether it streams or not."""

    def __init__(self, n=1, **_):
        self.texts, self.tokens, self.logprobs = [""] * n, [[] for _ in range(n)], {}
        self.usage = None

    def read(self, server, stream=False, salt=None, max_tokens=48, **fields):
        reply = server.openai.chat.completions.create(
            model="tiny",
            messages=ASK,
            max_tokens=max_tokens,
            logprobs=True,
            top_logprobs=2,
            stream=stream,
            extra_body={"ignore_eos": True, "cache_salt": salt},
            **fields | ({"stream_options": {"include_usage": True}} if stream else {}),
        )
        for part in reply if stream else [reply]:
            self.usage = part.usage
            for choice in part.choices:
                index = choice.index
                self.texts[index] += (choice.delta if stream else choice.message).content or ""
                for entry in choice.logprobs.content if choice.logprobs else ():
                    for rank, each in enumerate((entry, *entry.top_logprobs)):
                        self.logprobs[index, len(self.tokens[index]), rank] = each.logprob
                    self.tokens[index].append(entry.token)
        return self

    @property
    def drafts(self):
        details = self.usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def ask(server, **fields):
    return Reply(**fields).read(server, **fields)


def assert_same(reply, expected):
    assert (reply.texts, reply.tokens) == (expected.texts, expected.tokens)
    assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert reply.usage.completion_tokens == expected.usage.completion_tokens


def predicting(text):
    """All of a reply but for a change in its middle."""
    middle = len(text) // 2
    return {"prediction": {"type": "content", "content": f"{text[:middle]} 12 {text[middle:]}"}}


@pytest.mark.parametrize("method", ["ngram", "suffix", "draft_model", "mtp"])
def test_a_method_changes_no_reply_and_its_drafts_are_counted(plain, method):
    model = with_draft_head("qwen3_next") if method == "mtp" else None
    draft = str(draft_for()) if method == "draft_model" else None
    words = FEW_WORDS if method in ("ngram", "suffix") else {}
    with (
        serving(OFF, model) if model else contextlib.nullcontext(plain) as reference,
        serving({"method": method, "model": draft}, model) as server,
    ):
        accepted = rejected = 0
        for sampling in (GREEDY, SEEDED):
            expected = ask(reference, **sampling, **words)
            assert expected.drafts == (0, 0)
            for stream in (False, True):
                assert_same(reply := ask(server, stream=stream, **sampling, **words), expected)
                accepted, rejected = accepted + reply.drafts[0], rejected + reply.drafts[1]
        assert accepted and rejected

        def total(name):
            return scrape(server.url).total(f"kvmesh_spec_decode_num_{name}_total")

        eventually(lambda: total("draft_tokens") == accepted + rejected)
        assert total("accepted_tokens") == accepted
        assert 0 < total("drafts") <= accepted + rejected
        assert cluster_groups(server.url)["g"]["engine"]["speculation"] == method
        status = CliRunner().invoke(build_cli(), ["status", "--url", server.url]).output
        share = f"{accepted / (accepted + rejected):.0%}"
        assert f"{method} speculation ({share} of {accepted + rejected:,} " in status


def test_a_prediction_is_a_draft_and_is_left_out_where_no_group_drafts(plain):
    def left_out(server):
        return scrape(server.url).total("kvmesh_left_out_total", kind="hint")

    with serving({"method": "ngram"}) as server:
        for sampling in (GREEDY, SEEDED):
            expected, unaided = ask(plain, **sampling), ask(server, **sampling)
            prediction = predicting(expected.texts[0])
            for stream in (False, True):
                assert_same(reply := ask(server, stream=stream, **sampling, **prediction), expected)
                assert reply.drafts[0] > unaided.drafts[0] and reply.drafts[1]
        stop = {"stop": "".join(expected.tokens[0][9:11]), **SEEDED, **prediction}
        assert_same(ask(server, **stop), stopped := ask(plain, **stop))
        assert len(stopped.tokens[0]) == 11
        assert (left_out(server), left_out(plain)) == (0, 1)


def test_suffix_drafts_from_replies_under_the_same_salt_until_they_are_cleared():
    with serving({"method": "suffix"}) as server:

        def remembered(salt):
            return ask(server, salt=salt, temperature=1, seed=3).drafts[0] > 0

        salts = ["a", "b", None]
        assert [remembered(salt) for salt in salts] == [False, False, False]
        assert [remembered(salt) for salt in salts] == [True, True, True]
        server.http.post("/admin/cache/clear", json={"cache_salt": "a"}).raise_for_status()
        assert [remembered(salt) for salt in salts] == [False, True, True]
        server.http.post("/admin/cache/clear", json={}).raise_for_status()
        assert [remembered(salt) for salt in salts] == [False, False, False]


def test_a_group_that_is_killed_in_mid_reply_changes_no_text_and_loses_no_prediction(plain):
    fields = {"temperature": 1, "seed": 3, "max_tokens": 300}
    expected, reply = ask(plain, **fields), Reply()
    config = configure({"method": "ngram", "num_speculative_tokens": 3})
    with (
        running_group(config, "doomed", processes=True) as doomed,
        running_group(config, "spare") as spare,
        running_gateway(config, directory := StaticDirectory([doomed])) as url,
        clients_of(url) as server,
        ThreadPoolExecutor() as pool,
    ):

        def in_mid_reply():
            """The rank runs in short bursts, so that the reply cannot end first."""
            os.kill(doomed.pids[0], signal.SIGCONT)
            time.sleep(0.01)
            os.kill(doomed.pids[0], signal.SIGSTOP)
            return len(reply.tokens[0]) > 20

        reading = pool.submit(reply.read, server, True, **fields, **predicting(expected.texts[0]))
        eventually(in_mid_reply)
        os.kill(doomed.pids[0], signal.SIGKILL)
        directory.add(spare)
        assert_same(reading.result(), expected)
        assert scrape(url).total("kvmesh_failovers_total", cause="lost") == 1
        eventually(lambda: not spare.load().running)
        assert 0 < spare.load().counters.accepted_draft_tokens < reply.drafts[0]
