"""One name means one model: real gateways beside real groups whose files differ or change."""

import json
import os
import shutil
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.router.gateway import StartContext
from kvmesh.worker.rank import assembly
from tests.support.engine import tiny_config
from tests.support.gateway import StaticDirectory, eventually, running_gateway
from tests.support.groups import in_thread, running_group
from tests.support.versions import ask, model, overwrite_weights, write_tokenizer

pytestmark = pytest.mark.slow


def config_of(folder, **options):
    return tiny_config(model=str(folder), served_model_name=folder.name, **options)


@contextmanager
def served(config, name):
    """A group, and what it answers behind a gateway with the same files."""
    with running_group(config, name) as group:
        with running_gateway(config, [group]) as url:
            answer = ask(url)
        yield group, answer


def test_in_an_update_old_and_new_gateways_serve_one_whole_model_and_switch_together(tmp_path):
    configs = {"old": config_of(model(tmp_path, "a")), "new": config_of(model(tmp_path, "b"))}
    directory = StaticDirectory()
    with ExitStack() as stack:
        old, old_answer = stack.enter_context(served(configs["old"], "old"))
        new, new_answer = stack.enter_context(served(configs["new"], "new"))
        assert (old_answer[2].split()[0][0], new_answer[2].split()[0][0]) == ("a", "b")
        directory.add(old, deployment="old")
        urls = [
            stack.enter_context(running_gateway(config, directory, StartContext(deployment)))
            for deployment, config in configs.items()
        ]
        assert [ask(url, model="a") for url in urls] == [old_answer] * 2

        directory.add(new, deployment="new", serves_from=time.time() + 2.5)
        answers = []
        while answers.count(new_answer) < 6:
            answers += [ask(url) for url in urls]
        switch = answers.index(new_answer)
        assert switch and answers == [old_answer] * switch + [new_answer] * (len(answers) - switch)
        assert [ask(url, model="b") for url in urls] == [new_answer] * 2


@pytest.mark.parametrize("fate", ["overwritten", "half written", "deleted"])
def test_files_that_change_under_a_group_reach_no_reply_even_through_a_new_gateway(tmp_path, fate):
    config = config_of(folder := model(tmp_path, "a"))
    with served(config, "g") as (group, answer):
        assert not group.ranks[0].files_changed()
        overwrite_weights(folder)
        write_tokenizer(folder, "b")
        if fate == "half written":
            os.truncate(folder / "tokenizer.json", 100)
        elif fate == "deleted":
            shutil.rmtree(folder)
        assert group.ranks[0].files_changed()
        directory = StaticDirectory([group])
        context = StartContext(groups=list(directory.listings.values()))
        with running_gateway(config, directory, context) as url:
            assert ask(url, cache_salt="cold") == answer


@pytest.mark.parametrize("change", ["weights", "tokenizer"])
def test_a_request_that_wakes_a_group_with_other_files_is_made_again_for_it(tmp_path, change):
    config, directory = config_of(folder := model(tmp_path, "a"), min_replicas=0), StaticDirectory()
    with running_gateway(config, directory) as url:
        with running_group(config, "first") as first:
            directory.add(first)
            before = ask(url)
            directory.remove("first")
        eventually(lambda: not httpx.get(f"{url}/admin/cluster").json()["groups"])
        overwrite_weights(folder) if change == "weights" else write_tokenizer(folder, "b")
        wakes, waiting = directory.wakes, in_thread(ask, url)
        eventually(lambda: directory.wakes > wakes)
        with served(config, "second") as (second, answer):
            directory.add(second)
            assert waiting.result(60) == answer
    assert before[1] != answer[1] and before[2] != answer[2]


def test_a_version_whose_template_is_broken_takes_no_requests_from_a_sound_one(tmp_path):
    sound, broken = config_of(model(tmp_path, "a")), config_of(folder := model(tmp_path, "b"))
    (folder / "chat_template.jinja").write_text("{% if %}")
    with served(sound, "old") as (old, answer), running_group(broken, "new") as new:
        directory = StaticDirectory([old])
        directory.add(new, deployment="new", serves_from=1.0)
        with running_gateway(sound, directory) as url:
            assert ask(url) == answer
            directory.add(old, GroupState.DRAINING)
            reply = eventually(
                lambda: (
                    (r := httpx.post(f"{url}/v1/completions", json={"prompt": "a"})).is_error and r
                )
            )
    assert reply.status_code == 503 and "template" in reply.text


def test_the_version_follows_all_that_decides_a_reply_and_the_caches_fingerprint_does_not(tmp_path):
    folder, other = model(tmp_path, "a"), model(tmp_path, "b")
    (other / "generation_config.json").write_text(json.dumps({"temperature": 0.5}))

    def info(folder=folder, **options):
        with running_group(config_of(folder, **options)) as group:
            return group.info

    plain = info()
    elsewhere = shutil.copytree(folder, tmp_path / "renamed")
    assert (
        info(elsewhere, tensor_parallel_size=2, block_size=32).model.version == plain.model.version
    )
    others = [
        info(tokenizer=str(other)),
        info(chat_template="{{ messages }}"),
        info(generation_config=str(other)),
        info(override_generation_config={"top_k": 3}),
    ]
    shutil.copy(other / "generation_config.json", folder)
    others.append(info())
    assert len({each.model.version for each in [plain, *others]}) == 6
    assert {each.layout.format.fingerprint for each in others} == {plain.layout.format.fingerprint}


def test_a_tokenizer_from_another_folder_spells_the_reply(tmp_path):
    config = config_of(model(tmp_path, "a"), tokenizer=str(model(tmp_path, "b")))
    with served(config, "g") as (_, answer):
        assert {word[0] for word in answer[2].split()} == {"b"}


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_file_that_changes_during_the_load_fails_it(tmp_path, monkeypatch, file):
    folder, real = model(tmp_path, "a"), assembly.load_drafted

    def load_drafted(*args):
        overwrite_weights(folder) if file == "model.safetensors" else write_tokenizer(folder, "b")
        return real(*args)

    monkeypatch.setattr(assembly, "load_drafted", load_drafted)
    with (
        pytest.raises(StartupError, match=f"{file} changed while"),
        running_group(config_of(folder)),
    ):
        pass


def test_a_broken_file_is_named_where_the_user_can_mend_it(tmp_path):
    os.truncate((folder := model(tmp_path, "a")) / "tokenizer.json", 100)
    for start in (lambda config: running_gateway(config, []), running_group):
        with (
            pytest.raises(StartupError, match=str(folder / "tokenizer.json")),
            start(config_of(folder)),
        ):
            pass


def test_the_types_are_part_of_the_version_and_their_blocks_are_found_and_cleared(tmp_path):
    folder, versions = model(tmp_path, "a"), set()
    body = {"prompt": list(range(3, 43)), "cache_salt": "one"}
    for kv_type, weights in [("auto", None), ("int8", None), ("auto", "int8"), ("auto", "int4")]:
        config = config_of(folder, kv_cache_dtype=kv_type, quantization=weights)
        with running_group(config) as group, running_gateway(config, [group]) as url:

            def post(path, body, url=url):
                return httpx.post(url + path, json=body, timeout=60).raise_for_status().json()

            versions.add(post("/v1/completions", body | {"max_tokens": 1})["system_fingerprint"])
            eventually(lambda: post("/admin/match", body)["matches"])
            post("/admin/cache/clear", {"cache_salt": "one"})
            eventually(lambda: not post("/admin/match", body)["matches"])
            assert group.info.quantization == weights
    assert len(versions) == 4
