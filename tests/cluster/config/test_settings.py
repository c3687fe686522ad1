import json
import pickle
from pathlib import Path

import pytest

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.sources import KEY_VARIABLES, flag_name, load_config, with_absolute_paths
from kvmesh.cluster.errors import StartupError

SETTINGS = {"model": "models/café", "dtype": "bf16", "replicas": 2, "host_cache": "4 GiB"}
EXPECTED = ServeConfig(model="models/café", dtype="bfloat16", replicas=2, host_cache=4 * 2**30)
TEXTS = {
    "a.yaml": "# Two groups\n" + "".join(f"{key}: {value}\n" for key, value in SETTINGS.items()),
    "a.json": json.dumps(SETTINGS, indent="\t", ensure_ascii=False),
}


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for variable in KEY_VARIABLES:
        monkeypatch.delenv(variable, raising=False)


def from_file(tmp_path, content, name="a.yaml", **arguments):
    file = tmp_path / name
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(arguments, file)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_means_the_same_however_it_was_saved(tmp_path, name, newline, encoding):
    content = TEXTS[name].replace("\n", newline).encode(encoding)
    if name == "a.yaml" and encoding in ("utf-16-le", "utf-16-be"):  # no byte order mark
        with pytest.raises(StartupError, match="save the file as UTF-8"):
            from_file(tmp_path, content, name)
    else:
        assert from_file(tmp_path, content, name) == EXPECTED


def test_a_file_has_switches_lists_and_nested_values(tmp_path):
    text = """
enforce_eager: yes
served_model_name: [007, no]
allowed_origins:
  - https://chat.example/
override_generation_config: '{"top_k": 5}'
default_chat_template_kwargs: {enable_thinking: false, date_string: 2024-07-26, tag: "7"}
hf_overrides:
  rope_theta: 1e6
  sliding_window:
  rope_scaling: {factor: 4.0, sections: [1, 2]}
"""
    expected = {
        "enforce_eager": True,
        "served_model_name": ("007", "no"),
        "allowed_origins": ("https://chat.example",),
        "override_generation_config": {"top_k": 5},
        "default_chat_template_kwargs": {
            "enable_thinking": False,
            "date_string": "2024-07-26",
            "tag": "7",
        },
        "hf_overrides": {
            "rope_theta": 1e6,
            "sliding_window": None,
            "rope_scaling": {"factor": 4.0, "sections": [1, 2]},
        },
    }
    config = from_file(tmp_path, text)
    assert config.model_dump(exclude_unset=True) == expected
    assert from_file(tmp_path, json.dumps(expected), "a.json") == config
    assert {pickle.loads(pickle.dumps(config))} == {config}


@pytest.mark.parametrize("written", ["{0}", "'{0}'", '"{0}"', "|-\n  {0}"])
def test_a_tab_inside_a_value_survives(tmp_path, written):
    template = "Q:x\t{{ x }}\t."
    assert (
        from_file(tmp_path, f"chat_template:\t{written.format(template)}").chat_template == template
    )


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_blank_line_or_a_comment_may_begin_with_a_tab(tmp_path, end):
    lines = ["port: 1", "\t", "\t\t# a note", "chat_template: |-", "  a", "  \t# b", "\t "]
    config = from_file(tmp_path, end.join(lines))
    assert (config.port, config.chat_template) == (1, "a\n\t# b")


def test_a_no_break_space_may_follow_a_name_and_survives_in_a_value(tmp_path):
    config = from_file(tmp_path, "\ufeffport:\u00a01\nchat_template:\u00a0|-\n  Q:\u00a0{{ x }}")
    assert (config.port, config.chat_template) == (1, "Q:\u00a0{{ x }}")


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
        ("cache:\n  block_size: 16", "a.yaml", "unknown setting 'cache'"),
        ("port:\n  number: 16", "a.yaml", "a.yaml: port: should be a valid integer"),
        ("hf_overrides: {a: 1, a: 2}", "a.yaml", "a is set twice"),
        ("hf_overrides:\n\ta: 1", "a.yaml", "line 2: not valid YAML: indent with spaces"),
        ('{"hf_overrides": {"a": NaN}}', "a.json", "hf_overrides: is not valid JSON"),
        ("hf_overrides: [1]", "a.yaml", "hf_overrides: should be a JSON object"),
        ("hf_overrides: {a: !!python/name:os.sep }", "a.yaml", "line 1: not valid YAML"),
        ("enforce_eager: maybe", "a.yaml", "enforce_eager: should be a valid boolean, not 'maybe'"),
        ("max-num-seqs: 1\nmax_num_seqs: 1", "a.yaml", "max_num_seqs is set twice"),
        ("\ufeff\r\n", "a.yaml", "a.yaml is empty"),
        (TEXTS["a.json"].encode("cp1252"), "a.json", "line 2: not valid UTF-8"),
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
        ({"api_key": "k", "admin_key": "k\n"}, "the admin key is the same as the API key"),
        ({"served_model_name": ["a", "b\n"]}, "--served-model-name: must not hold control"),
        ({"allowed_origins": "chat.example"}, "--allowed-origins: 'chat.example' is not an origin"),
        ({"allowed_origins": "https://chat.example/app"}, "is not an origin"),
        ({"allowed_origins": "https://*.example"}, "is not an origin"),
        ({"allowed_origins": "[https://chat.example]"}, "--allowed-origins: is not valid JSON"),
        ({"max_model_len": "32 thousand"}, "--max-model-len: should be a valid integer"),
        ({"api_key": " "}, "--api-key: is empty"),
    ],
)
def test_a_bad_flag_is_named(arguments, words):
    with pytest.raises(StartupError, match=words):
        load_config(arguments, spell=flag_name)


def test_flags_win_over_the_environment_and_that_over_the_file(tmp_path, monkeypatch):
    text = "api_key: file\nadmin_key: other\nport: 1\ngateways: 2"
    monkeypatch.setenv("KVMESH_API_KEY", "environment\n")
    monkeypatch.setenv("KVMESH_ADMIN_KEY", "exported")
    monkeypatch.setenv("KVMESH_PORT", "tcp://10.0.0.1:8000")  # as Kubernetes does
    config = from_file(tmp_path, text, admin_key="flag", port="2", gateways=None)
    assert config.api_key.get_secret_value() == "environment"
    assert config.admin_key.get_secret_value() == "flag"
    assert (config.port, config.gateways) == (2, 2)


@pytest.mark.parametrize("key", ["sésame", 987654321, ["first", "sécond"]])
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
    for draft, found in ("mine", str(tmp_path / "mine")), ("org/name", "org/name"):
        config = with_absolute_paths(ServeConfig(speculative_config={"model": draft}))
        assert load_config(config.model_dump(exclude_unset=True)).speculative_config.model == found
