"""Finds state that forward carries from one call to the next, in a module's attributes or in an argument.

Most changes to them are harmless: a cache, or an activation kept for inspection. They count if they replace an
entry of the state dict, if they add up values as a metric does, or if a second call gives another result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ipu_kit.capture.dataflow import Dataflow
from ipu_kit.capture.findings import STATE_FIX
from ipu_kit.capture.module.generators import preserved_generators
from ipu_kit.capture.module.objects import parts, same_objects
from ipu_kit.capture.module.outputs import named_outputs
from ipu_kit.capture.module.state import own_attributes
from ipu_kit.capture.sites import forward_line, source_line
from ipu_kit.capture.tensors import patched
from ipu_kit.errors import Problem

# torch's recurrent layers refresh these when their parameters are swapped.
_BOOKKEEPING = frozenset(["_flat_weights", "_flat_weight_refs"])
_TOTAL_FIX = (
    "Return what it needs as outputs and update it outside the model, or keep the total in a buffer "
    "(register_buffer)."
)
OBJECT_FIX = (
    "Pass tensors, alone or in a tuple, list, dict or dataclass, and return the new ones as outputs. "
    "A transformers model needs no cache with use_cache=False."
)


@dataclass(frozen=True)
class _Change:
    path: str
    module: nn.Module
    name: str
    source: str
    holds_results: bool  # tensors that vary

    def problem(self, message: str, fix: str) -> Problem:
        return Problem("capture", message, fix, self.path, self.source)


class CarriedState:
    def __init__(self, model: nn.Module, arguments: Mapping[str, Any], flow: Dataflow) -> None:
        """`arguments` are those of forward that are fixed at the build."""
        self._modules = dict(model.named_modules())
        self._module_ids = set(map(id, self._modules.values()))
        self._arguments = arguments
        self._flow = flow
        self._lines: dict[tuple[int, str], str] = {}
        self.lost: list[Problem] = []
        self.warnings: list[str] = []
        self._suspects: list[Problem] = []
        self._changes: list[_Change] = []
        self._totals: dict[str, list[_Change]] = {}  # by module

    @contextmanager
    def watching(self, kept: Callable[[], list[Tensor]]) -> Iterator[None]:
        """`kept` gives the buffers whose replacement is no loss."""
        before = {path: self._attributes(module) for path, module in self._modules.items()}
        given = {name: parts(value) for name, value in self._arguments.items()}
        for path, module in self._modules.items():
            for name in own_attributes(module):
                for memory in map(self._flow.memory, _tensors(before[path][name])):
                    memory.attributes = frozenset() if memory.varying else frozenset([id(memory)])
        stock = nn.Module.__setattr__

        def assign(module: nn.Module, name: str, value: Any) -> None:
            self._lines[id(module), name] = source_line()
            stock(module, name, value)

        with patched(nn.Module, __setattr__=assign):
            yield
        harmless = set(map(id, kept()))
        for path, module in self._modules.items():
            for name, new in self._attributes(module).items():
                old = before[path].get(name, [])
                is_kept = name in module._buffers and not harmless.isdisjoint(map(id, old))
                if name not in _BOOKKEEPING and not is_kept and not _only_fills_in(old, new):
                    self._note_change(path, module, name, old, new)
        for name, value in self._arguments.items():
            self._note_argument(name, given[name], parts(value))

    def _attributes(self, module: nn.Module) -> dict[str, list[Any]]:
        """Each attribute as the objects that make it up."""
        values = {**own_attributes(module), **module._parameters, **module._buffers}
        return {name: parts(value, self._module_ids) for name, value in values.items()}

    def _note_change(self, path: str, module: nn.Module, name: str, old: list[Any], new: list[Any]) -> None:
        source = self._lines.get((id(module), name)) or forward_line(module)
        change = _Change(path, module, name, source, self._flow.varies(_tensors(new)))
        if name not in {**module._parameters, **module._buffers}.keys() - module._non_persistent_buffers_set:
            message = (
                f"forward changes '{name}', and its next call depends on that. The device would lose it."
            )
            self._suspects.append(change.problem(message, STATE_FIX))
            self._changes.append(change)
            if self._builds_on(_tensors(old), _tensors(new)):
                self._totals.setdefault(path, []).append(change)
        elif name != "num_batches_tracked" and old and not self._same_values(old[0], new[0]):
            message = f"forward replaces '{name}'. The device would lose that update."
            self.lost.append(change.problem(message, STATE_FIX))

    def _note_argument(self, name: str, old: list[Any], new: list[Any]) -> None:
        if not same_objects(old, new):
            message = f"forward changes the {type(old[0]).__name__} '{name}'. A run would leave it as it is."
            problem = Problem("capture", message, OBJECT_FIX, "", forward_line(self._modules[""]))
            (self.lost if self._flow.varies(_tensors(new)) else self._suspects).append(problem)

    def _builds_on(self, old: list[Tensor], new: list[Tensor]) -> bool:
        """Whether a new, varying tensor is computed from one that it has replaced."""
        old_memories, new_memories = ([*map(self._flow.memory, tensors)] for tensors in (old, new))
        replaced = set(map(id, old_memories)).difference(map(id, new_memories))
        return any(memory.varying and memory.attributes & replaced for memory in new_memories)

    def _same_values(self, old: Tensor | None, new: Tensor | None) -> bool:
        if old is None or new is None:
            return False
        return old.is_set_to(new) or (not self._flow.varies(new) and torch.equal(old, new))

    def problems_on_repeat(self, forward: Callable[[], Any]) -> list[Problem]:
        """Call `forward` twice, from the model's first state, if the trace saw it change anything."""
        if not self._suspects:
            return []
        watched = [change for change in self._changes if change.holds_results]
        outputs, held = [], []
        try:
            with self._flow, torch.no_grad():  # the former keeps it from writing to the model
                for _ in range(2):
                    with preserved_generators():
                        outputs.append([tensor.clone() for tensor in named_outputs(forward()).values()])
                    held.append([self._held(change) for change in watched])
        except Exception:
            # A first call that fails outside the trace, on a half or meta model, proves nothing.
            return self._suspects if outputs else self._lost_totals()
        if not _equal(*outputs):
            return self._suspects
        for change, first, second in zip(watched, *held):
            if len(first) != len(second) and not hasattr(change.module, "add_state"):  # torchmetrics has that
                where = f"{change.path}.{change.name}".lstrip(".")
                self.warnings.append(f"forward adds tensors to '{where}', but a session's runs will not.")
            elif not _equal(first, second):
                self._totals.setdefault(change.path, []).append(change)
        return self._lost_totals()

    def _held(self, change: _Change) -> list[Tensor]:
        return [tensor.clone() for tensor in _tensors(self._attributes(change.module).get(change.name, []))]

    def _lost_totals(self) -> list[Problem]:
        problems = []
        for changes in self._totals.values():
            names = ", ".join(dict.fromkeys(f"'{change.name}'" for change in changes))
            message = f"forward accumulates state in {names} from call to call. The device would lose it."
            problems.append(changes[0].problem(message, _TOTAL_FIX))
        return problems


def _only_fills_in(old: list[Any], new: list[Any]) -> bool:
    """Whether nothing changed but names that were None inside an object, such as a config's `problem_type`."""
    return (
        same_objects(old[:1], new[:1])
        and len(old) == len(new)
        and all(
            first is second or (first is None and isinstance(second, str)) for first, second in zip(old, new)
        )
    )


def _tensors(objects: list[Any]) -> list[Tensor]:
    return [item for item in objects if isinstance(item, Tensor)]


def _equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)
        for a, b in zip(first, second)
    )
