"""The parts that families are built from. Each knows its tensors, its split and its kernels."""

from worker.models.layers.attention import Attention
from worker.models.layers.block import Block, Norm
from worker.models.layers.delta import GatedDelta
from worker.models.layers.feedforward import MLP, Experts
from worker.models.layers.latent import LatentAttention

__all__ = ["MLP", "Attention", "Block", "Experts", "GatedDelta", "LatentAttention", "Norm"]
