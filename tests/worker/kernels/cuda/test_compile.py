"""What the interpreter hides: that the kernels compile for each card, fit it, and compile once."""

import json
import pkgutil
import subprocess
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
from triton.runtime.jit import JITFunction

from kvmesh.worker import sampling
from kvmesh.worker.kernels import cuda
from tests.worker.kernels.cuda.compile_all import CARDS

ATTENTION = {"_prefill_kernel", "_shared_kernel", "_decode_kernel"}


def compile_all(*arguments):
    command = [sys.executable, "-m", "tests.worker.kernels.cuda.compile_all", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[4], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def compiled():
    return compile_all()


@pytest.mark.slow
@pytest.mark.parametrize("capability", CARDS)
def test_every_kernel_compiles_and_fits(compiled, capability):
    if capability != 90:
        compiled = compile_all("--capability", str(capability), "--brief")
    written = {
        name
        for package in (cuda, sampling)
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        for name, value in vars(import_module(module.name)).items()
        if isinstance(value, JITFunction) and name.endswith("_kernel")
    }
    if capability < 89:  # inputs are never rounded to FP8 there
        compiled += compile_all("--capability", "80", "--brief", "--all", "--only", "int8 by")
    assert {entry["kernel"] for entry in compiled} == written
    for entry in compiled:
        assert entry["shared"] <= CARDS[capability].shared_bytes, entry
        assert entry["tensor_memory"] <= 512, entry  # Blackwell's columns
        if "attention, fp8" in entry["layer"] and entry["kernel"] in {*ATTENTION, "_rotate_kernel"}:
            assert entry["converts_e4m3"] == (capability >= 89), entry


@pytest.mark.slow
def test_batches_of_other_sizes_compile_nothing_new(compiled):
    counts = Counter((entry["layer"], entry["kernel"]) for entry in compiled)
    # Two products, each with tiles for few tokens and for many.
    assert counts.pop(("deepseek-v3 experts", "_product_kernel")) == 4
    # A quantised product has tiles for up to 16, 32 and 256 tokens, and beyond. For the largest
    # batches, the int4 matrix is widened instead.
    assert counts.pop(("weights of int4, act-order", "_coded_kernel")) == 3
    assert counts.pop(("weights of fp8 in blocks", "_coded_kernel")) == 4
    # Whole rows in two types, and a rank's share of them.
    assert counts.pop(("sampling", "_scan_kernel")) == 2
    assert counts.pop(("sampling", "_pick_kernel")) == 3
    # For chunks it only stores, and for decodes it turns the queries too.
    assert counts.pop(("deepseek-v3 expanded, int8", "_rotate_kernel")) == 2
    assert set(counts.values()) == {1}


@pytest.mark.slow
def test_quantised_weights_are_loaded_ahead_and_widened_in_registers(compiled):
    entries = [entry for entry in compiled if entry["kernel"] == "_coded_kernel"]
    assert len(entries) == 7
    for entry in entries:
        assert entry["products"] == ["wgmma"] and entry["spilled"] == 0, entry
        assert set(entry["copies"]) == {"4", "16"}, entry  # scales, and codes and inputs
        assert min(entry["buffers"]) >= 2 and entry["staged"] == 0, entry


@pytest.mark.slow
def test_attention_loads_keys_ahead_in_wide_vectors_and_spills_nothing(compiled):
    entries = [entry for entry in compiled if entry["kernel"] in ATTENTION]
    entries = [entry for entry in entries if "expanded" not in entry["layer"]]  # the latent's again
    assert len(entries) == 4 * len(ATTENTION)
    for entry in entries:
        moved = {int(size): int(size) * count for size, count in entry["copies"].items()}
        assert entry["spilled"] == 0, entry
        assert len(entry["buffers"]) >= 2 and min(entry["buffers"]) >= 2, entry
        assert moved[16] > 0.65 * sum(moved.values()), entry  # the rest is slots and scales
        assert entry["converts_e4m3"] == ("fp8" in entry["layer"]), entry


@pytest.mark.slow
def test_prompts_take_tensor_cores_in_deltanet_and_on_expanded_keys(compiled):
    names = "_solve_kernel", "_walk_kernel", "_expanded_kernel"
    entries = [entry for entry in compiled if entry["kernel"] in names]
    assert len(entries) == 3
    for entry in entries:
        assert entry["products"] and entry["spilled"] == 0, entry
