"""A GPU made of torch's fake tensors and fake process group, for a process of its own.

Tensors on it have a shape, a type and a device, and no values. Those on the host stay real. What
comes back from it is zeros, or for a step's flags true. It notes what a real card would refuse, and
what would make a step wait for it.
"""

import ctypes
import threading
import weakref
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from functools import wraps
from pathlib import Path
from traceback import extract_stack
from types import SimpleNamespace

import torch
from torch._C._distributed_c10d import FakeProcessGroup
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from kvmesh.worker.distributed import collectives
from kvmesh.worker.executor.executor import Executor
from kvmesh.worker.executor.stages import EarlierStage

aten = torch.ops.aten
MEMORY = 80 * 2**30
# What the kernels take these arguments for. Triton would compile for any type, and say nothing.
_INT32 = """positions token_rows query_starts context_lens table chosen order bounds ids row_slots
    columns ranks last_tokens codes listed"""
_FLOAT32 = """rope q_norm k_norm sinks fixed_scales shares taps a_log dt_bias means factors states
    history mixed gates scales x_scales temperatures"""
_TYPES = dict.fromkeys(_INT32.split(), torch.int32) | dict.fromkeys(_FLOAT32.split(), torch.float32)
_OTHERWISE = {("Samplers", "positions"): torch.int64}
# Their rows' stride is another argument.
_STRIDED = """x residual out queries fresh qkv a b logits table places key value scales history
    states counted"""


def _specialised(value, finely):
    if isinstance(value, tuple):
        return tuple(_specialised(each, finely) for each in value)
    if isinstance(value, torch.Tensor):
        return value.dtype, finely and value.storage_offset() * value.itemsize % 16 == 0
    return (value == 1, value % 16 == 0) if isinstance(value, int) and finely else type(value)


class _Thread(threading.local):
    phase = None  # "step" or "recording"
    graph = None
    in_kernel = False


class FakeGpu(FakeTensorMode):
    def __init__(self):
        self._own, self._lock = _Thread(), threading.RLock()
        super().__init__(allow_non_fake_inputs=True)
        self._storages, self._pinned = weakref.WeakSet(), weakref.WeakSet()
        self.held = self.peak = 0
        self.registered = {}  # host memory: address -> bytes
        self.forget()

    def forget(self):
        self.problems, self.counts, self.peak = set(), Counter(), self.held
        self.variants = set()  # of kernels, each of which Triton would compile on its own
        self.calls = defaultdict(list)  # by the name of a group or a link, and one of its ends

    @property
    def in_kernel_invocation(self):
        return self._own.in_kernel

    @in_kernel_invocation.setter
    def in_kernel_invocation(self, value):
        self._own.in_kernel = value

    def complain(self, problem):
        frames = [frame for frame in extract_stack() if "/worker/" in frame.filename]
        frames = [frame for frame in frames if "/tests/" not in frame.filename]
        self.problems.add(f"{problem}, at {frames[-1].filename}:{frames[-1].lineno}")

    def waits(self, what):
        if self._own.phase:
            self.complain(f"{what} in a {self._own.phase}")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if func.overloadpacket in (aten.to, aten.item, aten.is_nonzero):  # whole, in inference mode
            with self:
                return func.decompose(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_host = [each for each in tensors if not isinstance(each, FakeTensor)]
        target = kwargs.get("device")
        if len(on_host) == len(tensors) and (target is None or target.type != "cuda"):
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default:
            self.waits("a read of the device")
            return torch.zeros((), dtype=args[0].dtype).item()
        queued = kwargs.get("non_blocking") or (func is aten.copy_.default and args[2:] == (True,))
        if self._own.phase == "recording" and (queued or target == torch.device("cpu")):
            self.complain("a copy to or from the host in a recording")
        if func is aten.copy_.default and on_host and on_host[0] is args[0]:
            return args[0].copy_(self._read(args[1], args[0].dtype, queued))
        if func is aten._to_copy.default and target == torch.device("cpu"):
            return self._read(args[0], kwargs.get("dtype") or args[0].dtype, queued)
        for each in (each for each in on_host if each.ndim):
            if not (queued and each.untyped_storage() in self._pinned):
                self.waits(f"{func} of pageable or awaited host memory")
        with self._lock:
            result = super().__torch_dispatch__(func, types, args, kwargs)
            for each in result if isinstance(result, tuple | list) else [result]:
                if isinstance(each, FakeTensor):
                    self._count(each.untyped_storage())
        return result

    def _read(self, source, dtype, queued):
        if not queued:
            self.waits("a read of the device")
        return torch.full(source.shape, bool(queued) and dtype == torch.bool, dtype=dtype)

    def _count(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self._add(size := storage.nbytes())
            weakref.finalize(storage, self._add, -size)

    def _add(self, size):
        with self._lock:
            self.held += size
            self.peak = max(self.peak, self.held)

    def pin(self, tensor):
        self._pinned.add((copy := tensor.clone()).untyped_storage())
        return copy

    def launch(self, kernel, args, kwargs, grid):
        self.counts[kernel.__name__] += 1
        if max(grid[1:], default=0) >= 2**16:
            self.complain(f"{kernel.__name__} has the grid {grid}")
        floats, variant = set(), [kernel.__name__]
        rules = {each.name: each for each in kernel.params}
        for name, value in [*zip(kernel.arg_names, args, strict=False), *kwargs.items()]:
            rule = rules.get(name)
            exact = rule is None or rule.is_constexpr
            variant.append(value if exact else _specialised(value, not rule.do_not_specialize))
            fields = value._asdict() if hasattr(value, "_asdict") else {name: value}
            for field, each in fields.items():
                if isinstance(each, torch.Tensor):
                    wanted = _OTHERWISE.get((type(value).__name__, field)) or _TYPES.get(field)
                    self._check(
                        f"{kernel.__name__}'s {field}", each, wanted, field in _STRIDED.split()
                    )
                    floats |= {each.dtype} & {torch.float16, torch.bfloat16}
        self.variants.add(tuple(variant))
        if len(floats) > 1:
            self.complain(f"{kernel.__name__} is given both kinds of 16-bit float")

    def _check(self, what, tensor, dtype=None, strided=False):
        if not tensor.is_cuda:
            self.complain(f"{what} is on {tensor.device}")
        if dtype and tensor.dtype != dtype:
            self.complain(f"{what} has {tensor.dtype}")
        if not (tensor.is_contiguous() or (strided and tensor[:1].is_contiguous())):
            self.complain(f"{what} has gaps")

    def communicate(self, name, end, what, tensor):
        self._check(f"NCCL's {what}", tensor)
        call = (name, end), (what, tensor.numel(), str(tensor.dtype))
        if self._own.graph is not None:
            self._own.graph.calls.append(call)
        else:
            self.calls[call[0]].append(call[1])

    def unmatched(self):
        """The groups and links whose ends have made other calls."""
        by_name = defaultdict(set)
        for (name, _), calls in list(self.calls.items()):
            by_name[name].add(tuple(calls))
        return [name for name, kinds in by_name.items() if len(kinds) > 1]

    @contextmanager
    def during(self, phase, graph=None):
        before, self._own.phase, self._own.graph = self._own.phase, phase, graph
        try:
            yield
        finally:
            self._own.phase, self._own.graph = before, None


class _Nccl:
    """Notes each call, and hands it on."""

    def __init__(self, gpu, store, rank, size):
        self._gpu, self._rank = gpu, rank
        store.compare_set("name", "", str(id(self)))
        self._name = store.get("name").decode()
        self._group = FakeProcessGroup._create_internal(rank, size)

    def _together(self, what, tensor, options):
        if options.asyncOp:
            self._gpu.complain(f"{what} leaves the compute stream")
        self._gpu.communicate(self._name, self._rank, what, tensor)

    def allreduce(self, tensors, options):
        self._together("all-reduce", tensors[0], options)
        self._group.allreduce(tensors, options)

    def broadcast(self, tensors, options):
        self._together("broadcast", tensors[0], options)
        self._group.broadcast(tensors, options)

    def _allgather_base(self, out, own, options):
        self._together("all-gather", own, options)
        self._group._allgather_base(out, own, options)

    def send(self, tensors, peer, tag):
        self._gpu.communicate(f"{self._name} {self._rank}>{peer}", "from", "message", tensors[0])
        return self._group.send(tensors, peer, tag)

    def recv(self, tensors, peer, tag):
        self._gpu.communicate(f"{self._name} {peer}>{self._rank}", "to", "message", tensors[0])
        return self._group.recv(tensors, peer, tag)

    def abort(self):
        self._gpu.counts["aborts"] += 1


def _lend_device_guard():
    """A build with no CUDA has no guard for that device, and indexing asks for one. The CPU's does
    nothing."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[1] or guards[0]


def install():
    """For the rest of the process, and in every thread that starts from now on."""
    gpu = FakeGpu()
    _lend_device_guard()

    class Queue:
        """A stream, or an event in one."""

        def __init__(self, *_):
            self.wait_stream = self.wait_event = lambda _: None
            self.record_event = Queue

        def synchronize(self):
            gpu.waits("a wait for the device")

    class Graph:
        def __init__(self):
            self.calls = []

        def replay(self):
            gpu.counts["replays"] += 1
            for end, call in self.calls:
                gpu.calls[end].append(call)

    def register(address, size, flags):
        gpu.registered[address] = size
        return 0

    card = SimpleNamespace(name="A fake GPU", major=9, minor=0, multi_processor_count=132)
    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=gpu.registered.pop)
    ignored = ["_lazy_init", "init", "set_device", "empty_cache", "graph_pool_handle"]
    vars(torch.cuda).update(
        dict.fromkeys(ignored, lambda *_: None),
        device=lambda _: nullcontext(),
        stream=lambda _: nullcontext(),
        current_device=lambda: 0,
        get_device_properties=lambda _: card,
        Stream=Queue,
        current_stream=Queue,
        CUDAGraph=Graph,
        graph=lambda graph, **_: gpu.during("recording", graph),
        cudart=lambda: runtime,
        reset_peak_memory_stats=lambda _: setattr(gpu, "peak", gpu.held),
        max_memory_reserved=lambda _: gpu.peak,
        memory_reserved=lambda _: gpu.held,
        mem_get_info=lambda _: (MEMORY - gpu.held, MEMORY),
    )
    limits = SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": 227 * 1024})
    driver.set_active(SimpleNamespace(utils=limits))
    JITFunction.run = lambda kernel, *args, grid, warmup, **more: gpu.launch(
        kernel, args, more, grid
    )
    torch.Tensor.pin_memory = lambda tensor: gpu.pin(tensor)
    collectives.nccl_group = lambda store, rank, size, _: _Nccl(gpu, store, rank, size)

    def inside(context, function):
        @wraps(function)
        def wrapped(*args):
            with context():
                return function(*args)

        return wrapped

    for kind, name in ((Executor, "forward"), (Executor, "sample"), (EarlierStage, "run")):
        setattr(kind, name, inside(lambda: gpu.during("step"), getattr(kind, name)))
    threading.Thread.run = inside(lambda: gpu, threading.Thread.run)
    gpu.__enter__()
    return gpu
