"""Speculative decoding: that it leaves the text alone, and what it gains and costs."""

import time
import uuid
from pathlib import Path
from typing import Any

from benchmarks.gpu.loads import Prompts, random_prompts
from benchmarks.gpu.plan import Findings, Plan, require
from kvmesh.cluster.protocol.request import GenerateRequest, SamplingParams
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import draft_for, with_draft_head
from tests.support.groups import running_group
from tests.support.models import VOCAB, random_tokens

_FAMILY = "qwen3_5_text"  # it has attention, a recurrent state and a head
# So hot that the seed alone chooses the tokens: they repeat nothing, and no rounding changes them.
_NOISE_ONLY = 1e4


def _generate(
    group: Any, prompts: Prompts, predictions: Prompts | None, tokens: int, temperature: float
) -> Prompts:
    requests = [
        GenerateRequest(
            uuid.uuid4().hex,
            prompt,
            SamplingParams(max_tokens=tokens, temperature=temperature, seed=n),
            prediction=predictions[n] if predictions else [],
        )
        for n, prompt in enumerate(prompts)
    ]
    texts = [choices[0].tokens for choices in group.generate(requests)]
    require({*map(len, texts)} == {tokens}, f"not every reply has {tokens} tokens")
    return texts


def same_text(plan: Plan) -> Findings:
    prompts = [random_tokens(5 + 30 * n, seed=n) for n in range(3)]

    def replies(model: Path, asked: dict[str, Any], known: list[Prompts]) -> tuple[Any, Any]:
        settings = {"load_format": "auto", "dtype": "float32", "kv_cache_tokens": 8192}
        config = plan.config(model=str(model), max_num_seqs=4, speculative_config=asked, **settings)
        with running_group(config, processes=True) as group:
            texts = [
                _generate(group, prompts, known[heat] if known else None, 48, heat)
                for heat in (0, 1)
            ]
            return texts, group.load().counters

    headed = with_draft_head(_FAMILY, vocab_size=VOCAB)
    plain, draft = (make(_FAMILY, vocab_size=VOCAB) for make in (tiny_checkpoint, draft_for))
    off = {"num_speculative_tokens": 0}
    expected = {model: replies(model, off, [])[0] for model in (headed, plain)}
    flawed = [[[*text[:20], 0, *text[21:]] for text in texts] for texts in expected[plain]]
    for model, asked, known in (
        (plain, {"method": "ngram"}, flawed),
        (plain, {"method": "draft_model", "model": str(draft)}, []),
        (headed, {"method": "mtp"}, []),
    ):
        texts, counters = replies(model, asked, known)
        kept, drafted = counters.accepted_draft_tokens, counters.draft_tokens
        words = f"{kept} of {drafted} draft tokens were kept"
        require(texts == expected[model], f"{asked['method']} changed the text; {words}")
        require(0 < kept < drafted, f"{asked['method']}: {words}")
        yield f"speculation by {asked['method']}", f"the same text in float32; {words}"


def speed(plan: Plan) -> Findings:
    """Random weights have nothing to copy, so the right drafts come from a prediction."""
    tokens = plan.users * (plan.context + plan.output + 128)
    sizes = {"kv_cache_tokens": tokens, "max_model_len": plan.context + plan.output}
    for method, asked in (("off", {"num_speculative_tokens": 0}), ("ngram", {"method": "ngram"})):
        with running_group(plan.config(speculative_config=asked, **sizes), processes=True) as group:
            for users in plan.speculating_users:
                prompts = random_prompts(plan, users, plan.context - plan.output // 2, seed=0)
                texts = _generate(group, prompts, None, 1 + plan.output, _NOISE_ONLY)
                yield f"speculation {method} {users}", _rates(plan, group, prompts, None)
                if method != "off" and users < plan.users:
                    before = group.load().counters.accepted_draft_tokens
                    rates = _rates(plan, group, prompts, texts)
                    kept = group.load().counters.accepted_draft_tokens - before
                    require(kept > 0 or users > 1, "no token of a right prediction was kept")
                    yield f"speculation predicted {users}", rates


def _rates(plan: Plan, group: Any, prompts: Prompts, predictions: Prompts | None) -> list[float]:
    """As `decode_rates`, on prompts that are cached."""

    def seconds(tokens: int) -> float:
        started = time.perf_counter()
        _generate(group, prompts, predictions, tokens, _NOISE_ONLY)
        return time.perf_counter() - started

    spans = [seconds(1 + plan.output) - seconds(1) for _ in range(plan.repeats)]
    return [len(prompts) * plan.output / span for span in spans]
