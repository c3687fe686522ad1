"""Tiny checkpoints whose drafts are often right and often wrong.

Each takes `tiny_checkpoint`'s overrides, such as a small `vocab_size`, and is shared as it is.
"""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import auto_class, tiny_checkpoint

HEADED = ("deepseek_v3", "glm4_moe", "qwen3_next", "qwen3_5_text")
_RECIPE = 1  # raise it when a change below changes a tensor
_LOUDNESS = 250  # of the embeddings, beside what the layers add


def draft_for(family="llama", noise=0.03, **overrides):
    """`tiny_checkpoint(family, **overrides)`, with every weight off by about `noise` of itself."""

    def change(tensors, fields, generator):
        for _, tensor in sorted(tensors.items()):
            tensor.mul_(1 + noise * torch.randn(tensor.shape, generator=generator))

    return _derived(tiny_checkpoint(family, **overrides), f"draft-{noise}", change)


def with_draft_head(family, **overrides):
    """A model whose next token depends mostly on the last one, and an MTP head that knows it.

    The head has the published names. DeepSeek's and GLM's repeat the model's two tables.
    """
    return _derived(tiny_checkpoint(family, **overrides), "head", _add_head)


@functools.cache
def head_reference(folder, tokens):
    """The target's logits for a tuple of tokens, and the head's, by transformers."""
    from transformers.modeling_layers import MtpModel

    kind = json.loads((folder / "config.json").read_text())["model_type"]
    model = auto_class(kind).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    text = model.config.get_text_config()
    text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    text.mtp_mlp_layer_types = ["sparse"]
    model._keys_to_ignore_on_load_unexpected = ["^mtp", rf"layers\.{text.num_hidden_layers}\."]
    ids = torch.tensor([tokens])
    with torch.no_grad():
        hidden = model.get_decoder()(ids, use_cache=False).last_hidden_state
        del model.get_decoder().layers[2:]  # it takes its kind of norm from the last layer
        head = MtpModel.from_pretrained(model)
        positions = torch.arange(len(tokens))[None]
        drafted = head.forward_layer(0, shifted(hidden[0])[None], positions, None, input_ids=ids)
        return model.lm_head(hidden[0]), model.lm_head(drafted[0])


def shifted(hidden):
    return torch.cat([torch.zeros_like(hidden[:1]), hidden[:-1]])


def _add_head(tensors, fields, generator):
    def noise(*shape):
        return torch.randn(shape, generator=generator)

    text = fields.get("text_config", fields)
    hidden, layers = text["hidden_size"], text["num_hidden_layers"]
    stem = next(name for name in tensors if name.endswith("embed_tokens.weight"))
    stem = stem.removesuffix("embed_tokens.weight")
    embeddings = tensors[f"{stem}embed_tokens.weight"].mul_(_LOUDNESS)
    if fields["model_type"].startswith("qwen"):
        scope, neutral = "mtp.layers.0.", 0
        names = [f"mtp.{n}" for n in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")]
        if fields["model_type"] != "qwen3_next":
            text["mtp_num_hidden_layers"] = 1
    else:
        scope, neutral = f"{stem}layers.{layers}.", 1
        names = [scope + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        text["num_nextn_predict_layers"] = 1
        tensors[f"{scope}embed_tokens.weight"] = embeddings.clone()
        tensors[f"{scope}shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    donor = f"{stem}layers.1."  # which has full attention, and any experts
    for name in [name for name in tensors if name.startswith(donor)]:
        tensors[scope + name.removeprefix(donor)] = tensors[name].flip(0)
    through = torch.eye(hidden, 2 * hidden) + 0.07 * noise(hidden, 2 * hidden) * hidden**-0.5
    values = [
        neutral + 0.05 * noise(hidden),
        neutral + 0.2 * noise(hidden),
        through * _LOUDNESS * hidden**-0.5,
        tensors[f"{stem}norm.weight"] + 0.02 * noise(hidden),
    ]
    tensors |= {f"{name}.weight": value for name, value in zip(names, values, strict=True)}


def _derived(source, label, change):
    folder = source.with_name(f"{source.name}-{label}-{_RECIPE}")
    with FileLock(f"{folder}.lock"):
        if not (folder / "config.json").exists():
            with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
                copy = shutil.copytree(source, Path(scratch) / "model")
                tensors = load_file(source / "model.safetensors")
                tensors = {name: tensor.clone() for name, tensor in tensors.items()}
                fields = json.loads((copy / "config.json").read_text())
                change(tensors, fields, torch.Generator().manual_seed(0))
                save_file(tensors, copy / "model.safetensors", {"format": "pt"})
                (copy / "config.json").write_text(json.dumps(fields))
                shutil.rmtree(folder, ignore_errors=True)
                copy.rename(folder)
    return folder
