"""Has a release's own `kvmesh serve` write a disk cache, index snapshots and its replies.

python -m tests.release.stored /that/release/bin/kvmesh tests/release/COMMIT
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx

from kvmesh.cluster.config.model import DEFAULT_MODEL
from kvmesh.local.ports import free_port
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import tokens
from tests.support.server import Client, wait_until

# By name: the ranks that write, the type, and the prompt.
CASES = {
    "llama": (2, "float32", tokens(1, 19)),
    "gemma3_text": (1, "float32", tokens(2, 19)),
    "deepseek_v3": (2, "float32", tokens(3, 19)),
    "qwen3_next": (1, "float32", tokens(4, 19)),
    "hub": (1, "bfloat16", tokens(5, 2)),
}
SALT = "a salt"


def model_of(name):
    return DEFAULT_MODEL if name == "hub" else str(tiny_checkpoint(name, vocab_size=256))


def write(command, folder, name):
    (ranks, dtype, prompt), port = CASES[name], free_port()
    flags = f"--tensor-parallel-size {ranks} --dtype {dtype} --block-size 16 --kv-cache-tokens 1024"
    flags += f" --port {port} --disk-cache {folder / 'cache'}"
    client = Client(f"http://127.0.0.1:{port}")

    def ready():
        try:
            return client.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    with subprocess.Popen([command, "serve", model_of(name), *flags.split()]) as server:
        try:
            wait_until(ready)
            asked = {"max_tokens": 1, "temperature": 0, "logprobs": 0, "cache_salt": SALT}
            (choice,) = client.post("/v1/completions", prompt=prompt, **asked)["choices"]
            for kind in ("json", "msgpack"):
                index = client.http.get("/admin/index", headers={"accept": f"application/{kind}"})
                (folder / f"{name}.{kind}").write_bytes(index.content)
        finally:
            server.terminate()
    return choice["logprobs"]["token_logprobs"][0]


if __name__ == "__main__":
    shutil.rmtree(folder := Path(sys.argv[2]).absolute(), ignore_errors=True)
    folder.mkdir()
    logprobs = {name: write(sys.argv[1], folder, name) for name in CASES}
    (folder / "logprobs.json").write_text(json.dumps(logprobs, indent=2) + "\n")
