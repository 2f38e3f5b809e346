"""Results that `forward` computes but need not return: a loss that it marks, and what observed modules give."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ipu_kit.capture.module.outputs import named_outputs, unused_name
from ipu_kit.errors import ConfigError, ModelError

# For each call of `identity_loss`: the autograd node of its result, and the scalar to train on.
_MARKS: ContextVar[list[tuple[Any, Tensor]] | None] = ContextVar("ipu_kit_marked_losses", default=None)


def identity_loss(tensor: Tensor, reduction: Literal["mean", "sum", "none"] = "mean") -> Tensor:
    """Reduce `tensor` and mark it as the loss, which `forward` then need not return.

    With "none" it keeps its shape, and its sum is minimised. A marked loss that feeds another is an ordinary value.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ConfigError(f"identity_loss takes the reduction 'mean', 'sum' or 'none', not {reduction!r}.")
    loss = tensor.clone() if reduction == "none" else tensor.mean() if reduction == "mean" else tensor.sum()
    marks = _MARKS.get()
    if marks is not None and loss.requires_grad:
        marks.append((loss.grad_fn, loss.sum()))
    return loss


class Taps:
    def __init__(self, model: torch.nn.Module, observed: Sequence[str] = ()) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        self._names = observed
        self._modules = {name: modules[name] for name in observed if name in modules}
        self._observed: dict[str, Tensor] = {}
        self._marks: list[tuple[Any, Tensor]] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            for name, module in self._modules.items():
                cleanup.enter_context(module.register_forward_hook(partial(self._observe, name)))
            self._marks = []
            cleanup.callback(_MARKS.reset, _MARKS.set(self._marks))
            yield

    def _observe(self, name: str, _module: Any, _inputs: Any, result: Any) -> None:
        for tensor in list(named_outputs(result).values())[:1]:
            self._observed[name] = tensor.clone()  # A later layer may write to it.

    def added_to(self, outputs: dict[str, Tensor], *, with_loss: bool) -> dict[str, Tensor]:
        for name in outputs.keys() & self._names:
            raise ConfigError(f"`observe` names {name!r}, which is an output. Name it in `outputs` instead.")
        outputs = {**outputs, **self._observed}
        if with_loss and self._marks:
            if "loss" in outputs:
                outputs[unused_name("model_loss", outputs)] = outputs.pop("loss")
            outputs["loss"] = self._final_loss()
        return outputs

    def _final_loss(self) -> Tensor:
        upstream: set[Any] = set()
        waiting = [node for node, _ in self._marks]
        while waiting:
            sources = {source for source, _ in waiting.pop().next_functions if source} - upstream
            upstream |= sources
            waiting += sources
        final = [total for node, total in self._marks if node not in upstream]
        if len(final) > 1:
            raise ModelError(
                f"forward marks {len(final)} independent losses, and a session trains on one. "
                "Pass their sum to identity_loss."
            )
        return final[0]
