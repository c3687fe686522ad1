"""A group finds on demand what its disk holds, keeps little of that, and tells the gateways."""

import shutil
import threading

import httpx
import msgspec
import pytest

from kvmesh import BlockIndex, CacheBlockId
from kvmesh.cluster.protocol.messages import Submit
from kvmesh.worker.engine import disk_view, lookups
from kvmesh.worker.transfer.tiers.disk.catalog import Catalog
from kvmesh.worker.transfer.tiers.disk.purge import purge_idle
from tests.support.disk import files
from tests.support.engine import B, assert_like_transformers, tiny_config, tokens
from tests.support.gateway import eventually, running_gateway
from tests.support.groups import request, running_group
from tests.worker.transfer.test_disk import serve

PROMPTS = [tokens(seed, 4 * B + 3) for seed in range(8)]
LENGTH = len(PROMPTS[0])


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    serve(folder := tmp_path_factory.mktemp("filled"), PROMPTS)
    return folder


@pytest.fixture
def folder(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "cache")


def test_a_hit_is_exact_to_the_token(folder):
    lengths = [9, B, B + 8, 3 * B + 13, 4 * B + 3]
    asked = [
        [*prompt[:n], prompt[n - 1] ^ 1, 1, 2] for prompt, n in zip(PROMPTS, lengths, strict=False)
    ]
    assert serve(folder, [*asked, PROMPTS[-1][: 2 * B + 2]]) == [*lengths, 2 * B + 1]


def test_a_group_keeps_few_spans_that_are_only_on_disk_and_no_waiting_request_loses_its_hit(
    folder, monkeypatch
):
    monkeypatch.setattr(disk_view, "_KEPT_SPANS", 4)
    config = tiny_config(disk_cache=str(folder), kv_cache_tokens=8 * B, max_num_seqs=1)
    with running_group(config) as group, group.client() as client:
        client.until(lambda: client.load.disk_blocks == 5 * len(PROMPTS))
        assert not client.records
        results = client.generate([request(prompt, 3) for prompt in PROMPTS])
        assert [result.cached_tokens for (result,) in results] == [LENGTH] * len(PROMPTS)
        client.generate([request(prompt) for prompt in PROMPTS[:1]])
        assert group.load().counters.disk_hit_tokens == LENGTH * (len(PROMPTS) + 1)
        client.until(lambda: len(client.records) < 5 * len(PROMPTS) / 2)


def test_a_peer_pulls_what_the_holder_has_only_on_disk(folder):
    with running_group(tiny_config(disk_cache=str(folder)), "a"), running_group(tiny_config()) as b:
        result = b.run(PROMPTS[0], 2, logprobs=1, pull_from="a")
    assert result.cached_tokens == LENGTH
    assert_like_transformers(tiny_config().model, PROMPTS[0], result)


def test_a_request_that_moves_here_finds_its_output_too(folder):
    with running_group(tiny_config(disk_cache=str(folder))) as group:
        group.generate([Submit(request(PROMPTS[0][:B], 4 * B), {0: PROMPTS[0][B:]})])
        assert group.load().counters.prefill_tokens == 0


def test_a_block_in_memory_that_others_deleted_from_disk_is_written_again(folder):
    with running_group(tiny_config(disk_cache=str(folder))) as group, group.client() as client:
        group.run(PROMPTS[0])
        client.until(lambda: client.load.disk_blocks)  # it is 0 at the start, too
        purge_idle(str(folder), None)
        client.until(lambda: client.load.disk_blocks == 0)
        assert not files(folder) and group.run(PROMPTS[0]).cached_tokens == LENGTH
        group.drain()
    assert serve(folder, PROMPTS[:2]) == [LENGTH, 0]


def test_a_disk_that_hangs_costs_only_its_hits(folder, monkeypatch):
    go_on, real, calls = threading.Event(), Catalog.find, []

    def hang(*arguments):
        calls.append(arguments)
        go_on.wait(60)
        return real(*arguments)

    monkeypatch.setattr(Catalog, "find", hang)
    with running_group(tiny_config(disk_cache=str(folder))) as group:
        with monkeypatch.context() as patch:
            patch.setattr(lookups, "_PATIENCE_SECONDS", 0.05)
            assert [group.run(prompt).cached_tokens for prompt in PROMPTS[:2]] == [0, 0]
        assert len(calls) == 1
        go_on.set()
        assert any(group.run(prompt).cached_tokens == LENGTH for prompt in PROMPTS[2:])


def test_ranks_with_folders_of_their_own_hit_only_what_all_of_them_have(tmp_path, monkeypatch):
    def start():
        config = tiny_config(tensor_parallel_size=2, disk_cache=str(tmp_path))
        return running_group(config, folders=[tmp_path / "a", tmp_path / "b"])

    for expected in (0, LENGTH, 0, LENGTH):
        with start() as group:
            result = group.run(PROMPTS[0], 1, logprobs=1)
            group.drain()
        assert result.cached_tokens == expected
        assert_like_transformers(tiny_config().model, PROMPTS[0], result)
        if expected:
            shutil.rmtree(tmp_path / "b")


def test_a_gateway_learns_a_shared_folder_and_forgets_what_is_cleared(folder):
    config = tiny_config(disk_cache=str(folder))
    with (
        running_group(config, "a") as a,
        running_group(config, "b") as b,
        running_gateway(config, [a, b]) as url,
        httpx.Client(base_url=url, timeout=60) as http,
    ):

        def matches():
            return http.post("/admin/match", json={"prompt": PROMPTS[0]}).json()["matches"]

        found = eventually(matches)
        assert {(each["group"], each["matched_len"]) for each in found} == {
            ("a", LENGTH),
            ("b", LENGTH),
        }
        index = BlockIndex.from_snapshot(http.get("/admin/index").content)
        places = index.locate(msgspec.convert(found[0]["blocks"][0]["id"], CacheBlockId))
        assert {(place.group, place.tier) for place in places} == {("a", "disk"), ("b", "disk")}
        assert len(index) == 2 * 5 * len(PROMPTS)
        http.post("/admin/cache/clear", json={"cache_salt": None}).raise_for_status()
        assert not matches()
