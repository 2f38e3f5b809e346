"""Runs the user's own module in eager PyTorch, as the reference for a session, and leaves it as it was."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from ipu_kit.capture.example import Example
from ipu_kit.capture.float_types import FloatTypes
from ipu_kit.capture.module.generators import preserved_generators
from ipu_kit.capture.module.objects import parts, preserved
from ipu_kit.capture.module.outputs import named_outputs
from ipu_kit.capture.module.state import ModelState, traced_copy
from ipu_kit.capture.module.taps import Taps
from ipu_kit.graph.losses import LOSS_OUTPUT
from ipu_kit.prepare.request import Request

_TORCH_LOSSES = {
    "cross_entropy": lambda scores, labels: functional.cross_entropy(
        scores.flatten(0, -2), labels.flatten().long()
    ),
    "nll": lambda scores, labels: functional.nll_loss(scores.flatten(0, -2), labels.flatten().long()),
    "mse": lambda output, target: functional.mse_loss(output, target.reshape(output.shape).float()),
    "l1": lambda output, target: functional.l1_loss(output, target.reshape(output.shape).float()),
    "bce_with_logits": lambda output, target: functional.binary_cross_entropy_with_logits(
        output, target.reshape(output.shape).float()
    ),
}


@dataclass
class Reference:
    outputs: dict[str, list[torch.Tensor]] = field(
        default_factory=lambda: defaultdict(list)
    )  # by micro-batch
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)  # of the mean loss
    # What each module returned for the first micro-batch, in the order of returning.
    module_results: list[tuple[str, torch.Tensor]] = field(default_factory=list)


class _WithoutDropout(TorchDispatchMode):
    """torch's dropout, wherever it is called, multiplies by bernoulli_(keep) / keep. This makes that 1."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.bernoulli_.float:
            return args[0].fill_(
                args[1] if len(args) > 1 else 0.5
            )  # The dispatcher drops a default argument.
        return func(*args, **(kwargs or {}))


def run_eager(request: Request, micro_batches: Sequence[Example], trained: Sequence[str]) -> Reference:
    """In fp32, with dropout off. `trained` names the parameters whose gradients are wanted."""
    module, reference = request.model, Reference()
    state = ModelState(module, trained, request.keep_modes)
    with state.swapped(request.training), preserved_generators(), torch.enable_grad():
        for example in micro_batches:
            with _WithoutDropout(), _recording(module, [] if reference.outputs else reference.module_results):
                outputs = _forward(request, example, state.float_types(example.tensors.values()))
            if request.training:
                (outputs[LOSS_OUTPUT].sum() / len(micro_batches)).backward()
            for name, tensor in outputs.items():
                reference.outputs[name].append(tensor.detach())
    slots = (slot for slot in state.slots if slot.trainable)
    reference.gradients = {slot.name: slot.stand_in.grad for slot in slots if slot.stand_in.grad is not None}
    return reference


def _forward(request: Request, example: Example, float_types: FloatTypes) -> dict[str, torch.Tensor]:
    copies = {name: traced_copy(tensor).clone() for name, tensor in example.tensors.items()}
    for name, tensor in example.tensors.items():
        float_types.declare(copies[name], tensor)
    values, taps = dict(example.with_tensors(copies).values), Taps(request.model)
    target = values.pop(example.target) if example.target else None
    with preserved(part for value in values.values() for part in parts(value)), taps.installed(), float_types:
        result = request.model(*values.values()) if example.positional else request.model(**values)
    outputs = taps.added_to(named_outputs(result), with_loss=request.loss is None)
    if isinstance(request.loss, str):
        scored = outputs.get("logits", next(iter(outputs.values())))
        outputs[LOSS_OUTPUT] = _TORCH_LOSSES[request.loss](scored, target)
    elif request.loss is not None:
        with float_types:
            outputs[LOSS_OUTPUT] = request.loss(result, target)
    elif request.training and LOSS_OUTPUT not in outputs:
        outputs[LOSS_OUTPUT] = next(tensor for tensor in outputs.values() if tensor.numel() == 1)
    return outputs


@contextmanager
def _recording(module: torch.nn.Module, results: list[tuple[str, torch.Tensor]]) -> Iterator[None]:
    def recorder(path: str) -> Any:
        def record(_module: Any, _inputs: Any, result: Any) -> None:
            results.extend(
                (path, tensor.detach().clone()) for tensor in list(named_outputs(result).values())[:1]
            )

        return record

    with ExitStack() as stack:
        for path, child in module.named_modules():
            stack.enter_context(child.register_forward_hook(recorder(path)))
        yield
