"""A request's prediction on its way to the groups, and drafts on their way back."""

import pytest

from tests.support.dialects import CHAT, HELLO, TEXT, answer, post, sent
from tests.support.scripted import MODEL, ScriptedBackend, scripted_server
from tests.support.toy_text import EOS, PLAIN_TEMPLATE, byte_level_tokenizer, write_text_files

CONTEXT = 200
TOKENIZER = byte_level_tokenizer()


def predicting(content):
    return {"prediction": {"type": "content", "content": content}}


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_text_files(tmp_path_factory.mktemp("drafts"), template=PLAIN_TEMPLATE)


@pytest.fixture(scope="module")
def drafting(folder):
    with scripted_server(folder, backend=ScriptedBackend(CONTEXT, speculates=True)) as server:
        yield server


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_a_prediction_reaches_the_groups_apart_from_the_prompt(drafting, path):
    before, parts = drafting.left_out("hint"), [{"type": "text", "text": t} for t in ("a r", "ed")]
    for content in ("a red", parts):
        request = sent(drafting, path, **predicting(content))
        assert (request.prediction, request.prompt) == (ids("a red"), sent(drafting, path).prompt)
    assert sent(drafting, path, **predicting("")).prediction == []
    assert drafting.left_out("hint") == before


@pytest.mark.parametrize(("limit", "kept"), [(0, 0), (5, 10), (None, CONTEXT)])
def test_a_prediction_is_cut_to_what_the_reply_could_use(drafting, limit, kept):
    request = sent(drafting, max_tokens=limit, **predicting("1 2 3 " * 500_000))
    assert request.prediction == ids("1 2 3 " * CONTEXT)[:kept]


def test_a_token_that_the_model_has_no_logit_for_is_not_predicted(folder):
    text, highest = "a red", max(ids("a red"))
    with scripted_server(folder, backend=ScriptedBackend(CONTEXT, True, highest)) as server:
        request = sent(server, TEXT, prompt=[1], **predicting(text))
    assert request.prediction == [token for token in ids(text) if token != highest]


def test_one_prediction_for_several_prompts_is_left_out(drafting):
    before = drafting.left_out("hint")
    assert sent(drafting, TEXT, prompt=["a", "b"], **predicting("c")).prediction == []
    assert drafting.left_out("hint") == before + 1


@pytest.mark.parametrize(
    ("prediction", "param"),
    [
        ("text", "prediction"),
        ({"type": "content"}, "prediction.content"),
        ({"type": "diff", "content": "a"}, "prediction.type"),
        ({"content": 5}, "prediction.content"),
        ({"content": [{"type": "image_url", "text": ""}]}, "prediction.content[0].type"),
    ],
)
def test_a_bad_prediction_is_refused_by_name(drafting, prediction, param):
    reply = post(drafting, CHAT, prediction=prediction)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_usage_sums_the_drafts_of_all_choices_streamed_and_whole(toy):
    toy.backend.say("1234567", EOS, stride=4)
    create, asked = toy.openai.chat.completions.create, {"model": MODEL, "messages": HELLO, "n": 3}
    *_, last = create(**asked, stream=True, stream_options={"include_usage": True})
    for usage in (create(**asked).usage, last.usage):
        drafts = usage.completion_tokens_details
        assert (drafts.accepted_prediction_tokens, drafts.rejected_prediction_tokens) == (18, 12)
        assert usage.completion_tokens == 24


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_a_stop_string_within_a_draft_ends_the_reply_as_it_would_token_by_token(toy, path):
    def reply(stride):
        toy.backend.say("1😀234567890", EOS, stride=stride)
        logprobs = {"logprobs": 2} if path == TEXT else {"logprobs": True, "top_logprobs": 2}
        return answer(toy, path, stop="34", return_token_ids=True, **logprobs)

    single, drafted = reply(1), reply(16)
    assert drafted["choices"] == single["choices"]
    assert drafted["usage"]["completion_tokens"] == single["usage"]["completion_tokens"] == 8
    assert drafted["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] == 8
