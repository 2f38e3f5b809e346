"""Finds state that forward carries from one call to the next by assigning to a module's attributes.

Most such assignments are harmless: a cache, or an activation kept for inspection. They count only if they
replace an entry of the state dict, or if a second call on the same inputs gives another result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ipu_kit.capture.dataflow import Dataflow
from ipu_kit.capture.findings import STATE_FIX
from ipu_kit.capture.module.generators import preserved_generators
from ipu_kit.capture.module.outputs import named_outputs
from ipu_kit.capture.sites import forward_line, source_line
from ipu_kit.capture.tensors import patched
from ipu_kit.errors import Problem

# torch's recurrent layers refresh these when their parameters are swapped.
_BOOKKEEPING = frozenset(["_flat_weights", "_flat_weight_refs"])


class CarriedState:
    def __init__(self, model: nn.Module, flow: Dataflow) -> None:
        self._modules = dict(model.named_modules())
        self._flow = flow
        self._lines: dict[tuple[int, str], str] = {}
        self.lost: list[Problem] = []
        self._suspects: list[Problem] = []

    @contextmanager
    def watching(self, kept: Callable[[], list[Tensor]]) -> Iterator[None]:
        """`kept` gives the buffers whose replacement is no loss."""
        before = {path: _attributes(module) for path, module in self._modules.items()}
        stock = nn.Module.__setattr__

        def assign(module: nn.Module, name: str, value: Any) -> None:
            self._lines[id(module), name] = source_line()
            stock(module, name, value)

        with patched(nn.Module, __setattr__=assign):
            yield
        harmless = set(map(id, kept()))
        for path, module in self._modules.items():
            for name, new in _attributes(module).items():
                old = before[path].get(name, [])
                is_kept = name in module._buffers and not harmless.isdisjoint(map(id, old))
                if name not in _BOOKKEEPING and not is_kept and not _same_objects(old, new):
                    self._note_change(path, module, name, old, new)

    def _note_change(self, path: str, module: nn.Module, name: str, old: list[Any], new: list[Any]) -> None:
        source = self._lines.get((id(module), name)) or forward_line(module)
        is_saved = (
            name in {**module._parameters, **module._buffers}.keys() - module._non_persistent_buffers_set
        )
        if not is_saved:
            message = (
                f"forward changes '{name}', and its next call depends on that. The device would lose it."
            )
            self._suspects.append(Problem("capture", message, STATE_FIX, path, source))
        elif name != "num_batches_tracked" and old and not self._same_values(old[0], new[0]):
            message = f"forward replaces '{name}'. The device would lose that update."
            self.lost.append(Problem("capture", message, STATE_FIX, path, source))

    def _same_values(self, old: Tensor | None, new: Tensor | None) -> bool:
        if old is None or new is None:
            return False
        return old.is_set_to(new) or (not self._flow.varies(new) and torch.equal(old, new))

    def problems_on_repeat(self, forward: Callable[[], Any]) -> list[Problem]:
        """Call `forward` twice, from the model's first state, if the trace saw it change any attribute."""
        if not self._suspects:
            return []
        results = []
        try:
            with self._flow, torch.no_grad():  # the former keeps it from writing to the model
                for _ in range(2):
                    with preserved_generators():
                        results.append([tensor.clone() for tensor in named_outputs(forward()).values()])
        except Exception:
            # A first call that fails outside the trace, on a half or meta model, proves nothing.
            return self._suspects if results else []
        first, second = results
        return [] if len(first) == len(second) and all(map(_equal, first, second)) else self._suspects


def _attributes(module: nn.Module) -> dict[str, list[Any]]:
    """Each attribute as the objects that make it up."""
    own = {name: value for name, value in vars(module).items() if name not in vars(_BLANK)}
    return {name: _parts(value) for name, value in {**own, **module._parameters, **module._buffers}.items()}


_BLANK = nn.Module()


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list) else [value]


def _same_objects(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(first is second for first, second in zip(old, new))


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
