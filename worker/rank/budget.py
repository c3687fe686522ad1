"""What a group's settings and memory allow: the size of a step, of the pool and of a sequence."""

from collections.abc import Callable

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.config.sizes import format_size
from kvmesh.cluster.errors import StartupError
from kvmesh.worker.cache.sizing import PoolShape, PoolSize

# Tokens in a step. On a CPU more would only lengthen the pause between a stream's tokens.
_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
# Only tiny models reach this, and then more would be bookkeeping for its own sake.
_MOST_CPU_TOKENS = 2**21


def step_size(config: GroupSettings, device: str) -> tuple[int, int]:
    """The most tokens, and the most sequences."""
    tokens = config.max_num_batched_tokens or max(_STEP_TOKENS[device], 2 * config.max_num_seqs)
    return tokens, min(config.max_num_seqs, tokens)


def device_pool(
    config: GroupSettings,
    device: str,
    shape: PoolShape,
    own_bytes: tuple[int, int],
    find_budget: Callable[[], int],
    least: Callable[[int], int],
) -> PoolSize:
    """`own_bytes` are those of a page and of a hidden state on this rank. `least` is over ranks."""
    asked = config.kv_cache_tokens
    if asked is not None:
        pool = shape.holding(-(-asked // shape.block_size))
        if device == "cpu":
            return pool
    budget = find_budget()
    if asked is not None:
        needed = pool.nbytes(*own_bytes)
        if least(budget - needed) < 0:
            raise StartupError(
                f"--kv-cache-tokens {asked} needs {format_size(needed)} on a GPU, and "
                f"{format_size(budget)} is left beside the model"
            )
        return pool
    pages = least(shape.pages_within(budget, *own_bytes))
    if device == "cpu":
        pages = min(pages, shape.holding(_MOST_CPU_TOKENS // shape.block_size).pages)
    if shape.longest_sequence(pages) < min(2 * shape.block_size, shape.context):
        raise StartupError(
            "no memory is left for the KV cache beside the model; "
            "try a larger --tensor-parallel-size or --gpu-memory-utilization"
        )
    return shape.of_pages(pages)


def longest_sequence(config: GroupSettings, shape: PoolShape, pool: PoolSize) -> int:
    longest = shape.longest_sequence(pool.pages)
    if config.max_model_len is None:
        return min(longest, pool.blocks * shape.block_size)
    return longest
