"""What a trainer or an evaluation asks of a real group: scores, and limits on what is sampled."""

from types import SimpleNamespace

import httpx
import pytest
import torch
from transformers import AutoTokenizer, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.checkpoints import reference_logprobs, tiny_checkpoint
from tests.support.engine import B, tiny_config, tokens
from tests.support.gateway import running_gateway
from tests.support.groups import running_group

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "Name a river."}]}


@pytest.fixture(scope="module", params=[("llama", 1), ("qwen3_next", 2)], ids=str)
def served(request):
    family, ranks = request.param
    folder = tiny_checkpoint(family)
    settings = {"logprobs_mode": "processed_logprobs", "max_logprobs": 50}
    settings |= {"generation_config": "vllm", "max_num_batched_tokens": 3 * B}
    config = tiny_config(model=str(folder), tensor_parallel_size=ranks, **settings)
    with running_group(config) as group, running_gateway(config, [group]) as url:

        def post(path="/v1/completions", **body):
            reply = httpx.post(url + path, json=body, timeout=120)
            return reply.json() | {"status": reply.status_code}

        yield SimpleNamespace(post=post, folder=folder, group=group)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.7},
        {"temperature": 1.3, "top_k": 30, "top_p": 0.8, "logit_bias": {"7": 9}},
        {"temperature": 0.5, "min_p": 0.2},
        {"temperature": 0.9, "allowed_token_ids": [3, 5, 40_000]},
        {"temperature": 1, "top_k": 1},
    ],
    ids=str,
)
def test_processed_logprobs_are_those_of_the_distribution_that_was_sampled(served, sampling):
    prompt, asked = tokens(1, 9), {"logprobs": 50, "return_tokens_as_token_ids": True, "seed": 0}
    reply = served.post(prompt=prompt, max_tokens=6, return_token_ids=True, **asked, **sampling)
    (choice,) = reply["choices"]
    output, found = choice["token_ids"], choice["logprobs"]
    rows = reference_logprobs(served.folder, prompt + output)[len(prompt) - 1 : -1].clone()
    rows[:, 7] += sampling.get("logit_bias", {}).get("7", 0)
    if allowed := sampling.get("allowed_token_ids"):
        rows[:, ~torch.isin(torch.arange(rows.shape[1]), torch.tensor(allowed))] = -torch.inf
    rows /= sampling["temperature"]
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name in (name for name in warpers if name in sampling):
        rows = warpers[name](sampling[name])(None, rows)
    rows = rows.log_softmax(1).clamp(min=-9999)
    for row, token, own, top in zip(
        rows, output, found["token_logprobs"], found["top_logprobs"], strict=True
    ):
        assert own == pytest.approx(row[token].item(), abs=2e-3) and own > -9999
        expected = [row[int(name.removeprefix("token_id:"))].item() for name in top]
        assert [*top.values()] == pytest.approx(expected, abs=2e-3)
        assert len(top) >= min(50, (row > -9999).sum())


def test_three_endings_compute_their_document_once(served):
    document = tokens(2, 7 * B + 5)
    prompts = [document + tokens(seed, 6) for seed in (3, 4, 5)]
    asked = {"max_tokens": 0, "prompt_logprobs": 0, "logprob_start_len": len(document)}
    for head in (len(document) - 1, 0):
        before = served.group.load().counters.prefill_tokens
        reply = served.post(prompt=prompts, echo=True, logprobs=0, **asked)
        assert served.group.load().counters.prefill_tokens - before == head + 3 * 7
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            rows = reference_logprobs(served.folder, prompt)
            tail = [rows[at - 1, prompt[at]].item() for at in range(len(document), len(prompt))]
            listed, echoed = choice["prompt_logprobs"], choice["logprobs"]["token_logprobs"]
            assert listed[: len(document)] == echoed[: len(document)] == [None] * len(document)
            assert echoed[len(document) :] == pytest.approx(tail, abs=1e-3)
            assert [listed[n][str(prompt[n])]["logprob"] for n in range(-6, 0)] == echoed[-6:]


def test_a_chats_prompt_is_scored_as_vllm_shows_it(served):
    reply = served.post(
        "/v1/chat/completions", **CHAT, max_tokens=1, prompt_logprobs=2, return_token_ids=True
    )
    prompt, (first, *rest) = reply["prompt_token_ids"], reply["prompt_logprobs"]
    rows = reference_logprobs(served.folder, prompt)[:-1]
    assert first is None
    for row, token, listed in zip(rows, prompt[1:], rest, strict=True):
        best = row.topk(2).indices.tolist()
        assert [*map(int, listed)] == [*dict.fromkeys([token, *best])]
        assert [listed[str(each)]["rank"] for each in best] == [1, 2]
        assert listed[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-3)


def test_bad_words_are_never_completed_with_or_without_a_space(served):
    tokenizer = AutoTokenizer.from_pretrained(served.folder)
    allowed = tokenizer.encode("red red wine water cold", add_special_tokens=False)
    asked = {"max_tokens": 60, "temperature": 50, "seed": 0, "allowed_token_ids": allowed}

    def text(**more):
        return served.post("/v1/chat/completions", **CHAT, **asked, **more)["choices"][0][
            "message"
        ]["content"]

    assert "red wine" in text() and "water" in text()
    guarded = text(bad_words=["red wine", "water"])
    assert "red" in guarded and "wine" in guarded
    assert "red wine" not in guarded and "water" not in guarded


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"logprobs": 51}, "logprobs", "at most 50"),
        ({"prompt_logprobs": 51}, "prompt_logprobs", "at most 50"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "streamed"),
        ({"logprob_start_len": 1}, "logprob_start_len", "needs"),
        (
            {"logprob_start_len": 3, "prompt_logprobs": 0, "prompt": [[1] * 3, [1]]},
            "logprob_start_len",
            "prompt[1]",
        ),
        ({"allowed_token_ids": []}, "allowed_token_ids", "at least 1"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids", "outside the vocabulary"),
        ({"bad_words": [""]}, "bad_words[0]", "at least 1"),
        ({"prompt": [[1], [2], []]}, "prompt[2]", "empty"),
        ({"prompt": [[1], [10**6]]}, "prompt[1]", "outside the vocabulary"),
        ({"prompt": ["a", "b " * 5000]}, "prompt[1]", "too long"),
        ({"prompt": [[1], [1] * 1000], "max_tokens": 100}, "max_tokens", "prompt[1] has 1000"),
    ],
)
def test_a_refusal_names_the_field_and_the_prompt(served, body, param, words):
    reply = served.post(**{"prompt": [1, 2]} | body)
    assert (reply["status"], reply["error"]["param"]) == (400, param)
    assert words in reply["error"]["message"]
