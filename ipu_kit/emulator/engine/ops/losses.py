"""The `ai.graphcore` losses."""

from __future__ import annotations

import math
from typing import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, graphcore_op
from ipu_kit.emulator.engine.model import TensorType
from ipu_kit.emulator.engine.ops.derivatives import stored
from ipu_kit.emulator.engine.ops.indexing import index_error
from ipu_kit.emulator.engine.protos import read_dtype

_NO_LABEL = -(2**40)  # outside every 32-bit type


def _reduction(call: Call) -> str:
    return call.choice("reduction", ["Sum", "Mean", "None"])


def _reducing(call: Call, terms: TensorType) -> tuple[Callable[[Tensor], Tensor], TensorType]:
    """A function that reduces each micro-batch's terms, and the type of its result."""
    reduction, rows = _reduction(call), (*call.lead, terms.size)
    if reduction == "None":
        return lambda x: x, terms
    if not terms.is_float:
        divisor = terms.size if reduction == "Mean" else 1
        return lambda x: (x.reshape(rows).sum(-1) / divisor).to(x.dtype), terms.with_shape(())
    function = torch.sum if reduction == "Sum" else torch.mean
    return (lambda x: function(x.reshape(rows), -1)) if call.lead else function, terms.with_shape(())


@graphcore_op("IdentityLoss")
def identity_loss(call: Call) -> Kernel:
    run, result = _reducing(call, call.input())
    return Kernel(run, [result], Stacking.FIRST)


@graphcore_op("L1")
def l1_loss(call: Call) -> Kernel:
    call.require(call.input().rank, "it takes no scalar input")
    factor = call.attribute("lambda")
    reduce, result = _reducing(call, call.input())
    return Kernel(lambda x: (reduce(x.abs()) * factor).to(x.dtype), [result], Stacking.FIRST)


@graphcore_op("Nll")
def negative_log_likelihood(call: Call) -> Kernel:
    x, labels = call.float_input(0), call.index_input(1)
    call.require(x.rank, "the probabilities need an axis of classes")
    call.require(
        labels.shape == x.shape[:-1], f"the labels {labels} need the shape of {x} less its last axis"
    )
    classes, ignored = x.shape[-1], call.attribute("ignoreIndex", _NO_LABEL)
    if labels.dtype.name == "uint32" and ignored != _NO_LABEL:
        ignored %= 2**32
    reduce, result = _reducing(call, x.with_shape(labels.shape))
    logarithms = call.attribute("inputIsLogProbability", 0)
    mean, rows = _reduction(call) == "Mean", (*call.lead, labels.size)

    overflows = x.is_half and labels.size > 65504
    count = stored(call) if overflows else lambda total: total
    is_usual = logarithms and mean and not call.lead and not overflows  # torch has one operator for this

    def picked(scores: Tensor, flat: Tensor, reduction: str) -> Tensor:
        matrix = scores if scores.dim() == 2 else scores.reshape(-1, classes)
        try:
            return functional.nll_loss(matrix, flat, ignore_index=ignored, reduction=reduction)
        except IndexError:
            raise index_error(flat[flat != ignored], classes) from None

    def run(scores: Tensor, targets: Tensor) -> Tensor:
        flat = targets.long().flatten()
        counted = flat.numpy() != ignored
        # PopART multiplies by a one-hot matrix, and by a mask of the labels that count.
        finite = math.isfinite(scores.detach().sum())
        if finite and is_usual and counted.any():
            return picked(scores, flat, "mean")
        terms = picked(scores, flat, "none")
        if not finite:
            others = torch.arange(classes) != flat.where(torch.from_numpy(counted), -1)[:, None]
            terms = terms + torch.where(others, scores.detach().reshape(-1, classes) * 0, 0).sum(-1)
        if not logarithms:
            terms = -floored_log(-terms, x.is_half) * torch.from_numpy(counted)
        if mean:
            return terms.view(rows).sum(-1) / count(
                torch.from_numpy(counted).view(rows).sum(-1).clamp_min(1).float()
            )
        return reduce(terms.view(targets.shape))

    return Kernel(run, [result], Stacking.ALL)


def floored_log(x: Tensor, half: bool) -> Tensor:
    """PopART floors the probability in both passes, and still passes a gradient below the floor."""
    forward_floor, backward_floor = (6.104e-5, 6.104e-5) if half else (1e-7, 1e-10)
    value = x.detach()
    return value.clamp_min(forward_floor).log() + (x - value) / value.clamp_min(backward_floor)


@graphcore_op("Ctc")
def ctc_loss(call: Call) -> Kernel:
    x, targets = call.float_input(0), call.index_input(1)
    call.require(x.rank == 3, f"the log-probabilities must have rank 3, and are {x}")
    steps, batch, classes = x.shape
    call.require(targets.rank == 2 and targets.shape[0] == batch, f"the targets {targets} need {batch} rows")
    for index in (2, 3):
        call.require(call.index_input(index).shape == (batch,), f"input {index} needs the shape [{batch}]")
    reduction, blank = _reduction(call).lower(), call.attribute("blank")
    zero_infinity, output = bool(call.attribute("zeroInfinity", 0)), call.attribute("outDataType")
    dtype = read_dtype(output) if output else x.dtype
    call.require(dtype.kind == "f", f"its output must be floating point, not {dtype}")

    def run(scores: Tensor, *integers: Tensor) -> tuple[Tensor, Tensor]:
        labels, input_lengths, target_lengths = (each.long() for each in integers)
        loss = functional.ctc_loss(
            scores, labels, input_lengths, target_lengths, blank, reduction, zero_infinity
        )
        return loss, torch.zeros_like(scores)

    result = TensorType(dtype, (batch,) if reduction == "none" else ())
    return Kernel(run, [result, TensorType(dtype, (steps, batch, classes))])
