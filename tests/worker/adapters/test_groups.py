"""Real groups serve PEFT's adapters: mixed, warm and cold, on every layout, in every tier."""

import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvmesh.cluster.cache.key import NO_KEY, CacheKey
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.protocol.messages import Clear, Cleared, Submit
from kvmesh.worker.models.adapter_weights import AdapterWeights
from tests.support.adapters import edited_adapter, peft_adapter, peft_logprobs, under, version_of
from tests.support.checkpoints import reference_logprobs, tiny_checkpoint
from tests.support.engine import VOCABULARY, tiny_config, tokens
from tests.support.gateway import eventually
from tests.support.groups import request, running_group

pytestmark = pytest.mark.slow

PROMPT = tokens(1, 70)


@pytest.fixture(scope="module")
def base():
    return tiny_checkpoint(vocab_size=VOCABULARY)


def ask(folder, prompt=PROMPT, count=12, **options):
    return under(folder and version_of(folder), request(prompt, count, logprobs=0, **options))


def assert_as_peft(base, folder, prompt, result):
    assert result.error is None and result.tokens
    text = [*prompt, *result.tokens]
    rows = peft_logprobs(base, folder, text) if folder else reference_logprobs(base, text)
    scores = [*(result.prompt_scores or ()), *result.scores]
    expected = rows[range(len(text) - 1), text[1:]][-len(scores) :]
    assert (torch.tensor([score.logprob for score in scores]) - expected).abs().max() < 2e-3
    assert result.tokens == rows[len(prompt) - 1 : -1].argmax(1).tolist()


LAYOUTS = {
    "one rank": {},
    "two ranks": {"tensor_parallel_size": 2},
    "two stages of two": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    "plain torch": {"kernels": "torch"},
    "a draft model": {"speculative_config": {"method": "draft_model"}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mixed_batch_is_as_peft_cold_and_warm_and_no_hit_crosses_adapters(base, layout):
    settings = LAYOUTS[layout]
    if "speculative_config" in settings:
        settings = {"speculative_config": {"method": "draft_model", "model": str(base)}}
    folders = [peft_adapter(base), None, peft_adapter(base, seed=1, r=16, lora_alpha=32)]
    config = tiny_config(enable_lora=True, max_loras=2, max_num_batched_tokens=48, **settings)
    with running_group(config, depth=None if settings else 2) as group:
        for folder in filter(None, folders):  # so that all then start together
            group.generate([ask(folder, tokens(9, 2), 1)])
        longer = [*PROMPT[:50], *tokens(2, 9)]
        for prompt, cached, options in (
            (PROMPT, 0, {}),
            (PROMPT, len(PROMPT), {}),
            (longer, 50, {}),
            (tokens(3, 60), 0, {"prompt_logprobs": 0}),
        ):
            results = group.generate([ask(folder, prompt, **options) for folder in folders])
            for folder, (result,) in zip(folders, results, strict=True):
                assert_as_peft(base, folder, prompt, result)
                assert result.cached_tokens == cached
        assert group.load().adapters.loads == 2


def test_many_adapters_take_turns_in_few_slots(base):
    folders = [peft_adapter(base, seed=seed) for seed in range(5)]
    asked = [folders[n * 3 % 5] for n in range(15)]
    with running_group(tiny_config(enable_lora=True, max_loras=2, max_num_seqs=4)) as group:
        results = group.generate([ask(each, tokens(n, 20), n=2) for n, each in enumerate(asked)])
        eventually(lambda: group.load().adapters.idle_slots == 2)
    for number in sorted(range(15), key=lambda n: asked[n]):
        for choice in results[number]:
            assert_as_peft(base, asked[number], tokens(number, 20), choice)


def test_steps_go_on_while_an_adapter_loads(base, monkeypatch):
    go_on, load = threading.Event(), AdapterWeights.load
    monkeypatch.setattr(AdapterWeights, "load", lambda *args: go_on.wait(60) and load(*args))
    with running_group(tiny_config(enable_lora=True)) as group, group.client() as client:
        client.send(Submit(slow := ask(peft_adapter(base))))
        assert_as_peft(base, None, PROMPT, client.generate([ask(None)])[0][0])
        result = client.results[slow.request_id][0]
        assert not result.tokens
        go_on.set()
        client.until(lambda: result.finish)
    assert_as_peft(base, peft_adapter(base), PROMPT, result)


def test_blocks_are_pulled_and_stored_by_adapter_and_a_clear_takes_them_all(base, tmp_path):
    first, second = peft_adapter(base), peft_adapter(base, seed=1)
    config = tiny_config(enable_lora=True)
    with running_group(config, "a") as a, running_group(config, "b") as b:
        a.generate([ask(first)])
        pulls = [Submit(ask(each), pull_from="a") for each in (first, second, None)]
        results = [choices[0] for choices in b.generate(pulls)]
        assert [result.cached_tokens for result in results] == [len(PROMPT), 0, 0]
        assert_as_peft(base, first, PROMPT, results[0])

    def hits(group):
        asked = [ask(each, cache_salt=salt) for salt in ("s", None) for each in (first, second)]
        return [choices[0].cached_tokens > 0 for choices in group.generate(asked)]

    config = tiny_config(enable_lora=True, disk_cache=str(tmp_path))
    with running_group(config) as group:
        assert hits(group) == [False] * 4
        group.drain()
    for key, left in ((CacheKey(salt="s"), [False, True]), (NO_KEY, [True, False])):
        with running_group(config) as group, group.client() as client:
            client.send(Clear(0, key))
            while not isinstance(client.receive(), Cleared):
                pass
            assert hits(group) == [left[0], left[0], left[1], left[1]]
            group.drain()


def changed_tensors(folder, parent, change):
    copy = edited_adapter(folder, parent)
    file = copy / "adapter_model.safetensors"
    save_file(change(load_file(file)), file)
    return copy


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


def test_an_adapter_that_does_not_fit_fails_only_its_own_requests(base, tmp_path):
    good = peft_adapter(base)
    wider = peft_adapter(tiny_checkpoint(vocab_size=VOCABULARY + 8))
    gone = version_of(copy := shutil.copytree(peft_adapter(base, seed=1), tmp_path / "gone"))
    shutil.rmtree(copy)

    def changed(change):
        return version_of(changed_tensors(good, tmp_path, change))

    cases = {
        "added tokens are not supported": version_of(wider),
        "layers.7.mlp.down_proj, which is not a linear": changed(renamed(".1.mlp", ".7.mlp")),
        "mlp.experts.0.up_proj, which is a routed": changed(
            renamed("0.mlp.up", "0.mlp.experts.0.up")
        ),
        "not finite": changed(lambda tensors: {n: each / 0 for n, each in tensors.items()}),
        "no layer that text passes through": changed(renamed("base_model.model.", "visual.")),
        "its rank is 20, above --max-lora-rank 16": version_of(peft_adapter(base, r=20)),
        "gone is not a folder; load it again": gone,
    }
    config = tiny_config(enable_lora=True, max_loras=1, pipeline_parallel_size=2)
    with running_group(config) as group:
        asked = [under(adapter, request(PROMPT, n=2)) for adapter in cases.values()]
        *failed, (result,) = group.generate([*asked, ask(good)])
    for cause, choices in zip(cases, failed, strict=True):
        assert all(cause in choice.error for choice in choices), choices[0].error
    assert_as_peft(base, good, PROMPT, result)


def test_a_listed_adapter_of_another_model_stops_the_start():
    other = peft_adapter(tiny_checkpoint(vocab_size=VOCABULARY, intermediate_size=40))
    with (
        pytest.raises(StartupError, match=r"adapter 'sql' .* for a model whose .*down_proj is"),
        running_group(tiny_config(lora_modules=[f"sql={other}"])),
    ):
        pass
