"""Adapters through real gateways and groups: by name, loaded and replaced while requests run."""

import json
import shutil
from contextlib import ExitStack

import httpx
import pytest
import torch

from kvmesh.cluster.config.roles import Role
from kvmesh.router.gateway import StartContext
from tests.support.adapters import edited_adapter, peft_adapter, peft_logprobs
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import VOCABULARY, tiny_config, tokens
from tests.support.gateway import StaticDirectory, eventually, running_gateway, scrape
from tests.support.groups import running_group
from tests.support.scripted import clients_of

pytestmark = pytest.mark.slow

PROMPT = tokens(1, 40)
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def base():
    return tiny_checkpoint(vocab_size=VOCABULARY)


def body(model, count=8, prompt=PROMPT):
    fields = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    return {"model": model, "prompt": prompt, "max_tokens": count, **fields}


def complete(url, model, **options):
    reply = httpx.post(f"{url}/v1/completions", json=body(model, **options), timeout=60)
    assert reply.status_code == 200, reply.text
    return reply


def assert_as_peft(base, folder, choices):
    output = [token for choice in choices for token in choice["token_ids"]]
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]
    rows = peft_logprobs(base, folder, PROMPT + output)[len(PROMPT) - 1 : -1]
    assert (torch.tensor(scores) - rows[range(len(output)), output]).abs().max() < 2e-3
    assert (torch.tensor(scores) - rows.max(1).values).abs().max() < 2e-3


def stream_with(url, model, count, meanwhile):
    """The chunks' choices. `meanwhile` gets the group's id once the stream has begun."""
    asked, choices = body(model, count) | {"stream": True}, []
    with httpx.stream("POST", f"{url}/v1/completions", json=asked, timeout=60) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                choices += json.loads(line[6:])["choices"]
                if len(choices) == 2:
                    meanwhile(reply.headers["x-kvmesh-group"])
    assert sum(len(choice["token_ids"]) for choice in choices) == count
    return choices


def load(url, name, path, **fields):
    asked = {"lora_name": name, "lora_path": str(path), **fields}
    return httpx.post(f"{url}/v1/load_lora_adapter", json=asked, timeout=60)


def unload(url, name):
    return httpx.post(f"{url}/v1/unload_lora_adapter", json={"lora_name": name}, timeout=60)


def names(url):
    return [card["id"] for card in httpx.get(f"{url}/v1/models").json()["data"]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reply_ends_on_its_first_version_across_a_replacement_and_a_failover(
    base, ranks, tmp_path
):
    old, new = peft_adapter(base), peft_adapter(base, seed=1)
    folder = shutil.copytree(old, tmp_path / "sql")
    config = tiny_config(enable_lora=True, tensor_parallel_size=ranks, kv_cache_tokens=4096)
    with ExitStack() as stack:
        groups = {
            name: stack.enter_context(running_group(config, name, True, scratch=tmp_path / "node"))
            for name in "ab"
        }
        context = StartContext(scratch=tmp_path / "node")
        url = stack.enter_context(running_gateway(config, groups.values(), context))
        load(url, "sql", folder).raise_for_status()

        def replace_and_kill(group):
            shutil.copyfile(new / WEIGHTS, folder / WEIGHTS)
            groups[group].ranks[0].stop()
            load(url, "sql", folder, load_inplace=True).raise_for_status()

        assert_as_peft(base, old, stream_with(url, "sql", 900, replace_and_kill))
        assert scrape(url).total("kvmesh_failovers_total", cause="lost") >= 1
        for cached in (0, len(PROMPT)):
            reply = complete(url, "sql").json()
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            assert_as_peft(base, new, reply["choices"])


def test_a_change_has_reached_every_gateway_when_it_is_answered_and_reaches_later_groups(base):
    first, second = peft_adapter(base), peft_adapter(base, seed=1)
    config = tiny_config(lora_modules={"listed": str(first)}, served_model_name="tiny", gateways=2)
    with running_group(config, "early") as early:
        directory = StaticDirectory([early])
        with running_gateway(config, directory) as one, running_gateway(config, directory) as two:
            eventually(lambda: httpx.get(f"{one}/admin/overview").json()["gateways"] == 2)
            assert (
                load(one, "a/b", second).text == "Success: LoRA adapter 'a/b' added successfully."
            )
            assert names(two) == ["tiny", "listed", "a/b"]
            assert httpx.get(f"{two}/v1/models/a/b").json()["parent"] == "tiny"
            load(two, "listed", second, load_inplace=True).raise_for_status()
            assert_as_peft(base, second, complete(one, "listed").json()["choices"])
            choices = stream_with(one, "listed", 300, lambda _: unload(two, "listed"))
            assert_as_peft(base, second, choices)
            refusal = httpx.post(f"{one}/v1/completions", json=body("listed"))
            assert refusal.status_code == 404
            assert refusal.json()["error"]["message"].endswith("This server has 'tiny', 'a/b'.")
            assert unload(one, "listed").status_code == 404

    with running_group(config, "late") as late:
        directory.remove("early")
        directory.add(late)
        with running_gateway(config, directory) as url:
            assert names(url) == ["tiny", "a/b"]
            reply = complete(url, "a/b").json()
            assert reply["model"] == "a/b"
            assert_as_peft(base, second, reply["choices"])
            counted = scrape(url)
            labels = {"model": "tiny", "adapter": "a/b"}
            assert counted.total("kvmesh_adapter_tokens_total", kind="output", **labels) == 8
            assert counted.total("kvmesh_adapter_loads_total", group="late") == 1
            for model, held in (("a/b", [len(PROMPT)]), ("tiny", [])):
                found = httpx.post(f"{url}/admin/match", json={"model": model, "prompt": PROMPT})
                assert [each["matched_len"] for each in found.json()["matches"]] == held


def test_a_refused_load_names_its_cause_and_changes_nothing(base, tmp_path):
    good = peft_adapter(base)
    other = peft_adapter(tiny_checkpoint(vocab_size=VOCABULARY, intermediate_size=40))
    config = tiny_config(lora_modules=[f"sql={good}"], served_model_name="tiny")
    with running_group(config) as group, running_gateway(config, [group]) as url:
        for name, path, fields, cause in (
            ("sql", good, {}, "set 'load_inplace'"),
            ("tiny", good, {"load_inplace": True}, "belongs to another model"),
            ("sql", other, {"load_inplace": True}, "for a model whose"),
            ("x", edited_adapter(good, tmp_path, use_dora=True), {}, "DoRA"),
            ("x", tmp_path / "nowhere", {}, "is not a folder"),
            ("x\n", good, {}, "control characters"),
            ("x", "a\0b", {}, "lora_path"),
        ):
            reply = load(url, name, path, **fields)
            assert reply.status_code == 400 and cause in reply.json()["error"]["message"], cause
        assert names(url) == ["tiny", "sql"]
        assert_as_peft(base, good, complete(url, "sql").json()["choices"])
    with running_gateway(tiny_config(), []) as url:
        assert "--enable-lora" in load(url, "x", good).json()["error"]["message"]


@pytest.mark.parametrize(
    "route", ["load_lora_adapter", "unload_lora_adapter", "load_lora_adapter/"]
)
def test_changes_need_the_admin_key(route):
    def status(key, **keys):
        with running_gateway(tiny_config(enable_lora=True, **keys), []) as url:
            return httpx.post(f"{url}/v1/{route}", json={}, headers={"x-api-key": key}).status_code

    assert status("user", api_key="user") == 403
    assert status("user", api_key="user", admin_key="root") == 401
    assert status("root", api_key="user", admin_key="root") in (400, 307)


def test_requests_go_where_their_adapter_is(base):
    modules = {name: str(peft_adapter(base, seed=seed)) for seed, name in enumerate("wxyz")}
    config = tiny_config(lora_modules=modules, max_loras=2)
    with (
        running_group(config, "a") as a,
        running_group(config, "b") as b,
        running_gateway(config, [a, b]) as url,
    ):
        places = {
            (name, complete(url, name, prompt=tokens(seed, 20)).headers["x-kvmesh-group"])
            for seed, name in enumerate("wxyzxwwzyyzx")
        }
        assert len(places) == 4 == scrape(url).total("kvmesh_adapter_loads_total")
        (model,) = httpx.get(f"{url}/admin/cluster").json()["models"]
        assert {(each["name"], *each["groups"]) for each in model["adapters"]} == places


def test_a_prefill_group_hands_an_adapters_request_over(base):
    folder, prompt = peft_adapter(base), tokens(5, 1500)
    config = tiny_config(lora_modules=[f"sql={folder}"], prefill_replicas=1, kv_cache_tokens=4096)
    with running_group(config, "decode") as decode, running_group(config, "prefill") as prefill:
        expected = None
        for roles in ([], [Role.PREFILL]):
            directory = StaticDirectory([decode])
            for role in roles:
                directory.add(prefill, role=role)
            with running_gateway(config, directory) as url:
                httpx.post(f"{url}/admin/cache/clear").raise_for_status()
                reply = complete(url, "sql", prompt=prompt)
                assert ("x-kvmesh-prefill-group" in reply.headers) == bool(roles)
                expected = expected or reply.json()["choices"][0]["token_ids"]
                assert reply.json()["choices"][0]["token_ids"] == expected
        assert decode.load().counters.handover_tokens > 1000


def test_every_dialect_picks_an_adapter_by_model():
    base = tiny_checkpoint()
    config = tiny_config(
        model=str(base), served_model_name="tiny", lora_modules=[f"sql={peft_adapter(base)}"]
    )
    chat = [{"role": "user", "content": "Hello"}]
    with (
        running_group(config) as group,
        running_gateway(config, [group]) as url,
        clients_of(url) as clients,
    ):
        texts = {}
        for model in ("tiny", "sql"):
            asked = {"model": model, "extra_body": {"temperature": 0}}
            first = clients.openai.chat.completions.create(messages=chat, max_tokens=16, **asked)
            second = clients.openai.responses.create(input=chat, max_output_tokens=16, **asked)
            third = clients.anthropic.messages.create(messages=chat, max_tokens=16, **asked)
            assert first.model == second.model == third.model == model
            texts[model] = first.choices[0].message.content
            assert texts[model] == second.output_text == third.content[0].text
        assert texts["tiny"] != texts["sql"]
        assert [card.id for card in clients.anthropic.models.list()] == ["tiny", "sql"]
