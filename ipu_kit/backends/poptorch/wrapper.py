"""The module that PopTorch is given. It owns copies of the user's weights, and borrows the user's code.

PopTorch changes the classes of a model and of its parameters, and writes to them, so it never sees the user's.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.backends.poptorch.calls import Calls
from ipu_kit.backends.poptorch.scopes import Follower, Script
from ipu_kit.capture.example import read_example
from ipu_kit.capture.module.outputs import named_outputs, unused_name
from ipu_kit.capture.module.state import ModelState, Slot
from ipu_kit.capture.module.taps import Taps
from ipu_kit.errors import ModelError
from ipu_kit.graph.ir import WRITTEN_PORT, Graph
from ipu_kit.graph.losses import IGNORED_LABEL, LOSS_OUTPUT
from ipu_kit.graph.onnx_import import safe_name
from ipu_kit.graph.scope_settings import LOSS_SCOPE
from ipu_kit.prepare.passes import default_precision, effective_scopes, place
from ipu_kit.prepare.prepared import Prepared
from ipu_kit.prepare.request import Request

_Loss = Callable[[Tensor, Tensor], Tensor]


def _over_classes(function: Callable[..., Tensor]) -> _Loss:
    def loss(scores: Tensor, labels: Tensor) -> Tensor:
        labels = labels.reshape(-1).long()
        terms = function(scores.reshape(-1, scores.shape[-1]), labels, reduction="none")
        # torch's own mean is NaN where every label is ignored, and a sum could overflow in fp16.
        counted = (labels != IGNORED_LABEL).float().sum().clamp(min=1)
        return (terms.float().sum() / counted).to(scores.dtype)

    return loss


def _elementwise(function: _Loss) -> _Loss:
    return lambda output, target: function(output, target.reshape(output.shape).to(output.dtype))


NAMED_LOSSES = {
    "cross_entropy": _over_classes(functional.cross_entropy),
    "nll": _over_classes(functional.nll_loss),
    "mse": _elementwise(functional.mse_loss),
    "l1": _elementwise(functional.l1_loss),
    "bce_with_logits": _elementwise(functional.binary_cross_entropy_with_logits),
}


class Wrapper(torch.nn.Module):
    """Its tensors have the names that they have in the user's model, and so has PopTorch's optimizer state."""

    def __init__(self, program: Callable[[Wrapper, Sequence[Tensor]], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self._ipu_kit_program = program

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._ipu_kit_program(self, inputs)

    def add(self, name: str, tensor: Tensor) -> None:
        owner: torch.nn.Module = self
        *path, last = name.split(".")
        for component in path:
            owner = owner._modules.setdefault(component, torch.nn.Module())  # type: ignore[assignment]
        table: dict[str, Any] = (
            owner._parameters if isinstance(tensor, torch.nn.Parameter) else owner._buffers
        )
        table[last] = tensor

    def tensors(self) -> dict[str, Tensor]:
        """PopTorch puts others in their place while it traces."""
        return {**dict(self.named_parameters()), **dict(self.named_buffers())}


class Forward:
    """One micro-batch, from the graph's inputs to its outputs, both in the graph's order."""

    def __init__(self, poptorch: ModuleType, prepared: Prepared, request: Request) -> None:
        strategy, self._graph = prepared.strategy, prepared.graph
        self._poptorch, self._model, self._loss = poptorch, request.model, request.loss
        has_loss = request.loss is not None
        self._example = read_example(request.inputs, request.model, has_loss=has_loss, target=request.target)
        self._state = ModelState(
            request.model,
            prepared.optimizer.trained if prepared.optimizer else (),
            strategy.keep_module_modes,
        )
        precision = default_precision(strategy, prepared.lowered)
        self.script = Script(place(strategy, prepared.lowered), effective_scopes(strategy), precision)
        self.names = {safe_name(slot.name): slot.name for slot in self._state.slots}  # by the graph's

    def wrapper(self) -> Wrapper:
        wrapper = Wrapper(self._run)
        for slot in self._state.slots:
            wrapper.add(slot.name, self._copy(slot))
        return wrapper

    def inputs(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        """Copies, since PopTorch writes back to an input that the model changes in place."""
        return [
            torch.from_numpy(np.array(array, None if array.dtype.kind == "f" else port.host_dtype))
            for port, array in zip(self._graph.inputs, arrays)
        ]

    def _copy(self, slot: Slot) -> Tensor:
        if slot.original.is_meta:
            raise ModelError(
                f"The weight {slot.name!r} is on the meta device, so it has no values to run with."
            )
        type_ = self._graph.types.get(safe_name(slot.name)) if slot.is_weight else None
        dtype = torch.float16 if type_ is not None and type_.dtype == np.float16 else slot.stand_in.dtype
        tensor = slot.stand_in.detach().to(dtype).clone(memory_format=torch.contiguous_format)
        if not isinstance(slot.original, torch.nn.Parameter):
            return tensor
        # PopTorch trains whatever requires a gradient, whether the optimizer lists it or not.
        parameter = torch.nn.Parameter(tensor, requires_grad=slot.trainable)
        vars(parameter).update(vars(slot.original))
        return parameter

    def _run(self, wrapper: Wrapper, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        tensors = wrapper.tensors()
        for slot in self._state.slots:
            slot.stand_in = tensors[slot.name]
        weights = {id(slot.original): slot.stand_in for slot in self._state.slots}
        follower = Follower(self._poptorch, self._model, self.script)
        device = next(iter([*inputs, *tensors.values()])).device
        calls = Calls(self._poptorch, follower, weights, dropout=_is_random(self._graph), device=device)
        with self._state.swapped(self._graph.training), follower.installed():
            named = dict(zip((port.name for port in self._graph.inputs), inputs))
            with calls:
                outputs = self._outputs(follower, named)
            outputs.update({f"{WRITTEN_PORT}{name}": tensor for name, tensor in named.items()})
            if self._graph.training:
                follower.start(self.script.plan.blocks[-1])
                outputs[LOSS_OUTPUT] = self._poptorch.identity_loss(outputs[LOSS_OUTPUT], "none")
        return tuple(outputs[port.name] for port in self._graph.outputs)

    def _outputs(self, follower: Follower, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        example = self._example
        given = follower.cast({name: tensor for name, tensor in inputs.items() if name != example.target})
        inputs.update(given)  # The model may write to them.
        values, taps = example.with_tensors(given).model_values, Taps(self._model)
        with taps.installed():
            result = self._model(*values.values()) if example.positional else self._model(**values)
        outputs = taps.added_to(named_outputs(result), with_loss=example.target is None)
        if example.target is None:
            if self._graph.loss is not None and LOSS_OUTPUT not in outputs:
                outputs[LOSS_OUTPUT] = next(tensor for tensor in outputs.values() if tensor.numel() == 1)
            return outputs
        if isinstance(self._loss, str):
            loss, result = NAMED_LOSSES[self._loss], outputs.get("logits", next(iter(outputs.values())))
        else:
            # Copies, since the function may write to what it is given.
            loss, outputs = self._loss, {name: tensor.clone() for name, tensor in outputs.items()}
            if LOSS_OUTPUT in outputs:
                outputs[unused_name("model_loss", outputs)] = outputs.pop(LOSS_OUTPUT)
        outer = follower.dtype
        follower.enter(LOSS_SCOPE, {})
        result = result if follower.dtype == outer else follower.cast(result)
        outputs[LOSS_OUTPUT] = loss(result, follower.cast(inputs[example.target]))
        follower.exit()
        return outputs


def _is_random(graph: Graph) -> bool:
    """A comparison with eager PyTorch takes the dropout out of the graph, and so it must out of the trace."""
    return any(
        node.op.startswith("Random") or (node.op.endswith("Dropout") and node.attrs.get("ratio") != 0)
        for node in graph.nodes
    )
