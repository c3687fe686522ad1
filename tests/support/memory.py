"""What a GPU would hold, counted on tensors that take no memory."""

import weakref

from torch.utils._python_dispatch import TorchDispatchMode


class Memory(TorchDispatchMode):
    """The most bytes that the tensors made inside it have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakSet()
        self._ignored = weakref.WeakSet()

    def ignore(self, *tensors):
        """And their views."""
        self._ignored.update(each.untyped_storage() for each in tensors)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple | list) else [result]:
            if hasattr(each, "untyped_storage") and each.untyped_storage() not in self._ignored:
                self._live.add(each.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result
