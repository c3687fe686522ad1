"""Command lines of `kvmesh serve`, vLLM's among them, up to where the server would start."""

import shlex
from unittest import mock

import pytest
from typer.testing import CliRunner

from kvmesh.cli.commands import build_cli
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.sources import KEY_VARIABLES
from kvmesh.cluster.errors import StartupError

CLI = build_cli()


def serve(line, **environment):
    """The settings that differ from the defaults, and the lines printed."""
    environment = dict.fromkeys(KEY_VARIABLES) | environment
    with mock.patch("kvmesh.local.launch.serve_until_stopped") as start:
        words = ["serve", *shlex.split(line)]
        result = CliRunner().invoke(CLI, words, env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (config,) = start.call_args.args
    assert type(config) is ServeConfig
    settings = config.model_dump(exclude_defaults=True)
    settings |= {name: settings[name].get_secret_value() for name in settings if "_key" in name}
    return settings, result.output.splitlines()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--enforce-eager", {"enforce_eager": True}),
        ("--enforce_eager --no-enforce_eager", {}),
        ("--enforce-eager my_model", {"enforce_eager": True, "model": "my_model"}),
        ("--model a/b --max_num_seqs=8", {"model": "a/b", "max_num_seqs": 8}),
        ("-tp 2 -dp=3 -asc 4", {"tensor_parallel_size": 2, "replicas": 3, "gateways": 4}),
        ("--tensor-parallel 2 --enforce", {"tensor_parallel_size": 2, "enforce_eager": True}),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("--port 1 --port 2", {"port": 2}),
        ("--revision 0123456", {"revision": "0123456"}),
        ("--max-model-len 32k", {"max_model_len": 32_000}),
        ("--max-model-len 32K", {"max_model_len": 32_768}),
        ("--max-num-batched-tokens 25.6k", {"max_num_batched_tokens": 25_600}),
        ("--max-model-len -1", {}),
        ("--max-model-len auto", {}),
        ("--uvicorn-log-level critical", {"log_level": "error"}),
        ("--kv-offloading-size 1.5", {"host_cache": 3 * 2**29}),
        ("--load-format dummy", {"load_format": "dummy"}),
        ("--api-key -a.b=c_d", {"api_key": "-a.b=c_d"}),
        ("--api-key k a/b", {"api_key": "k", "model": "a/b"}),
        ("--chat-template --a_b", {"chat_template": "--a_b"}),
        ("--served-model-name a,b", {"served_model_name": "a,b"}),
        ("m --served-model-name a b -tp 1", {"model": "m", "served_model_name": ("a", "b")}),
        ("--served-model-name a gpt2", {"model": "gpt2", "served_model_name": "a"}),
        ("--served-model-name a --served-model-name b", {"served_model_name": ("a", "b")}),
        ("m --served-model-name a o/b", {"model": "m", "served_model_name": ("a", "o/b")}),
        ("--served-model-name a o/b", {"model": "o/b", "served_model_name": "a"}),
        ("--served-model-name a o/b --model m", {"model": "m", "served_model_name": ("a", "o/b")}),
        ("--served-model-name a o/b -tp 1 m", {"model": "m", "served_model_name": ("a", "o/b")}),
        ("-pp 2 -ep", {"pipeline_parallel_size": 2, "enable_expert_parallel": True}),
        (
            "-ep a/b -pp=3",
            {"model": "a/b", "pipeline_parallel_size": 3, "enable_expert_parallel": True},
        ),
        (
            "--prefill-replicas 2 --prefill-tensor-parallel-size 4",
            {"prefill_replicas": 2, "prefill_tensor_parallel_size": 4},
        ),
        ("""--allowed-origins '["http://a", "*"]'""", {"allowed_origins": ("http://a", "*")}),
        (
            "--allowed-origins http://a http://[::1]:80",
            {"allowed_origins": ("http://a", "http://[::1]")},
        ),
        ("""--hf-overrides '{"a": {"b": null}}'""", {"hf_overrides": {"a": {"b": None}}}),
        (
            """--hf-overrides '{"a": {"b": 1}}' --hf_overrides.a.c_d=0.5 --hf-overrides.e yarn """
            "--hf-overrides.f+ x,y --hf-overrides.f+ z",
            {"hf_overrides": {"a": {"b": 1, "c_d": 0.5}, "e": "yarn", "f": ["x", "y", "z"]}},
        ),
        (
            """--rope-scaling '{"factor": 4}' --rope-theta 1e6 --hf-overrides.a false""",
            {"hf_overrides": {"a": False, "rope_scaling": {"factor": 4}, "rope_theta": 1e6}},
        ),
    ],
)
def test_a_flag_has_its_meaning(line, expected):
    assert serve(line) == (expected, [])


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("--trust-remote-code", "--trust-remote-code"),
        ("--enable-auto-tool-choice", "--enable-auto-tool-choice"),
        ("--enable-prefix-caching", "--enable-prefix-caching"),
        ("--enable_chunked_prefill", "--enable-chunked-prefill"),
        ("--disable-log-requests", "--disable-log-requests"),
        ("--num-scheduler-steps 8", "--num-scheduler-steps"),
        ("--structured-outputs-config.backend xgrammar", "--structured-outputs-config"),
        ("--swap-space 16", "--swap-space"),
        ("--distributed-executor-backend ray", "--distributed-executor-backend"),
        ("--load-format safetensors", "--load-format"),
        ("--tokenizer-mode auto", "--tokenizer-mode"),
        ("--max-cpu-loras 4", "--max-cpu-loras"),
        ("--limit-mm-per-prompt.image 0", "--limit-mm-per-prompt"),
        ("--allowed-methods '[\"*\"]'", "--allowed-methods"),
        ("-O3", "--optimization-level"),
        ("-cc.mode 3", "--compilation-config"),
        ("--cudagraph-capture-sizes 1 2 4", "--cudagraph-capture-sizes"),
    ],
)
def test_one_that_asks_for_what_is_done_anyway_gets_a_note(line, flag):
    settings, (note,) = serve(f"a/b {line} --port 1")
    assert settings == {"model": "a/b", "port": 1}
    assert note.startswith(f"note: {flag} changes nothing: ")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-q awq", "--quantization: .* already quantised needs no such setting"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype: "),
        ("--lora-dtype float16", "--lora-dtype: is not supported: adapters"),
        ("--lora-modules a=x a=y", "--lora-modules: two adapters are named"),
        ("--ssl-keyfile key.pem", "--ssl-keyfile: is not supported: .*TLS"),
        ("-dcp 2", "--decode-context-parallel-size: is not supported"),
        ("--prefill-tensor-parallel-size 2", "there are no prefill groups"),
        ("--prefill-replicas 3 --max-prefill-replicas 2", "is 3, above .*max.prefill.replicas 2"),
        ("--no-enable-prefix-caching", "--enable-prefix-caching: cannot be turned off"),
        ("--load-format gguf", "--load-format: is not supported"),
        ("--tokenizer-mode mistral", "--tokenizer-mode: is not supported"),
        ("--task transcription", "--task: is not supported"),
        ("--limit-mm-per-prompt.image 2", "--limit-mm-per-prompt: is not supported"),
        ("--max-logprobs 2000", "--max-logprobs: .*1024"),
        ("--hf-token sesame", "--hf-token: is not supported: export HF_TOKEN"),
        ("-dp 0x", "--data-parallel-size: should be a valid integer"),
        ("-dp 2 --replicas 3", "--replicas and --data-parallel-size both set replicas"),
        ("--model c/d", "MODEL is 'a/b', but --model is 'c/d'"),
        ("--hf-overrides {a:1}", "--hf-overrides: is not valid JSON"),
        ("--hf-overrides [1]", "--hf-overrides: should be a JSON object"),
        ("--port.a 1", "--port takes no JSON object"),
    ],
)
def test_one_that_cannot_be_had_is_refused_by_name(line, words):
    with pytest.raises(StartupError, match=words) as refusal:
        serve(f"a/b {line}")
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("""--speculative-config '{"method": "suffix"}'""", {"method": "suffix"}),
        ("-sc.num_speculative_tokens 0", {"num_speculative_tokens": 0}),
        ("""-sc '{"model": "a/c"}' -sc.revision v1""", {"model": "a/c", "revision": "v1"}),
        ("--speculative-config.method qwen3_next_mtp", {"method": "mtp"}),
        ("""-sc '{"model": "ngram", "revision": null}'""", {"method": "ngram"}),
        ("-sc.method ngram_gpu --speculative-model ngram", {"method": "ngram"}),
        (
            "--speculative-model [ngram] --num-speculative-tokens 5",
            {"method": "ngram", "num_speculative_tokens": 5},
        ),
    ],
)
def test_speculation_is_asked_for_as_in_vllm(line, expected):
    assert serve(line) == ({"speculative_config": expected}, [])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-sc.method eagle3 -sc.model a/c", "method 'eagle3' is not supported; use one of ngram"),
        ("-sc.num_spec_tokens 3", "unknown key .*; did you mean num_speculative_tokens"),
        ("-sc.num_speculative_tokens true", "num_speculative_tokens should be a number"),
        ("-sc.num_speculative_tokens 64", "num_speculative_tokens should be less .* 63, not 64"),
        ("-sc.method suffix -sc.model a/c", "method suffix uses no model"),
        ("-sc.method draft_model", "method draft_model needs a model"),
        ("-sc.revision v1", "revision is that of the draft model"),
        ("-sc.speculative_token_tree '[(0,)]'", "speculative_token_tree is not supported"),
        ("-sc.suffix_decoding_max_cached_requests 0", ".* cannot be 0; method ngram keeps no"),
        ("-sc {method:ngram}", "is not valid JSON"),
        ("-sc 3", "should be a JSON object"),
    ],
)
def test_speculation_that_cannot_be_had_is_refused(line, words):
    with pytest.raises(StartupError, match=f"^--speculative-config: {words}"):
        serve(line)


def test_speculation_from_a_file_has_notes_and_gives_way_to_the_flag(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text("speculative-config:\n  method: ngram\n  prompt_lookup_max: 4\n")
    settings, (note,) = serve(f"--config {file}")
    assert settings == {"speculative_config": {"method": "ngram"}}
    assert "speculative_config: prompt_lookup_max changes nothing: " in note
    for flag in ("-sc.model", "--speculative-model"):
        assert serve(f"--config {file} {flag} a/c")[0] == {"speculative_config": {"model": "a/c"}}
    with pytest.raises(StartupError, match="and --speculative-model both set model"):
        serve("-sc.model a/c --speculative-model a/d")


def test_a_word_that_may_be_a_name_or_the_model_is_not_guessed_at(tmp_path):
    (file := tmp_path / "a.yaml").write_text("model: a/b")
    with pytest.raises(StartupError, match="may or may not be MODEL; put MODEL first"):
        serve(f"--config {file} --served-model-name short long/name")
    assert serve(f"--config {file} --served-model-name a b")[0]["served_model_name"] == ("a", "b")
    file.write_text("port: 1")
    assert serve(f"--config {file} --served-model-name a gpt2")[0]["model"] == "gpt2"


@pytest.mark.parametrize("flag", ["--enable-dbo", "--max-num"])
def test_an_unknown_or_ambiguous_flag_is_refused_by_name(flag):
    result = CliRunner().invoke(CLI, ["serve", flag, "1"])
    assert result.exit_code == 2 and f"No such option: {flag}" in result.output


def test_a_vllm_file_works_and_flags_win_over_it(tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text(
        "model: a/b\nhost: '0.0.0.0'\nuvicorn-log-level: 'warning'\ndata-parallel-size: 2\n"
        "served-model-name:\n  - a\n  - b\ntrust-remote-code: true\nmax-cpu-loras: 4\n"
        "enforce-eager: true\nmax-model-len: 8K\napi-key: [k]\nhf-overrides:\n  a: 1\n"
    )
    kept = {"model": "a/b", "host": "0.0.0.0", "log_level": "warning", "api_key": "k"}
    kept |= {"served_model_name": ("a", "b")}
    settings, notes = serve(f"--config {file}")
    eager = {"enforce_eager": True, "max_model_len": 8192}
    assert settings == kept | eager | {"replicas": 2, "hf_overrides": {"a": 1}}
    assert [note.split()[2] for note in notes] == ["trust_remote_code", "max_cpu_loras"]
    flags = "--no-enforce-eager --max-model-len -1 --replicas 3 --hf-overrides.b 2"
    assert serve(f"--config {file} {flags}")[0] == kept | {"replicas": 3, "hf_overrides": {"b": 2}}
    file.write_text("lora_dtype: float16")
    with pytest.raises(StartupError, match=r"vllm\.yaml: lora_dtype: is not supported"):
        serve(f"--config {file}")


def test_vllms_key_variable_guards_the_server_unless_another_key_is_given(tmp_path):
    (file := tmp_path / "a.yaml").write_text("api-key: file")
    assert serve("", VLLM_API_KEY="theirs")[0] == {"api_key": "theirs"}
    assert serve("", VLLM_API_KEY="theirs", KVMESH_API_KEY="ours")[0] == {"api_key": "ours"}
    assert serve(f"--config {file}", VLLM_API_KEY="theirs")[0] == {"api_key": "file"}
    assert serve("", VLLM_API_KEY="")[0] == {}
    with pytest.raises(StartupError, match="VLLM_API_KEY: must be printable ASCII"):
        serve("", VLLM_API_KEY="sésame")


def test_a_model_may_follow_its_adapters_but_not_a_list_of_models():
    settings, _ = serve("--lora-modules a=org/x b=org/y org/base --max-loras 2")
    assert settings["model"] == "org/base" and len(settings["lora_modules"]) == 2
    assert "model" not in serve("--lora-modules a=org/x b=org/y")[0]
    assert serve("--models org/a org/b")[0] == {"models": ({"model": "org/a"}, {"model": "org/b"})}
