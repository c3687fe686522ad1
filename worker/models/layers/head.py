"""What a checkpoint's head for multi-token prediction (MTP) is made of, by its tensors' names."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvmesh.worker.models.layers.block import Norm, Residual


@dataclass(frozen=True)
class Head:
    """final_norm(blocks(projection([embedding_norm(a token's), hidden_norm(the state before)])))"""

    embedding_norm: Norm
    hidden_norm: Norm
    projection: str
    scope: str  # of the blocks
    blocks: Sequence[Residual]
    final_norm: Norm
    # Tables of its own, which a checkpoint may leave out, and which mostly repeat the model's.
    embeddings: str
    output: str

    @property
    def prefixes(self) -> tuple[str, ...]:
        """How the names of all its tensors begin."""
        norms = (self.embedding_norm.name, self.hidden_norm.name, self.final_norm.name)
        names = (*norms, self.projection, self.scope, self.embeddings, self.output)
        return tuple(f"{name}." for name in names)
