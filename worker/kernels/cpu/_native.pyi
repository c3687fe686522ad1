"""The types of the C++ extension, csrc/module.cpp. Every address is an int, and null is 0."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

def amx_refusal() -> int: ...
def runnable_isas() -> list[str]:
    """The instruction sets that this build has and this CPU runs, the fastest first."""

class DType(Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2
    int8 = 3
    float8_e4m3fn = 4

class Activation(Enum):
    none = 0
    silu = 1
    gelu_tanh = 2
    sigmoid = 3
    swiglu_oai = 4

class Code(Enum):
    int8 = 0
    int4 = 1
    fp4 = 2
    fp8 = 3

class _Struct:
    """Takes the fields of the C++ struct with the same name, in order."""

    def __init__(self, *fields: Any) -> None: ...

class AttentionLayer(_Struct): ...
class Batch(_Struct): ...
class Coding(_Struct): ...
class DeltaLayer(_Struct): ...
class LowRank(_Struct): ...
class Route(_Struct): ...
class SplitNorm(_Struct): ...
class Temperature(_Struct): ...

class Cache(_Struct):
    def head_bytes(self) -> int: ...
    # Whole slots of all layers, from the first layer's `Cache`. `parts` are in the portable form.
    def read(self, layers: int, slots: list[int], parts: list[int], /) -> None: ...
    def write(self, layers: int, slots: list[int], parts: list[int], /) -> None: ...
    def copy(self, layers: int, sources: list[int], targets: list[int], /) -> None: ...

class Matrix(_Struct):
    def depth(self) -> int: ...
    def bytes(self) -> int: ...
    def at(self, place: int, /) -> Matrix: ...

class AttentionWork:
    pieces: int
    keys_read: int

class Recording: ...

class Exchange:
    def __init__(self, memory: int, rank: int, pids: list[int], timeout: float, /) -> None: ...
    @staticmethod
    def bytes_needed(ranks: int, /) -> int: ...
    def all_gather(self, part: int, out: int, size: int, /) -> None: ...
    def leave(self) -> None: ...

class Runner:
    def __init__(self, isa: str, dtype: DType, threads: int, /) -> None: ...
    def empty(self, rows: int, cols: int, /) -> np.ndarray: ...
    def calls_done(self) -> int: ...
    def attention_work(self) -> AttentionWork: ...
    def begin_recording(self) -> None: ...
    def end_recording(self) -> Recording: ...
    def replay(self, recording: Recording, /) -> None: ...
    def all_reduce(self, exchange: Exchange, values: int, count: int, /) -> None: ...

    # Each takes the arguments of the C++ kernel with the same name, after its context.
    add: Callable[..., None]
    add_low_rank: Callable[..., None]
    attention: Callable[..., None]
    concat: Callable[..., None]
    copy: Callable[..., None]
    count_choices: Callable[..., None]
    embed: Callable[..., None]
    experts: Callable[..., None]
    gate: Callable[..., None]
    gated_delta: Callable[..., None]
    head_linear: Callable[..., None]
    layer_norm: Callable[..., None]
    linear: Callable[..., None]
    mean_squares: Callable[..., None]
    pack: Callable[..., None]
    rms_norm: Callable[..., None]
    route: Callable[..., None]
    scale: Callable[..., None]
    split_norm: Callable[..., None]
