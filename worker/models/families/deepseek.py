"""DeepSeek V2 and V3: latent attention, and routed experts in groups beside shared ones.

Kimi K2 is V3 under another name.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from kvmesh.worker.kernels.interface import RouteOp
from kvmesh.worker.models.family import Family
from kvmesh.worker.models.layers import MLP, Attention, Experts, LatentAttention, Residual
from kvmesh.worker.models.layers.head import Head


class Deepseek(Family):
    routing_bias: ClassVar[str | None] = None

    intermediate_size: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    attention_bias: bool = False
    mlp_bias: bool = False
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True
    first_k_dense_replace: NonNegativeInt = 0
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    n_shared_experts: NonNegativeInt | None = 2
    num_experts_per_tok: PositiveInt
    routed_scaling_factor: float = 1.0
    n_group: PositiveInt | None = None
    topk_group: PositiveInt | None = None

    @abstractmethod
    def routing(self) -> RouteOp: ...

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def mixer(self) -> Attention | LatentAttention:
        rope = self.rope()
        scale = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        return LatentAttention(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_dim=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            rotary_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            rope=rope,
            scale=scale * rope.temperature(rope.mscale_all_dim) ** 2,
            interleaved=self.rope_interleave,
            bias=self.attention_bias,
        )

    def layer(self, index: int) -> list[Residual]:
        return self.blocks(self.mixer(), self.dense() if self.is_dense(index) else self.experts())

    def dense(self) -> MLP:
        return MLP(self.intermediate_size, self.activation, self.mlp_bias)

    def experts(self) -> Experts:
        shared = self.moe_intermediate_size * (self.n_shared_experts or 0)
        return Experts(
            count=self.n_routed_experts,
            inner=self.moe_intermediate_size,
            routing=self.routing(),
            activation=self.activation,
            routing_bias=self.routing_bias,
            precise_router=True,
            shared=replace(self.dense(), inner=shared, name="shared_experts") if shared else None,
        )


class DeepseekV2(Deepseek):
    ignored: ClassVar[frozenset[str]] = frozenset({"rope_interleave"})

    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    scoring_func: Literal["softmax"] = "softmax"
    norm_topk_prob: Literal[False] | None = False

    def routing(self) -> RouteOp:
        greedy = RouteOp(self.num_experts_per_tok, scale=self.routed_scaling_factor)
        if self.topk_method == "greedy":
            return greedy
        return replace(greedy, groups=self.n_group or 1, kept_groups=self.topk_group or 1)


class DeepseekV3(Deepseek):
    ignored: ClassVar[frozenset[str]] = frozenset({"mlp_bias"})
    routing_bias: ClassVar[str | None] = "gate.e_score_correction_bias"

    max_position_embeddings: PositiveInt = 4096
    first_k_dense_replace: NonNegativeInt = 3
    n_shared_experts: NonNegativeInt | None = 1
    routed_scaling_factor: float = 2.5
    n_group: PositiveInt | None = 8
    topk_group: PositiveInt | None = 4
    scoring_func: Literal["sigmoid"] = "sigmoid"
    norm_topk_prob: bool = True

    def routing(self) -> RouteOp:
        return RouteOp(
            self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group or 1,
            kept_groups=self.topk_group or 1,
            group_top=2,
        )

    def head(self) -> Head:
        scope = f"layers.{self.num_hidden_layers}"
        return Head(
            embedding_norm=self.norm(f"{scope}.enorm"),
            hidden_norm=self.norm(f"{scope}.hnorm"),
            projection=f"{scope}.eh_proj",
            scope=scope,
            blocks=self.blocks(self.mixer(), self.experts()),
            final_norm=self.norm(f"{scope}.shared_head.norm"),
            embeddings=f"{scope}.embed_tokens",
            output=f"{scope}.shared_head.head",
        )


class KimiK25(DeepseekV3):
    renames: ClassVar[Mapping[str, str]] = {"blocks.": "layers."}  # once transformers has saved it
