"""Programs of Ray's users, each a driver on a private cluster: the handle, Ray Data and GRPO."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kvmesh.local.ports import free_port
from tests.support.checkpoints import tiny_checkpoint
from tests.support.nodes import running_nodes

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
HANDLE = """
import sys, time, httpx, kvmesh, pytest
from ray import serve

model, url = sys.argv[1], f"http://127.0.0.1:{sys.argv[3]}"
serve.start(http_options={"port": int(sys.argv[3])})
settings = {"model": model, "kv_cache_tokens": 4096, "api_key": "key", "admin_key": "admin"}
server = serve.run(kvmesh.build_app(settings), name="kvmesh")
streaming, asked = server.options(stream=True), {"max_tokens": 9, "temperature": 0}

chat = kvmesh.ChatRequest(messages=[{"role": "user", "content": "Hi"}], logprobs=True, **asked)
whole, chunks = server.chat.remote(chat).result(), list(streaming.chat_stream.remote(chat))
assert type(whole) is kvmesh.ChatCompletion and {*map(type, chunks)} == {kvmesh.ChatChunk}
text = "".join(chunk.choices[0].delta.get("content", "") for chunk in chunks)
assert text == whole.choices[0].message.content and len(whole.choices[0].logprobs.content) == 9

body = {"prompt": "Hello", "stream_options": {"include_usage": True}, **asked}
whole = server.completions.remote(body, api_key="key").result()
*chunks, last = streaming.completions_stream.remote(body)
assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
assert type(whole) is kvmesh.Completion and last.usage.completion_tokens == 9

for call, status in (
    (lambda: server.completions.remote({"prompt": []}).result(), 400),
    (lambda: list(streaming.completions_stream.remote(body | {"model": "other"})), 404),
    (lambda: server.completions.remote(body, api_key="wrong").result(), 401),
):
    with pytest.raises(kvmesh.RequestError) as refusal:
        call()
    assert refusal.value.status == status

stream = streaming.completions_stream.remote(body | {"max_tokens": 2000, "ignore_eos": True})
next(stream)
stream.cancel()
key = {"x-api-key": "key"}
while 'outcome="cancelled"} 1' not in httpx.get(f"{url}/metrics", headers=key).text:
    time.sleep(0.1)
serve.delete("kvmesh")
print("all well")
"""


@pytest.fixture(scope="module")
def run():
    def output_of(*words, **more):
        command = [sys.executable, *map(str, words), "--port", str(port)]
        env = os.environ | nodes.environment | {"RAY_ADDRESS": nodes.address} | more
        return subprocess.run(
            command, env=env, stdout=subprocess.PIPE, text=True, check=True, timeout=500
        ).stdout

    port = free_port()
    with running_nodes(head_cpus=2, env={"PYTHONPATH": ""}) as nodes:  # Ray Data needs pandas
        yield output_of


def test_the_handle_has_typed_methods_that_stream_refuse_and_cancel(run):
    blocking = {"RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "1"}  # Ray's default; the examples await
    assert "all well" in run("-c", HANDLE, tiny_checkpoint(), **blocking)


def test_the_ray_data_example_answers_and_shares_its_documents(run):
    output = run(EXAMPLES / "ray_data.py")
    reused = [*map(int, re.findall(r"\((\d+) tokens reused", output))]
    assert "1874" in output and "1921" in output
    assert len(reused) == 6 and sorted(reused)[2] > 45


@pytest.mark.timeout(600)
@pytest.mark.full
def test_the_grpo_example_learns_and_the_server_keeps_up_with_its_trainer(run):
    output = run(EXAMPLES / "grpo.py", "--steps", 3, "--tensor-parallel-size", 2)
    print(output)
    found = re.findall(r"reward (\S+), logprobs within (\S+),", output)
    rewards, gaps = zip(*((float(a), float(b)) for a, b in found), strict=True)
    assert len(gaps) == 3 and max(gaps) < 2e-3
    assert rewards[-1] > 2 * rewards[0]
