"""A test of your own against a real, private cluster.

pytest examples/test_with_a_cluster.py
"""

import openai
import pytest

import kvmesh

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def client():
    with kvmesh.local_cluster(MODEL, kv_cache_tokens=4096) as cluster:
        yield openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused")


@pytest.mark.slow
def test_a_repeated_prompt_is_not_computed_again(client):
    ask = {"model": MODEL, "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
    first, second = (client.completions.create(**ask) for _ in range(2))
    assert second.choices[0].text == first.choices[0].text
    assert second.usage.prompt_tokens_details.cached_tokens == second.usage.prompt_tokens
