"""Whole groups on the GPU's kernels in Triton's interpreter, beside a group on plain torch."""

import logging
from contextlib import contextmanager
from itertools import count

import pytest
import torch

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.worker.kernels.graph_sizes import LARGEST_RECORDING, recorded_sizes
from kvmesh.worker.rank import assembly
from kvmesh.worker.sampling.batch import ShardedSampler
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gateway import cluster_groups, running_gateway
from tests.support.groups import request, running_group
from tests.support.models import CPU, VOCAB, random_tokens

gpu = pytest.importorskip("tests.support.gpu")
cuda = pytest.importorskip("kvmesh.worker.kernels.cuda.kernels")
pytestmark = pytest.mark.slow

SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}


def config_of(**settings):
    usual = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "max_model_len": 32, "block_size": 16}
    model = str(tiny_checkpoint(vocab_size=VOCAB, **SHAPE))
    return ServeConfig(model=model, device="cpu", kv_cache_tokens=256, **usual | settings)


def texts_of(group):
    """They end at different steps, so a step has padding where a sequence has just been."""
    first = [
        request(random_tokens(3, 1), 7, temperature=1.5, top_p=0.8, seed=1),
        request(random_tokens(2, 2), 2),
        request(random_tokens(2, 3), 5, temperature=1, seed=2),
        request(random_tokens(1, 4), 4, temperature=2, top_k=4, seed=3),
    ]
    texts = [choices[0].tokens for choices in group.generate(first)]
    # It reads the block that the shortest one left, and is sampled outside the graph.
    return [*texts, group.run([*first[1].prompt, *texts[1], 9], 2, presence_penalty=1.0).tokens]


@pytest.fixture(scope="module")
def expected():
    with running_group(config_of(kernels="torch")) as group:
        return texts_of(group)


@contextmanager
def tuned_group(monkeypatch, recorder, change=lambda kernels, nth: None, **settings):
    made = count()

    def select(device, dtype, *_):
        kernels = cuda.CudaKernels(CPU, dtype, gpu.TINY_CARD, lambda: recorder)
        change(kernels, next(made))
        return kernels

    monkeypatch.setattr(assembly, "select_kernels", select)
    with gpu.interpreted(), running_group(config_of(**settings), depth=2) as group:
        yield group


def test_recorded_steps_give_the_text_of_plain_torch(monkeypatch, expected):
    samplers, record = [], ShardedSampler.record
    monkeypatch.setattr(ShardedSampler, "record", lambda *a: samplers.append(a[0]) or record(*a))
    with tuned_group(monkeypatch, gpu.taped) as group:
        assert group.info.kernels == "Triton kernels, with CUDA graphs for decode"
        assert texts_of(group) == expected
    (sampler,) = samplers
    assert 18 <= sampler.counts.replayed <= sampler.counts.samples.total() - 2


def test_all_ranks_replace_a_kernel_that_fails_on_one(monkeypatch, caplog, expected):
    made = []

    def spoil(kernels, nth):
        made.append(kernels)
        if nth:
            wrong = {"gated_linear": lambda *args: -cuda.CudaKernels.gated_linear(*args)}
            kernels.__class__ = type("Wrong", (cuda.CudaKernels,), wrong)

    monkeypatch.setattr(logging.getLogger("kvmesh"), "propagate", True)
    with tuned_group(monkeypatch, gpu.rerun, spoil, tensor_parallel_size=2) as group:
        assert texts_of(group) == expected
        with running_gateway(config_of(tensor_parallel_size=2), [group]) as url:
            (engine,) = (each["engine"] for each in cluster_groups(url).values())
    assert engine["kernels"].endswith(
        "CUDA graphs for decode (failed the self-check: gated_linear)"
    )
    assert engine["kernel_faults"]["gated_linear"].endswith("it differs from torch's by 2")
    assert all("gated_linear" in vars(kernels) for kernels in made)
    (warning,) = (each.getMessage() for each in caplog.records if each.levelname == "WARNING")
    assert warning.startswith(
        "plain torch, which is slower, replaces the kernel gated_linear: on rank"
    )


def stale(step):
    result = step()
    return lambda: result


def refused(step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("recorder", "words"), [(stale, "differs"), (refused, "is capturing")])
def test_steps_run_eagerly_if_graphs_do_not_work(monkeypatch, expected, recorder, words):
    with tuned_group(monkeypatch, recorder) as group:
        assert group.info.kernels == "Triton kernels, no graphs (failed the self-check: graphs)"
        assert words in group.info.kernel_faults["graphs"]
        assert group.run(random_tokens(2, 2), 2).tokens == expected[1]


def test_torch_samples_if_the_fused_kernels_are_wrong(monkeypatch, expected):
    monkeypatch.setattr("kvmesh.worker.sampling.fused.pick", lambda x, *_: torch.zeros(len(x), 3))
    with tuned_group(monkeypatch, gpu.taped) as group:
        assert [*group.info.kernel_faults] == ["sampling"]
        assert group.run(random_tokens(2, 2), 2).tokens == expected[1]


@pytest.mark.parametrize("most", [1, 2, 3, 8, 100, 256, 300, 512, 5000])
def test_no_step_is_padded_by_much(most):
    sizes = recorded_sizes(most)
    for rows in range(1, min(most, LARGEST_RECORDING) + 1):
        assert min(size for size in sizes if size >= rows) - rows < max(8, rows / 4)
    assert max(sizes) <= most
