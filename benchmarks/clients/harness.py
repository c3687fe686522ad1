"""lm-evaluation-harness on four small made-up tasks, through the server and through transformers.

Started by run.py, with the server's URL and the model's folder. Both sides run in fp32.
"""

import math
import sys
from typing import Any

import datasets
import lm_eval
from lm_eval.tasks import TaskManager

CAPITALS = {
    "Australia": "Canberra",
    "Bhutan": "Thimphu",
    "Canada": "Ottawa",
    "Côte d'Ivoire": "Yamoussoukro",
    "Egypt": "Cairo",
    "France": "Paris",
    "Iceland": "Reykjavík",
    "Kenya": "Nairobi",
}
TOLERANCE = 1e-3  # of a whole continuation's log-likelihood


def task(
    name: str, rows: list[dict[str, Any]], metrics: list[str], **fields: Any
) -> dict[str, Any]:
    return {
        "task": name,
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "metric_list": [{"metric": metric} for metric in metrics],
        **fields,
    }


def tasks() -> list[dict[str, Any]]:
    sums = [
        {"ask": f"{a} + {b} =", "options": [str(a + b + off) for off in (-1, 0, 1)], "gold": 1}
        for a in (2, 5, 17, 38)
        for b in (2, 3, 9, 46)
    ]
    cities = [{"country": country, "city": city} for country, city in CAPITALS.items()]
    prose = " ".join(f"{city} is the capital of {country}." for country, city in CAPITALS.items())
    return [
        task(
            "sums",
            sums,
            ["acc", "acc_norm"],
            output_type="multiple_choice",
            doc_to_text="ask",
            doc_to_choice="options",
            doc_to_target="gold",
        ),
        task(
            "last_word",
            cities,
            ["perplexity", "acc"],
            output_type="loglikelihood",
            doc_to_text="{{country}} has its capital in",
            doc_to_target=" {{city}}",
        ),
        task(
            "prose",
            [{"text": prose}, {"text": prose[::-1][:80]}],
            ["word_perplexity", "bits_per_byte"],
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
        ),
        task(
            "capitals",
            cities,
            ["exact_match"],
            output_type="generate_until",
            doc_to_text="Peru: Lima\nSpain: Madrid\n{{country}}:",
            doc_to_target=" {{city}}",
            generation_kwargs={"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
        ),
    ]


def evaluate(backend: str, **arguments: Any) -> dict[str, Any]:
    return lm_eval.simple_evaluate(
        model=backend,
        model_args=arguments,
        tasks=tasks(),
        task_manager=TaskManager(include_defaults=False),
        batch_size=8,
        device="cpu",
        bootstrap_iters=0,
    )


def leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in leaves(each)]
    return [value]


def main(url: str, folder: str) -> bool:
    ours = evaluate(
        "local-completions", model="model", base_url=f"{url}/v1/completions", tokenizer=folder
    )
    theirs = evaluate("hf", pretrained=folder, dtype="float32")
    agreed, gaps = True, []
    for name, results in theirs["results"].items():
        for metric, expected in results.items():
            if metric.endswith(",none") and "stderr" not in metric:
                got = ours["results"][name][metric]
                agreed &= math.isclose(got, expected, rel_tol=1e-4)
                print(f"{name:10} {metric[:-5]:16} kvmesh {got:<14.7g} transformers {expected:.7g}")
        answers = (leaves([s["resps"] for s in run["samples"][name]]) for run in (ours, theirs))
        for got, expected in zip(*answers, strict=True):
            if isinstance(expected, float):
                gaps.append(abs(got - expected))
            elif got != expected:
                agreed = False
                print(f"{name}: kvmesh gave {got!r}, transformers {expected!r}")
    print(f"{len(gaps)} log-likelihoods; the largest difference is {max(gaps):.1e}")
    return agreed and max(gaps) < TOLERANCE


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
