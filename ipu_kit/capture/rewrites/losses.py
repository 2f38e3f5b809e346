"""Rewrites of loss functions. `reduction` is torch's code: 0 for none, 1 for mean, 2 for sum."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.capture.rewrites.table import REWRITES, OnnxOp, along, in_fp32, rewrites
from ipu_kit.spec import GRAPHCORE_DOMAIN

_NONE, _MEAN, _SUM = range(3)


def _reduce(losses: Tensor, reduction: int, weight: Tensor | None = None) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _over_classes(
    op: str, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> OnnxOp:
    attrs = {"reduction": ("none", "mean", "sum")[reduction], "ignore_index": ignore_index}
    return OnnxOp(op, [input, target, weight], attrs)


@rewrites("nll_loss", "nll_loss2d", "nll_loss_nd")
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
) -> Any:
    if input.dim() == 1:
        settings: tuple[Any, ...] = (weight, reduction, ignore_index)
        return torch._C._nn.nll_loss_nd(input.unsqueeze(0), target.reshape(1), *settings)
    return _over_classes("NegativeLogLikelihoodLoss", input, target, weight, reduction, ignore_index)


@rewrites("cross_entropy_loss")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    if input.dim() == 1:
        settings: tuple[Any, ...] = (weight, reduction, ignore_index, label_smoothing)
        return torch._C._nn.cross_entropy_loss(input.unsqueeze(0), target.unsqueeze(0), *settings).squeeze(0)
    if not label_smoothing and not target.is_floating_point():
        return _over_classes("SoftmaxCrossEntropyLoss", input, target, weight, reduction, ignore_index)
    classes, log_probabilities = input.shape[1], input.log_softmax(1)
    per_class = torch.ones(classes) if weight is None else weight
    surprise = log_probabilities * -per_class.reshape(along(input, 1))
    if target.is_floating_point():
        return _reduce(
            (surprise * (target * (1 - label_smoothing) + label_smoothing / classes)).sum(1), reduction
        )
    counts = target != ignore_index
    exact = functional.nll_loss(
        log_probabilities, target, weight, ignore_index=ignore_index, reduction="none"
    )
    losses = exact * (1 - label_smoothing) + surprise.mean(1).masked_fill(~counts, 0) * label_smoothing
    if reduction != _MEAN:
        return _reduce(losses, reduction)
    total = (counts * (1.0 if weight is None else weight[target * counts])).sum()
    return losses.sum() / total.masked_fill(total == 0, 1)  # zero if every target is ignored


@rewrites("binary_cross_entropy")
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    return _reduce(
        -(target * _floored_log(input) + (1 - target) * _floored_log(1 - input)), reduction, weight
    )


def _floored_log(probability: Tensor) -> Tensor:
    is_zero = probability == 0
    return probability.masked_fill(is_zero, 1).log().masked_fill(is_zero, -100)


@rewrites("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    """The logarithm of a sigmoid would be infinite for confident logits."""
    positive = target if pos_weight is None else target * pos_weight
    return _reduce(
        positive * functional.softplus(-input) + (1 - target) * functional.softplus(input), reduction, weight
    )


@rewrites("huber_loss")
def huber_loss(input: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    distance = (input - target).abs()
    return _reduce(
        torch.where(distance < delta, distance * distance / 2, (distance - delta / 2) * delta), reduction
    )


@rewrites("smooth_l1_loss")
def smooth_l1_loss(input: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Tensor:
    return (
        huber_loss(input, target, reduction, beta) / beta
        if beta
        else _reduce((input - target).abs(), reduction)
    )


@rewrites("kl_div")
def kl_div(input: Tensor, target: Tensor, reduction: int = _MEAN, log_target: bool = False) -> Tensor:
    if log_target:
        return _reduce(target.exp() * (target - input), reduction)
    return _reduce(torch.xlogy(target, target) - target * input, reduction)


@rewrites("poisson_nll_loss")
def poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        large = target.clamp(min=1)
        stirling = large * large.log() - large + (2 * math.pi * large).log() / 2
        losses = losses + stirling.masked_fill(target <= 1, 0)
    return _reduce(losses, reduction)


@rewrites("cosine_embedding_loss")
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float, reduction: int
) -> Tensor:
    first, second = ((x * x).sum(-1) + 1e-12 for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    return _reduce((target == 1) * (1 - cosine) + (target == -1) * (cosine - margin).clamp(min=0), reduction)


@rewrites("triplet_margin_loss")
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    p: float,
    eps: float,
    swap: bool,
    reduction: int,
) -> Tensor:
    near, far = (torch.pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = torch.minimum(far, torch.pairwise_distance(positive, negative, p, eps))
    return _reduce((margin + near - far).clamp(min=0), reduction)


@rewrites("multi_margin_loss")
def multi_margin_loss(
    input: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    is_target = functional.one_hot(target.reshape(input.shape[:-1]), input.shape[-1] if input.dim() else 1)
    shortfalls = (margin - (input * is_target).sum(-1, keepdim=True) + input).clamp(min=0) ** p
    losses = (shortfalls * (1 - is_target)).mean(-1).reshape(target.shape)
    return _reduce(losses, reduction, None if weight is None else weight[target])


@rewrites("multilabel_margin_loss")
def multilabel_margin_loss(input: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """A row's classes end at its first negative target."""
    scores, target = torch.atleast_2d(input), torch.atleast_2d(target)
    listed = target.masked_fill((target < 0).cumsum(-1) > 0, -1)
    counts = (listed.unsqueeze(-1) == torch.arange(scores.shape[-1])).sum(-2)
    shortfalls = (1 - scores.unsqueeze(-1) + scores.unsqueeze(-2)).relu()
    return _reduce(
        (shortfalls * counts.unsqueeze(-1) * (counts == 0).unsqueeze(-2)).sum(-2).mean(-1), reduction
    )


@rewrites("ctc_loss")
@in_fp32
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    if log_probs.dim() == 2:
        log_probs, targets = log_probs.unsqueeze(1), targets.reshape(1, targets.numel())
    frames, lengths = (torch.as_tensor(each).reshape(-1) for each in (input_lengths, target_lengths))
    # No more labels than frames can be aligned.
    steps = torch.arange(max(min(len(log_probs), targets.shape[-1]), 1))
    is_label = steps < lengths.unsqueeze(1)
    if not targets.numel():
        targets = torch.zeros(is_label.shape)
    elif targets.dim() == 1:  # all rows, end to end
        targets = targets[((lengths.cumsum(0) - lengths).unsqueeze(1) + steps) * is_label]
    labels = targets[:, : len(steps)].int().masked_fill(~is_label, blank)
    # PopLibs gives a large number, not infinity, if the labels and the blanks between repeats do not fit.
    is_hopeless = lengths + ((labels[:, 1:] == labels[:, :-1]) & is_label[:, 1:]).sum(1) > frames
    losses = torch._ctc_loss(
        log_probs, labels, frames, lengths.masked_fill(is_hopeless, 0), blank, zero_infinity
    )[0]
    losses = losses.masked_fill(is_hopeless, 0 if zero_infinity else math.inf)
    return _reduce(losses / lengths.clamp(min=1) if reduction == _MEAN else losses, reduction)


@rewrites("_ctc_loss")
def ctc_of_rows(
    log_probs: Tensor, labels: Tensor, frames: Any, lengths: Any, blank: int = 0, zero_infinity: bool = False
) -> Any:
    if labels.dim() != 2:
        return NotImplemented
    integers = [torch.as_tensor(each).int() for each in (labels, frames, lengths)]
    attrs = {"blank": blank, "reduction": "None", "zeroInfinity": int(zero_infinity)}
    return OnnxOp(f"{GRAPHCORE_DOMAIN}::Ctc", [log_probs, *integers], attrs, outputs=2)


REWRITES.update(
    l1_loss=lambda input, target, reduction=_MEAN: _reduce((input - target).abs(), reduction),
    mse_loss=lambda input, target, reduction=_MEAN: _reduce((input - target).square(), reduction),
    soft_margin_loss=lambda input, target, reduction=_MEAN: _reduce(
        functional.softplus(-input * target), reduction
    ),
    margin_ranking_loss=lambda input1, input2, target, margin, reduction: _reduce(
        (margin - target * (input1 - input2)).clamp(min=0), reduction
    ),
    hinge_embedding_loss=lambda input, target, margin, reduction: _reduce(
        (target != -1) * input + (target != 1) * (margin - input).clamp(min=0), reduction
    ),
)
