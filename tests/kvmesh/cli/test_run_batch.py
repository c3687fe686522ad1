"""`kvmesh run-batch` as a user runs it, against a real group."""

import json
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kvmesh.batch.ledger import open_ledger
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import B, tiny_config, tokens
from tests.support.gateway import Scrape, eventually, running_gateway
from tests.support.groups import running_group
from tests.support.server import Client

pytestmark = pytest.mark.slow

DOCUMENT, QUESTION = 16 * B, 8


def row(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def command(folder, *flags):
    files = ["-i", folder / "in.jsonl", "-o", folder / "out.jsonl"]
    return [sys.executable, "-m", "kvmesh", "run-batch", *files, *flags]


def run(folder, *flags):
    return subprocess.run(command(folder, *flags), capture_output=True, text=True, timeout=240)


def answers(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def write_questions(folder, salt):
    prompts = {
        f"{d}-{q}": tokens(d, DOCUMENT) + tokens(100 + q, QUESTION)
        for d in range(50)
        for q in range(20)
    }
    asked = {"max_tokens": 2, "temperature": 0, "return_token_ids": True, "cache_salt": salt}
    rows = [row(name, prompt=prompt, **asked) for name, prompt in prompts.items()]
    random.Random(0).shuffle(rows)
    (folder / "in.jsonl").write_text("\n".join(rows))
    return prompts


@pytest.fixture(scope="module")
def served():
    config = tiny_config(kv_cache_tokens=5 * DOCUMENT)
    with running_group(config) as group, running_gateway(config, [group]) as url:
        yield SimpleNamespace(group=group, url=url)


def test_shuffled_questions_compute_each_document_once_and_a_kill_changes_nothing(served, tmp_path):
    prompts, before = (
        write_questions(tmp_path, "whole"),
        served.group.load().counters.prefill_tokens,
    )
    assert "has 1,000 rows; 0 failed" in run(tmp_path, "--url", served.url).stderr
    computed = served.group.load().counters.prefill_tokens - before
    print("computed", computed / (50 * DOCUMENT + 1000 * QUESTION), "of the distinct tokens")
    assert computed <= 1.2 * (50 * DOCUMENT + 1000 * QUESTION)

    def outputs():
        found = [
            (each["custom_id"], each["response"]["body"]["choices"][0])
            for each in answers(tmp_path)
        ]
        assert all(choice["prompt_token_ids"] == prompts[name] for name, choice in found)
        return sorted((name, choice["token_ids"]) for name, choice in found)

    whole, target = outputs(), tmp_path / "out.jsonl"
    assert [name for name, _ in whole] == sorted(prompts)
    target.unlink()
    write_questions(tmp_path, "killed")
    with subprocess.Popen(command(tmp_path, "--url", served.url)) as process:
        eventually(lambda: target.exists() and target.read_bytes().count(b"\n") >= 500, 200)
        process.kill()
    target.write_bytes(target.read_bytes()[:-40])  # as if it had been in the middle of a line
    kept = target.read_bytes().count(b"\n")
    assert (
        kept < 900
        and f"{kept} of them from an earlier run" in run(tmp_path, "--url", served.url).stderr
    )
    assert outputs() == whole


def test_bad_rows_get_their_line_numbers_and_the_rest_run(served, tmp_path):
    lines = [
        row("first", prompt=[1, 2], max_tokens=1, stream=True),
        "",
        "{oops",
        row("first", prompt=[3]),
        row("admin", "/admin/scale", replicas=0),
        json.dumps({"url": "/v1/completions", "body": {}}),
        row("list", prompt=[[1], [999_999]]),
        row("long", prompt="x" * 2**25),
        row("vector", "/v1/embeddings", input=[1, 2]),
    ]
    (tmp_path / "in.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig") + b"\r\n\xff\r\n")
    assert "has 9 rows; 7 failed" in run(tmp_path, "--url", served.url).stderr
    problems = {
        each["error"]["line"]: each["error"]["message"]
        for each in answers(tmp_path)
        if each["error"]
    }
    words = {
        3: "JSON",
        4: "line 1 has",
        5: "url",
        6: "custom_id",
        7: "prompt[1]",
        8: "16 MiB",
        10: "UTF-8",
    }
    assert problems.keys() == words.keys()
    assert all(problems[n].startswith(f"line {n}: ") and words[n] in problems[n] for n in words)
    fine = {
        each["custom_id"]: each["response"]["body"]["object"]
        for each in answers(tmp_path)
        if not each["error"]
    }
    assert fine == {"first": "text_completion", "vector": "list"}


@pytest.mark.parametrize(
    "content",
    [
        "My notes",
        "My notes\n",
        '{"id":"batch_req_1_00","custom_id":"a","response":null,"error":null}\n',
    ],
)
def test_an_output_that_is_not_this_inputs_is_left_alone(tmp_path, content):
    (tmp_path / "in.jsonl").write_text(row("a", prompt=[1]))
    (tmp_path / "out.jsonl").write_text(content)
    assert "line 1 of" in run(tmp_path).stderr and (tmp_path / "out.jsonl").read_text() == content


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "no rows"), (b"[\n{}]", "JSON array"), ("{}".encode("utf-16"), "UTF-16")],
)
def test_an_input_of_another_kind_is_refused_whole(tmp_path, content, words):
    (tmp_path / "in.jsonl").write_bytes(content)
    refused = run(tmp_path)
    assert refused.returncode == 1 and words in refused.stderr


def test_a_batch_yields_to_an_interactive_request_and_outlasts_an_overload(tmp_path):
    config = tiny_config(max_num_seqs=1, max_waiting=12, api_key="key")
    rows = [row(str(n), prompt=[n], max_tokens=100, ignore_eos=True) for n in range(30)]
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    with running_group(config) as group, running_gateway(config, [group]) as url:
        assert "needs a key" in run(tmp_path, "--url", url).stderr and answers(tmp_path) == []
        client, flags = Client(url), ["--url", url, "--api-key", "key"]
        client.http.headers["x-api-key"] = "key"
        with open_ledger(tmp_path / "in.jsonl", tmp_path / "out.jsonl"):
            assert "another run" in run(tmp_path, *flags).stderr
        with subprocess.Popen(command(tmp_path, *flags, "--max-concurrency", "10")) as process:
            eventually(lambda: group.load().waiting >= 8)
            client.complete([200], max_tokens=1)
            ahead = len(answers(tmp_path))
            process.kill()
        assert ahead <= 5
        assert "has 30 rows" in run(tmp_path, *flags).stderr
        assert Scrape(client.http.get("/metrics").text).total(
            "kvmesh_refusals_total", reason="overloaded"
        )
    assert [each["error"] for each in answers(tmp_path)] == [None] * 30


@pytest.mark.full
def test_a_batch_on_a_cluster_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    chat = row(
        "a", "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=3
    )
    (tmp_path / "in.jsonl").write_text(chat)
    (tmp_path / "settings.yaml").write_text("kv-cache-tokens: 1024")
    done = run(tmp_path, "--model", tiny_checkpoint(), "--config", tmp_path / "settings.yaml")
    assert done.returncode == 0, done.stderr
    assert answers(tmp_path)[0]["response"]["body"]["object"] == "chat.completion"
