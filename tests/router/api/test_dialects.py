"""One scripted reply, with reasoning, text and two calls, through each dialect's own SDK."""

import json

import jsonschema
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted import MODEL
from tests.support.toy_text import EOS

HELLO = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"note": {"type": "string"}}}
CHAT_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
RESPONSES_TOOLS = [{"type": "function", "name": "f", "parameters": SCHEMA}]
ANTHROPIC_TOOLS = [{"name": "f", "input_schema": SCHEMA}]
THOUGHT = "<think>\nHm.\n</think>"
CALLS = (
    '<tool_call>\n{"name": "f", "arguments": {"note": "a } b"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
)
ARGUMENTS = [{"note": "a } b"}, {}]


@pytest.fixture(params=[1, 7, 999], ids="stride {}".format)
def busy(toy, request):
    toy.backend.say(THOUGHT, "\n\nWait.\n", CALLS, EOS, stride=request.param, cached=3)
    return toy


def assert_history_is_rendered(toy, ids):
    assert len(set(ids)) == 2
    results = f"tool: ({ids[0]}) one<|end|>tool: ({ids[1]}) two<|end|>"
    assert toy.backend.prompt.endswith(
        f"user: hi<|end|>assistant: Wait.{CALLS}<|end|>{results}assistant: "
    )


def test_chat_tool_loop(busy):
    chat, request = busy.openai.chat.completions, {"model": MODEL, "tools": CHAT_TOOLS}
    whole = chat.create(messages=HELLO, **request)
    ChatCompletion.model_validate(whole.to_dict())
    for chunk in busy.events("/v1/chat/completions", {"messages": HELLO, **request})[:-1]:
        ChatCompletionChunk.model_validate(chunk)
    with chat.stream(messages=HELLO, stream_options={"include_usage": True}, **request) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "Wait.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        assert reply.choices[0].finish_reason == "tool_calls"
        assert reply.usage.completion_tokens_details.reasoning_tokens == 7

        ids = [call.id for call in message.tool_calls]
        results = [
            {"role": "tool", "tool_call_id": call_id, "content": result}
            for call_id, result in zip(ids, ["one", "two"], strict=True)
        ]
        chat.create(messages=[*HELLO, message.model_dump(), *results], **request)
        assert_history_is_rendered(busy, ids)


def test_responses_tool_loop(busy):
    responses, request = busy.openai.responses, {"model": MODEL, "tools": RESPONSES_TOOLS}
    whole = responses.create(input="hi", **request)
    Response.model_validate(whole.to_dict())
    with responses.stream(input="hi", **request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert "".join(deltas) == 'Hm.Wait.{"note": "a } b"}{}'
    for reply in (whole, streamed):
        thought, _, *calls = reply.output
        assert (thought.content[0].text, reply.output_text) == ("Hm.", "Wait.")
        assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
        assert (reply.status, reply.usage.input_tokens_details.cached_tokens) == ("completed", 3)

        ids = [call.call_id for call in calls]
        results = [
            {"type": "function_call_output", "call_id": call_id, "output": result}
            for call_id, result in zip(ids, ["one", "two"], strict=True)
        ]
        output = [item.model_dump() for item in reply.output]
        responses.create(input=[*HELLO, *output, *results], **request)
        assert_history_is_rendered(busy, ids)


def test_responses_events_are_what_the_sdk_declares(toy):
    toy.backend.say(THOUGHT, "Wait.", CALLS, EOS, stride=9)
    body = {"input": "hi", "tools": RESPONSES_TOOLS, "top_logprobs": 1}
    declared = TypeAdapter(ResponseStreamEvent)
    events = [declared.validate_python(each) for each in toy.events("/v1/responses", body)]
    steps = [each.type.removeprefix("response.") for each in events if "delta" not in each.type]
    item = ["output_item.added", "content_part.added", "{}.done", "content_part.done"]
    call = ["output_item.added", "function_call_arguments.done", "output_item.done"]
    texts = [
        step.format(kind)
        for kind in ("reasoning_text", "output_text")
        for step in (*item, "output_item.done")
    ]
    assert steps == ["created", "in_progress", *texts, *call, *call, "completed"]


def test_anthropic_tool_loop(busy):
    messages = busy.anthropic.messages
    request = {"model": MODEL, "tools": ANTHROPIC_TOOLS, "system": "Be brief."}
    whole = messages.create(messages=HELLO, max_tokens=999, **request)
    with messages.stream(messages=HELLO, max_tokens=999, **request) as stream:
        streamed = stream.get_final_message()
    counted = messages.count_tokens(messages=HELLO, **request).input_tokens
    assert counted == len(busy.backend.request.prompt)
    for reply in (whole, streamed):
        thought, text, *calls = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == ("Hm.", "Wait.", "tool_use")
        assert [call.input for call in calls] == ARGUMENTS
        assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (counted - 3, 3)

        ids = [call.id for call in calls]
        results = [
            {"type": "tool_result", "tool_use_id": call_id, "content": result}
            for call_id, result in zip(ids, ["one", [{"type": "text", "text": "two"}]], strict=True)
        ]
        turns = [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
        messages.create(messages=HELLO + turns, max_tokens=9, **request)
        assert_history_is_rendered(busy, ids)


def test_the_dialects_make_the_same_prompt(toy):
    system = {"role": "system", "content": "S"}
    toy.openai.chat.completions.create(model=MODEL, messages=[system, *HELLO], tools=CHAT_TOOLS)
    toy.openai.responses.create(model=MODEL, instructions="S", input="hi", tools=RESPONSES_TOOLS)
    toy.anthropic.messages.create(
        model=MODEL, system="S", messages=HELLO, tools=ANTHROPIC_TOOLS, max_tokens=9
    )
    assert len({tuple(each.request.prompt) for each in toy.backend.generations}) == 1


def test_a_reply_cut_within_a_call_says_so(toy):
    toy.backend.say(CALLS)
    chat = toy.openai.chat.completions.create(
        model=MODEL, messages=HELLO, tools=CHAT_TOOLS, max_tokens=36
    ).choices[0]
    assert (chat.finish_reason, chat.message.content) == ("length", None)
    assert chat.message.tool_calls[0].function.arguments == '{"note"'
    response = toy.openai.responses.create(
        model=MODEL, input="hi", tools=RESPONSES_TOOLS, max_output_tokens=36
    )
    assert response.status == response.output[0].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    message = toy.anthropic.messages.create(
        model=MODEL, messages=HELLO, tools=ANTHROPIC_TOOLS, max_tokens=36
    )
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_without_parallel_calls_the_reply_ends_after_the_first(busy):
    choice = busy.openai.chat.completions.create(
        model=MODEL, messages=HELLO, tools=CHAT_TOOLS, parallel_tool_calls=False
    ).choices[0]
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")
    assert 0 in busy.backend.generations[-1].cancelled


def test_tool_choice_none_keeps_the_prompt_and_bans_the_marker(toy):
    for choice in ("auto", "none"):
        toy.openai.chat.completions.create(
            model=MODEL, messages=HELLO, tools=CHAT_TOOLS, tool_choice=choice
        )
    auto, none = (each.request for each in toy.backend.generations)
    assert auto.prompt == none.prompt and not auto.sampling.logit_bias
    assert none.sampling.logit_bias == ((toy.backend.token("<tool_call>"), -100),)


def test_the_prompt_decides_whether_the_reply_starts_with_reasoning(toy):
    def message(**options):
        reply = toy.http.post("/v1/chat/completions", json={"messages": HELLO, **options})
        return reply.json()["choices"][0]["message"]

    toy.backend.say("Hm.</think>Yes.")
    opened = message(chat_template_kwargs={"open_thought": True})
    assert (opened["reasoning"], opened["content"]) == ("Hm.", "Yes.")
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        assert "reasoning" not in message(**off)
        assert toy.backend.prompt.endswith("<think></think>")


def test_anthropic_continues_a_final_assistant_turn_and_names_its_stop(toy):
    toy.backend.say(" is 4. More")
    reply = toy.anthropic.messages.create(
        model=MODEL,
        messages=[*HELLO, {"role": "assistant", "content": "It"}],
        stop_sequences=["."],
        max_tokens=99,
    )
    assert toy.backend.prompt.endswith("assistant: It")
    assert reply.content[0].text == " is 4"
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ".")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [[5]], "echo": True, "logprobs": 1, "stream": None}),
        ("/v1/chat/completions", {"messages": HELLO, "tools": CHAT_TOOLS, "logprobs": True}),
        ("/v1/responses", {"input": HELLO, "tools": RESPONSES_TOOLS, "top_logprobs": 1}),
        ("/v1/messages", {"messages": HELLO, "tools": ANTHROPIC_TOOLS, "max_tokens": 999}),
        ("/v1/messages/count_tokens", {"messages": HELLO}),
        ("/tokenize", {"messages": HELLO}),
        ("/detokenize", {"tokens": [5]}),
    ],
)
def test_the_openapi_document_describes_requests_replies_and_errors(toy, path, body):
    toy.backend.say(THOUGHT, "Wait.", CALLS, EOS, stride=999)
    document = toy.http.get("/openapi.json").json()
    operation = document["paths"][path]["post"]

    def fits(value, part):
        schema = {**part["content"]["application/json"]["schema"], **document}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    reply, refusal = toy.http.post(path, json=body), toy.http.post(path, json={"model": 5})
    assert fits(body, operation["requestBody"]) and not fits({"model": 5}, operation["requestBody"])
    assert fits(reply.json(), operation["responses"]["200"])
    assert fits(refusal.json(), operation["responses"]["4XX"])
    assert not fits(refusal.json(), operation["responses"]["200"])
