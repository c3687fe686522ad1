"""What the real SDKs make of a stream whose gateway dies."""

import anthropic
import openai
import pytest


def _chat(url, text, tokens):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=8) as client:
        yield from client.chat.completions.create(
            model=client.models.list().data[0].id,
            messages=[{"role": "user", "content": text}],
            max_tokens=tokens,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )


def _responses(url, text, tokens):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=8) as client:
        yield from client.responses.create(
            model=client.models.list().data[0].id,
            input=text,
            max_output_tokens=tokens,
            stream=True,
            extra_body={"ignore_eos": True},
        )


def _messages(url, text, tokens):
    with (
        anthropic.Anthropic(base_url=url, api_key="unused", max_retries=8) as client,
        client.messages.stream(
            model=client.models.list().data[0].id,
            messages=[{"role": "user", "content": text}],
            max_tokens=tokens,
            extra_body={"ignore_eos": True},
        ) as stream,
    ):
        yield from stream


def _uncached(name, last):
    if name == "chat":
        return last.usage.prompt_tokens - last.usage.prompt_tokens_details.cached_tokens
    if name == "responses":
        usage = last.response.usage
        return usage.input_tokens - usage.input_tokens_details.cached_tokens
    return last.message.usage.input_tokens


STREAMS = {"chat": _chat, "responses": _responses, "messages": _messages}


def assert_breaks_and_is_cached(url, name, kill_gateway):
    text = f"{name} " * 200
    with pytest.raises(Exception, match=r"incomplete chunked read|reset by peer|Connection error"):
        for number, _ in enumerate(STREAMS[name](url, text, 1500)):
            if number == 6:
                kill_gateway()
    *_, last = STREAMS[name](url, text, 16)
    assert _uncached(name, last) <= 1
