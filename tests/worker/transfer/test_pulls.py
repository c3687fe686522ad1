"""Blocks between groups: pulls for a request, a warm start, and a retiring group's hand-off."""

import os
import signal
import threading
import time
from collections import Counter

import msgspec
import pytest

from kvmesh.cluster.cache.hashing import root_hash
from kvmesh.cluster.cache.key import NO_KEY, CacheKey
from kvmesh.cluster.protocol.messages import GroupState, Submit
from kvmesh.cluster.protocol.request import Finish
from kvmesh.worker.cache import meter
from kvmesh.worker.executor.executor import Executor
from kvmesh.worker.transfer.peers.protocol import Borrow, GiveBack, Loan, encode
from kvmesh.worker.transfer.supplier import Supplier
from kvmesh.worker.transfer.transport.channel import Channel
from tests.support.engine import B, assert_like_transformers, tiny_config, tokens
from tests.support.groups import in_thread, request, running_group

PROMPT = tokens(0, 5 * B + 3)


def pair(first=None, second=None):
    return running_group(tiny_config(**first or {}), "a"), running_group(
        tiny_config(**second or {}), "b"
    )


def wait_for_rest(group):
    with group.client() as client:
        client.until(lambda: client.load.blocks.leased == 0)
    return client


@pytest.mark.parametrize(("holders", "pullers"), [(1, 1), (1, 2), (1, 3), (2, 1), (3, 2), (4, 2)])
def test_a_pull_between_any_two_shapes(holders, pullers):
    first, second = pair({"tensor_parallel_size": holders}, {"tensor_parallel_size": pullers})
    with first as a, second as b:
        cold = a.run(PROMPT, 5)
        follow_up = [*PROMPT, *cold.tokens, 1, 2]
        b.run(PROMPT[: B + 2])
        pulled = b.run(follow_up, 5, logprobs=2, pull_from="a")
        assert pulled.cached_tokens == len(PROMPT) + 4
        assert b.load().counters.peer_hit_tokens == len(PROMPT) + 4 - B
        theirs, ours = wait_for_rest(a).records, wait_for_rest(b).records
        kept = [
            key
            for key in ours.keys() & theirs.keys()
            if ours[key].session_id == theirs[key].session_id
        ]
        assert sorted(ours[key].start for key in kept) == [B * n for n in range(1, 6)]
    assert_like_transformers(tiny_config().model, follow_up, pulled)


@pytest.mark.parametrize("tier", ["host_cache", "disk_cache"])
def test_a_pull_from_the_holders_lower_tiers(tier, tmp_path):
    size = 2**20 if tier == "host_cache" else str(tmp_path)
    first, second = pair({"kv_cache_tokens": 8 * B, "tensor_parallel_size": 2, tier: size})
    with first as a, second as b, a.client() as client:
        a.run(PROMPT)
        a.run(tokens(1, 6 * B))
        client.until(lambda: client.load.host_blocks or client.load.disk_blocks == 12)
        pulled = b.run(PROMPT, 5, logprobs=2, pull_from="a")
    assert pulled.cached_tokens == len(PROMPT)
    assert_like_transformers(tiny_config().model, PROMPT, pulled)


def test_a_pull_does_not_wait_for_the_holders_step(monkeypatch):
    first, second = pair()
    with first as a, second as b, a.client() as client:
        a.run(PROMPT)
        entered, go_on, compute = threading.Event(), threading.Event(), Executor._compute

        def slow_on_the_first_step(*arguments):
            if not entered.is_set():
                entered.set()
                go_on.wait()
            return compute(*arguments)

        monkeypatch.setattr(Executor, "_compute", slow_on_the_first_step)
        client.send(Submit(request(tokens(1, 40))))
        entered.wait()
        pulled = b.run(PROMPT, 3, logprobs=1, pull_from="a")
        go_on.set()
    assert pulled.cached_tokens == len(PROMPT)
    assert_like_transformers(tiny_config().model, PROMPT, pulled)


def test_a_burst_pulls_its_prefix_once():
    first, second = pair()
    with first as a, second as b:
        a.run(PROMPT)
        burst = [Submit(request(PROMPT + tokens(n, 3)), pull_from="a") for n in range(1, 7)]
        assert {result.cached_tokens for (result,) in b.generate(burst)} == {len(PROMPT)}
        assert b.load().counters.transfers == 1


@pytest.mark.parametrize(
    ("holder", "salt", "peer"),
    [
        ({}, "other", "a"),
        ({"dtype": "bfloat16"}, None, "a"),
        ({"block_size": 32}, None, "a"),
        ({}, None, "gone"),
    ],
)
def test_nothing_is_pulled_from_another_tenant_model_or_a_missing_group(holder, salt, peer):
    first, second = pair(holder)
    with first as a, second as b:
        a.run(PROMPT)
        result = b.run(PROMPT, 2, logprobs=1, cache_salt=salt, pull_from=peer)
    assert result.cached_tokens == 0
    assert_like_transformers(tiny_config().model, PROMPT, result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "how"), [(0, signal.SIGSTOP), (1, signal.SIGSTOP), (1, signal.SIGKILL)]
)
def test_a_pull_that_stalls_or_fails_falls_back_to_computing(rank, how, monkeypatch):
    monkeypatch.setattr(meter, "PATIENCE_SECONDS", 0.5)
    holder = running_group(tiny_config(tensor_parallel_size=2), "a", processes=True)
    with holder as a, running_group(tiny_config(), "b") as b:
        a.run(PROMPT)
        os.kill(a.pids[rank], how)
        result = b.run(PROMPT, 3, logprobs=1, pull_from="a")
        with b.client() as client:  # the request and its pull give up at the same moment
            client.until(lambda: client.load.counters.failed_transfers)
        assert (result.cached_tokens, wait_for_rest(b).load.counters.failed_transfers) == (0, 1)
    assert_like_transformers(tiny_config().model, PROMPT, result)


def test_a_peer_that_sends_slowly_costs_only_its_pulls_and_is_told_of_once(monkeypatch, caplog):
    def trickle(channel, message, deadline, payload=(), send=Channel.send):
        send(channel, message, deadline)
        for byte in b"".join(payload):
            time.sleep(0.01)
            channel._socket.send(bytes([byte]))

    monkeypatch.setattr(meter, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(Channel, "send", trickle)
    first, second = pair()
    with first as a, second as b:
        for prompt in (tokens(seed, 5 * B) for seed in range(3)):
            expected, result = a.run(prompt, 3), b.run(prompt, 3, pull_from="a")
            assert (result.tokens, result.cached_tokens) == (expected.tokens, 0)
        with b.client() as client:
            client.until(lambda: client.load.counters.failed_transfers == 3)
    said = Counter(record.message for record in caplog.records if record.levelname == "WARNING")
    assert set(said.values()) == {1}, said


def test_what_was_read_under_a_lapsed_loan_is_thrown_away(monkeypatch):
    supply = Supplier.supply

    def lapse_before_reading(*arguments):
        a.ranks[0].serve_peer(encode(GiveBack(0)))
        return supply(*arguments)

    monkeypatch.setattr(Supplier, "supply", lapse_before_reading)
    first, second = pair()
    with first as a, second as b:
        a.run(PROMPT)
        assert b.run(PROMPT, pull_from="a").cached_tokens == 0


def test_a_loan_that_is_never_returned_runs_out():
    with running_group(tiny_config(), "a") as a:
        a.run(PROMPT)
        fingerprint = a.info.layout.format.fingerprint
        borrow = Borrow(a.info.layout.format, 0.2, root_hash(fingerprint, NO_KEY), PROMPT)
        loan = msgspec.msgpack.decode(a.ranks[0].serve_peer(encode(borrow)), type=Loan)
        assert len(loan.blocks) == 6 + 1
        time.sleep(0.2)
        wait_for_rest(a)
        assert a.ranks[0].serve_peer(encode(GiveBack(loan.id))) == encode(False)


def test_a_new_group_takes_the_hot_prefixes_first():
    first, second = pair(second={"kv_cache_tokens": 12 * B, "tensor_parallel_size": 2})
    with first as a, second as b:
        for _ in range(4):
            a.run(PROMPT)
        for seed in range(1, 5):
            a.run(tokens(seed, 4 * B))
        assert b.warm_up(["gone", "a"]) == len(PROMPT)
        result = b.run(PROMPT, 3, logprobs=1)
    assert result.cached_tokens == len(PROMPT)
    assert_like_transformers(tiny_config().model, PROMPT, result)


def test_a_retiring_group_fills_its_heirs_in_turn():
    small = tiny_config(kv_cache_tokens=8 * B, host_cache=70_000, tensor_parallel_size=2)
    prompts = [tokens(seed, 4 * B) for seed in range(6)]
    with (
        running_group(tiny_config(), "a") as a,
        running_group(small, "b") as b,
        running_group(small, "c") as c,
    ):
        for prompt in prompts:
            a.run(prompt)
        had = wait_for_rest(a).records.keys()
        a.drain(["gone", "b", "c"])
        assert wait_for_rest(b).records.keys() | wait_for_rest(c).records.keys() == had
        result = b.run(prompts[-1], 3, logprobs=1)
    assert result.cached_tokens == 4 * B
    assert_like_transformers(small.model, prompts[-1], result)


def test_a_full_heir_makes_room_only_for_what_is_worth_more():
    first, second = pair(second={"kv_cache_tokens": 8 * B})
    hot, stale, own = (tokens(seed, 4 * B) for seed in range(3))
    with first as a, second as b:
        for prompt in (stale, hot, hot, hot, hot):
            a.run(prompt)
        for prompt in (tokens(3, 4 * B), own):
            b.run(prompt)
        a.drain(["b"])
        assert [b.run(prompt).cached_tokens for prompt in (hot, own, stale)] == [4 * B, 4 * B, 0]


def test_a_retiring_group_moves_its_streams_with_their_blocks(monkeypatch):
    compute = Executor._compute  # slowed, so that the stream cannot end before the hand-off does
    monkeypatch.setattr(Executor, "_compute", lambda *args: time.sleep(0.02) or compute(*args))
    made = request(PROMPT, 900, temperature=1.0, seed=3)
    first, second = pair({"max_num_seqs": 1})
    with first as a, second as b, a.client() as client:
        queued = [request(tokens(seed, 3), 1000) for seed in range(1, 20)]
        client.send(*map(Submit, [made, *queued]))
        begun = client.results[made.request_id][0]
        client.until(lambda: begun.tokens)
        a.drain(["b"])
        monkeypatch.undo()
        client.until(lambda: all(choices[0].finish for choices in client.results.values()))
        assert begun.finish is Finish.MOVED and a.run([1]).finish is Finish.MOVED
        ((rest,),) = b.generate([Submit(made, resume={0: begun.tokens})])
        assert b.load().counters.prefill_tokens == 1
        whole = msgspec.structs.replace(made, cache_key=CacheKey(salt="afresh"))
        assert begun.tokens + rest.tokens == b.generate([whole])[0][0].tokens


def test_with_no_heir_of_the_same_weights_streams_finish_where_they_are():
    first, second = pair(second={"dtype": "bfloat16"})
    with first as a, second as b, a.client() as client:
        client.send(Submit(made := request(PROMPT, 300)))
        result = client.results[made.request_id][0]
        client.until(lambda: result.tokens)
        drained = in_thread(a.drain, ["b"])
        client.until(lambda: result.finish and client.load.state is GroupState.DRAINING)
        drained.result()
        assert (result.finish, len(result.tokens), b.load().blocks.cached) == (
            Finish.LENGTH,
            300,
            0,
        )


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_hand_off_brings_the_lanes_that_an_heir_lacks_of_a_span(family):
    """The heir has these blocks, but not the state and the hidden state at the prompt's end."""
    prompt, config = tokens(0, 4 * B), tiny_config(family)
    with running_group(config, "a") as a, running_group(config, "b") as b:
        a.run(prompt)
        b.run([*prompt, 1, 2, 3])
        a.drain(["b"])
        result = b.run(prompt, 3, logprobs=1)
    assert result.cached_tokens == len(prompt)
    assert_like_transformers(config.model, prompt, result)


def test_a_span_goes_on_to_the_next_heir_if_the_first_has_no_room_for_its_state():
    prompt, config = tokens(0, 2 * B), tiny_config("qwen3_5_text")
    with (
        running_group(config, "a") as a,
        running_group(config, "b") as b,
        running_group(config, "c") as c,
    ):
        pool = b.ranks[0]._leader.engine._scheduler.cache.device[0]
        while pool.free > 2 * pool.costs[0]:
            pool.take(0)
        a.run(prompt)
        a.drain(["b", "c"])
        assert c.run(prompt).cached_tokens == len(prompt)


def test_a_recurrent_stream_that_moves_with_steps_in_flight_keeps_its_state(monkeypatch):
    compute = Executor._compute
    monkeypatch.setattr(Executor, "_compute", lambda *args: time.sleep(0.02) or compute(*args))
    config, made = tiny_config("qwen3_5_text"), request(PROMPT, 900)
    with running_group(config, "a", depth=2) as a, running_group(config, "b") as b:
        with a.client() as client:
            client.send(Submit(made))
            begun = client.results[made.request_id][0]
            client.until(lambda: len(begun.tokens) > 3)
            a.drain(["b"])
            client.until(lambda: begun.finish)
        short = msgspec.structs.replace(made, sampling=request([], len(begun.tokens) + 2).sampling)
        b.generate([Submit(short, resume={0: begun.tokens})])
        assert (begun.finish, b.load().counters.prefill_tokens) == (Finish.MOVED, 1)
