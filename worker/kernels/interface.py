"""The one interface between models and the hardware. Three back ends implement it.

Shapes: T tokens in the step, S sequences, H query heads, K KV heads, D head size, B block size, all
of this rank. Activations have `Kernels.activation_dtype`; their last dimension is contiguous, but
rows may be strided (a slice of a fused projection). Weights have `Kernels.dtype`, and so do caches
unless they are 8-bit; norm weights, biases, rope tables and recurrent states are float32.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from kvmesh.worker.distributed.collectives import Collectives
from kvmesh.worker.kernels.arena import Allot, Cells, PartShape
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.low_rank import LowRankStore, Part, Selection
from kvmesh.worker.kernels.quantized import Matrix

# "swiglu_oai" is gpt-oss's: g * sigmoid(1.702 * g) * (up + 1), with g at most 7 and |up| at most 7.
Activation = Literal["silu", "gelu_tanh", "swiglu_oai"]
Packed = Any  # weights in a back end's own layout; only that back end looks inside


@dataclass(frozen=True)
class Storage:
    """How a store keeps its slots."""

    kv_type: torch.dtype | None = None  # one of `KV_TYPES`; None is `Kernels.dtype`
    allot: Allot | None = None  # None gives it memory of its own


PLAIN = Storage()


class SlotStore(Protocol):
    """One lane's memory on one rank. On a CPU it is touched only as slots are used.

    The portable form of n slots is a list of contiguous tensors [n, heads, layers, ...], the same
    for every back end, so that blocks travel by head. A lane that all ranks hold whole has 1 head.
    - keys and values: two tensors [n, K, layers, B, D]
    - latent: one tensor [n, 1, layers, B, latent + rotary]
    - after either, if it is 8-bit: the float32 scales [n, K, layers, B, 2]
    - recurrent: [n, key heads, layers, ...] for the convolution and for the state
    `read` and `write` may run on another thread during a step, on slots that it leaves alone.
    """

    def read(self, slots: Tensor) -> list[Tensor]:
        """Copy int64 `slots` out in the portable form, on the device."""

    def write(self, slots: Tensor, parts: Sequence[Tensor]) -> None: ...

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """No slot is both a source and a target."""


@runtime_checkable
class HostBlocks(Protocol):
    """A `SlotStore` in host memory that keeps each head's bytes apart, so peers can take some."""

    form: str  # stores of one form and cache format hold a head of a block as the same bytes

    def read_heads(
        self,
        slots: Sequence[int],
        heads: slice,
        into: Sequence[Tensor],
        layers: slice = slice(None),
    ) -> None:
        """In the portable form. `into` are contiguous, and have only those heads and layers."""

    def views(
        self, slots: Sequence[int], heads: slice, layers: slice = slice(None)
    ) -> list[memoryview]:
        """Those heads' own memory, slot by slot and layer by layer."""


@dataclass(frozen=True)
class Temperature:
    """Far into a context, queries grow by 1 + strength * ln(1 + (position + shift) // period)."""

    strength: float
    period: int
    shift: int = 0


@dataclass(frozen=True)
class AttentionOp:
    """What is constant about one attention layer."""

    lane: int
    layer: int  # its place among the lane's layers
    heads: int
    kv_heads: int  # divides `heads`
    head_dim: int
    scale: float
    # [positions, R]: cosines then sines. Dimension i < R/2 of a head turns with i + R/2; those from
    # R on are left alone. R may be 0.
    rope: Tensor
    window: int = 0  # as in `Lane`
    q_norm: Tensor | None = None  # [D] RMS norm of each head, before the rope
    k_norm: Tensor | None = None
    eps: float = 1e-6
    kv_scales: Tensor | None = None  # [K, 2] float32, for an 8-bit store: see `kv_types.quantize`
    # The context is cut into chunks of `window`. A token sees only its own chunk, and its row of
    # the rope is its place in that chunk.
    chunked: bool = False
    soft_cap: float = 0.0  # if not 0, a scaled score s becomes soft_cap * tanh(s / soft_cap)
    sinks: Tensor | None = None  # [H] float32: one more score in each softmax, which has no value
    temperature: Temperature | None = None


@dataclass(frozen=True)
class LatentOp:
    """One MLA layer, with the key and value expansions folded into the queries and the output."""

    lane: int
    layer: int
    heads: int
    latent_dim: int  # L
    scale: float
    rope: Tensor  # [positions, R], for the R dimensions that follow the latent
    temperature: Temperature | None = None


class Expansion(NamedTuple):
    """What makes each head's keys and values of an MLA latent. Both are from `pack_heads`."""

    keys: Packed  # [H, L, the dimensions of a key that do not rotate]
    values: Packed  # [H, those of a value, L]


@dataclass(frozen=True)
class SplitNormOp:
    """Two RMS norms side by side, each over a vector of which this rank holds only a part."""

    weight: Tensor  # [n] float32
    boundary: int  # the column where the second begins
    # Each part's sum of squares is divided by its count. Summed over the ranks, that is the mean.
    counts: tuple[int, int]
    eps: float


@dataclass(frozen=True)
class DeltaOp:
    """One gated DeltaNet layer. Value head v uses key head v // (value_heads // key_heads)."""

    lane: int
    layer: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv: Tensor  # [C, width] float32; C = all queries, then all keys, then all values
    a_log: Tensor  # [value_heads] float32
    dt_bias: Tensor  # [value_heads] float32


@dataclass(frozen=True)
class RouteOp:
    """How one layer chooses among its experts.

    An expert ranks by its score plus `bias`. With groups (equal runs of experts), a group ranks by
    the sum of its best `group_top` experts, and only the `kept_groups` best groups take part.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = False  # divide the chosen scores by their sum
    scale: float = 1.0  # then multiply them by this
    bias: Tensor | None = None  # [E] float32; it sways the choice, but not the shares
    groups: int = 1
    kept_groups: int = 1
    group_top: int = 1


@dataclass(frozen=True)
class Among:
    """Where a stack of only some experts lies among those of its layer."""

    first: int
    total: int


Forward = Callable[[Batch], Tensor]
Sized = Callable[[int], Tensor]  # works on that many rows of buffers whose addresses never change


class Kernels(Protocol):
    """A result stays valid until the next step begins. Inputs are unchanged unless it says so."""

    device: torch.device
    dtype: torch.dtype
    activation_dtype: torch.dtype
    description: str  # the path in words, for the start-up output

    def pack(self, weight: Matrix, bias: Tensor | None = None) -> Packed:
        """Take a [out, in] matrix of any size from the CPU. A quantised one stays so.

        Products with a quantised matrix may round their inputs, unless `dtype` is float32.
        """

    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        """[T, in] -> [T, out]."""

    def activated_linear(self, x: Tensor, weight: Packed, activation: Activation) -> Tensor:
        """The activation of `linear`'s result."""

    def pack_precise(self, weight: Tensor) -> Packed:
        """Take a small float32 [out, in] matrix from the device."""

    def precise_linear(self, x: Tensor, weight: Packed) -> Tensor:
        """[T, in] -> float32 [T, out], which was never rounded to a narrower type."""

    def embed(self, ids: Tensor, weight: Packed, first: int) -> Tensor:
        """Rows `ids - first` of a matrix from `pack`, and zeros for ids that it does not hold."""

    def pack_gated(self, gate: Matrix, up: Matrix, bias: Tensor | None = None) -> Packed:
        """Two [inner, in] matrices that are `alike`; `bias` is [2 * inner], the gate's first."""

    def gated_linear(self, x: Tensor, weight: Packed, activation: Activation) -> Tensor:
        """[T, in] -> activation(gate(x)) * up(x), [T, inner]."""

    def gated(self, both: Tensor, activation: Activation) -> Tensor:
        """Contiguous [T, 2 * inner], the gate's half first -> activation(gate) * up."""

    def low_rank_store(
        self, slots: int, rank: int, inputs: int, parts: Sequence[Part]
    ) -> LowRankStore:
        """Room for that many adapters of at most that rank. Its slots begin empty."""

    def add_low_rank(
        self, out: Tensor, x: Tensor, store: LowRankStore, selection: Selection
    ) -> None:
        """Add to [T, out], in place, what each token's adapter makes of [T, in]."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
    ) -> Tensor:
        """The norm of each row of [T, n]. With `residual`: add x to it in place, and norm that."""

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, residual: Tensor | None = None
    ) -> Tensor:
        """As `rms_norm`, but of each row less its mean, and with `bias` added."""

    def mean_squares(self, x: Tensor, op: SplitNormOp) -> Tensor:
        """[T, n] -> this rank's terms of the two means, contiguous float32 [T, 2]."""

    def split_norm(self, x: Tensor, op: SplitNormOp, means: Tensor) -> None:
        """Norm [T, n] in place, by the sum of all ranks' `mean_squares`."""

    def scale(self, x: Tensor, factors: Tensor) -> Tensor:
        """[T, n] and float32 [T, 1] -> their product."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """[T, n] twice -> their sum."""

    def gate(self, x: Tensor, gate: Tensor, function: Activation | Literal["sigmoid"]) -> Tensor:
        """[T, n], and [T, n] or [T, 1] -> x * function(gate)."""

    def concat(self, x: Tensor, y: Tensor, heads: int) -> Tensor:
        """[T, heads * n] and [T, heads * m], joined head by head -> [T, heads * (n + m)]."""

    def new_bytes(self, count: int) -> Tensor:
        """Memory for a cache, which may hold anything."""

    def kv_store(
        self, layers: int, slots: int, heads: int, block: int, dim: int, storage: Storage = PLAIN
    ) -> SlotStore: ...

    def attention(self, qkv: Tensor, op: AttentionOp, store: SlotStore, batch: Batch) -> Tensor:
        """Norm and rotate queries and keys, store keys and values, and attend causally.

        [T, (H + 2K) * D], which may be overwritten -> [T, H * D].
        """

    def latent_store(
        self, layers: int, slots: int, block: int, dim: int, storage: Storage = PLAIN
    ) -> SlotStore: ...

    def latent_attention(
        self, queries: Tensor, latent: Tensor, op: LatentOp, store: SlotStore, batch: Batch
    ) -> Tensor:
        """Rotate the last R dimensions of both, store `latent`, and attend to it as one shared head
        whose key is the whole row and whose value is the first L dimensions.

        [T, H * (L + R)] and [T, L + R], which may be overwritten -> [T, H * L].
        """

    def expands(self, op: LatentOp, expansion: Expansion, batch: Batch) -> bool:
        """Whether `expanded_attention` is the faster way for this step."""

    def expanded_attention(
        self,
        queries: Tensor,
        latent: Tensor,
        op: LatentOp,
        expansion: Expansion,
        store: SlotStore,
        batch: Batch,
    ) -> Tensor:
        """`latent_attention` between the expansion's two products, however it is computed.

        [T, all heads' plain dimensions, then all their rotary ones] -> [T, H * a value's].
        """

    def pack_heads(self, weight: Tensor) -> Packed:
        """[H, out, in]: a matrix for each head."""

    def head_linear(self, x: Tensor, weight: Packed) -> Tensor:
        """[T, H * in] -> [T, H * out]."""

    def route(self, logits: Tensor, op: RouteOp) -> tuple[Tensor, Tensor]:
        """[T, E] -> each token's experts, int32 [T, k] in any order, and their float32 shares."""

    def pack_experts(
        self,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Packed:
        """[E, inner, hidden] twice and `alike`, [E, hidden, inner], [E, 2 * inner], [E, hidden]."""

    def experts(
        self,
        x: Tensor,
        weight: Packed,
        chosen: Tensor,
        shares: Tensor,
        activation: Activation,
        among: Among | None = None,
    ) -> Tensor:
        """Each token's weighted sum over its experts.

        [T, hidden], int32 [T, k] and float32 [T, k] -> [T, hidden].
        With `among`, an expert that is not in the stack adds nothing, and is not multiplied by.
        """

    def count_choices(self, chosen: Tensor, counts: Tensor, batch: Batch) -> None:
        """Add int32 [T, k] to int64 [E]. A back end that pads batches leaves its padding out."""

    def recurrent_store(
        self,
        layers: int,
        slots: int,
        heads: int,
        conv: tuple[int, int],
        state: tuple[int, int, int],
        storage: Storage = PLAIN,
    ) -> "RecurrentStore":
        """`conv` and `state` are the shapes for one key head."""

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, op: DeltaOp, store: "RecurrentStore", batch: Batch
    ) -> Tensor:
        """A causal convolution with SiLU, then the gated delta rule; both states move on.

        Queries and keys are L2-normalised (x * rsqrt(sum(x²) + 1e-6)), and queries scaled by
        key_dim ** -0.5. The decay is exp(-exp(a_log) * softplus(a + dt_bias)), and beta is
        sigmoid(b). A sequence whose first position is 0 starts from zeros, whatever its slot holds.
        [T, C], [T, value_heads] twice -> [T, value_heads * value_dim].
        """

    def progress(self) -> int:
        """A count that rises at least once a layer while a step runs. Any thread may ask."""

    def collectives(self, base: Collectives, same_host: bool) -> Collectives:
        """The fastest way for these ranks to reduce; `base` if there is none better. Collective."""

    def accelerate(self, forward: Forward, tables: tuple[Tensor, ...], max_seqs: int) -> Forward:
        """`forward`, but replaying decode-only steps from a recording if the back end can.

        Collective. It may run `forward` on padding, at once or later.
        """


@runtime_checkable
class Checked(Kernels, Protocol):
    """A back end whose kernels are compiled where they run, and so are compared with torch's."""

    def find_faults(
        self, trial: Callable[[], None], tokens: int, context: int, tell: Callable[[str], None]
    ) -> dict[str, str]:
        """Why each of the kernels that `trial` calls is unfit for steps and contexts that long.

        `trial` must have a step of one token and one of a chunk. `tell` hears each name in turn.
        """

    def fall_back(self, names: Iterable[str]) -> bool:
        """Put plain torch in the place of those kernels. Can a step still be recorded?"""

    def record(self, step: Sized, most: int) -> Sized:
        """Recordings of torch's and Triton's work for up to `most` rows.

        Collective. It runs `step` at once, and later on more rows than it is asked for.
        """


class RecurrentStore:
    """The state lane, laid out alike for every back end. G = value_heads // key_heads."""

    def __init__(self, cells: Cells, heads: int, parts: Sequence[PartShape]) -> None:
        self.cells = cells
        self.places = cells.places.unflatten(0, (-1, heads))  # [layers, key_heads, slots]
        # [places, 2 * key_dim + G * value_dim, width - 1]: the last inputs, oldest first, of the
        # channels of one key head: its query, its key, then its G values.
        # And [places, G, key_dim, value_dim].
        self.conv, self.state = cells.views(parts)

    def read(self, slots: Tensor) -> list[Tensor]:
        places = self._places_of(slots)
        return [self.conv[places].contiguous(), self.state[places].contiguous()]

    def write(self, slots: Tensor, parts: Sequence[Tensor]) -> None:
        places = self._places_of(slots)
        self.conv[places], self.state[places] = parts

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        self.cells.copy(sources, targets)

    def _places_of(self, slots: Tensor) -> Tensor:
        return self.places[:, :, slots].transpose(0, 2).contiguous()
