"""The official SDKs against SmolLM2, whose template knows nothing of tools."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from kvmesh.cluster.config.model import DEFAULT_MODEL as MODEL
from kvmesh.cluster.config.serve import ServeConfig
from tests.support.gateway import running_gateway
from tests.support.groups import running_group
from tests.support.scripted import clients_of

pytestmark = pytest.mark.slow

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the temperature in Paris?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
RESULT = "The temperature in Paris is 23 degrees."


class Capital(BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]
    in_europe: bool


@pytest.fixture(scope="module")
def real():
    config = ServeConfig(dtype="float32", kv_cache_tokens=2048)  # the same text on any machine
    with (
        running_group(config, "real") as group,
        running_gateway(config, [group]) as url,
        clients_of(url) as clients,
    ):
        yield clients


def test_a_streamed_answer_and_a_follow_up_that_reuses_it(real):
    chat, options = real.openai.chat.completions, {"model": MODEL, "temperature": 0}
    *chunks, last = chat.create(
        messages=CAPITAL, stream=True, stream_options={"include_usage": True}, stop=".", **options
    )
    answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert answer == "The capital of France is Paris"
    turns = [{"role": "assistant", "content": answer}, {"role": "user", "content": "And Italy's?"}]
    usage = chat.create(messages=CAPITAL + turns, max_tokens=1, **options).usage
    # All but the full stop, which the history lacks.
    assert usage.prompt_tokens_details.cached_tokens == last.usage.total_tokens - 1


def test_each_sdk_parses_into_a_pydantic_model(real):
    options = {"model": MODEL, "extra_body": {"temperature": 0}}
    chat = real.openai.chat.completions.parse(messages=CAPITAL, response_format=Capital, **options)
    assert chat.choices[0].message.parsed.city == "Paris"
    response = real.openai.responses.parse(input=CAPITAL, text_format=Capital, **options)
    assert response.output_parsed.city == "Paris"
    message = real.anthropic.messages.parse(
        messages=CAPITAL, output_format=Capital, max_tokens=99, **options
    )
    assert message.parsed_output.city == "Paris"


def test_a_tool_loop_with_the_openai_sdk(real):
    tools = [{"type": "function", "function": {"name": "get_temperature", "parameters": CITY}}]
    chat, options = real.openai.chat.completions, {"model": MODEL, "tools": tools, "temperature": 0}
    free = chat.create(messages=WEATHER, max_tokens=24, **options).choices[0].message
    assert free.content or free.tool_calls
    with chat.stream(messages=WEATHER, tool_choice="required", **options) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    history = [*WEATHER, choice.message.model_dump(), result]
    answer = chat.create(messages=history, tool_choice="none", max_tokens=24, **options)
    assert "23" in answer.choices[0].message.content


def test_a_tool_loop_with_the_anthropic_sdk(real):
    tools = [{"name": "get_temperature", "input_schema": CITY}]
    options = {"model": MODEL, "tools": tools, "max_tokens": 24, "extra_body": {"temperature": 0}}
    named = {"type": "tool", "name": "get_temperature"}
    first = real.anthropic.messages.create(messages=WEATHER, tool_choice=named, **options)
    (call,) = first.content
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Paris"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    with real.anthropic.messages.stream(
        messages=WEATHER + turns, tool_choice={"type": "none"}, **options
    ) as stream:
        assert "23" in stream.get_final_text()
        assert stream.get_final_message().usage.cache_read_input_tokens > 0
