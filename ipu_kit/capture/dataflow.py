"""Taint tracking: which memory holds values that vary from run to run.

It sits in the dispatcher, where no operator gets past it, so it also keeps the log of operators for the tape.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ipu_kit.capture.tensors import lazy_zeros, map_tensors, tensors_in
from ipu_kit.capture.trace.call import words

_TRIM_EVERY = 64 << 20  # bytes allocated
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class HeapTrimmer:
    """Returns the memory of freed activations to the system during a trace.

    glibc cannot reuse a freed tensor's block once the trace's small, lasting objects sit on both sides of it, so
    without this the process would grow by the size of every activation.
    """

    def __init__(self) -> None:
        self._allocated = 0

    def note_allocation(self, size: int) -> None:
        self._allocated += size
        if self._allocated > _TRIM_EVERY and _malloc_trim is not None:
            self._allocated = 0
            _malloc_trim(0)


# These read their tensor argument's shape and dtype only.
SHAPE_ONLY = frozenset(
    [f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")]
    + [f"new_{fill}" for fill in ("empty", "empty_strided", "zeros", "ones", "full", "tensor")]
    + ["new"]
)
# torch also tags operators as random that merely could be, such as attention with its dropout off.
_RANDOM = words(
    "rand rand_like randn randn_like randint randint_like randperm random bernoulli normal uniform multinomial "
    "exponential geometric cauchy log_normal poisson binomial native_dropout _standard_gamma "
    "_sample_dirichlet"
)
_VALUE_DEPENDENT_SHAPE = words(
    "nonzero masked_select unique_dim unique_consecutive _unique _unique2 bincount repeat_interleave "
    "_pack_padded_sequence"
)
SCALAR_READS = words("_local_scalar_dense equal allclose")
_UNINITIALIZED = words("empty empty_like empty_strided new_empty new_empty_strided")
_WORTH_SKIPPING = 1 << 14  # elements; below this the real operator is faster than its meta kernel


@dataclass
class StorageInfo:
    """What is known about one storage."""

    varying: bool = False  # depends on an input, a weight or random numbers
    writable: bool = False  # made during this call of forward, so writing to it changes no state
    read: bool = False
    from_meta: bool = False  # depends on a weight on the meta device, so its values mean nothing
    drawn: bool = False  # varies with random numbers alone
    attributes: frozenset[int] = frozenset()  # the ids of the modules' plain tensors that it comes from
    writes: int = 0


@dataclass
class Events:
    """What happened inside one torch function."""

    random: bool = False
    scalar_read: bool = False  # a varying tensor was turned into a number
    dynamic_shapes: list[str] = field(default_factory=list)


@dataclass
class Operator:
    """An ATen operator that has run on varying values, or drawn random ones."""

    func: Any
    name: str  # without the underscore of an in-place operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_enabled: bool
    writes: bool  # values, to its result
    result: Any = None


class Dataflow(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        # The weak references keep a freed storage's address from being used again.
        self._memories: dict[int, tuple[StorageWeakRef, StorageInfo]] = {}
        self.events = Events()
        self.refused_writes = 0
        self.log: list[Operator] | None = None
        self._meta_results: dict[Any, Any] = {}
        self._heap = HeapTrimmer()

    @contextmanager
    def logging(self, log: list[Operator] | None) -> Iterator[Any]:
        """Append the block's operators to `log`. None pauses the logging."""
        previous, self.log = self.log, log
        try:
            yield log
        finally:
            self.log = previous

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # saves torch the seconds that importing dynamo takes

    def memory(self, tensor: torch.Tensor) -> StorageInfo:
        try:
            storage = tensor.untyped_storage()
        except (NotImplementedError, RuntimeError):  # sparse tensors, and those inside vmap
            return self._storageless(tensor)
        if storage._cdata not in self._memories:
            self._memories[storage._cdata] = StorageWeakRef(storage), StorageInfo()
        return self._memories[storage._cdata][1]

    def _storageless(self, tensor: torch.Tensor) -> StorageInfo:
        functorch = torch._C._functorch
        if functorch.is_functorch_wrapped_tensor(tensor):
            return self.memory(functorch.get_unwrapped(tensor))
        return self.memory(tensor._values()) if tensor.is_sparse else StorageInfo()

    def varies(self, value: Any) -> bool:
        with torch._C.DisableTorchFunction():
            return any(self.memory(tensor).varying and tensor.numel() for tensor in tensors_in(value))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__.rstrip("_")
        operands = list(tensors_in((args, kwargs)))
        given = [self.memory(tensor) for tensor in operands]
        if _is_in_place(func) and not self.memory(operands[0]).writable:
            # The model stays as it is, even where the interceptor does not see the write.
            self.refused_writes += 1
            return args[0]
        read = [] if name in SHAPE_ONLY else [memory for memory, x in zip(given, operands) if x.numel()]
        varying, from_meta = any(memory.varying for memory in read), any(memory.from_meta for memory in read)
        if varying:
            self._note_value_use(name, args)
        self.events.random |= name in _RANDOM
        operator = self._log(func, name, args, kwargs, varying or name in _RANDOM)
        skip = from_meta and not func.is_view and any(tensor.numel() > _WORTH_SKIPPING for tensor in operands)
        result = self._without_computing(func, args, kwargs) if skip else _call(func, args, kwargs)
        if operator:
            operator.result = result
        if name in _UNINITIALIZED:
            result.zero_()  # leftovers in memory must not become constants of the graph
        for tensor in tensors_in(result):
            memory = self.memory(tensor)
            is_new = name == "lift_fresh" or all(memory is not other for other in given)
            if is_new or func._schema.is_mutable:
                memory.varying |= varying or name in _RANDOM
                memory.drawn = all(source.drawn for source in read if source.varying)
                memory.attributes = memory.attributes.union(*(source.attributes for source in read))
                memory.from_meta |= from_meta
                memory.writable |= is_new
                memory.writes += 1
                self._heap.note_allocation(tensor.numel() * tensor.element_size())
        return result

    def _without_computing(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Zeros in place of the operator's result. Meta kernels are slow, and layers repeat their calls."""
        if _is_in_place(func):
            return args[0]
        key = func, repr(map_tensors(lambda x: (x.shape, x.stride(), x.dtype), (args, kwargs)))
        if key not in self._meta_results:
            meta_args, meta_kwargs = map_tensors(_on_meta, (args, kwargs))
            if "device" in meta_kwargs:
                meta_kwargs["device"] = torch.device("meta")
            try:
                self._meta_results[key] = func(*meta_args, **meta_kwargs)
            except (
                NotImplementedError,
                RuntimeError,
            ):  # no meta kernel, or an error that the real one words better
                return func(*args, **kwargs)
        return map_tensors(lazy_zeros, self._meta_results[key])

    def _log(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], varies: bool) -> Operator | None:
        if self.log is None:
            return None
        in_place = func._schema.is_mutable and func.overloadpacket.__name__.endswith("_")
        writes = _is_in_place(func) or "out" in kwargs
        if varies:
            self.log.append(Operator(func, name, args, kwargs, torch.is_grad_enabled(), writes))
        if in_place or writes:
            target = kwargs.get("out", args[0] if args else None)
            if isinstance(target, torch.Tensor) and not (writes and self.memory(target).varying):
                self._keep_in_log(self.log, target)
        return self.log[-1] if varies else None

    def _keep_in_log(self, log: list[Operator], target: torch.Tensor) -> None:
        """The log is read later, and must not see the change that is coming to a constant, or to a shape."""
        memory = self.memory(target)
        alias = target.view(target.shape)

        def kept(tensor: torch.Tensor) -> torch.Tensor:
            if memory.varying:
                return alias if tensor is target else tensor
            return tensor.clone() if self.memory(tensor) is memory else tensor

        for operator in log:
            operator.args, operator.kwargs, operator.result = map_tensors(
                kept, (operator.args, operator.kwargs, operator.result)
            )

    def _note_value_use(self, name: str, args: Any) -> None:
        if name in SCALAR_READS:
            self.events.scalar_read = True
        elif name in _VALUE_DEPENDENT_SHAPE:
            self.events.dynamic_shapes.append(name.lstrip("_"))
        elif name == "index" and self.varies([index for index in tensors_in(args[1]) if is_mask(index)]):
            self.events.dynamic_shapes.append("indexing with a mask")


def _is_in_place(func: Any) -> bool:
    """Whether the operator writes values to its first argument."""
    return (
        func._schema.is_mutable
        and func.overloadpacket.__name__.endswith("_")
        and torch.Tag.inplace_view not in func.tags
    )


def is_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch 2.0 hands some operators a number in a tensor's place, and then does not take it back."""
    if func.__name__.startswith("bitwise_") and not isinstance(args[-1], torch.Tensor):
        return func.overloadpacket(*args, **kwargs)
    return func(*args, **kwargs)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
