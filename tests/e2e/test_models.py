"""Several models on real Ray: from one file, and as applications that are deployed one by one."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.checkpoint import fetch_metadata, fetch_weights
from kvmesh.local.ports import free_port
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import VOCABULARY
from tests.support.nodes import running_nodes
from tests.support.server import Client, running_server, wait_until
from tests.support.versions import ask, model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))


def models_of(server):
    return {each["name"]: each for each in server.get("/admin/cluster")["models"]}


@contextmanager
def repeating(work, pause=0.05):
    """Yields the list of its results so far. An error in it fails the test."""
    results, done = [], threading.Event()

    def run():
        while not done.wait(pause):
            results.append(work())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield results
        finally:
            done.set()
        running.result()


@pytest.mark.full
def test_one_model_scales_to_zero_and_back_while_another_streams_and_a_third_has_failed(tmp_path):
    large = ServeConfig(model=LARGE)
    fetch_weights(large, fetch_metadata(large), print)
    settings = {
        "kv_cache_tokens": 4096,
        "models": [
            {"model": SMALL, "served_model_name": "small"},
            {"model": LARGE, "min_replicas": 0, "downscale_delay": 4},
            {"model": str(tiny_checkpoint()), "served_model_name": "bad", "max_model_len": 10**7},
        ],
    }
    (tmp_path / "models.yaml").write_text(yaml.safe_dump(settings))
    with running_server("--config", tmp_path / "models.yaml") as server:
        assert "Failed    --max-model-len 10000000 is more than" in server.output()
        assert [card["id"] for card in server.get("/v1/models")["data"]] == ["small", LARGE, "bad"]
        prompt = "The capital of France is"
        with repeating(lambda: server.complete(prompt, model="small", max_tokens=24), 1) as replies:
            wait_until(lambda: not models_of(server)[LARGE]["groups"])
            assert models_of(server)[LARGE]["state"] == "scaled to zero"
            woken = server.complete(prompt, model=LARGE)
            wait_until(lambda: not models_of(server)[LARGE]["groups"])
        assert "Paris" in woken.text and len(replies) > 3
        assert {reply.group for reply in replies} == {*models_of(server)["small"]["groups"]}
        assert {reply.completion_tokens for reply in replies} == {24}
        assert all(reply.cached_tokens == 5 for reply in replies[1:])

        refusal = server.http.post("/v1/completions", json={"model": "bad", "prompt": prompt})
        assert refusal.status_code == 503 and "--max-model-len" in refusal.text
        command = [sys.executable, "-m", "kvmesh", "status", "--url", server.url]
        shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "small\n1 of 1 groups ready" in shown and "failed: --max-model-len" in shown


def test_adding_swapping_and_removing_a_model_leaves_the_other_alone(tmp_path):
    config = yaml.safe_load((ROOT / "deploy/models.yaml").read_text())
    config["http_options"] = {"host": "127.0.0.1", "port": (port := free_port())}
    endpoint, steady, changing = config["applications"]
    tiny = {"dtype": "float32", "kv_cache_tokens": 4096, "min_replicas": 1, "max_replicas": 1}
    a, b = (str(model(tmp_path, letter)) for letter in "ab")
    steady["args"] |= tiny | {"model": a}
    server = Client(f"http://127.0.0.1:{port}")

    def deploy(changing_model):
        changing["args"] |= tiny | {"model": changing_model}
        config["applications"] = [endpoint, steady, *[changing] * bool(changing_model)]
        (file := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        serve = [Path(sys.executable).with_name("serve"), "run", "--non-blocking"]
        command = [*serve, "--address", nodes.address, file]
        subprocess.run(command, env=os.environ | nodes.environment, check=True, capture_output=True)

    def on_both_gateways(holds):
        return wait_until(lambda: all(holds(models_of(server)) for _ in range(8)))

    def ready(name):
        return lambda models: name in models and models[name]["state"] == "ready"

    def gateways():
        return nodes.pids_named("Gateway")

    with running_nodes(head_cpus=2) as nodes:
        deploy(None)
        wait_until(lambda: nodes.status() == "RUNNING")
        wait_until(lambda: server.http.get("/health").status_code == 200)
        on_both_gateways(ready("small"))
        folder = peft_adapter(tiny_checkpoint(vocab_size=VOCABULARY))
        asked = {"lora_name": "tuned", "lora_path": str(folder)}
        server.http.post("/v1/load_lora_adapter", json=asked).raise_for_status()
        first, pids = ask(server.url, model="small"), gateways()
        assert len(pids) == 2 and ask(server.url, model="tuned")[2] != first[2]
        prompt = [*range(100)]
        server.complete(prompt, model="tuned")
        with repeating(lambda: server.complete(prompt, model="tuned", max_tokens=64), 0.5) as calm:
            deploy(a)
            on_both_gateways(ready("large"))
            with repeating(lambda: ask(server.url, model="large")) as answers:
                deploy(b)
                wait_until(lambda: answers and answers[-1][1] != first[1])
                on_both_gateways(lambda models: len(models["large"]["groups"]) == 1)
                last = ask(server.url, model="large")
                deploy(str(tmp_path / "missing"))
                on_both_gateways(
                    lambda models: "not a folder" in (models["large"]["failure"] or "")
                )
                count = len(answers)
                wait_until(lambda: len(answers) > count + 10)
            assert set(answers) == {("large", *first[1:]), last} and answers[-1] == last
            assert {word[0] for word in last[2].split()} == {"b"}
            deploy(None)
            on_both_gateways(lambda models: "large" not in models)
        assert len({(each.text, each.group) for each in calm}) == 1
        assert {each.cached_tokens for each in calm} == {100} and gateways() == pids
