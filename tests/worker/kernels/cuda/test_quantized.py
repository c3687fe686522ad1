"""Products with quantised weights equal the reference's, in every form that a checkpoint has."""

from dataclasses import replace

import pytest
import torch

from kvmesh.worker.kernels.cuda import choices, inputs, lookup, products
from kvmesh.worker.kernels.cuda.plain import PlainKernels
from kvmesh.worker.kernels.interface import Among
from kvmesh.worker.kernels.quantized import BITS, Quantized, paired, stacked
from kvmesh.worker.kernels.reference import TorchKernels
from tests.support.gpu import DEVICE, assert_close
from tests.support.quantized import random_matrix

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
HALVES = [torch.float16, torch.bfloat16]
pytestmark = pytest.mark.filterwarnings("error")
every_type = pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
# code, group, the scales' type, and whether it has zeros, factors and columns
FORMS = {
    "int8 by channel": ("int8", 2048, torch.float32, False),
    "int8 by channel, act-order": ("int8", 2048, torch.float16, True),
    "int8 in groups": ("int8", 48, torch.bfloat16, True),
    "int4": ("int4", 128, torch.float16, False),
    "int4, act-order": ("int4", 32, torch.float32, True),
    "fp8 by channel": ("fp8", 2048, torch.float32, False),
    "fp8 in blocks": ("fp8", 128, torch.float32, False),
    "mxfp4": ("fp4", 32, E8M0, False),
    "nvfp4": ("fp4", 16, E4M3, True),
}


def matrix(form, outputs, width):
    code, *rest = FORMS[form]
    return random_matrix(code, outputs, width, *rest)


def strided(rows, width, dtype):
    """With NaN on either side."""
    x = torch.full((rows, width + 32), torch.nan, dtype=dtype, device=DEVICE)
    return x[:, 16:-16].copy_(torch.randn(rows, width))


def roundable(rows, by_run):
    """[rows, 200] that bytes hold exactly, given a scale for each token or each run."""
    x = torch.randint(-1, 2, (rows, 200)) * 2.0 ** torch.randint(-2, 3, (rows, 1))
    x[:, 128:] *= 0.6875 if by_run else 1
    return x


def assert_like_float32(kernels, call, x):
    exact = call(TorchKernels(DEVICE, torch.float32), x.float())
    assert_close(call(kernels, x), exact.to(x.dtype))


@pytest.fixture
def calls(monkeypatch):
    """The names of the helpers that ran."""
    names = []

    def note(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: names.append(name) or real(*args))

    note(inputs, "rounded")
    note(lookup, "widened_rows")
    return names


@every_type
@pytest.mark.parametrize("code", BITS)
def test_every_code_widens_exactly(kernels, code):
    """In every field of a word, and for integers less every zero that matters."""
    size = 1 << BITS[code]
    codes = ((torch.arange(size)[:, None] + torch.arange(128)) % size).byte()
    codes[(codes & 127 == 127) & (code == "fp8")] = 0  # NaN
    values = codes if size == 256 else paired(codes)
    plain = Quantized(code, 128, 128, values, torch.ones(size, 1))
    weights = [plain, replace(plain, group=64, scales=torch.tensor([4, 0.5]).repeat(size, 1))]
    if code.startswith("int"):
        weights.append(replace(plain, zeros=codes[:, :1].flip(0)))
    for weight in weights:
        found = kernels.embed(torch.arange(size, device=DEVICE).int(), kernels.pack(weight), 0)
        assert torch.equal(found.float().cpu(), weight.widened())


@every_type
@pytest.mark.parametrize("form", FORMS)
def test_linear(kernels, form):
    weight, bias = matrix(form, 37, 300), torch.randn(37)
    bias *= weight.widened().std() * 10
    x = strided(3, 300, kernels.dtype)
    assert_like_float32(kernels, lambda k, x: k.linear(x, k.pack(weight, bias)), x)
    assert kernels.linear(x[:0], kernels.pack(weight)).shape == (0, 37)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("form", ["int4", "fp8 in blocks", "mxfp4"])
def test_scales_beyond_the_range_of_float16_lose_nothing(kernels, form):
    weight = matrix(form, 16, 256)
    scales = weight.scales.float() * 2**-30
    scales = scales.to(E8M0) if form == "mxfp4" else scales
    weight = replace(weight, scales=scales, factors=torch.full([16], 2.0**30))
    x = strided(2, 256, kernels.dtype)
    assert_like_float32(kernels, lambda k, x: k.linear(x, k.pack(weight)), x)


@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
@pytest.mark.parametrize(
    ("form", "tokens", "inner", "width", "activation"),
    [
        ("int4, act-order", 17, 70, 100, "silu"),
        ("fp8 in blocks", 70, 20, 130, "silu"),
        ("mxfp4", 300, 9, 64, "swiglu_oai"),
        ("nvfp4", 1030, 24, 50, "gelu_tanh"),
    ],
)
def test_gated_linear_in_larger_tiles_and_by_cublas(
    kernels, calls, form, tokens, inner, width, activation
):
    gate, bias = matrix(form, inner, width), torch.randn(2 * inner)
    up = replace(matrix(form, inner, width), columns=gate.columns)

    def call(k, x):
        return k.gated_linear(x, k.pack_gated(gate, up, bias), activation)

    assert_like_float32(kernels, call, strided(tokens, width, kernels.dtype))
    assert calls == ["widened_rows"] * (tokens > 1024)


@pytest.mark.parametrize("dtype", [torch.float32], ids=str)
def test_more_tiles_of_tokens_than_a_band(kernels):
    weight = matrix("int4", 5, 20)
    assert_like_float32(
        kernels, lambda k, x: k.linear(x, k.pack(weight)), strided(150, 20, kernels.dtype)
    )


@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
def test_a_split_product_leaves_its_counters_ready(kernels, monkeypatch):
    splits, choose = [], products.product_splits
    monkeypatch.setattr(
        products, "product_splits", lambda *args: splits.append(choose(*args)) or splits[-1]
    )
    weight, x = matrix("int4", 130, 1650), strided(2, 1650, kernels.dtype)
    packed = kernels.pack(weight)
    first, second = (kernels.linear(x, packed) for _ in range(2))
    assert_close(first, (x.float() @ weight.widened().to(DEVICE).T).half())
    assert torch.equal(first, second) and splits == [3, 3] and not packed.arrivals.any()


@pytest.mark.parametrize(
    ("dtype", "capability"),
    [(torch.float32, 90), (torch.float16, 80), (torch.bfloat16, 90)],
    ids=str,
)
@pytest.mark.parametrize("form", ["int8 by channel", "fp8 by channel", "fp8 in blocks"])
def test_inputs_are_rounded_if_the_checkpoint_and_the_card_allow(kernels, calls, form, capability):
    if DEVICE.type == "cuda" and kernels.card.capability < 89 <= capability:
        pytest.skip("this card has no fp8")
    kernels.card = replace(kernels.card, capability=capability)
    weight = replace(matrix(form, 20, 200), narrow_inputs=True)
    x = roundable(33, "blocks" in form).to(DEVICE, kernels.dtype)
    assert_like_float32(kernels, lambda k, x: k.linear(x, k.pack(weight)), x)
    able = kernels.dtype != torch.float32 and (capability > 80 or "int8" in form)
    assert calls == ["rounded"] * able
    kernels.linear(x[:32], kernels.pack(weight))
    kernels.linear(x, kernels.pack(replace(weight, narrow_inputs=False)))
    assert len(calls) == able


@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
@pytest.mark.parametrize("form", ["int8 by channel", "nvfp4"])
def test_embed(kernels, reference, form):
    weight, ids = matrix(form, 41, 150), torch.arange(70, device=DEVICE).int()
    assert_close(*(k.embed(ids, k.pack(weight), 9) for k in (kernels, reference)))


@pytest.mark.parametrize(
    ("dtype", "form", "down_form", "tokens", "hidden"),
    [
        (torch.float32, "int4, act-order", "int8 in groups", 20, 40),
        (torch.bfloat16, "mxfp4", "mxfp4", 3, 96),
        (torch.float16, "nvfp4", None, 40, 48),
        (torch.float16, "int4", "int4", 1, 1024),  # split
    ],
    ids=str,
)
def test_experts_with_their_own_columns_and_biases(kernels, form, down_form, tokens, hidden):
    count, inner = 4, 24
    gates = [matrix(form, inner, hidden) for _ in range(count)]
    ups = [replace(matrix(form, inner, hidden), columns=each.columns) for each in gates]
    downs = [
        matrix(down_form, hidden, inner) if down_form else torch.randn(hidden, inner)
        for _ in range(count)
    ]
    stacks = *map(stacked, (gates, ups, downs)), torch.randn(count, 2 * inner) / 4
    stacks += (torch.randn(count, hidden) / 4,)
    merit = torch.rand(tokens, count, device=DEVICE)
    merit[:, 1] = 0
    shares, chosen = merit.topk(2)

    def call(k, x):
        return k.experts(x, k.pack_experts(*stacks), chosen.int(), shares, "swiglu_oai")

    def among_others(k, x):
        beyond = (3 * chosen - 1).int() % 7  # 6, 2, 5 or 1, of which the stack has 2 to 5
        return k.experts(x, k.pack_experts(*stacks), beyond, shares, "swiglu_oai", Among(2, 7))

    assert_like_float32(kernels, call, strided(tokens, hidden, kernels.dtype))
    if "act-order" in form or tokens == 1:
        assert_like_float32(kernels, among_others, strided(tokens, hidden, kernels.dtype))


@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
@pytest.mark.parametrize("form", ["int8 by channel", "fp8 in blocks"])
def test_experts_take_rounded_inputs_too(kernels, calls, form):
    if kernels.card.capability < 89 and "fp8" in form:
        pytest.skip("this card has no fp8")
    stack = replace(stacked([matrix(form, 20, 200) for _ in range(3)]), narrow_inputs=True)
    x = roundable(50, "blocks" in form).to(DEVICE, kernels.dtype)
    chosen = torch.rand(50, 3, device=DEVICE).topk(2).indices
    sorted_choices = choices.sort(chosen.int(), 3)
    actual = products.multiply(x, kernels.pack(stack), kernels.card, None, sorted_choices)
    expected = stack.widened().to(DEVICE)[chosen] @ x.float()[:, None, :, None]
    assert_close(actual, expected.view(100, 20).half())
    assert calls == ["rounded"]


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["int8 by channel", "int4", "mxfp4"])
def test_packed_weights_stay_small(kernels, form):
    weight = matrix(form, 64, 2048)
    held = sum(each.nbytes for each in kernels.pack(weight).tensors if each is not None)
    assert held <= 1.04 * weight.nbytes


@every_type
@pytest.mark.parametrize("form", FORMS)
def test_plain_torch_reads_the_packed_weights(kernels, form, monkeypatch):
    monkeypatch.setattr("kvmesh.worker.kernels.reference.products.WIDENED_AT_ONCE", 10_000)
    weight, bias = matrix(form, 72, 200), torch.randn(72)
    gates = stacked([matrix(form, 8, 200) for _ in range(5)])
    downs = stacked([matrix(form, 200, 8) for _ in range(5)])
    ids = torch.tensor([3, 0, 74, 75], dtype=torch.int32, device=DEVICE)
    chosen, shares = ids.new_tensor([[4, 1], [1, 0], [3, 4]]), torch.rand(3, 2, device=DEVICE)

    def results(packer, runner, x):
        stacks = packer.pack_experts(gates, gates, downs)
        return (
            runner.linear(x, packer.pack(weight, bias)),
            runner.embed(ids, packer.pack(weight), 3),
            runner.experts(x, stacks, chosen, shares, "silu"),
        )

    exact, x = TorchKernels(DEVICE, torch.float32), strided(3, 200, kernels.dtype)
    found = results(kernels, PlainKernels(DEVICE, kernels.dtype), x)
    for actual, expected in zip(found, results(exact, exact, x.float()), strict=True):
        assert_close(actual, expected.to(x.dtype))
