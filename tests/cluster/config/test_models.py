"""A list of models, and each model's adapters, in files and in flags."""

import pytest

from kvmesh.cluster.config.sources import load_config, load_model_config, with_absolute_paths
from kvmesh.cluster.errors import StartupError

FILE = """
dtype: bf16
max-replicas: 3
disk_cache: kv
api_key: secret
models:
  - org/small
  - &large
    model: org/large
    revision: 0123456
    tensor-parallel-size: 2
    max_replicas: 1
    lora_modules: {sql: org/sql}
  - <<: *large
    served_model_name: 4.10
    lora_modules: []
"""


def from_file(tmp_path, text, **flags):
    (tmp_path / "c.yaml").write_text(text)
    return load_config(flags, tmp_path / "c.yaml", environment={})


def test_entries_override_what_stands_beside_the_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = with_absolute_paths(from_file(tmp_path, FILE, block_size=16))
    small, large, copy = config.served
    assert [each.model_name for each in config.served] == ["org/small", "org/large", "4.10"]
    assert {(m.dtype, m.block_size, m.disk_cache) for m in config.served} == {
        ("bfloat16", 16, str(tmp_path / "kv"))
    }
    assert (small.max_replicas, small.group_size, small.adapter_slots) == (3, 1, 0)
    assert (large.max_replicas, large.revision, large.adapter_slots) == (1, "0123456", 8)
    assert (copy.group_size, copy.adapter_slots) == (2, 0)
    assert load_config(config.model_dump(exclude_unset=True)).served == config.served


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models: [a, {model: b, block_size: 5}]", "entry 2: block_size: must be one of"),
        ("models: [{model: a, max_lora: 5}]", "entry 1: unknown setting 'max_lora'; did you mean"),
        ("models: [{model: a, model: b}]", "model is set twice"),
        ("max_replicas: 1\nmodels: [{model: a, replicas: 2}]", "entry 1: replicas is 2, above"),
        ("models: [{model: a, port: 1}]", "port is the same for all models"),
        ("models: [{dtype: fp32}]", "entry 1 of models names no model"),
        ("models: [a, a]", "two models are named 'a'"),
        ("models: [a, {model: b, lora_modules: a=x}]", "two models are named 'a'"),
        ("model: a\nmodels: [b]", "model is set beside models"),
        ("models: {a: b}", "should be a list"),
        ("lora_modules: [x]", "needs a name and a path"),
        ("lora_modules: [x=a, x=b]", "two adapters are named 'x'"),
        ("model: a\nlora_modules: a=x", "has the name of the model itself"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, cause):
    with pytest.raises(StartupError, match=cause):
        from_file(tmp_path, text)


@pytest.mark.parametrize(
    "given",
    [
        "sql=org/a=b",
        ['{"name": "sql", "path": "org/a=b", "base_model_name": "m"}'],
        '[{"name": "sql", "path": "org/a=b"}]',
        {"name": "sql", "path": "org/a=b"},
        {"sql": "org/a=b"},
    ],
)
def test_adapters_are_taken_in_each_of_vllms_forms(given):
    (module,) = load_config({"lora_modules": given}).lora_modules
    assert (module.name, module.path) == ("sql", "org/a=b")


def test_a_models_own_application_takes_no_setting_of_the_endpoint(monkeypatch):
    monkeypatch.setenv("KVMESH_API_KEY", "of the node")
    assert load_model_config({"model": "a"}).api_key is None
    with pytest.raises(StartupError, match="gateways is the same for all models"):
        load_model_config({"gateways": 2})
