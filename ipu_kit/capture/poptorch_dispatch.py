"""A dry run of PopTorch's dispatcher, which finds the operators that it could not compile.

PopTorch does not use our graph. It sees the ATen operators that torch's composite kernels leave, folds those of
constants, drops those that no result needs, and fails on any other for which it has no handler.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ipu_kit import spec
from ipu_kit.capture.example import Example
from ipu_kit.capture.module.generators import preserved_generators
from ipu_kit.capture.module.outputs import named_outputs
from ipu_kit.capture.module.state import ModelState, traced_copy
from ipu_kit.capture.sites import ScopeTracker, source_line
from ipu_kit.capture.tensors import is_device, map_leaves, tensors_in
from ipu_kit.errors import Problem

# On the CPU this picks a fused kernel. On any other device it is products and a softmax.
_ATTENTION = "scaled_dot_product_attention"
_COMPOSITE_KEYS = ("CompositeImplicitAutograd", "CompositeExplicitAutograd")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FIX = "Express it with other operators, or use runtime='popart'."


def dispatch_problems(
    module: torch.nn.Module, example: Example, loss: Any, *, training: bool, keep_modes: bool
) -> list[Problem]:
    """Run the module, and `loss` if it is a function, on `example`. The module is left as it was."""
    state, tracker = ModelState(module, (), keep_modes), ScopeTracker(module)
    inputs = {name: traced_copy(tensor).clone() for name, tensor in example.tensors.items()}
    weights = [slot.stand_in for slot in state.slots]
    dispatcher, example = _Dispatcher(tracker, [*inputs.values(), *weights]), example.with_tensors(inputs)

    def forward() -> list[Tensor]:
        values = example.model_values
        output = module(*values.values()) if example.positional else module(**values)
        results = list(named_outputs(output).values())
        if callable(loss) and example.target is not None:
            tracker.enter("loss", {})
            results.append(loss(output, example.values[example.target]))
        return results

    with state.swapped(training), tracker.installed(), preserved_generators(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            # Without autograd, composite operators reach the dispatcher whole.
            with torch.inference_mode(), _NoFastPaths(), dispatcher:
                results = forward()
        except RuntimeError:  # The capture reports a model's own errors. This is a kernel that the CPU lacks.
            return dispatcher.all_problems()
    return dispatcher.problems_behind([*results, *weights]) or []


class _NoFastPaths(TorchFunctionMode):
    """Under any such mode, torch's transformer layers leave out the fused kernels that only a CPU or GPU has."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(lambda leaf: "cpu" if is_device(leaf) else leaf, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Dispatcher(TorchDispatchMode):
    def __init__(self, tracker: ScopeTracker, sources: Iterable[Tensor]) -> None:
        super().__init__()
        self._tracker = tracker
        self._callers: list[str] = []
        # For the memory of each tensor that is no constant, the problems on the way to its values.
        self._behind: dict[StorageWeakRef, list[Problem]] = {_memory(tensor): [] for tensor in sources}

    def all_problems(self) -> list[Problem]:
        return list(dict.fromkeys(problem for problems in self._behind.values() for problem in problems))

    def problems_behind(self, tensors: Iterable[Tensor]) -> list[Problem] | None:
        """None if all of them are constants."""
        known = [self._behind[key] for key in map(_memory, tensors) if key in self._behind]
        return list(dict.fromkeys(problem for problems in known for problem in problems)) if known else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        takes_only_shape = name.endswith("_like") or name.startswith("new_")
        problems = self.problems_behind(tensors_in((args[takes_only_shape:], kwargs)))
        if problems is None:
            return func(*args, **kwargs)
        is_known = name == _ATTENTION or spec.poptorch_has(name)
        key = None if is_known else _composite_key(func)
        result = func(*args, **kwargs) if key is None else self._decomposed(name, func, key, args, kwargs)
        caller = self._callers[0] if self._callers else name
        if not is_known and key is None:
            within = f", which {caller}() uses" if caller.rstrip("_") != name.rstrip("_") else ""
            problems.append(self._problem("operator", f"PopTorch has no handler for aten::{name}{within}."))
        written = [arg for arg, formal in zip(args, func._schema.arguments) if _is_written(formal)]
        for tensor in tensors_in([result, written]):
            if tensor.is_complex() and not any(given.is_complex() for given in tensors_in(args)):
                problems.append(
                    self._problem("dtype", f"{caller}() makes a complex tensor, which PopTorch cannot hold.")
                )
            memory = _memory(tensor)
            self._behind[memory] = list(dict.fromkeys([*problems, *self._behind.get(memory, ())]))
        return result

    def _decomposed(self, name: str, func: Any, key: Any, args: Any, kwargs: Any) -> Any:
        self._callers.append(name)
        try:
            # A kernel for devices in general may refuse to run on the CPU, and its operator then passes.
            with self, suppress(RuntimeError):
                return func._op_dk(key, *args, **kwargs)
        finally:
            self._callers.pop()
        return func(*args, **kwargs)

    def _problem(self, kind: Any, message: str) -> Problem:
        source = source_line()
        return Problem(
            kind, message, _FIX, str(self._tracker.current), "" if source.startswith(_PACKAGE) else source
        )


def _composite_key(func: Any) -> Any:
    """The kernel that serves a device with none of its own, if there is one."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    keys = (getattr(torch._C.DispatchKey, name) for name in _COMPOSITE_KEYS)
    return next((key for key in keys if has_kernel(func.name(), key)), None)


def _is_written(formal: Any) -> bool:
    return formal.alias_info is not None and formal.alias_info.is_write


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
