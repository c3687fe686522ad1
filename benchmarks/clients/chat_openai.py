"""LangChain's ChatOpenAI against the default model, over chat completions and over Responses.

Started by run.py, with the server's URL.
"""

import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

QUESTION = "What is the capital of France?"


class Capital(BaseModel):
    """A country's capital."""

    city: Literal["Berlin", "Paris", "Rome"]


@tool
def get_temperature(city: Literal["Paris", "Rome"]) -> str:
    """The temperature in a city."""
    return f"The temperature in {city} is 23 degrees."


def check(model: ChatOpenAI) -> None:
    whole = model.invoke(QUESTION)
    assert "Paris" in whole.text, whole
    first, *rest = model.stream(QUESTION)
    streamed = sum(rest, first)
    assert streamed.text == whole.text, streamed
    usage = streamed.usage_metadata
    assert usage["input_token_details"]["cache_read"] == usage["input_tokens"], usage
    assert [reply.text for reply in model.batch([QUESTION] * 2)] == [whole.text] * 2

    for method in ("json_schema", "function_calling"):
        parsed = model.with_structured_output(Capital, method=method).invoke(QUESTION)
        assert isinstance(parsed, Capital), parsed

    history = [HumanMessage("What is the temperature in Paris?")]
    asked = model.bind_tools([get_temperature], tool_choice="any").invoke(history)
    (call,) = asked.tool_calls
    answer = model.invoke([*history, asked, get_temperature.invoke(call)])
    assert "23" in answer.text, answer
    print(f"{whole.text!r}; {parsed!r}; {call['name']}({call['args']}), then {answer.text!r}")


if __name__ == "__main__":
    for responses in (False, True):
        check(
            ChatOpenAI(
                model="model",
                base_url=f"{sys.argv[1]}/v1",
                api_key="unused",
                temperature=0,
                max_tokens=32,
                max_retries=0,
                stream_usage=True,
                use_responses_api=responses,
            )
        )
