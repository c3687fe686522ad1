"""What a release stored opens whole. `stored.py` has that release write the folders here."""

import json
import shutil
from pathlib import Path

import pytest

import kvmesh
from kvmesh.cluster.cache.key import CacheKey
from kvmesh.cluster.index import Prompt
from tests.release.stored import CASES, SALT, model_of
from tests.support.engine import tiny_config
from tests.support.groups import running_group

pytestmark = pytest.mark.parametrize("name", CASES)

RELEASE = Path(__file__).with_name("7c7f82e")
KEY = CacheKey(salt=SALT)


def test_its_disk_cache_is_a_whole_hit_with_the_same_logprob(tmp_path, name):
    ranks, dtype, prompt = CASES[name]
    folder = shutil.copytree(RELEASE / "cache", tmp_path / "cache")
    settings = {"dtype": dtype, "tensor_parallel_size": 3 - ranks, "disk_cache": str(folder)}
    with running_group(tiny_config(model=model_of(name), **settings)) as group:
        result = group.run(prompt, logprobs=0, cache_salt=SALT)
    assert result.cached_tokens == len(prompt)
    logprob = json.loads((RELEASE / "logprobs.json").read_text())[name]
    assert result.scores[0].logprob == pytest.approx(
        logprob, abs=1e-4 if dtype == "float32" else 0.1
    )


@pytest.mark.parametrize("kind", ["json", "msgpack"])
def test_its_snapshot_finds_the_prompt(name, kind):
    index = kvmesh.BlockIndex.from_snapshot((RELEASE / f"{name}.{kind}").read_bytes())
    (match,) = index.match(Prompt(CASES[name][2], KEY)).values()
    assert match.matched_len == len(CASES[name][2])
