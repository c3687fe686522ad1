"""Keeps Python's garbage collector from stalling a rank's steps, and runs it when they end."""

import gc

from kvmesh.worker.heap import trim_heap

# Above what a full step holds for a moment, so that only real growth starts a collection.
_NEW_OBJECTS = 20_000


def collect_seldom() -> None:
    """Call once the rank has loaded. A full collection walks torch's objects and every span."""
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS)


def give_back_memory() -> None:
    """Call once nothing refers to a rank that has stopped. Its layers are in cycles."""
    import torch

    gc.unfreeze()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    trim_heap()
