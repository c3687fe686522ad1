"""What makes two adapters one version, what is refused, and where a node gets its copy."""

import json
import os
import shutil

import pytest

from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.adapter_files import read_factors
from kvmesh.cluster.model_files.adapter_store import AdapterStore
from tests.support.adapters import edited_adapter, peft_adapter, version_of
from tests.support.checkpoints import tiny_checkpoint
from tests.support.hub import NEW, mock_hub

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def saved(**options):
    return peft_adapter(tiny_checkpoint(vocab_size=301), **options)


def test_a_version_follows_the_factors_and_their_scale_and_nothing_else(tmp_path):
    folder = saved()
    resaved = edited_adapter(folder, tmp_path, lora_dropout=0.3, peft_version="0.1", later_key=None)
    text = (resaved / CONFIG).read_text().replace(", ", ",\r\n")
    (resaved / CONFIG).write_text(text, encoding="utf-8-sig")
    others = [saved(seed=1)] + [
        edited_adapter(folder, tmp_path, **fields)
        for fields in ({"lora_alpha": 9}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}})
    ]
    assert version_of(resaved).digest == version_of(folder).digest
    assert len({version_of(each).digest for each in (folder, *others)}) == 5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, r"use_dora = true, which is not supported \(DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices.*added tokens"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, 'bias = "all"'),
        ({"init_lora_weights": "pissa"}, "changed base weights"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.*adapted embeddings"),
        ({"layer_replication": [[0, 1], [0, 2]]}, "layer_replication"),
        ({"r": 17}, "its rank is 17, above --max-lora-rank 16"),
    ],
)
def test_what_peft_would_compute_otherwise_is_refused_by_name(options, cause, tmp_path):
    with pytest.raises(StartupError, match=cause):
        AdapterStore(tmp_path).add(str(saved(**{"target_modules": ["q_proj"]} | options)), 16)
    assert not list(tmp_path.glob("adapters/*"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"peft_type": "IA3"}, 'peft_type = "IA3"'),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"use_something_new": True}, "use_something_new"),
        ({"r": 5}, r"rank 5, but lora_A is \[4, "),
        ({"r": "many"}, "its r is invalid"),
        ({"rank_pattern": {"(": 4}}, "its rank_pattern is invalid"),
    ],
)
def test_a_config_that_is_wrong_or_unknown_is_refused(fields, cause, tmp_path):
    with pytest.raises(StartupError, match=cause):
        read_factors(edited_adapter(saved(), tmp_path, **fields))


def test_only_whole_safetensors_are_read(tmp_path):
    folder, store = edited_adapter(saved(), tmp_path), AdapterStore(tmp_path)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(StartupError, match="cannot be read as safetensors"):
        store.add(str(folder), 16)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(StartupError, match="only safetensors are read"):
        store.add(str(folder), 16)


def test_a_version_outlasts_its_folder_on_this_node_and_reaches_others(tmp_path):
    folder, here = edited_adapter(saved(), tmp_path), AdapterStore(tmp_path / "here")
    adapter, original = here.add(str(folder), 16), (folder / WEIGHTS).read_bytes()
    shutil.copyfile(saved(seed=1) / WEIGHTS, folder / WEIGHTS)
    for store in (here, AdapterStore(tmp_path / "there", elsewhere=here.read)):
        assert (store.folder_of(adapter) / WEIGHTS).read_bytes() == original
    forged = AdapterStore(
        tmp_path / "third",
        elsewhere=lambda _: {n: (folder / n).read_bytes() for n in (CONFIG, WEIGHTS)},
    )
    with pytest.raises(StartupError, match="its files have changed; load it again"):
        forged.folder_of(adapter)


def test_copies_that_nobody_keeps_are_deleted(tmp_path):
    store = AdapterStore(tmp_path)
    kept, _ = (store.add(str(saved(seed=seed)), 16) for seed in range(2))
    for copy in tmp_path.glob("adapters/*"):
        os.utime(copy, (0, 0))
    store.keep([kept])
    assert [copy.name for copy in tmp_path.glob("adapters/*")] == [kept.digest]


def test_a_name_on_the_hub_is_pinned_to_its_commit(monkeypatch, tmp_path):
    files = {name: (saved() / name).read_bytes() for name in (CONFIG, WEIGHTS)}
    dora = files | {CONFIG: json.dumps({"use_dora": True}).encode()}
    repos = {
        "sql": files,
        "dora": dora,
        "pickled": {CONFIG: files[CONFIG], "adapter_model.bin": b""},
    }
    with mock_hub(repos, monkeypatch, tmp_path / "cache") as hub:
        adapter = AdapterStore(tmp_path / "here").add("org/sql", 16)
        assert (adapter.digest, adapter.commit) == (version_of(saved()).digest, NEW)
        assert AdapterStore(tmp_path / "there").folder_of(adapter).is_dir()
        for name, cause in (
            ("dora", "DoRA"),
            ("pickled", "only safetensors"),
            ("no", "on the hub"),
        ):
            with pytest.raises(StartupError, match=cause):
                AdapterStore(tmp_path / "here").add(f"org/{name}", 16)
        assert not [each for each in hub.requests if "dora" in str(each) and WEIGHTS in str(each)]
