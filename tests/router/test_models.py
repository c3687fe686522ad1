"""Several models behind one gateway, which come, change and go while it runs."""

import json
from contextlib import ExitStack

import httpx
import pytest
from typer.testing import CliRunner

from kvmesh.cli.commands import build_cli
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.state.directory import ModelListing
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import VOCABULARY, tiny_config
from tests.support.gateway import StaticDirectory, eventually, running_gateway, scrape
from tests.support.groups import running_group
from tests.support.versions import ask, model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """By letter: the settings of a model, and a group of it."""
    parent = tmp_path_factory.mktemp("models")
    with ExitStack() as stack:
        configs = {
            letter: tiny_config(
                model=str(model(parent, letter)), served_model_name=letter, enable_lora=True
            )
            for letter in "ab"
        }
        yield {
            n: (each, stack.enter_context(running_group(each, n))) for n, each in configs.items()
        }


def listing(name, config, *groups, deployment="", failure=None):
    return ModelListing(name, config, deployment, StaticDirectory(groups), failure=failure)


@pytest.fixture
def endpoint(parts):
    directory = StaticDirectory()
    directory.listed_models = [listing(letter, *each) for letter, each in parts.items()]
    with running_gateway(ServeConfig(models=[]), directory) as url:
        yield url, directory


def states(url):
    return [(m["name"], m["state"]) for m in httpx.get(f"{url}/admin/cluster").json()["models"]]


def refusal(url, path="/v1/completions", **body):
    reply = httpx.post(
        url + path, json={"prompt": [1], **body} if "v1/c" in path else body, timeout=60
    )
    return reply.status_code, reply.json()["error"]["message"]


def test_each_model_has_its_own_tokenizer_groups_cache_and_scaling(endpoint):
    url, directory = endpoint
    assert [card["id"] for card in httpx.get(f"{url}/v1/models").json()["data"]] == ["a", "b"]
    httpx.post(f"{url}/admin/cache/clear").raise_for_status()
    for letter in "ab":
        name, _, text = ask(url, model=letter)
        assert name == letter and {word[0] for word in text.split()} == {letter}
        counted = httpx.post(f"{url}/tokenize", json={"model": letter, "prompt": "a5 b7"}).json()
        assert counted["tokens"] == ([5, 0] if letter == "a" else [0, 7])
        assert scrape(url).total("kvmesh_generation_tokens_total", model=letter) == 6
        (group,) = httpx.get(f"{url}/admin/cluster", params={"model": letter}).json()["groups"]
        assert group["id"] == group["model"] == letter
    assert refusal(url, model="c") == (
        404,
        "The model 'c' does not exist. This server has 'a', 'b'.",
    )
    assert refusal(url) == (400, "'model' is required. This server has 'a', 'b'.")
    assert refusal(url, "/admin/scale", replicas=1)[0] == 400
    httpx.post(f"{url}/admin/scale", json={"model": "b", "replicas": 1}).raise_for_status()
    assert [each.directory.holding for each in directory.listed_models] == [None, 1]
    cleared = httpx.post(f"{url}/admin/cache/clear").json()["cleared_spans"]
    assert cleared.keys() == {"a", "b"} and all(cleared.values())


def test_an_adapter_belongs_to_one_model(endpoint):
    url, _ = endpoint
    folder = peft_adapter(tiny_checkpoint(vocab_size=VOCABULARY))
    asked, path = {"lora_name": "x", "lora_path": str(folder)}, "/v1/load_lora_adapter"
    assert "several take adapters: 'a', 'b'" in refusal(url, path, **asked)[1]
    httpx.post(url + path, json=asked | {"model": "b"}, timeout=60).raise_for_status()
    assert "another model" in refusal(url, path, **asked, model="a", load_inplace=True)[1]
    name, _, text = ask(url, model="x")
    assert name == "x" and text.split()[0][0] == "b" and text != ask(url, model="b")[2]


def test_models_that_fail_say_why_and_the_others_serve(endpoint, parts, tmp_path):
    url, directory = endpoint
    before, (config, group) = ask(url, model="a"), parts["b"]
    unnamed = config.model_copy(update={"served_model_name": "large"})
    directory.listed_models += [
        listing("c", ServeConfig(model=str(tmp_path), served_model_name="empty")),
        listing("d", unnamed, failure="no memory is left"),
        listing("e", config, group),
    ]
    failed = [("empty", "failed"), ("large", "failed"), ("b", "failed")]
    eventually(lambda: states(url) == [("a", "ready"), ("b", "ready"), *failed])
    for name, cause in (("empty", "has no config.json"), ("large", "no memory is left")):
        status, message = refusal(url, model=name)
        assert status == 503 and cause in message
        assert scrape(url).total("kvmesh_model_failed", model=name) == 1
    hints = httpx.get(f"{url}/admin/overview").json()["hints"]
    assert "the name b belongs to the model of b already" in hints[2]
    assert httpx.get(f"{url}/health").status_code == 200
    assert ask(url, model="a") == before and ask(url, model="b")[0] == "b"

    del directory.listed_models[1:]
    eventually(lambda: states(url) == [("a", "ready")])
    assert refusal(url, model="b")[0] == 404
    assert ask(url) == before
    directory.listed_models.clear()
    eventually(lambda: httpx.get(f"{url}/health").status_code == 503)
    assert httpx.get(f"{url}/admin/overview").json()["cluster"]["models"] == []


def test_a_broken_update_leaves_the_version_before_serving_also_for_a_new_gateway(
    endpoint, tmp_path
):
    url, directory = endpoint
    before, old = ask(url, model="b"), directory.listed_models[1]
    broken = ServeConfig(model=str(tmp_path), served_model_name="b")
    directory.listed_models[1] = ModelListing("b", broken, "new", old.directory, failure="no good")
    with running_gateway(ServeConfig(models=[]), directory) as later:
        for each in (url, later):
            eventually(lambda at=each: httpx.get(f"{at}/admin/overview").json()["hints"])
            assert states(each)[1] == ("b", "ready") and ask(each, model="b") == before


def test_status_chat_and_bench_know_models_and_adapters():
    base = tiny_checkpoint()
    modules = {name: str(peft_adapter(base, seed=n)) for n, name in enumerate(("[red]x", "y"))}
    config = tiny_config(model=str(base), served_model_name="tiny", lora_modules=modules)
    directory = StaticDirectory()

    def kvmesh(*words):
        return (
            CliRunner().invoke(build_cli(), [*words, "--url", url], catch_exceptions=False).stdout
        )

    with running_group(config, "first") as group:
        resting = tiny_config(served_model_name="other")
        directory.listed_models = [listing("a", config, group), listing("b", resting, failure="no")]
        with running_gateway(ServeConfig(models=[]), directory) as url:
            chat = ("chat", "Hello", "--max-tokens=4", "--temperature=0")
            assert kvmesh(*chat) == kvmesh(*chat, "--model=tiny") != kvmesh(*chat, "--model=y")
            with pytest.raises(StartupError, match="no model 'z'; the server has tiny, other, "):
                kvmesh(*chat, "--model=z")
            rows = [line.split() for line in kvmesh("status").splitlines()]
            assert [(row[0], row[-1]) for row in rows if row[:1] in (["[red]x"], ["y"])] == [
                ("[red]x", "-"),
                ("y", "first"),
            ]
            assert rows[-3][0] == "other" and rows[-1] == ["failed:", "no"]

            sizes = (
                "--num-prompts 6 --num-prefixes 3 --prefix-len 32 --input-len 16 --output-len 16"
            )
            run = json.loads(kvmesh("bench", "--json", "--adapters", *sizes.split()))
            assert run["models"] == {"[red]x": 4, "y": 2}  # three chats of two turns
