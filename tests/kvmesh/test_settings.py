import json
from pathlib import Path

import pytest

from cluster.config import ServeConfig
from cluster.errors import StartupError
from kvmesh.settings import flag_name, load_config, with_absolute_paths

SETTINGS = {"model": "models/café", "dtype": "bf16", "replicas": 2, "host_cache": "4 GiB"}
EXPECTED = ServeConfig(model="models/café", dtype="bfloat16", replicas=2, host_cache=4 * 2**30)
TEXTS = {
    "a.yaml": "# Two groups\n" + "".join(f"{key}: {value}\n" for key, value in SETTINGS.items()),
    "a.json": json.dumps(SETTINGS, indent="\t", ensure_ascii=False),
}


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    monkeypatch.delenv("KVMESH_API_KEY", raising=False)
    monkeypatch.delenv("KVMESH_ADMIN_KEY", raising=False)


def from_file(tmp_path, content, name="a.yaml", **arguments):
    file = tmp_path / name
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(arguments, file)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_means_the_same_however_it_was_saved(tmp_path, name, newline, encoding):
    content = TEXTS[name].replace("\n", newline).encode(encoding)
    assert from_file(tmp_path, content, name) == EXPECTED


def test_yaml_does_not_reinterpret_values(tmp_path):
    text = "---\nrevision: 0123456\napi-key: 1e3\nserved_model_name:\tno\nmax_model_len:\n"
    config = from_file(tmp_path, text)
    assert (config.revision, config.served_model_name) == ("0123456", "no")
    assert config.api_key.get_secret_value() == "1e3"
    assert config.max_model_len is None


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        ("tensor_paralel_size: 2", "a.yaml", "did you mean tensor_parallel_size"),
        ("port: 1\nport: 2", "a.yaml", "port is set twice"),
        ('{"port": 1, "port": 2}', "a.json", "port is set twice"),
        ("port: eighty", "a.yaml", "a.yaml: port: should be a valid integer, not 'eighty'"),
        ("port: 1\nmodel: [a", "a.yaml", "line 2: not valid YAML"),
        ('{"port": 1,\n}', "a.json", "line [12]: not valid JSON"),
        ('{"replicas": true}', "a.json", "replicas: is not a yes-or-no"),
        ("cache:\n  block_size: 16", "a.yaml", "line 1: cache must be a single value"),
        ("\n", "a.yaml", "a.yaml is empty"),
        ("port=80", "a.yaml", "expected one `setting: value`"),
        (TEXTS["a.yaml"].encode("cp1252"), "a.yaml", "line 2: not valid UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, content, name, words):
    with pytest.raises(StartupError, match=words):
        from_file(tmp_path, content, name)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"dtype": "int8"}, "--dtype: should be .*'bfloat16'.*not 'int8'"),
        ({"host_cache": "lots"}, "--host-cache: 'lots' is not a size"),
        ({"block_size": "48"}, "--block-size: must be one of 16, 32"),
        ({"drain_timeout": "nan"}, "--drain-timeout"),
        ({"min_replicas": 3, "max_replicas": 2}, "min_replicas 3 is above max_replicas 2"),
        ({"replicas": 1, "min_replicas": 2}, "below min_replicas 2"),
        ({"replicas": 3, "max_replicas": 2}, "above max_replicas 2"),
        ({"kv_cache_tokens": 32}, "less than block_size 64"),
        ({"served_model_name": "\x1b[32mgreen"}, "--served-model-name: must not hold control"),
        ({"api_key": " "}, "--api-key: is empty"),
    ],
)
def test_a_bad_flag_is_named(arguments, words):
    with pytest.raises(StartupError, match=words):
        load_config(arguments, spell=flag_name)


def test_flags_win_over_the_environment_and_that_over_the_file(tmp_path, monkeypatch):
    text = "api_key: file\nadmin_key: file\nport: 1\ngateways: 2"
    monkeypatch.setenv("KVMESH_API_KEY", "environment\n")
    monkeypatch.setenv("KVMESH_ADMIN_KEY", "environment")
    config = from_file(tmp_path, text, admin_key="flag", port="2", gateways=None)
    assert config.api_key.get_secret_value() == "environment"
    assert config.effective_admin_key.get_secret_value() == "flag"
    assert (config.port, config.gateways) == (2, 2)


@pytest.mark.parametrize("key", ["sésame", 987654321])
def test_a_refused_key_is_not_shown(key):
    with pytest.raises(StartupError) as refusal:
        load_config({"api_key": key})
    assert str(key) not in str(refusal.value)


def test_paths_become_absolute_and_names_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    config = with_absolute_paths(ServeConfig(model="mine", disk_cache="kv", chat_template="{{x}}"))
    assert (config.model, config.disk_cache) == (str(tmp_path / "mine"), str(tmp_path / "kv"))
    assert (config.model_name, config.chat_template) == ("mine", "{{x}}")
    assert with_absolute_paths(ServeConfig(model="org/name")).model == "org/name"
