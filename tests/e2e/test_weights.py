"""New weights and sleep on a real cluster: from folders, and from a trainer."""

import json
import shutil
import threading
from collections import Counter
from datetime import timedelta
from itertools import count

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.distributed_c10d import _new_process_group_helper

import kvmesh
from kvmesh.local.ports import free_port
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import reference_logprobs, tiny_checkpoint
from tests.support.engine import tokens
from tests.support.groups import in_thread
from tests.support.nodes import running_nodes
from tests.support.server import Client, running_server, wait_until

pytestmark = pytest.mark.slow

PROMPT = tokens(0, 100)


def checkpoint(seed, **fields):
    return tiny_checkpoint(vocab_size=256, seed=seed, **fields)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def ask(server, max_tokens=4):
    asked = {"logprobs": 0, "seed": 1, "ignore_eos": True}
    return server.post("/v1/completions", prompt=PROMPT, max_tokens=max_tokens, **asked)


def made_by(folder, reply):
    (choice,) = reply["choices"]
    rows = reference_logprobs(folder, PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1]
    expected = [row[token].item() for row, token in zip(rows, choice["token_ids"], strict=True)]
    return choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=2e-3)


def update(server, folder):
    return server.post("/update_weights_from_disk", model_path=str(folder))["system_fingerprint"]


def refusal(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


@pytest.fixture(scope="module")
def server():
    flags = "--replicas 2 -tp 2 --kv-cache-tokens 8192 --first-token-ms 60000 --drain-timeout 0.5"
    env = {"KVMESH_ADMIN_KEY": "sesame"}
    with running_server(checkpoint(0), *flags.split(), env=env) as server:
        for path in ("update_weights_from_disk", "init_weights_update_group", "sleep", "wake_up"):
            assert server.http.post(f"/{path}", json={}).status_code == 401
        server.http.headers["x-api-key"] = "sesame"
        server.wait_for_groups(2)
        yield server


def rank_pids(server):
    return sorted(rank["pid"] for group in server.groups() for rank in group["ranks"])


def test_groups_take_turns_and_every_reply_is_wholly_of_one_version(server):
    pids, done, ready = rank_pids(server), threading.Event(), Counter()
    folders = {update(server, checkpoint(0)): checkpoint(0)}

    def user():
        replies = []
        while not done.is_set():
            replies.append(ask(server, 30))
            ready[len(server.groups("ready"))] += 1
        return replies

    long = in_thread(ask, server, 1200)
    wait_until(lambda: any(group["running"] for group in server.groups()), interval=0.01)
    users = [in_thread(user) for _ in range(2)]
    try:
        for seed in (1, 2):
            folders[version := update(server, checkpoint(seed))] = checkpoint(seed)
            assert ask(server)["system_fingerprint"] == version
    finally:
        done.set()
    replies = [long.result(240), *(reply for each in users for reply in each.result(240))]
    assert len(folders) == 3 and replies[0]["system_fingerprint"] == next(iter(folders))
    assert all(made_by(folders[reply["system_fingerprint"]], reply) for reply in replies)
    assert ready[1] and rank_pids(server) == pids


def test_weights_that_do_not_fit_or_load_leave_the_old_ones_serving(server, tmp_path):
    version = update(server, checkpoint(1))

    def changed(name, change):
        folder, tensors = shutil.copytree(checkpoint(2), tmp_path / name), tensors_of(checkpoint(2))
        change(tensors, folder)
        save_file(tensors, folder / "model.safetensors")
        return folder

    def other_rope(tensors, folder):
        fields = json.loads((folder / "config.json").read_text())
        fields["rope_parameters"]["rope_theta"] *= 2
        (folder / "config.json").write_text(json.dumps(fields))

    pickled = shutil.copytree(checkpoint(2), tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    norm = "model.norm.weight"
    for folder, words in (
        (tmp_path / "nowhere", "is not a folder"),
        (pickled, "only safetensors"),
        (changed("shape", lambda t, _: t.update({norm: torch.ones(7)})), "norm.weight"),
        (changed("lacking", lambda t, _: t.pop(norm)), "norm.weight"),
        (changed("extra", lambda t, _: t.update({"v_head.weight": torch.ones(1)})), "v_head"),
        (changed("rope", other_rope), "another model"),
    ):
        assert words in refusal(server, "/update_weights_from_disk", model_path=str(folder))
    assert ask(server)["usage"]["prompt_tokens"] and len(server.groups("ready")) == 2

    server.post("/sleep")  # so that it is sound when it is checked, and damaged when it is loaded
    update(server, doomed := shutil.copytree(checkpoint(2), tmp_path / "doomed"))
    (doomed / "model.safetensors").write_bytes(b"cut off")
    assert "the weights before are served again" in refusal(server, "/wake_up")
    assert (reply := ask(server))["system_fingerprint"] == version
    assert made_by(checkpoint(1), reply)
    server.wait_for_groups(2)


def test_a_trainer_written_for_sglang_sends_buckets(server, tmp_path):
    port, name, tensors = free_port(), "weight_update_group", [*tensors_of(checkpoint(3)).items()]
    where = {"master_address": "127.0.0.1", "master_port": port, "backend": "gloo"}
    assert "One is enough" in refusal(
        server, "/init_weights_update_group", **where, rank_offset=1, world_size=9
    )
    joined = in_thread(
        lambda: server.post("/init_weights_update_group", **where, rank_offset=1, world_size=3)
    )
    patience = timedelta(seconds=120)
    store = dist.PrefixStore(name, dist.TCPStore("127.0.0.1", port, 3, True, patience))
    group, _ = _new_process_group_helper(
        3, 0, [], dist.Backend("gloo"), store, name, timeout=patience
    )
    joined.result(120)

    def send(bucket, **more):
        body = {
            "names": [name for name, _ in bucket],
            "dtypes": [str(each.dtype).removeprefix("torch.") for _, each in bucket],
            "shapes": [[*each.shape] for _, each in bucket],
        }
        reply = in_thread(
            lambda: server.http.post("/update_weights_from_distributed", json=body | more)
        )
        for _, tensor in bucket:
            group.broadcast([tensor]).wait()
        return reply.result(240).json()

    before = ask(server)["system_fingerprint"]
    assert "norm.weight" in send([("model.norm.weight", torch.ones(7))])["error"]["message"]
    assert send(tensors[:5], flush_cache=False)["system_fingerprint"] is None
    assert ask(server)["system_fingerprint"] == before
    assert send(tensors[5:], flush_cache=False)["system_fingerprint"] not in (None, before)
    assert made_by(checkpoint(3), ask(server))

    some = {"model.norm.weight": 2 * dict(tensors)["model.norm.weight"]}
    send([*some.items()])
    save_file(
        dict(tensors) | some, shutil.copytree(checkpoint(3), tmp_path / "m") / "model.safetensors"
    )
    assert made_by(tmp_path / "m", ask(server))
    server.post("/destroy_weights_update_group")


def test_requests_wait_through_a_sleep_and_get_the_weights_that_came_meanwhile(server):
    server.post("/sleep?level=1")
    assert server.get("/is_sleeping") == {"is_sleeping": True}
    assert [group["state"] for group in server.groups()] == ["asleep"] * 2
    waiting = in_thread(ask, server)
    assert update(server, checkpoint(4)) is None and server.get("/health") == {"status": "asleep"}
    assert not waiting.done()
    version = server.post("/wake_up")["system_fingerprint"]
    assert waiting.result(240)["system_fingerprint"] == version
    assert made_by(checkpoint(4), waiting.result()) and len(server.groups("ready")) == 2


@pytest.mark.full
def test_an_update_beside_stages_a_prefill_group_an_adapter_and_a_disk_cache(tmp_path):
    flags = "-pp 2 --prefill-replicas 1 --kv-cache-tokens 4096 --first-token-ms 60000 --disk-cache"
    adapter, done = f"tuned={peft_adapter(checkpoint(0))}", threading.Event()
    with running_server(
        checkpoint(0), *flags.split(), tmp_path, "--lora-modules", adapter
    ) as server:
        server.wait_for_groups(2)

        def tuned():
            asked = {"max_tokens": 8, "temperature": 0, "logprobs": 0}
            reply = server.post("/v1/completions", model="tuned", prompt=PROMPT, **asked)
            scores = reply["choices"][0]["logprobs"]["token_logprobs"]
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"], scores

        def user(seeds):
            while not done.is_set():
                assert (
                    server.complete(tokens(next(seeds), 1500), max_tokens=40).completion_tokens
                    == 40
                )

        _, first = tuned()
        users = [in_thread(user, count(start, 3)) for start in (1, 2, 3)]
        try:
            wait_until(lambda: any(g["counters"]["handover_tokens"] for g in server.groups()))
            update(server, checkpoint(1))
            cached, other = tuned()
            assert made_by(checkpoint(1), ask(server))
            assert cached == 0 and other != pytest.approx(first, abs=1e-2)
            update(server, checkpoint(0))
        finally:
            done.set()
        assert [each.result(240) for each in users] == [None] * 3
        assert tuned() == (len(PROMPT), pytest.approx(first, abs=1e-3))


@pytest.mark.full
def test_sleep_gives_back_the_weights_and_the_pool():
    with running_server("--dtype", "float32", "--kv-cache-tokens", 4096) as server:
        rank = psutil.Process(server.groups()[0]["ranks"][0]["pid"])
        text = server.complete("word " * 1000).text
        for _ in range(2):
            awake = rank.memory_info().rss
            server.post("/sleep")
            assert awake - rank.memory_info().rss > 540e6 + 40e6
            server.post("/wake_up")
            assert server.complete("word " * 1000).text == text


@pytest.mark.full
def test_a_group_that_starts_later_gets_the_current_weights_or_does_not_join(tmp_path):
    port = free_port()
    with running_nodes() as nodes:
        nodes.add_node(1)
        nodes.deploy(
            model=str(checkpoint(0)),
            port=port,
            kv_cache_tokens=1024,
            max_replicas=3,
            cpus_per_rank=1,
        )
        wait_until(lambda: nodes.status() == "RUNNING")
        server = Client(f"http://127.0.0.1:{port}")
        with kvmesh.WeightSender(server.url) as sender:
            version = sender.send(tensors_of(checkpoint(1)).items())
        nodes.add_node(1)
        assert {group["system_fingerprint"] for group in server.hold(2)} == {version}
        assert made_by(checkpoint(1), ask(server))

        version = update(server, folder := shutil.copytree(checkpoint(2), tmp_path / "latest"))
        shutil.copy(checkpoint(3) / "model.safetensors", folder)
        nodes.add_node(1)
        server.scale(3)
        (late,) = wait_until(lambda: [group for group in server.groups() if group["refusal"]])
        assert "no longer holds the weights being served" in late["refusal"]
        assert ask(server)["system_fingerprint"] == version
        version = update(server, folder)
        assert {group["system_fingerprint"] for group in server.wait_for_groups(3)} == {version}
