"""What clients send: each odd but valid request is served, and each bad one is told why."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvmesh.cluster.protocol.request import SamplingParams
from kvmesh.router.api.anthropic.fields import MessagesRequest
from kvmesh.router.api.openai.chat import ChatRequest
from kvmesh.router.api.openai.completions import CompletionRequest
from kvmesh.router.api.openai.responses_fields import ResponsesRequest
from kvmesh.router.http import limits
from tests.support.dialects import (
    CHAT,
    HELLO,
    MESSAGES,
    RESPONSES,
    SMALLEST,
    TEXT,
    post,
    sent,
    user,
)
from tests.support.scripted import MODEL, scripted_server
from tests.support.toy_text import (
    BOS,
    END_OF_TURN,
    EOS,
    PLAIN_TEMPLATE,
    TOY_VOCAB_SIZE,
    sentencepiece_tokenizer,
    write_text_files,
)

BODIES = {
    CHAT: ChatRequest,
    TEXT: CompletionRequest,
    RESPONSES: ResponsesRequest,
    MESSAGES: MessagesRequest,
}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize("path", BODIES)
def test_null_is_the_same_as_absent_for_every_optional_field(toy, path):
    names = {*BODIES[path].model_fields, *BODIES[path].unsupported} - {*SMALLEST[path], "seed"}
    plain = sent(toy, path, seed=1)
    nulls = sent(toy, path, seed=1, **dict.fromkeys(names))
    assert (nulls.prompt, nulls.sampling, nulls.n) == (plain.prompt, plain.sampling, plain.n)


def test_no_tools_and_unknown_fields_change_nothing(toy):
    plain = sent(toy, seed=1)
    odd = sent(toy, seed=1, tools=[], tool_choice="auto", colour="red", best_of=1, user="u")
    assert (odd.prompt, odd.sampling) == (plain.prompt, plain.sampling)


def test_zero_is_a_value(toy):
    sampling = sent(toy, TEXT, temperature=0, seed=0, logprobs=0, top_k=0, max_tokens=0).sampling
    assert (sampling.temperature, sampling.seed, sampling.logprobs) == (0, 0, 0)
    assert (sampling.top_k, sampling.max_tokens) == (0, 0)


def test_defaults_come_from_the_checkpoint_and_every_request_gets_its_own_seed(toy):
    first, second = sent(toy).sampling, sent(toy).sampling
    assert (first.temperature, first.top_k, first.top_p) == (0.6, 20, 0.9)
    assert first.seed != second.seed


@pytest.mark.parametrize("path", BODIES)
def test_every_sampling_field_reaches_the_cluster(toy, path):
    same = {"temperature": 1.5, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "min_tokens": 2}
    same |= {"repetition_penalty": 1.1, "presence_penalty": -1, "frequency_penalty": 2}
    others = {"seed": -1, "logit_bias": {"7": -100}, "stop_token_ids": [9]}
    request = sent(toy, path, **same, **others, cache_salt="tenant", priority=-3)
    assert (request.cache_key.salt, request.priority) == ("tenant", -3)
    assert request.sampling == SamplingParams(
        request.sampling.max_tokens,
        seed=2**64 - 1,
        logit_bias=((7, -100),),
        stop_token_ids=(EOS, END_OF_TURN, 9),
        **same,
    )


def test_a_tiny_temperature_is_greedy_and_a_huge_top_k_keeps_everything(toy):
    sampling = sent(toy, temperature=1e-40, top_k=10**30).sampling
    assert (sampling.temperature, sampling.top_k) == (0, 0)
    assert sent(toy, top_p=0).sampling.temperature == 0


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_one_text_part_is_the_same_as_a_string(toy, role):
    plain = [{"role": role.replace("developer", "system"), "content": "hi"}]
    parts = [{"role": role, "content": [{"type": "text", "text": "hi"}]}]
    assert sent(toy, messages=parts).prompt == sent(toy, messages=plain).prompt


def test_output_limits(toy):
    assert sent(toy, max_tokens=5, max_completion_tokens=7.0).sampling.max_tokens == 7
    unlimited = sent(toy)
    assert unlimited.sampling.max_tokens == 4096 - len(unlimited.prompt)
    assert sent(toy, TEXT).sampling.max_tokens == 16
    assert sent(toy, TEXT, prompt=[5] * 4095).sampling.max_tokens == 1
    assert sent(toy, MESSAGES, max_tokens=64000).sampling.max_tokens < 4096
    assert sent(toy, TEXT, prompt=[5] * 5000 + [6], truncate_prompt_tokens=2).prompt == [5, 6]
    assert len(sent(toy, TEXT, prompt="x" * 5000, truncate_prompt_tokens=-1).prompt) == 4080


def test_there_is_one_bos(toy):
    assert sent(toy).prompt.count(BOS) == 1
    assert (
        sent(toy, TEXT).prompt.count(BOS) == sent(toy, TEXT, prompt="<s>hi").prompt.count(BOS) == 1
    )
    assert BOS not in sent(toy, TEXT, add_special_tokens=False).prompt


@pytest.mark.parametrize("end", [EOS, END_OF_TURN])
def test_any_end_token_stops_unless_they_are_ignored(toy, end):
    toy.backend.say("a", end, "b", EOS, END_OF_TURN, "c")
    (stopped,) = post(toy, TEXT).json()["choices"]
    (ignored,) = post(toy, TEXT, ignore_eos=True, max_tokens=6).json()["choices"]
    assert (stopped["text"], stopped["finish_reason"]) == ("a", "stop")
    assert (ignored["text"], ignored["finish_reason"]) == ("abc", "length")


REFUSED = [
    (CHAT, {"messages": user([IMAGE])}, "messages[0].content[0].type", "text only"),
    (MESSAGES, {"messages": user([{"type": "image"}])}, "messages[0].content[0].type", "text only"),
    (
        RESPONSES,
        {"input": user([{"type": "input_image"}])},
        "input[0].content[0].type",
        "text only",
    ),
    (CHAT, {"messages": None}, "messages", "required"),
    (CHAT, {"messages": []}, "messages", "at least 1"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content", "required"),
    (CHAT, {"messages": [{"role": "king", "content": ""}]}, "messages[0].role", "assistant"),
    (CHAT, {"messages": HELLO * (limits.MESSAGES + 1)}, "messages", "at most"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions", "not supported"),
    (CHAT, {"modalities": ["audio"]}, "modalities", "not supported"),
    (CHAT, {"guided_json": {}}, "guided_json", "not supported"),
    (TEXT, {"suffix": "x"}, "suffix", "not supported"),
    (TEXT, {"best_of": 2}, "best_of", "not supported"),
    (RESPONSES, {"background": True}, "background", "not supported"),
    (RESPONSES, {"input": [{"type": "web_search_call"}]}, "input", "at least 1"),
    (RESPONSES, {"tools": [{"type": "function"}]}, "tools[0].name", "required"),
    (MESSAGES, {"tools": [{"input_schema": {}}]}, "tools[0].name", "required"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function", "required"),
    (CHAT, {"documents": [{"text": "x"}]}, "documents", "no place"),
    (CHAT, {"truncate_prompt_tokens": 5}, "truncate_prompt_tokens", "too few"),
    (CHAT, {"regex": "a", "ebnf": 'root ::= "a"'}, "ebnf", "not both"),
    (TEXT, {"json_schema": "{"}, "json_schema", "schema"),
    *(
        (path, {name: value}, name, "not supported")
        for path in (CHAT, TEXT)
        for name, value in {
            "logprob_token_ids": [5],
            "stop_regex": "a",
            "lora_path": "x",
            "extra_key": "tenant",
            "input_ids": [5],
            "separate_reasoning": False,
            "return_hidden_states": True,
            "custom_logit_processor": "x",
            "structural_tag": "{}",
            "vllm_xargs": {"a": 1},
        }.items()
    ),
    (MESSAGES, {"max_tokens": None}, "max_tokens", "required"),
    (TEXT, {"prompt": [TOY_VOCAB_SIZE]}, "prompt", "vocabulary"),
    (TEXT, {"prompt": [[1], [TOY_VOCAB_SIZE]]}, "prompt[1]", "vocabulary"),
    (TEXT, {"prompt": [1, -1]}, "prompt[1]", "greater"),
    (TEXT, {"prompt": []}, "prompt", "empty"),
    (TEXT, {"prompt": [[1], []]}, "prompt[1]", "empty"),
    (TEXT, {"prompt": "", "add_special_tokens": False}, "prompt", "empty"),
    (TEXT, {"prompt": [1] * 4096}, "prompt", "4096"),
    (TEXT, {"prompt": "word " * 2_000_000}, "prompt", "4096"),
    (TEXT, {"prompt": ["a"] * (limits.PROMPTS + 1)}, "prompt", "at most"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, "n", "limit"),
    (TEXT, {"max_tokens": 4094}, "max_tokens", "at most 4093"),
    (TEXT, {"max_tokens": 2, "min_tokens": 3}, "min_tokens", "over"),
    (TEXT, {"prompt": [1] * 4000, "echo": True, "n": 128, "logprobs": 20}, "echo", "limit"),
    (TEXT, {"prompt": ["a", 5]}, "prompt[1]", "string"),
    (TEXT, {"logprobs": 21}, "logprobs", "20"),
    (CHAT, {"top_logprobs": 1}, "top_logprobs", "logprobs"),
    (CHAT, {"logit_bias": {str(TOY_VOCAB_SIZE): 1}}, "logit_bias", "vocabulary"),
    (CHAT, {"logit_bias": {"x": 1}}, "logit_bias.x", "pattern"),
    (CHAT, {"logit_bias": {"1": 101}}, "logit_bias.1", "100"),
    (CHAT, {"logit_bias": dict.fromkeys(range(5000), 1)}, "logit_bias", "at most"),
    (CHAT, {"stop_token_ids": [TOY_VOCAB_SIZE]}, "stop_token_ids", "vocabulary"),
    (CHAT, {"stop": ["a"] * (limits.STOP_STRINGS + 1)}, "stop", "at most"),
    (CHAT, {"stop": "a" * (limits.STOP_LENGTH + 1)}, "stop", "at most"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "messages"),
    (CHAT, {"tool_choice": "required"}, "tool_choice", "no tool"),
    (CHAT, {"tool_choice": TOOL}, "tool_choice", "not among"),
    (CHAT, {"tools": [TOOL, {"function": {"name": "f", "strict": True}}]}, "tools", "same name"),
    (CHAT, {"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name", "pattern"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "needs a schema"),
    (CHAT, {"structured_outputs": {}}, "structured_outputs", "exactly one"),
    (CHAT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json", "schema"),
    (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex", "enforced"),
    (CHAT, {"structured_outputs": {"regex": "a" * 2**19}}, "structured_outputs.regex", "limit"),
    (
        CHAT,
        {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
        "structured_outputs",
        "not both",
    ),
    *(
        (CHAT, {name: value}, name, "Input should be")
        for name, values in {
            "temperature": [-0.1, "hot", 1e300],
            "top_p": [1.1],
            "top_k": [-2, 1.5],
            "min_p": [2],
            "n": [0, 129, True],
            "seed": [2**64],
            "max_tokens": [-1, 2**63],
            "repetition_penalty": [0],
            "presence_penalty": [2.1],
            "priority": [2**40],
            "stream_options": [1],
        }.items()
        for value in values
    ),
]


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"), REFUSED, ids=[case[2] for case in REFUSED]
)
def test_bad_input_gets_400_with_its_field_before_any_event(toy, path, fields, param, cause):
    reply = post(toy, path, stream=True, **fields)
    assert reply.status_code == 400
    error = reply.json()["error"]
    assert error["type"] == "invalid_request_error"
    assert param in error["message"] and cause in error["message"]
    assert path == MESSAGES or error["param"] == param
    assert not toy.backend.generations


@pytest.mark.parametrize(
    ("raw", "status"),
    [
        (b'\xef\xbb\xbf{"prompt": "hi"}', 200),
        (b'{"prompt": "\\u0000\\ud83d\\ude00"}', 200),
        (b"", 400),
        (b'{"prompt": "hi"', 400),
        (b'["hi"]', 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "hi", "temperature": NaN}', 400),
        (b'{"prompt": "hi", "temperature": 1e999}', 400),
        (b'{"prompt": "hi", "seed": %b}' % (b"9" * 5000), 400),
        ('{"prompt": "hi"}'.encode("utf-16"), 400),
        (b'{"prompt": "hi", "x": %b}' % (b"[" * 127 + b"]" * 127), 200),
        (b'{"prompt": "hi", "x": %b}' % (b"[" * 128 + b"]" * 128), 400),
        (b"[" * 1_000_000, 400),
    ],
    ids=lambda value: str(value)[:32],
)
def test_odd_bytes_are_served_or_refused(toy, raw, status):
    assert toy.http.post(TEXT, content=raw).status_code == status


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_over_the_limit_gets_413(toy, declared):
    raw = b" " * (limits.BODY_BYTES + 1)
    reply = toy.http.post(TEXT, content=raw if declared else iter([raw]))
    assert reply.status_code == 413 and "16 MiB" in reply.json()["error"]["message"]


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e308, 1e308) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "role", "content", "name", "1"]), inner, max_size=3
        )
    ),
    max_leaves=4,
)


@settings(
    max_examples=120,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.sampled_from(list(BODIES)), st.data())
def test_no_value_in_any_field_causes_a_500(toy, path, data):
    name = data.draw(st.sampled_from(sorted(BODIES[path].model_fields)))
    assert post(toy, path, **{name: data.draw(ANY_JSON)}).status_code in (200, 400, 404)


def test_unknown_models_paths_and_methods_get_errors_in_the_dialect(toy):
    assert post(toy, CHAT, model="other").json()["error"]["code"] == "model_not_found"
    refused = post(toy, MESSAGES, model="other")
    assert (refused.status_code, refused.json()["error"]["type"]) == (404, "not_found_error")
    assert "/v1/moderations" in toy.http.post("/v1/moderations").json()["error"]["message"]
    assert toy.http.get(CHAT).headers["allow"] == "POST"


def test_models_and_tokens(toy):
    assert [(card.id, card.max_model_len) for card in toy.openai.models.list()] == [(MODEL, 4096)]
    assert toy.openai.models.retrieve(MODEL).id == toy.anthropic.models.list().data[0].id
    chat = {"messages": HELLO, "tools": [TOOL]}
    assert toy.http.post("/tokenize", json=chat).json()["tokens"] == sent(toy, **chat).prompt
    text = toy.http.post("/tokenize", json={"prompt": "hé", "return_token_strs": True}).json()
    assert text["token_strs"] == ["<s>", "h", "bytes:\\xc3", "bytes:\\xa9"]
    assert (text["count"], text["max_model_len"]) == (4, 4096)
    assert toy.http.post("/detokenize", json=text).json() == {"prompt": "<s>hé"}
    assert toy.http.post("/detokenize", json={"tokens": [TOY_VOCAB_SIZE]}).status_code == 400
    assert toy.http.post("/tokenize", json={}).status_code == 400


def test_a_model_with_no_tokenizer_serves_token_ids(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": EOS}))
    with scripted_server(tmp_path) as bare:
        bare.backend.say(30, 31, EOS)
        (choice,) = post(bare, TEXT, prompt=[5], echo=True, logprobs=0).json()["choices"]
        assert (choice["token_ids"], choice["finish_reason"]) == ([30, 31, EOS], "stop")
        assert choice["logprobs"]["tokens"][:2] == ["token_id:5", "token_id:30"]
        for reply in (post(bare, TEXT), post(bare, CHAT), post(bare, TEXT, prompt=[5], stop="a")):
            assert "no tokenizer" in reply.json()["error"]["message"]


def test_a_model_with_no_template_serves_completions(tmp_path):
    with scripted_server(write_text_files(tmp_path)) as base:
        assert post(base, TEXT).json()["choices"][0]["text"] == "ok"
        assert "--chat-template" in post(base, CHAT).json()["error"]["message"]


def test_a_plain_sentencepiece_model(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    with scripted_server(write_text_files(tmp_path, tokenizer, PLAIN_TEMPLATE)) as plain:
        plain.backend.say(*tokenizer.encode("a a", add_special_tokens=False).ids)
        assert post(plain, CHAT).json()["choices"][0]["message"]["content"] == "a a"
        (echoed,) = post(plain, TEXT, prompt="a b", echo=True, logprobs=0).json()["choices"]
        assert echoed["text"] == "a b a a"
        assert echoed["logprobs"]["text_offset"] == [0, 0, 1, 2, 3, 5]
