"""The named losses in torch, for PopTorch to trace."""

from __future__ import annotations

from typing import Callable

from torch import Tensor
from torch.nn import functional

from ipu_kit.graph.losses import IGNORED_LABEL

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
