"""Real prefill and decode groups behind a real gateway. The text is always a plain group's."""

import contextlib
import json
import os
import signal
import threading
from dataclasses import dataclass

import httpx
import pytest
from typer.testing import CliRunner

from kvmesh.cli.commands import build_cli
from kvmesh.cluster.config.roles import Role
from kvmesh.router.routing import router
from kvmesh.worker.executor.executor import Executor
from kvmesh.worker.transfer.peers.borrowing import Borrowing
from kvmesh.worker.transfer.peers.lending import Lending
from kvmesh.worker.transfer.peers.protocol import Borrow
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import draft_for
from tests.support.engine import VOCABULARY, B, tiny_config, tokens
from tests.support.gateway import (
    StaticDirectory,
    cluster_groups,
    eventually,
    running_gateway,
    scrape,
)
from tests.support.groups import in_thread, running_group

pytestmark = pytest.mark.slow

LENGTH = 20 * B + 5
SETTINGS = {"max_num_batched_tokens": 4 * B, "kv_cache_tokens": 256 * B, "max_model_len": 512}


@pytest.fixture(autouse=True, scope="module")
def whatever_the_rates():
    """A tiny model's measured speeds are noise, and must not decide where a prompt goes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(router, "pays", lambda *_: True)
        patch.setattr(router, "is_short", lambda _, decode: decode.new_tokens < 4 * B)
        yield


@dataclass
class Reply:
    choices: list
    cached_tokens: int
    groups: tuple  # that prefilled, and that decoded


def complete(url, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    response = httpx.post(f"{url}/v1/completions", json=body | fields, timeout=120)
    assert response.status_code == 200, response.text
    reply, headers = response.json(), response.headers
    groups = headers.get("x-kvmesh-prefill-group"), headers["x-kvmesh-group"]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Reply(reply["choices"], cached, groups)


def assert_same(reply, expected):
    for ours, theirs in zip(reply.choices, expected.choices, strict=True):
        assert (ours["text"], ours["finish_reason"]) == (theirs["text"], theirs["finish_reason"])
        ours, theirs = ours["logprobs"], theirs["logprobs"]
        assert ours["tokens"] == theirs["tokens"]
        assert ours["token_logprobs"] == pytest.approx(theirs["token_logprobs"], abs=1e-3)


@dataclass
class Cluster:
    url: str
    prefiller: object
    decoder: object
    directory: StaticDirectory

    def counters(self):
        return self.prefiller.load().counters, self.decoder.load().counters

    def rest(self, *groups):
        for group in groups or (self.prefiller, self.decoder):
            eventually(lambda group=group: not group.load().blocks.leased)
            eventually(lambda group=group: not (group.load().running or group.load().waiting))

    def plain(self, prompt, **fields):
        """From the decode group alone, with nothing cached."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(router, "is_short", lambda *_: True)
            reply = complete(self.url, prompt, **fields | {"cache_salt": os.urandom(8).hex()})
        assert (reply.groups, reply.cached_tokens) == ((None, self.decoder.info.id), 0)
        return reply


@contextlib.contextmanager
def split_cluster(name, prefill=(), processes=False, **settings):
    config = tiny_config(**SETTINGS | settings)
    with (
        running_group(config.model_copy(update=dict(prefill)), f"p-{name}", processes) as prefiller,
        running_group(config, f"d-{name}") as decoder,
    ):
        directory = StaticDirectory([decoder])
        directory.add(prefiller, role=Role.PREFILL)
        with running_gateway(config.model_copy(update={"prefill_replicas": 1}), directory) as url:
            yield Cluster(url, prefiller, decoder, directory)


@pytest.fixture(scope="module")
def cluster():
    with split_cluster("text", {"tensor_parallel_size": 2}, model=str(tiny_checkpoint())) as made:
        yield made
        made.rest()


@contextlib.contextmanager
def stalled(group, position):
    """Yields an event, set once the group is stuck in the step that computes `position`."""
    reached, going, forward = threading.Event(), threading.Event(), Executor.forward
    own = group.ranks[0]._leader.engine._executor

    def stalling(self, plan):
        ticket = forward(self, plan)
        if self is own and any(position in given.position_ids for given in plan.inputs):
            reached.set()
            assert going.wait(120)
        return ticket

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executor, "forward", stalling)
        try:
            yield reached
        finally:
            going.set()


def test_blocks_arrive_while_later_chunks_are_computed_and_are_no_hit(cluster):
    prompt, (p_before, d_before) = tokens(1, LENGTH), cluster.counters()
    with stalled(cluster.prefiller, 16 * B):
        running = in_thread(complete, cluster.url, prompt)
        eventually(
            lambda: (
                cluster.counters()[1].early_handover_tokens
                == d_before.early_handover_tokens + 16 * B
            )
        )
        views = cluster_groups(cluster.url)
        assert (views["p-text"]["role"], views["d-text"]["role"]) == ("prefill", "both")
        assert views["d-text"]["incoming"] == 1
    reply = running.result(120)
    cluster.rest()

    p_after, d_after = cluster.counters()
    assert (reply.groups, reply.cached_tokens) == (("p-text", "d-text"), 0)
    assert p_after.prefill_tokens - p_before.prefill_tokens == LENGTH
    assert p_after.generated_tokens - p_before.generated_tokens == 1
    assert d_after.prefill_tokens - d_before.prefill_tokens <= B
    assert (p_after.hit_tokens, d_after.hit_tokens) == (p_before.hit_tokens, d_before.hit_tokens)
    assert scrape(cluster.url).total("kvmesh_handovers_total") >= 1
    assert_same(reply, cluster.plain(prompt))


def test_neither_side_computes_or_is_sent_what_one_of_them_holds(cluster, monkeypatch):
    prompt = tokens(2, 20 * B)
    assert complete(cluster.url, prompt[: 3 * B]).groups == (None, "d-text")
    monkeypatch.setattr("kvmesh.worker.cache.meter.Meter._fetch_rate", lambda *_: 1e9)
    monkeypatch.setattr("kvmesh.router.routing.speeds._STEP_TOKENS", 0)
    monkeypatch.setattr("kvmesh.worker.cache.meter._Ratio.value", 0.0)
    for group in (cluster.prefiller, cluster.decoder):
        group.run(tokens(3, 2))  # so that it reports those rates
    eventually(lambda: all(g["rates"]["pull"] == 1e9 for g in cluster_groups(cluster.url).values()))
    p_before, d_before = cluster.counters()

    reply = complete(cluster.url, prompt)
    cluster.rest()
    p_after, d_after = cluster.counters()
    assert (reply.groups, reply.cached_tokens) == (("p-text", "d-text"), 3 * B)
    assert p_after.prefill_tokens - p_before.prefill_tokens == 17 * B
    assert d_after.handover_tokens - d_before.handover_tokens == 17 * B
    again = complete(cluster.url, prompt)
    assert (again.groups, again.cached_tokens) == ((None, "d-text"), len(prompt))
    assert complete(cluster.url, prompt, cache_salt="other").cached_tokens == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1, "seed": 7, "n": 3, "top_p": 0.9, "frequency_penalty": 0.5},
        {"repetition_penalty": 1.3, "min_tokens": 4, "max_tokens": 4},
        {"echo": True},
        {"temperature": 1, "seed": 8, "structured_outputs": {"regex": "([a-z]{1,5} [0-9], ){20}"}},
    ],
    ids=["choices", "penalties", "prompt logprobs", "grammar"],
)
def test_sampling_goes_on_where_the_prefill_group_left_off(cluster, fields):
    prompt = tokens(4, LENGTH)
    reply = complete(cluster.url, prompt, cache_salt=str(fields), **fields)
    assert reply.groups == ("p-text", "d-text")
    assert_same(reply, cluster.plain(prompt, **fields))
    cluster.rest()


def test_replies_that_end_on_their_first_token(cluster):
    prompt, sampled = tokens(5, LENGTH), {"temperature": 1, "seed": 3, "n": 2}
    first = cluster.plain(prompt, max_tokens=1, **sampled).choices[0]["text"]
    forced = {"logit_bias": {"300": 100}, "stop_token_ids": [300]}
    for fields in ({"stop": [first], **sampled}, forced, {"max_tokens": 1}):
        reply = complete(cluster.url, prompt, cache_salt=str(fields), **fields)
        assert "p-text" in reply.groups
        assert_same(reply, cluster.plain(prompt, **fields))
        cluster.rest()


def test_the_first_token_is_streamed_before_the_decode_group_has_the_prompt(cluster):
    body = {"prompt": tokens(6, LENGTH), "max_tokens": 8, "stream": True, "logprobs": 0}
    with (
        stalled(cluster.decoder, LENGTH),
        httpx.stream("POST", f"{cluster.url}/v1/completions", json=body, timeout=120) as stream,
    ):
        assert stream.headers["x-kvmesh-prefill-group"] == "p-text"
        lines = stream.iter_lines()  # dropping it would hang up
        line = next(line for line in lines if line.startswith("data: {"))
        assert len(json.loads(line[6:])["choices"][0]["logprobs"]["tokens"]) == 1
        assert cluster.prefiller.load().blocks.leased >= 20  # kept until the other has begun
    cluster.rest()


def test_a_client_that_leaves_in_mid_transfer_leaves_no_lease(cluster):
    body = {"prompt": tokens(7, LENGTH), "max_tokens": 8, "stream": True}
    with stalled(cluster.prefiller, 16 * B):
        with httpx.stream("POST", f"{cluster.url}/v1/completions", json=body, timeout=120):
            eventually(lambda: cluster.decoder.load().blocks.leased >= 15)
        cluster.rest(cluster.decoder)
    cluster.rest()


def test_a_clear_in_mid_transfer_leaves_nothing_of_the_prompt(cluster):
    prompt, salt = tokens(8, LENGTH), {"cache_salt": "cleared"}
    with stalled(cluster.prefiller, 16 * B):
        running = in_thread(lambda: complete(cluster.url, prompt, **salt))
        eventually(lambda: cluster.decoder.load().blocks.leased >= 15)
        clear = in_thread(
            lambda: httpx.post(f"{cluster.url}/admin/cache/clear", json=salt, timeout=120)
        )
        eventually(lambda: not cluster.decoder.load().blocks.leased)
    clear.result(120).raise_for_status()
    assert_same(running.result(120), cluster.plain(prompt))
    cluster.rest()
    found = httpx.post(f"{cluster.url}/admin/match", json={"prompt": prompt, **salt}, timeout=60)
    assert found.json()["matches"] == []


def test_a_burst_in_small_pools_ends_and_leaks_nothing():
    with split_cluster("small", kv_cache_tokens=44 * B) as cluster:
        prompts = [tokens(seed % 5, LENGTH) for seed in range(8)]
        replies = [in_thread(complete, cluster.url, prompt) for prompt in prompts]
        replies = [reply.result(120) for reply in replies]
        cluster.rest()
        assert ("p-small", "d-small") in [reply.groups for reply in replies]
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_same(reply, cluster.plain(prompt))


@pytest.mark.parametrize(
    "kind", ["gemma3_text", "qwen3_next", "deepseek_v3", "draft model", "stages"]
)
def test_every_kind_of_lane_is_handed_over_and_no_block_that_was_left_behind(kind, monkeypatch):
    settings, prefill = {"family": kind}, {}
    if kind == "draft model":
        draft = draft_for(vocab_size=VOCABULARY)
        settings = {"speculative_config": {"model": str(draft)}}
    elif kind == "stages":
        settings, prefill = {}, {"pipeline_parallel_size": 2}
    lent, lend = [], Lending.lend

    def lending(self, borrow):
        loan = lend(self, borrow)
        lent.extend((block.lane, block.span.start) for block in loan.blocks)
        return loan

    monkeypatch.setattr(Lending, "lend", lending)
    prompt, fields = tokens(9, LENGTH), {"n": 2, "temperature": 1, "seed": 1}
    with split_cluster(kind, prefill, **settings) as cluster:
        reply = complete(cluster.url, prompt, **fields)
        cluster.rest()
        assert reply.groups == (f"p-{kind}", f"d-{kind}")
        assert cluster.counters()[1].prefill_tokens <= B
        assert len(lent) == len(set(lent))
        lanes = cluster.decoder.info.layout.lanes
        forgetful = any(rule.kind == "state" or rule.first_needed(LENGTH) > B for rule in lanes)
        assert forgetful == (kind in ("gemma3_text", "qwen3_next"))
        for lane, start in lent:
            rule = lanes[lane]
            needed = rule.first_needed(LENGTH) if rule.kind == "paged" else LENGTH - 1
            assert start + B > needed
        assert_same(reply, cluster.plain(prompt, **fields))


def test_roles_and_stages_are_shown_in_pipeline_order():
    with split_cluster("shown", {"pipeline_parallel_size": 2}) as cluster:
        first, last = cluster_groups(cluster.url)["p-shown"]["ranks"]
        status = CliRunner().invoke(build_cli(), ["status", "--url", cluster.url]).stdout
    assert [(rank["rank"], rank["pipeline_rank"]) for rank in (first, last)] == [(1, 0), (0, 1)]
    assert first["layers"][0] == 0 and first["layers"][-1] + 1 == last["layers"][0]
    rows = [line.split()[:6] for line in status.splitlines() if line.startswith("p-shown")]
    assert rows[0][1:4] == ["prefill", "ready", "2"]
    assert rows[1][1:] == ["1", "0", "0", "-", f"0-{first['layers'][-1]}"]


def test_killing_a_prefill_group_in_mid_transfer_changes_no_text_and_leaks_nothing(monkeypatch):
    prompt, ask, loans = tokens(10, 30 * B), Borrowing.ask, []
    with split_cluster("killed", processes=True, max_num_batched_tokens=B) as cluster:
        pid = cluster.prefiller.pids[0]

        def killing(self, peer, request, *rest):
            """It dies having granted its second loan, whose blocks are still to be read."""
            answer = ask(self, peer, request, *rest)
            if isinstance(request, Borrow) and answer is not None:
                loans.append(answer)
                if len(loans) == 2:
                    os.kill(pid, signal.SIGKILL)
            return answer

        monkeypatch.setattr(Borrowing, "ask", killing)
        reply = complete(cluster.url, prompt)
        cluster.rest(cluster.decoder)
        counters = cluster.decoder.load().counters
        assert counters.failed_transfers and counters.handover_tokens
        assert (reply.cached_tokens, sum(counters.hit_tokens.values())) == (0, 0)
        assert counters.prefill_tokens < len(prompt)  # what had come was used
        assert_same(reply, cluster.plain(prompt))

        assert complete(cluster.url, tokens(11, LENGTH)).groups == (None, "d-killed")
        assert scrape(cluster.url).total("kvmesh_prefill_fallbacks_total", cause="unavailable")
        eventually(lambda: cluster.directory.prefill_wakes)
