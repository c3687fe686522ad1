"""Qwen3.5 and Qwen3-Next: gated DeltaNet layers between layers of gated attention.

Qwen3.5's rope has a section for each axis of an image. Text has one position on all of them, which
makes it the plain rope.
"""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from kvmesh.worker.models.families.qwen import QwenExperts
from kvmesh.worker.models.family import Family
from kvmesh.worker.models.layers import MLP, Attention, Experts, GatedDelta, Residual
from kvmesh.worker.models.layers.head import Head


class Qwen35(Family):
    norm_offset: ClassVar[float] = 1.0
    partial_rope: ClassVar[bool] = True
    fused_by_head: ClassVar[bool] = False

    intermediate_size: PositiveInt = 12288
    head_dim: PositiveInt | None = 256
    hidden_act: Literal["silu", "swish"] = "silu"  # the convolution uses it too
    partial_rotary_factor: float = 0.25
    attention_bias: bool = False
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: int = Field(4, ge=2)

    def full_attention(self) -> Attention:
        bias = self.attention_bias
        return self.attention(head_norms=True, gated=True, qkv_bias=bias, out_bias=bias)

    def mixer(self, index: int) -> Attention | GatedDelta:
        usual = "linear" if (index + 1) % self.full_attention_interval else "full"
        if self.layer_type(self.layer_types, index, f"{usual}_attention") == "full_attention":
            return self.full_attention()
        return GatedDelta(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_width=self.linear_conv_kernel_dim,
            eps=self.rms_norm_eps,
            fused_by_head=self.fused_by_head,
        )

    def feed_forward(self, index: int) -> MLP | Experts:
        return MLP(self.intermediate_size)

    def layer(self, index: int) -> list[Residual]:
        return self.blocks(self.mixer(index), self.feed_forward(index))

    def head(self) -> Head:
        return Head(
            embedding_norm=self.norm("mtp.pre_fc_norm_embedding"),
            hidden_norm=self.norm("mtp.pre_fc_norm_hidden"),
            projection="mtp.fc",
            scope="mtp.layers.0",
            blocks=self.blocks(self.full_attention(), self.feed_forward(0)),
            final_norm=self.norm("mtp.norm"),
            embeddings="mtp.embed_tokens",
            output="mtp.shared_head.head",
        )


class Qwen35Moe(Qwen35, QwenExperts):
    ignored: ClassVar[frozenset[str]] = frozenset(
        {"norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"}
    )

    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: bool = True

    def feed_forward(self, index: int) -> MLP | Experts:
        if experts := self.experts(index):
            shared = MLP(self.shared_expert_intermediate_size, name="shared_expert")
            return replace(experts, shared=shared, shared_gate="shared_expert_gate")
        return super().feed_forward(index)


class Qwen3Next(Qwen35Moe):
    ignored: ClassVar[frozenset[str]] = frozenset()
    fused_by_head: ClassVar[bool] = True

    intermediate_size: PositiveInt = 5632
