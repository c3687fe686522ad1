"""Two gateways before two real groups: one index, and one set of metrics from either."""

import json
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvmesh.cluster.config.serve import ServeConfig
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gateway import StaticDirectory, eventually, running_gateway, scrape
from tests.support.groups import running_group

pytestmark = pytest.mark.slow

BOARD = Path(__file__).parents[3] / "deploy" / "grafana.json"
PROMPTS = [f"Document {n} says: " + f"word{n} and more, " * 20 for n in range(4)]


def complete(url, prompt, **fields):
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 12, "temperature": 0, **fields}
    return httpx.post(f"{url}/v1/completions", json=body, timeout=120).raise_for_status()


@pytest.fixture(scope="module")
def served():
    """The second gateway starts only after the first has filled the caches."""
    config = ServeConfig(
        model=str(tiny_checkpoint()),
        served_model_name="tiny",
        block_size=16,
        kv_cache_tokens=4096,
        gateways=2,
    )
    with running_group(config, "a") as a, running_group(config, "b") as b:
        directory = StaticDirectory([a, b])
        with running_gateway(config, directory) as old:
            cold = [complete(old, prompt) for prompt in PROMPTS]
            with running_gateway(config, directory) as new:
                warm = [complete(new, prompt) for prompt in PROMPTS]
                stop = cold[0].json()["choices"][0]["text"][6:10]
                others = [
                    complete(old, PROMPTS[0], stop=stop, max_tokens=500),
                    complete(new, PROMPTS[1] + "Why?", n=3, temperature=1),
                    complete(old, [PROMPTS[2] + "How?", "Another"]),
                ]
                assert others[0].json()["choices"][0]["finish_reason"] == "stop"
                yield SimpleNamespace(urls=(old, new), cold=cold, warm=warm, others=others)


def test_a_new_gateway_finds_what_the_groups_hold(served):
    assert {reply.headers["x-kvmesh-group"] for reply in served.cold} == {"a", "b"}
    for cold, warm in zip(served.cold, served.warm, strict=True):
        assert warm.headers["x-kvmesh-group"] == cold.headers["x-kvmesh-group"]
        usage = warm.json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"]

    def matches(url):
        return [httpx.post(f"{url}/admin/match", json={"prompt": p}).json() for p in PROMPTS]

    eventually(lambda: matches(served.urls[0]) == matches(served.urls[1]))


def test_either_gateways_counters_agree_with_all_clients_usage(served):
    usages = [reply.json()["usage"] for reply in served.cold + served.warm + served.others]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    prompted = sum(usage["prompt_tokens"] for usage in usages)
    for url in served.urls:
        eventually(lambda url=url: scrape(url).total("kvmesh_generations_total") == len(usages) + 1)
        metrics = scrape(url)
        assert len({s.labels["gateway"] for s in metrics.samples if "gateway" in s.labels}) == 2
        assert metrics.total("kvmesh_prompt_tokens_total") == prompted
        assert metrics.total("kvmesh_generation_tokens_total") == sum(
            usage["completion_tokens"] for usage in usages
        )
        assert metrics.total("kvmesh_cached_tokens_total") == cached
        assert metrics.total("kvmesh_prefix_cache_hit_tokens_total", tier="device") == cached
        assert metrics.total("kvmesh_time_to_first_token_seconds_count") == len(usages) + 1


def board_queries():
    board = json.loads(BOARD.read_text())
    return [target["expr"] for panel in board["panels"] for target in panel.get("targets", ())]


def test_every_query_of_the_board_and_the_alerts_names_real_metrics_and_labels(served):
    labels = {}
    for sample in scrape(served.urls[0]).samples:
        labels.setdefault(sample.name, set()).update(sample.labels)
    assert len(board_queries()) > 15
    (alerts,) = yaml.safe_load(BOARD.with_name("alerts.yaml").read_text())["groups"]
    for query in board_queries() + [r["expr"] for r in alerts["rules"] if "kvmesh_" in r["expr"]]:
        names = set(re.findall(r"kvmesh_\w+", query))
        assert names and names <= labels.keys(), query
        used = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        used += re.findall(r"(\w+)[=!][~=]?\"", query)
        assert set(used) - {"job"} <= set().union(*(labels[name] for name in names)), query


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool on PATH")
def test_promtool_accepts_the_metrics_and_the_boards_queries(served, tmp_path):
    rules = [
        {"record": f"query:n{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(board_queries())
    ]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "board", "rules": rules}]}))
    text = scrape(served.urls[0]).text
    for words in (["metrics"], ["rules", tmp_path / "rules.yml"]):
        run = subprocess.run(
            ["promtool", "check", *words], input=text, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout + run.stderr


def test_each_experts_tokens_are_counted_in_every_stage():
    model = str(tiny_checkpoint("qwen3_moe"))
    config = ServeConfig(
        model=model, served_model_name="tiny", kv_cache_tokens=1024, pipeline_parallel_size=2
    )
    with running_group(config) as group, running_gateway(config, StaticDirectory([group])) as url:
        tokens = complete(url, PROMPTS[0], max_tokens=1).json()["usage"]["prompt_tokens"]

        def by_layer():
            totals = Counter()
            for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text):
                for sample in family.samples if family.name == "kvmesh_expert_tokens" else ():
                    assert family.type == "counter" and int(sample.labels["expert"]) in range(8)
                    totals[sample.labels["group"], sample.labels["layer"]] += sample.value
            return totals

        # Each token has 3 experts.
        eventually(lambda: by_layer()["g", "0"] == 3 * tokens and by_layer()["g", "1"])
