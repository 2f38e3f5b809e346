"""A session's state dict: whole tensors under the model's own names, wherever each really lives."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from ipu_kit.backends.base import Backend
from ipu_kit.capture.tensors import to_numpy, to_torch
from ipu_kit.errors import CheckpointError, ConfigError, near_matches, warn
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.precision import HalfRange
from ipu_kit.graph.updates import updates
from ipu_kit.optim.state import listing

_VALUES_IN_A_PART = 1 << 25
_SAMPLED_VALUES = 1000  # of each parameter, to see whether it was edited


class Weights:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self._graph, self._backend = graph, backend
        self._on_host = {
            name: np.array(entry.value)
            for name, entry in graph.state.items()
            if graph.weights.keys().isdisjoint(entry.layout.tensors) and entry.value is not None
        }
        self._micro_batches = 0  # trained on by one replica since the counters were last brought up to date
        self.loads = 0
        self._own_infinities: dict[str, int] = {}
        self._saved = {name: entry for name, entry in graph.state.items() if entry.persistent}
        self.is_stateful = bool(updates(graph))
        self._first_state = {name: _snapshot(graph.state[name].value) for name in self._written()}
        self._warn_of_idle_statistics()

    def _warn_of_idle_statistics(self) -> None:
        """torch updates a BatchNorm even if nothing reads its result. PopART drops it."""
        counted = (name.rpartition(".")[0] for name, entry in self._graph.state.items() if entry.increment)
        idle = [module for module in counted if f"{module}.running_mean" in self._on_host]
        if idle and not self._graph.training:
            warn(
                f"The running statistics of {listing(map(repr, idle))} stay as they are in an inference session."
            )
        elif idle:
            warn(
                f"The running statistics of {listing(map(repr, idle))} stay as they are: neither the loss nor "
                "an output depends on the layer. Name its result in `outputs` to have them updated."
            )

    def note_training(self, micro_batches: int) -> None:
        self._micro_batches += micro_batches

    def arrays(self, names: Collection[str] | None = None) -> dict[str, np.ndarray]:
        entries = {name: self._graph.state[name] for name in (self._saved if names is None else names)}
        on_device = [entry for name, entry in entries.items() if name not in self._on_host]
        parts = self._backend.read([tensor for entry in on_device for tensor in entry.layout.tensors])
        self._update_counters()
        return {
            name: self._on_host[name].copy() if name in self._on_host else entry.layout.join(parts)
            for name, entry in entries.items()
        }

    def state_dict(self, names: Collection[str] | None = None) -> dict[str, torch.Tensor]:
        state = {}
        for name, array in self.arrays(names).items():
            entry = self._graph.state[name]
            state.update(dict.fromkeys((name, *entry.aliases), to_torch(array, entry.host_dtype)))
        broken = [name for name in state if name in self._graph.state and self._is_broken(name, state[name])]
        if broken:
            warn(
                f"The weights {listing(map(repr, broken))} are not finite. Go back to an earlier checkpoint. "
                "Then look for NaN in the data, lower the learning rate, or under fp16 set loss_scaling='auto'."
            )
        return state

    def frozen(self) -> set[str]:
        """The parameters that no update changes."""
        trained = self._holding({name for name, weight in self._graph.weights.items() if weight.trainable})
        return {name for name, entry in self._saved.items() if entry.is_parameter}.difference(
            trained, self._first_state
        )

    def share_of(self, names: Collection[str]) -> float:
        sizes = {name: math.prod(entry.shape) for name, entry in self._saved.items()}
        return sum(sizes[name] for name in names) / max(1, sum(sizes.values()))

    def placeholders(self, chosen: Callable[[str], bool]) -> dict[str, torch.Tensor]:
        """The state dict on the meta device."""
        return {
            alias: torch.empty(entry.shape, dtype=getattr(torch, entry.host_dtype), device="meta")
            for name, entry in self._saved.items()
            if chosen(name)
            for alias in (name, *entry.aliases)
        }

    def parts(self, chosen: Callable[[str], bool]) -> Iterator[dict[str, torch.Tensor]]:
        """The state dict a part at a time, so that saving needs no whole copy."""
        names: list[str] = []
        values = 0
        for name, entry in self._saved.items():
            if not chosen(name):
                continue
            if names and values + math.prod(entry.shape) > _VALUES_IN_A_PART:
                yield self.state_dict(names)
                names, values = [], 0
            names.append(name)
            values += math.prod(entry.shape)
        yield self.state_dict(names)

    def _is_broken(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether it holds NaN, or more infinities than the model came with, as a mask does."""
        array = to_numpy(tensor, repr(name))
        if np.isfinite(array).all():
            return False
        if name not in self._own_infinities:  # Counted once, since `sync` writes over the model's values.
            own = self._graph.state[name].value
            self._own_infinities[name] = 0 if own is None else int(np.isinf(own).sum())
        return bool(np.isnan(array).any() or np.isinf(array).sum() > self._own_infinities[name])

    def checked(self, state: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """`state` as arrays for `load`, or an error that names all that does not fit."""
        if not isinstance(state, Mapping):
            raise CheckpointError(
                f"A state dict maps names to tensors, and this is a {type(state).__name__}."
            )
        entries = self._saved
        known = {alias for name, entry in entries.items() for alias in (name, *entry.aliases)}
        arrays, missing, faults = {}, [], []
        for name, entry in entries.items():
            given = [
                to_numpy(state[key], repr(key), CheckpointError)
                for key in (name, *entry.aliases)
                if key in state
            ]
            if not given and entry.baked and name in self._on_host:  # It could not change anyway.
                arrays[name] = self._on_host[name]
            elif not given:
                missing.append(name)
            elif given[0].shape != entry.shape:
                faults.append(f"{name!r} has shape {list(given[0].shape)}, not {list(entry.shape)}")
            elif not all(_same(given[0], other) for other in given[1:]):
                faults.append(
                    f"{name!r} is tied to {listing(map(repr, entry.aliases))}, but their values differ"
                )
            elif entry.baked and name in self._on_host and not _same(given[0], self._on_host[name]):
                faults.append(
                    f"{name!r} differs from the constant compiled in (load it into the model and build again)"
                )
            else:
                arrays[name] = given[0]
        extra = [key for key in state if key not in known]
        faults[:0] = [
            f"{kind} {listing(map(repr, names))}"
            for kind, names in (("it lacks", missing), ("it has the unknown", extra))
            if names
        ]
        if faults:
            hint = near_matches(extra[0], missing) if extra else ""
            raise CheckpointError(
                f"The state does not fit the model, and nothing was loaded: {'; '.join(faults)}.{hint}"
            )
        if problems := HalfRange(self._graph).weight_problems(arrays):
            raise CheckpointError(f"Nothing was loaded. {' '.join(map(str, problems))}", problems)
        return arrays

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._write(arrays)
        self.loads += 1

    def reset_state(self) -> None:
        self._write(self._first_state)

    def _write(self, arrays: Mapping[str, np.ndarray]) -> None:
        parts = {}
        for name, array in arrays.items():
            if name in self._on_host:
                continue
            try:
                parts.update(self._graph.state[name].layout.split(array))
            except ConfigError as error:  # from quantisation
                raise CheckpointError(f"Nothing was loaded, because of {name!r}. {error}") from None
        self._backend.write(parts)
        self._on_host = {name: arrays.get(name, old).astype(old.dtype) for name, old in self._on_host.items()}
        self._micro_batches = 0

    def copy_into(self, module: torch.nn.Module) -> None:
        """Only what has changed is copied, so that fp16 or quantisation does not round the rest."""
        own = {**dict(module.named_buffers(remove_duplicate=False)), **module.state_dict(keep_vars=True)}
        trained = self._holding({name for name, weight in self._graph.weights.items() if weight.trainable})
        names = {*self._first_state, *(self._saved if self.loads else trained)}
        with torch.no_grad():
            for name, tensor in self.state_dict(sorted(names)).items():
                if name not in own or own[name].shape != tensor.shape:
                    raise CheckpointError(
                        f"The model's {name!r} was removed or resized after the session was built."
                    )
                own[name].copy_(tensor)

    def _written(self) -> list[str]:
        """The buffers that forward writes."""
        tensors = set(updates(self._graph))
        for node in self._graph.nodes:
            if node.op == "BatchNormalization" and len(node.outputs) > 1:
                tensors.update(node.inputs[3:])
        return [
            *self._holding(tensors),
            *(name for name, entry in self._graph.state.items() if entry.increment),
        ]

    def _holding(self, tensors: set[str]) -> list[str]:
        return [
            name for name, entry in self._graph.state.items() if not tensors.isdisjoint(entry.layout.tensors)
        ]

    def _update_counters(self) -> None:
        for name, value in self._on_host.items():
            if self._graph.state[name].increment:
                value += self._graph.state[name].increment * self._micro_batches
        self._micro_batches = 0


def _snapshot(value: np.ndarray | None) -> np.ndarray:
    """`sync` writes to the model's memory. A read-only array, such as an empty cache, is not the model's."""
    array = np.asarray(value)
    return array.copy() if array.flags.writeable else array


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=True)


_writes_so_far = attrgetter("_version")


class ModelWatch:
    def __init__(self, module: torch.nn.Module | None) -> None:
        parameters = () if module is None else module.parameters()
        self._parameters = [parameter for parameter in parameters if not parameter.is_inference()]
        self.accept()

    def accept(self) -> None:
        """Take the model as it is now for what the session knows."""
        self._writes, self._values = sum(map(_writes_so_far, self._parameters)), self._sample()

    def _sample(self) -> list[bytes]:
        flat = (each.detach().flatten() for each in self._parameters if not each.is_meta)
        return [x[:: len(x) // _SAMPLED_VALUES + 1].cpu().double().numpy().tobytes() for x in flat]

    def warn_of_edits(self, *, by_value: bool = False) -> None:
        """torch counts no write through `.data`. To find one `by_value` is too slow for every step."""
        is_written = sum(map(_writes_so_far, self._parameters)) != self._writes
        if is_written or (by_value and self._sample() != self._values):
            self.accept()
            warn(
                "The torch model's weights were changed after the session took them. The session keeps its own, "
                "and `sync` writes those over the model's. To train on from the model's, call "
                "session.load_state_dict(model.state_dict()), and load_optimizer_state_dict after a torch step."
            )
