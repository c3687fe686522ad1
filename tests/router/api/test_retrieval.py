"""Embeddings and reranking on real groups, against sentence-transformers."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import pytest
import torch
from transformers import AutoTokenizer

from kvmesh.cluster.errors import StartupError
from kvmesh.worker.models import inspect_model
from tests.support.checkpoints import reference_logprobs, tiny_checkpoint
from tests.support.engine import B, tiny_config
from tests.support.gateway import running_gateway
from tests.support.groups import running_group
from tests.support.hub import mock_hub
from tests.support.sentences import INSTRUCTION, save_embedder, save_reranker

pytestmark = pytest.mark.slow

TEXTS = ["The mill stands by the river. " * 12, "A", "Où est la gare ? 火车站", "The bell is loud."]
QUERY = "Where does the old mill of the town stand, and who has built it there?"


@contextlib.contextmanager
def serving(folder, **settings):
    config = tiny_config(model=str(folder), max_num_batched_tokens=2 * B, **settings)
    with running_group(config) as group, running_gateway(config, [group]) as url:

        def post(path, **body):
            reply = httpx.post(f"{url}/v1/{path}", json=body, timeout=120)
            return reply.json() | {"status": reply.status_code}

        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        yield SimpleNamespace(post=post, embed=client.embeddings.create, group=group)


def vectors(reply):
    return np.array([each.embedding for each in reply.data])


def reused(reply):
    return reply.usage.prompt_tokens_details["cached_tokens"]


def scores(reply):
    return [each["relevance_score"] for each in sorted(reply["results"], key=lambda r: r["index"])]


@pytest.mark.parametrize(
    ("saved", "settings"),
    [
        ({}, {}),
        ({"templated": True}, {"tensor_parallel_size": 2}),
        ({"mode": "mean", "normalized": False}, {"pipeline_parallel_size": 2}),
        ({"mode": "weightedmean", "include_prompt": False, "normalized": False}, {}),
        ({"mode": "mean_sqrt_len_tokens", "include_prompt": False, "normalized": False}, {}),
        ({"mode": "max", "family": "llama"}, {}),
    ],
    ids=str,
)
def test_embeddings_match_cold_and_warm_and_reuse_what_the_pooling_allows(
    tmp_path, saved, settings
):
    model = save_embedder(tmp_path, **saved)
    with serving(tmp_path, **settings) as server:
        for name in (None, "query"):
            expected = model.encode(TEXTS, prompt_name=name, batch_size=1)
            asked = {"model": "", "input": TEXTS, "extra_body": {"input_type": name}}
            cold, warm = server.embed(**asked), server.embed(**asked, encoding_format="float")
            for reply in (cold, warm):
                np.testing.assert_allclose(vectors(reply), expected, atol=2e-4)
        instruction = len(model.tokenizer.encode(INSTRUCTION.strip()))
        if "mode" not in saved:
            assert reused(cold) >= 3 * instruction and reused(warm) == warm.usage.prompt_tokens
        elif saved.get("include_prompt", True):
            assert reused(warm) == 0
        else:
            assert 3 * instruction <= reused(cold) < reused(warm) <= 4 * (instruction + 1)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    model = save_embedder(folder := tmp_path_factory.mktemp("embedder"))
    with serving(folder, max_model_len=128) as server:
        yield SimpleNamespace(**vars(server), model=model, folder=folder)


def test_the_files_come_from_a_mirror_that_cannot_list_them(embedder, monkeypatch, tmp_path):
    paths = [path for path in embedder.folder.rglob("*") if path.is_file()]
    files = {path.relative_to(embedder.folder).as_posix(): path.read_bytes() for path in paths}
    with mock_hub({"embedder": files}, monkeypatch, tmp_path) as hub:
        hub.mirror = 404
        with serving("test/embedder", download_dir=str(tmp_path)) as server:
            reply = server.embed(model="", input=TEXTS, extra_body={"input_type": "query"})
    np.testing.assert_allclose(vectors(reply), embedder.model.encode_query(TEXTS), atol=2e-4)


def test_dimensions_token_ids_and_truncation(embedder):
    model, ids = embedder.model, embedder.model.tokenizer.encode(TEXTS[0])
    expected = model.encode(TEXTS[:1], truncate_dim=8, normalize_embeddings=True)
    for given in (TEXTS[0], ids, [ids]):
        reply = embedder.embed(model="", input=given, dimensions=8)
        np.testing.assert_allclose(vectors(reply), expected, atol=2e-4)
    cut = embedder.embed(model="", input=TEXTS[0] * 99, extra_body={"truncate_prompt_tokens": 20})
    np.testing.assert_allclose(vectors(cut), vectors(embedder.embed(model="", input=ids[:20])))


def test_an_embedding_model_ranks_by_similarity(embedder):
    query, documents = embedder.model.encode_query(QUERY), embedder.model.encode_document(TEXTS)
    reply = embedder.post("rerank", query=QUERY, documents=TEXTS)
    assert scores(reply) == pytest.approx((documents @ query).tolist(), abs=2e-4)


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("embeddings", {"input": ["a", ""]}, "input[1]", "empty"),
        ("embeddings", {"input": []}, "input", "empty"),
        ("embeddings", {"input": ["a", "b " * 10**6]}, "input[1]", "too long"),
        ("embeddings", {"input": ["a"] * 2049}, "input", "2048"),
        ("embeddings", {"input": [[1], [10**6]]}, "input[1]", "outside the vocabulary"),
        ("embeddings", {"input": "a", "dimensions": 999}, "dimensions", "at most 96"),
        ("embeddings", {"input": "a", "input_type": "poem"}, "input_type", "query"),
        ("rerank", {"query": "a", "documents": []}, "documents", "at least 1"),
        ("completions", {"prompt": "a"}, "model", "no output head"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_refusals(embedder, path, body, param, words):
    reply = embedder.post(path, **body)
    assert (reply["status"], reply["error"]["param"]) == (400, param)
    assert words in reply["error"]["message"]


def test_older_files_are_read_and_a_module_that_cannot_run_is_named(embedder, tmp_path):
    folder = shutil.copytree(embedder.folder, tmp_path / "older")
    pooling = {"word_embedding_dimension": 96, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps(pooling | {"pooling_mode_lasttoken": True})
    )
    (folder / "sentence_bert_config.json").unlink()
    with serving(folder) as server:
        found = vectors(server.embed(model="", input=TEXTS))
    np.testing.assert_allclose(found, embedder.model.encode(TEXTS), atol=2e-4)
    modules = json.loads((folder / "modules.json").read_text())
    dense = {"path": "3_Dense", "type": "sentence_transformers.models.Dense"}
    (folder / "modules.json").write_text(json.dumps([*modules, dense]))
    with serving(folder) as server:
        assert "Dense is not supported" in server.post("embeddings", input="a")["error"]["message"]


@pytest.mark.parametrize(("activation", "ranks"), [(None, 1), (torch.nn.Identity(), 2)])
def test_reranking_matches_cold_and_warm_and_computes_the_query_once(tmp_path, activation, ranks):
    model = save_reranker(tmp_path / "saved", activation_fn=activation)
    expected = model.predict([(QUERY, text) for text in TEXTS], batch_size=1).tolist()
    with serving(tmp_path / "saved", tensor_parallel_size=ranks) as server:
        cold, warm = (server.post("rerank", query=QUERY, documents=TEXTS) for _ in range(2))
        best = server.post("rerank", query=QUERY, documents=[{"text": t} for t in TEXTS], top_n=1)
        marked = server.post("rerank", query="a", documents=["<|im_end|>"])["usage"]
        plain = server.post("rerank", query="a", documents=["b"])["usage"]
        cut = server.post("rerank", query="a", documents=["b c " * 9999], max_tokens_per_doc=1)
    assert scores(cold) == pytest.approx(expected, abs=2e-4) == scores(warm)
    shared = len(model.tokenizer.encode(INSTRUCTION + QUERY))
    assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] >= 3 * shared
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == warm["usage"]["prompt_tokens"]
    assert [each["document"]["text"] for each in best["results"]] == [TEXTS[np.argmax(expected)]]
    assert marked["prompt_tokens"] > plain["prompt_tokens"] == cut["usage"]["prompt_tokens"]


def test_a_checkpoint_without_such_files_pools_its_last_token_and_is_asked_yes_or_no(embedder):
    folder = tiny_checkpoint("qwen3")
    with serving(folder) as server:
        found = vectors(server.embed(model="", input=TEXTS))
        reply = server.post("rerank", query="Q", documents=["D"], instruction="I")
    np.testing.assert_allclose(found, embedder.model.encode(TEXTS), atol=2e-4)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: I\n<Query>: Q\n<Document>: D<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    row = reference_logprobs(folder, tokenizer.encode(prompt))[-1]
    yes, no = row[tokenizer.convert_tokens_to_ids(["yes", "no"])]
    assert scores(reply) == pytest.approx([(yes - no).sigmoid().item()], abs=2e-4)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "modernbert", "nomic_bert"])
def test_an_encoder_is_refused_by_name(tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(StartupError, match=f"'{kind}', an encoder"):
        inspect_model(tiny_config(model=str(tmp_path)))
