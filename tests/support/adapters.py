"""Adapters that the real PEFT saves for a checkpoint, and its logprobs with them."""

import functools
import hashlib
import json
import os
import shutil
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import torch
from filelock import FileLock
from msgspec.structs import replace

from kvmesh.cluster.model_files.adapter_store import AdapterStore
from tests.support.checkpoints import auto_class

HOME = Path(tempfile.gettempdir()) / f"kvmesh-test-checkpoints-{os.getuid()}"


def _base(folder):
    model_type = json.loads((Path(folder) / "config.json").read_text())["model_type"]
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return auto_class(model_type).from_pretrained(folder, **options)


def linear_layers(model):
    from transformers.pytorch_utils import Conv1D

    return [n for n, each in model.named_modules() if type(each) in (torch.nn.Linear, Conv1D)]


def peft_adapter(base, seed=0, strength=0.3, **options):
    """Its folder. By default it adapts every linear layer, the head too, and strongly."""
    recipe = json.dumps([3, version("peft"), str(base), seed, strength, options], sort_keys=True)
    folder = HOME / f"adapter-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    HOME.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=HOME) as scratch, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _save(base, Path(scratch) / "adapter", seed, strength, options)
                (Path(scratch) / "adapter").rename(folder)
    return folder


def _save(base, folder, seed, strength, options):
    import peft

    model, generator = _base(base), torch.Generator().manual_seed(seed)
    usual = {"r": 4, "lora_alpha": 8, "target_modules": linear_layers(model)}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | options))
    for name, tensor in model.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            noise = torch.randn(tensor.shape, generator=generator) * tensor.shape[-1] ** -0.5
            tensor.data.copy_(noise * (strength if ".lora_B." in name else 1))
    model.save_pretrained(folder)


@functools.lru_cache(maxsize=4)
def _adapted(base, folder):
    import peft

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return peft.PeftModel.from_pretrained(_base(base), folder).eval()


def peft_logprobs(base, folder, tokens):
    """As `reference_logprobs`."""
    model = _adapted(str(base), str(folder))
    with torch.inference_mode():
        logits = model(input_ids=torch.tensor([list(tokens)]), use_cache=False).logits
    return logits[0].float().log_softmax(-1)


def edited_adapter(folder, parent, **fields):
    copy = shutil.copytree(folder, Path(tempfile.mkdtemp(dir=parent)) / "adapter")
    config = json.loads((copy / "adapter_config.json").read_text())
    (copy / "adapter_config.json").write_text(json.dumps(config | fields))
    return copy


def version_of(folder):
    """The `Adapter` that a gateway would make of a folder."""
    with tempfile.TemporaryDirectory() as scratch:
        return AdapterStore(Path(scratch)).add(str(folder), 512)


def under(adapter, request):
    key = request.cache_key.under(adapter and adapter.digest)
    return replace(request, adapter=adapter, cache_key=key)
