"""A user's file is read, or refused with a reason. It never ends in a traceback."""

import io
import json
import math
import shutil

import msgspec
import pytest
import yaml

from kvmesh.batch.rows import Answer, BadRow, read_lines
from kvmesh.cluster.config.tenants import read_tenants
from kvmesh.cluster.errors import StartupError
from kvmesh.cluster.model_files.adapter_files import read_factors
from tests.support.adapters import peft_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.models import load
from tests.support.mutations import edited, outcomes, spliced
from tests.support.quantized import WRITERS, quantized_copy

TENANTS = [
    {"name": "ab", "api_keys": ["secret-1", f"sha256:{'a' * 64}"], "weight": 2.5},
    {"name": "cd", "api_keys": "secret-2", "requests_per_minute": 60, "tokens_per_minute": 9},
]
QUANTIZATION_KEYS = (
    *("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "dynamic"),
    *("extra_config", "group_size", "weight_block_size", "block_structure", "kv_cache_scheme"),
    *("modules_in_block_to_quantize", "block_name_to_quantize", "quantized_layers", "targets"),
)


def as_files(tree, count, keys=()):
    yield from (json.dumps(each).encode() for each in edited(tree, count, keys))
    yield from spliced(json.dumps(tree).encode(), count // 2)


def reading(file, read):
    def write_and_read(data):
        file.write_bytes(data)
        return read()

    return write_and_read


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("tenants.json", lambda: as_files(TENANTS, 300)),
        ("tenants.yaml", lambda: spliced(yaml.safe_dump(TENANTS).encode(), 400)),
    ],
)
def test_tenants(tmp_path, name, inputs):
    def read():
        try:
            return read_tenants(tmp_path / name)
        except StartupError as error:
            assert "secret-" not in str(error)
            raise

    outcomes(reading(tmp_path / name, read), inputs(), StartupError)


def test_an_adapters_config(tmp_path):
    folder = shutil.copytree(peft_adapter(tiny_checkpoint(vocab_size=256)), tmp_path / "adapter")
    file = folder / "adapter_config.json"
    sound = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_rslora": True, "bias": "none"}
    sound |= {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"v_proj": 2}}
    inputs = as_files(sound, 500, [*json.loads(file.read_text()), "a{99999999999}"])
    for factors in outcomes(reading(file, lambda: read_factors(folder)), inputs, StartupError):
        assert all(math.isfinite(each.scale) for each in factors.values())


@pytest.mark.parametrize("writer", WRITERS)
def test_a_quantization_config(tmp_path, writer):
    model = tiny_checkpoint(
        vocab_size=256, num_hidden_layers=1, hidden_size=384, intermediate_size=128, head_dim=64
    )
    folder, _ = quantized_copy(model, tmp_path, writer)
    file = folder / "config.json"
    config = json.loads(file.read_text())
    inputs = (
        json.dumps(config | {"quantization_config": each}).encode()
        for each in edited(config["quantization_config"], 40, QUANTIZATION_KEYS)
    )
    load(folder)
    outcomes(reading(file, lambda: bool(load(folder))), inputs, StartupError)


def test_a_batch_file():
    def read(data):
        """Every line can be sent, or answered with its error."""
        for line in read_lines(io.BytesIO(data)):
            try:
                row = line.row()
                assert row.prefix_key() and msgspec.json.encode(row.body)
            except BadRow as error:
                assert msgspec.json.encode(Answer.failed(line, error.custom_id, "bad", str(error)))
                raise

    body = {"model": "m", "messages": [{"role": "user", "content": "é"}], "max_tokens": 5}
    sound = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    assert outcomes(read, as_files(sound, 2000, ["prompt", "tools"]), BadRow)
