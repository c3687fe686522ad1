import dataclasses

import pytest
import torch

from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.interface import Among, RouteOp
from tests.support.gpu import DEVICE, assert_close

ROUTES = [
    (8, RouteOp(2, normalize=True)),
    (60, RouteOp(4)),
    (30, RouteOp(6, scale=16.0, groups=6, kept_groups=3)),
    (24, RouteOp(3, "sigmoid", True, 2.5, torch.zeros(24), groups=4, kept_groups=2, group_top=2)),
]


def on_device(op):
    if op.bias is None:
        return op
    return dataclasses.replace(op, bias=torch.randn(len(op.bias), device=DEVICE) - 1)


@pytest.mark.parametrize(("experts", "op"), ROUTES)
def test_route(kernels, reference, experts, op):
    op = on_device(op)
    # Distinct in every type, so that no tie leaves the choice open.
    ranks = torch.rand(5, 2 * experts, device=DEVICE).argsort(1)
    logits = ((ranks - experts) / 32 + 0.25).to(kernels.dtype)[:, :experts]

    def dense(chosen, shares):
        return torch.zeros(logits.shape, device=DEVICE).scatter_add(1, chosen.long(), shares)

    assert_close(dense(*kernels.route(logits, op)), dense(*reference.route(logits, op)))


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize(("experts", "op"), ROUTES)
def test_ties_and_nans_still_choose_distinct_experts(kernels, experts, op):
    logits = torch.tensor([[0.0], [torch.nan], [torch.inf], [-torch.inf]]).repeat(1, experts)
    chosen, _ = kernels.route(logits.to(DEVICE, kernels.dtype), on_device(op))
    for row in chosen.tolist():
        assert len(set(row) & set(range(experts))) == op.top_k


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "hidden", "inner", "activation"),
    [
        (1, 12, 3, 48, 11, "silu"),
        (20, 5, 2, 136, 72, "gelu_tanh"),
        (7, 4, 2, 40, 24, "swiglu_oai"),
        (520, 3, 2, 16, 8, "silu"),  # several tiles for an expert, and several steps of the sort
    ],
)
def test_experts(kernels, reference, tokens, experts, top_k, hidden, inner, activation):
    gate, up = torch.randn(2, experts, inner, hidden) / hidden**0.5
    stacks = gate, up, torch.randn(experts, hidden, inner)
    if activation == "swiglu_oai":  # with biases that reach its limits
        stacks += 6 * torch.randn(experts, 2 * inner), 20 * torch.randn(experts, hidden)
    x = torch.randn(tokens, 2 * hidden, device=DEVICE).to(kernels.dtype)[:, hidden:]
    merit = torch.rand(tokens, experts, device=DEVICE)
    merit[:, 1] = 0  # an expert in the middle that nobody chose
    shares, chosen = merit.topk(top_k)
    routes = chosen.int(), shares, activation
    assert_close(*(k.experts(x, k.pack_experts(*stacks), *routes) for k in (kernels, reference)))


def test_runs_of_whole_experts_add_up_to_all(kernels, reference):
    gate, up, down = torch.randn(3, 5, 24, 24) / 5
    x = torch.randn(6, 24, device=DEVICE).to(kernels.dtype)
    merit = torch.rand(6, 5, device=DEVICE)
    merit[:, 4] = 0  # so that the last run has no token
    shares, chosen = merit.topk(2)

    def run(k, first, stop, among=None):
        weight = k.pack_experts(gate[first:stop], up[first:stop], down[first:stop])
        return k.experts(x, weight, chosen.int(), shares, "silu", among)

    parts = [run(kernels, *bounds, Among(bounds[0], 5)) for bounds in [(0, 2), (2, 4), (4, 5)]]
    assert not parts[2].any()
    assert_close(sum(parts), run(reference, 0, 5))


def test_choices_are_counted_without_the_padding(kernels):
    chosen = torch.rand(100, 7, device=DEVICE).topk(3).indices.int()
    columns = torch.zeros((4, 100), dtype=torch.int32, device=DEVICE)
    columns[3, 90:] = 1  # the tables' last row
    batch = Batch.of_decodes(columns, columns[0], (columns[:2],))
    counts = torch.ones(7, dtype=torch.int64, device=DEVICE)
    kernels.count_choices(chosen, counts, batch)
    assert counts.equal(1 + chosen[:90].flatten().bincount(minlength=7))
