"""The model's tensors during a trace: stand-ins take their place, and everything is put back afterwards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ipu_kit.capture.float_types import FloatTypes
from ipu_kit.capture.module.objects import parts, preserved
from ipu_kit.capture.tensors import dtype_name, lazy_zeros, to_array, watched
from ipu_kit.errors import ModelError, Problem, raise_problems
from ipu_kit.graph.onnx_import import safe_name
from ipu_kit.graph.state import StateEntry, Whole

_BLANK = torch.nn.Module()


@dataclass(eq=False)
class Slot:
    """One parameter or buffer, under all its names."""

    original: torch.Tensor
    stand_in: torch.Tensor
    names: list[str]
    persistent: bool
    trainable: bool
    is_counter: bool = False  # a BatchNorm's num_batches_tracked
    increment: int = 0
    is_written: bool = False  # a buffer that is traced as a variable, because forward writes it
    was_written: bool = False  # in this trace
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_weight(self) -> bool:
        return self.is_written or (self.persistent and self.original.is_floating_point())

    @property
    def may_be_written(self) -> bool:
        return not self.is_counter and not isinstance(self.original, torch.nn.Parameter)

    def entry(self, *, read: bool) -> StateEntry:
        original = self.original
        return StateEntry(
            value=None if original.is_meta else to_array(original),
            shape=tuple(original.shape),
            host_dtype=dtype_name(original.dtype),
            layout=Whole(safe_name(self.name)),
            is_parameter=isinstance(original, torch.nn.Parameter),
            aliases=tuple(self.names[1:]),
            baked=read and not self.is_weight and not self.is_counter,
            increment=self.increment,
            persistent=self.persistent,
        )


def traced_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A new tensor object on the CPU, in fp32 if it is a float. It shares memory with `tensor` if it can."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return lazy_zeros(tensor, dtype) if tensor.is_meta else tensor.detach().to("cpu", dtype)


class ModelState:
    def __init__(self, model: torch.nn.Module, trained: Collection[str], keep_modes: bool = False) -> None:
        _refuse_unreadable(model)
        self._model, self._keep_modes = model, keep_modes
        parameters = dict(model.named_parameters(remove_duplicate=False))
        self._trained = {id(parameters[name]) for name in trained if name in parameters}
        self._slots: dict[int, Slot] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor):
                # A layer's own state_dict may detach in spite of keep_vars, as PyTorch Geometric 2.3's Linear does.
                own = parameters.get(name, tensor)
                is_own = own.data_ptr() == tensor.data_ptr() and own.shape == tensor.shape
                self._slot(own if is_own else tensor, persistent=True).names.append(name)
        for path, module in model.named_modules():
            self._add_module(path, module)

    @property
    def slots(self) -> list[Slot]:
        return list(self._slots.values())

    def float_types(
        self, inputs: Collection[torch.Tensor], varies: Callable[[torch.Tensor], bool] = lambda _: False
    ) -> FloatTypes:
        """Under which the stand-ins show the model its own dtypes."""
        weights = [
            slot.original for slot in self.slots if slot.persistent and slot.original.is_floating_point()
        ]
        types = FloatTypes(weights, inputs, varies)
        for slot in self.slots:
            types.declare(slot.stand_in, slot.original, is_weight=True)
        return types

    def _slot(self, tensor: torch.Tensor, *, persistent: bool) -> Slot:
        if id(tensor) not in self._slots:
            trainable = id(tensor) in self._trained
            stand_in = traced_copy(tensor)
            if isinstance(tensor, torch.nn.Parameter):
                stand_in = torch.nn.Parameter(stand_in, requires_grad=trainable)
                vars(stand_in).update(vars(tensor))
            elif not tensor.is_meta:
                stand_in = stand_in.clone()  # BatchNorm writes to its statistics
            self._slots[id(tensor)] = Slot(tensor, watched(stand_in), [], persistent, trainable)
        return self._slots[id(tensor)]

    def _add_module(self, path: str, module: torch.nn.Module) -> None:
        table: dict[str, Any]
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None:
                    slot = self._slot(tensor, persistent=key not in module._non_persistent_buffers_set)
                    slot.names = slot.names or [f"{path}.{key}".lstrip(".")]
                    slot.places.append((table, key))
                    slot.is_counter = key == "num_batches_tracked" and not tensor.is_floating_point()

    @contextmanager
    def swapped(self, training: bool) -> Iterator[None]:
        """Put the stand-ins and the modes of the capture in place."""
        with preserved(_holders(self._model)):
            if not self._keep_modes and not (training and self._model.training):
                self._model.train(training)
            for module in self._model.modules():
                _undo_compile(module)
            for slot in self.slots:
                for table, key in slot.places:
                    table[key] = slot.stand_in
            yield

    def rewind(self) -> None:
        """Give the written buffers their first values again. Call it during a swap."""
        for slot in (slot for slot in self.slots if slot.is_written):
            first = traced_copy(slot.original).clone()
            for table, key in slot.places:
                table[key] = first

    def count_batches(self) -> None:
        """Note how far forward advanced each counter. Call it before the swap ends."""
        for slot in self.slots:
            if slot.is_counter:
                table, key = slot.places[0]
                slot.increment = int(table[key]) - int(traced_copy(slot.original))

    def problems(self) -> list[Problem]:
        message, fix = (
            "has a hook on its gradient, which would not run on the device.",
            "Remove it for the build.",
        )
        hooked = [slot for slot in self.slots if slot.trainable and slot.original._backward_hooks]
        return [
            *(Problem("gradient", f"'{slot.name}' {message}", fix) for slot in hooked),
            *self._shared_memory(),
        ]

    def _shared_memory(self) -> Iterator[Problem]:
        """Parameters that are tied through `.data`, which an optimizer updates twice in one place."""
        owners: dict[int, Slot] = {}
        for slot in self.slots:
            if slot.is_weight and slot.original.numel() and not slot.original.is_meta:
                first = owners.setdefault(slot.original.data_ptr(), slot)
                if first is not slot and (first.trainable or slot.trainable):
                    yield Problem(
                        "capture",
                        f"'{slot.name}' and '{first.name}' are different parameters in the same memory.",
                        "Tie them by assigning the parameter itself, not its `.data`, or clone one of them.",
                    )


def _undo_compile(module: torch.nn.Module) -> None:
    """torch.compile changes no result, but cannot be traced."""
    if "_orig_mod" in module._modules:
        vars(module)["forward"] = module._modules["_orig_mod"]
    vars(module).pop("_compiled_call_impl", None)


def own_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Those that are not torch's bookkeeping, and no parameter, buffer or submodule."""
    return {name: value for name, value in vars(module).items() if name not in vars(_BLANK)}


def _holders(model: torch.nn.Module) -> Iterator[Any]:
    """The objects that a forward may change."""
    modules = set(map(id, model.modules()))
    for module in model.modules():
        yield vars(module)
        yield from (value for value in vars(module).values() if isinstance(value, (dict, set)))
        for value in own_attributes(module).values():
            yield from parts(value, modules)


def _refuse_unreadable(model: torch.nn.Module) -> None:
    problems = []
    for path, module in model.named_modules():
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if isinstance(module, torch.jit.ScriptModule):
            raise ModelError(
                f"{f'The module {path!r}' if path else 'The model'} is compiled with TorchScript, which hides "
                "its scopes. Pass the original torch.nn.Module, or an ONNX export of it."
            )
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            fix = "Call the model once on an example before the build."
            problems.append(Problem("capture", "This lazy module has no weights yet.", fix, path))
        elif any(_is_exotic(tensor) for tensor in tensors if tensor is not None):
            message = "This module holds sparse, quantized or complex weights, which PopART cannot."
            problems.append(Problem("dtype", message, "Store them as dense real tensors.", path))
    raise_problems(problems)


def _is_exotic(tensor: torch.Tensor) -> bool:
    is_saved_complex = tensor.is_complex() and isinstance(tensor, torch.nn.Parameter)
    return tensor.layout != torch.strided or tensor.is_quantized or is_saved_complex
