"""Whatever a config.json says, the model is transformers' own, or the start is refused.

The keys come from transformers' config classes, so one that they gain fails here until it has
values. Each family is tried with the keys of all, since a key of another family must do nothing.
"""

import dataclasses
import json
import os
import re

import pytest
import torch

from kvmesh.cluster.errors import StartupError
from kvmesh.worker.models import families
from tests.support.checkpoints import FAMILIES, WRAPPED, auto_class, tiny_checkpoint
from tests.support.models import VOCAB, model_logprobs, random_tokens

TOKENS = random_tokens(30)
ABSENT = object()
FULL, SLIDING, LINEAR = (f"{kind}_attention" for kind in ("full", "sliding", "linear"))
MIXED = [FULL, SLIDING] * 2
SHORT = {"factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, **SHORT}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 3.0}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
PROPORTIONAL = PLAIN | {"rope_type": "proportional", "partial_rotary_factor": 0.45, "factor": 2.0}
SU = {"type": "su", "short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [9.0] * 4}

# Keys that give tensors their shapes. Other values are tried on models of their own, in
# test_families.py; here the weights stay, and so must be refused or still mean the same.
SHAPES = """head_dim hidden_size intermediate_size kv_lora_rank linear_conv_kernel_dim
linear_key_head_dim linear_num_key_heads linear_num_value_heads linear_value_head_dim
moe_intermediate_size n_routed_experts n_shared_experts num_attention_heads num_experts
num_key_value_heads num_local_experts q_lora_rank qk_nope_head_dim qk_rope_head_dim
shared_expert_intermediate_size v_head_dim vocab_size intermediate_size_mlp n_embd n_inner
global_head_dim num_global_key_value_heads hidden_size_per_layer_input vocab_size_per_layer_input
shared_intermediate_size"""
# They cannot change a text's logits. All are set at once.
IDLE = {
    "architectures": ["Other"],
    "attention_dropout": 0.5,
    "attn_pdrop": 0.5,
    "bos_token_id": 5,
    "chunk_size_feed_forward": 2,
    "dtype": "float16",
    "embd_pdrop": 0.5,
    "eos_token_id": 6,
    "id2label": {"0": "a", "1": "b"},
    "initializer_range": 0.5,
    "is_encoder_decoder": True,
    "label2id": {"a": 0, "b": 1},
    "num_mtp_layers": 2,
    "output_hidden_states": True,
    "output_router_logits": True,
    "pad_token_id": TOKENS[3],
    "pretraining_tp": 2,
    "problem_type": "regression",
    "reorder_and_upcast_attn": True,
    "resid_pdrop": 0.5,
    "return_dict": True,
    "router_aux_loss_coef": 0.5,
    "router_jitter_noise": 0.5,
    "summary_activation": "tanh",
    "summary_first_dropout": 0.5,
    "summary_proj_to_labels": False,
    "summary_type": "mean",
    "summary_use_proj": False,
    "transformers_version": "4.40.0",
    "use_cache": False,
}
VALUES = {
    **{key: [12] for key in SHAPES.split()},
    "activation_function": ["gelu", "silu"],
    "add_cross_attention": [True],
    "attention_bias": [True],
    "attention_chunk_size": [7, None],
    "attention_k_eq_v": [False],
    "attn_logit_softcapping": [0.5, None, ABSENT],
    "attn_scale": [0.7],
    "attn_temperature_tuning": [False],
    "attn_type_list": [[0, 1], [1, 1]],
    "decoder_sparse_step": [2],
    "enable_moe_block": [False],
    "final_logit_softcapping": [2.0, ABSENT],
    "first_k_dense_replace": [0],
    "floor_scale": [3],
    "full_attention_interval": [1],
    "hidden_act": ["gelu", "gelu_new"],
    "hidden_activation": ["gelu", "silu"],
    "interleave_moe_layer_step": [1],
    "is_causal": [False, None],
    "layer_norm_epsilon": [0.1, ABSENT],
    "layer_types": [MIXED, [LINEAR, FULL] * 2, ABSENT],
    "max_position_embeddings": [64],
    "max_window_layers": [1],
    "mlp_bias": [True],
    "mlp_layer_types": [["sparse"] * 4, ABSENT],
    "mlp_only_layers": [[1]],
    "moe_layer_freq": [2],
    "moe_layers": [[0], ABSENT],
    "n_group": [2, None],
    "n_head": [12],
    "n_layer": [1],
    "n_positions": [64],
    "no_rope_layer_interval": [1],
    "no_rope_layers": [[0, 1], []],
    "norm_topk_prob": [True, False, None, ABSENT],
    "num_experts_per_tok": [1],
    "num_hidden_layers": [1],
    "num_kv_shared_layers": [1, 3],
    "original_max_position_embeddings": [256],
    "partial_rotary_factor": [0.5],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.5}}, ABSENT],
    "qk_norm_type": ["per_head"],
    "query_pre_attn_scalar": [3, ABSENT],
    "rms_norm_eps": [0.1, ABSENT],
    "rope_interleave": [False, None],
    "rope_local_base_freq": [50.0],
    "rope_parameters": [
        ABSENT,
        PLAIN | {"partial_rotary_factor": 0.5},
        PLAIN | {"factor": 8.0, "mscale_all_dim": 1.0},
        YARN | {"original_max_position_embeddings": 512, "truncate": None},
        YARN | {"partial_rotary_factor": 0.5},
        {FULL: YARN | {"truncate": False}, SLIDING: PLAIN | {"partial_rotary_factor": 0.5}},
        PROPORTIONAL,
        {FULL: PROPORTIONAL, SLIDING: PLAIN | {"partial_rotary_factor": 0.5}},
        {FULL: {"rope_type": "proportional", "rope_theta": 500.0}, SLIDING: PLAIN},
    ],
    "rope_scaling": [{"type": "linear", "factor": 4.0}, {"rope_type": "yarn", **SHORT}],
    "rope_theta": [50.0],
    "rotary_dim": [4],
    "routed_scaling_factor": [3.0, ABSENT],
    "scale_attn_by_inverse_layer_idx": [True],
    "scale_attn_weights": [False],
    "scoring_func": ["sigmoid", "softmax"],
    "sliding_window": [5, 0, None],
    "sliding_window_pattern": [2],
    "swiglu_alpha": [1.0],
    "swiglu_limit": [3.0],
    "tie_word_embeddings": [True, ABSENT],
    "top_k_experts": [1, 3],
    "topk_group": [1],
    "topk_method": ["greedy", "noaux_tc", ABSENT],
    "use_bidirectional_attention": [True, "all", "vision"],
    "use_double_wide_mlp": [False],
    "use_qk_norm": [False],
    "use_routing_bias": [False],
    "use_sliding_window": [True],
}
# What else must be set for a key to matter. It is tried with each of these too.
WINDOWS = {"use_sliding_window": True, "sliding_window": 5}
NO_TYPES, NO_ROPE = {"layer_types": ABSENT}, {"rope_parameters": ABSENT}
BESIDE = {
    "attention_chunk_size": [NO_TYPES],
    "interleave_moe_layer_step": [{"moe_layers": ABSENT}],
    "no_rope_layer_interval": [NO_TYPES | {"no_rope_layers": ABSENT}],
    "no_rope_layers": [NO_TYPES],
    "rotary_dim": [NO_ROPE | {"partial_rotary_factor": ABSENT}],
    "full_attention_interval": [NO_TYPES],
    "layer_types": [WINDOWS],
    "max_window_layers": [WINDOWS | NO_TYPES],
    "original_max_position_embeddings": [
        {"rope_parameters": YARN},
        {"rope_parameters": LLAMA3},
        NO_ROPE | {"rope_scaling": YARN},
    ],
    "partial_rotary_factor": [NO_ROPE],
    "rope_local_base_freq": [NO_ROPE],
    "rope_theta": [NO_ROPE],
    "sliding_window": [{"use_sliding_window": True, "max_window_layers": 0} | NO_TYPES],
    "sliding_window_pattern": [NO_TYPES],
}
# transformers fails on these. They have one sensible meaning, and are served.
UNDEFINED = {
    "qwen2": [{"layer_types": MIXED}],  # no window, without use_sliding_window
    "qwen3": [{"layer_types": MIXED}],
    "mixtral": [{"num_experts": 12}],  # num_local_experts counts
    "deepseek_v2": [{"n_group": None}],  # one group
    "deepseek_v3": [{"n_group": None}, {"head_dim": 12}],
    "glm4_moe": [{"n_group": None}],
    "glm4_moe_lite": [{"n_group": None}],
    "mistral4": [{"n_group": None}, {"head_dim": 12}],
}
WRAPPER_KEYS = ("tie_word_embeddings", "is_causal")
# These read their own keys with the code of another family, or of their text model alone.
TWINS = (
    "gemma4",
    "gemma4_unified",
    "gemma4_unified_text",
    "glm4",
    "kimi_k25",
    "llama4",
    "mistral3",
)


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """On matrices this small, threads only wait for each other."""
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def class_keys(model_type):
    from transformers import CONFIG_MAPPING

    return {field.name for field in dataclasses.fields(CONFIG_MAPPING[model_type])}


def test_every_key_has_values():
    keys = set().union(*map(class_keys, families.FAMILIES.keys() - {"kimi_k2"}))
    keys.update(*(family.model_fields for family in families.FAMILIES.values()))
    assert keys - VALUES.keys() - IDLE.keys() == set()
    outer = set().union(*map(class_keys, families.WRAPPERS)) - {*IDLE, *WRAPPER_KEYS}
    others = re.compile("token|vision|audio|project|spatial")
    assert {key for key in outer if not others.search(key)} == {"text_config"}


class Variants:
    """One checkpoint's weights under edited configs."""

    def __init__(self, family, folder):
        source = tiny_checkpoint(family, vocab_size=VOCAB)
        self.folder, self.wrapped = folder, family in WRAPPED
        self.config = json.loads((source / "config.json").read_text())
        self.equal = set()  # many edits leave the config as it was
        os.symlink(source / "model.safetensors", folder / "model.safetensors")

    def write(self, edit, outer=False):
        inside = self.wrapped and not outer
        fields = (self.config["text_config"] if inside else self.config) | edit
        fields = {key: value for key, value in fields.items() if value is not ABSENT}
        for key in ("layer_types", "mlp_layer_types"):
            if types := fields.get(key):
                fields[key] = types[: fields.get("num_hidden_layers") or fields["n_layer"]]
        config = self.config | {"text_config": fields} if inside else fields
        (self.folder / "config.json").write_text(json.dumps(config))

    def theirs(self):
        """None if transformers cannot run it, or would make up some weights."""
        try:
            model, report = auto_class(self.config["model_type"]).from_pretrained(
                self.folder,
                dtype=torch.float32,
                experts_implementation="eager",
                output_loading_info=True,
            )
            with torch.inference_mode():
                logits = model(torch.tensor([TOKENS]), use_cache=False).logits
        except Exception:  # it has no one kind of error for a config that it cannot run
            return None
        return None if report["missing_keys"] else logits[0].log_softmax(-1)

    def verdict(self, key):
        if (text := (self.folder / "config.json").read_text()) in self.equal:
            return "equal"
        try:
            (ours,) = model_logprobs(
                self.folder, [TOKENS], dtype="float32", max_model_len=len(TOKENS)
            )
        except StartupError as error:
            named = key in str(error) or ("rope" in key and "rope" in str(error))
            # Where the weights do not fit the config, the message names the tensor or the sizes.
            fits = "tensor" not in str(error) and key not in SHAPES.split()
            return "refused" if named or not fits or self.theirs() is None else str(error)
        theirs = self.theirs()
        if theirs is None:
            return "undefined"
        if not (ours - theirs).abs().max() < 1e-3:
            return "DIFFERENT"
        self.equal.add(text)
        return "equal"


@pytest.mark.parametrize("family", [*FAMILIES, *WRAPPED])
@pytest.mark.halved
def test_each_key_means_what_it_means_to_transformers_or_is_refused(tmp_path, family):
    variants, verdicts = Variants(family, tmp_path), {}
    variants.write(IDLE)
    assert variants.verdict("") == "equal"
    text = WRAPPED.get(family, [family])[0]
    own = class_keys(text) | families.FAMILIES[text].model_fields.keys()
    foreign = {}
    for key, values in VALUES.items():
        if key not in own | {"original_max_position_embeddings"}:
            foreign |= {} if key in SHAPES.split() else {key: values[0]}
            continue
        for value in () if family in TWINS else values:
            for beside in [{}, *BESIDE.get(key, [])]:
                variants.write(beside | {key: value})
                verdicts[str(beside | {key: value})] = variants.verdict(key)
    for key in WRAPPER_KEYS if variants.wrapped else ():
        for value in VALUES[key]:
            variants.write({key: value}, outer=True)
            verdicts[f"outer {key}: {value}"] = variants.verdict(key)
    if "gemma4" in family:  # transformers refuses it beside a window
        del foreign["attention_chunk_size"]
    variants.write(foreign)
    assert variants.verdict("") == "equal"

    wrong = {edit: found for edit, found in verdicts.items() if found not in ("equal", "refused")}
    assert wrong == {str(edit): "undefined" for edit in UNDEFINED.get(family, [])}
    assert not verdicts or list(verdicts.values()).count("equal") > len(verdicts) / 3


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        *((each, {"partial_rotary_factor": 0.5}) for each in ("llama", "qwen2", "qwen3")),
        *((each, {"partial_rotary_factor": 0.5}) for each in ("mistral", "mixtral")),
        ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 256}),
        ("gpt_oss", {"rope_parameters": ABSENT, "rope_scaling": YARN | {"truncate": False}}),
        ("kimi_k25", {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1}),
        ("llama4", {"rope_parameters": LLAMA3 | {"high_freq_factor": 1.0}, "no_rope_layers": []}),
        ("minimax_m2", NO_ROPE | {"partial_rotary_factor": ABSENT, "rotary_dim": 8}),
        (
            "phi3",
            NO_ROPE | {"rope_scaling": SU, "partial_rotary_factor": 0.5, "sliding_window": 4096},
        ),
        ("mixtral", {"sliding_window": 5, "layer_types": [FULL, FULL]}),
        ("deepseek_v2", {"rope_interleave": False}),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}),
    ],
)
def test_keys_that_checkpoints_really_carry_are_served_not_refused(tmp_path, family, edit):
    variants = Variants(family, tmp_path)
    variants.write(edit)
    assert variants.verdict("") == "equal"
