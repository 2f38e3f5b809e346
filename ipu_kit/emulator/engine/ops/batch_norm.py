"""Batch normalization."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, graphcore_op, onnx_op
from ipu_kit.emulator.engine.ops.normalization import check_parameters, mixed_precision_refusal, plain_moments
from ipu_kit.spec import GRAPHCORE_DOMAIN

# Over more values than this for each channel, torch's channels-last kernel loses digits in its plain sums.
_MOST_FOR_PLAIN_SUMS = 512


@onnx_op("BatchNormalization")
@graphcore_op("BatchNormalization")
def batch_norm(call: Call) -> Kernel:
    """The number of outputs sets the mode, whatever the kind of session."""
    x = call.float_input()
    call.require(x.rank >= 3, f"the input must have rank 3 or more, and is {x}. Reshape it to [N, C, 1].")
    spatial = call.attribute("spatial", 1)
    check_parameters(call, ["scale", "B", "mean", "var"], x.shape[1:2] if spatial else x.shape[1:])
    kernel = _with_batch_statistics(call) if len(call.node.writes) > 1 else _with_running_statistics(call)
    kernel.device_refusal = mixed_precision_refusal(call)
    if len(call.node.writes) != 5:
        kernel.gradient_refusal = "PopART differentiates it only in training mode, with 5 outputs"
    if not spatial:
        per_channel, several = kernel.run, len(kernel.types) > 1

        def run(x: Tensor, *parameters: Tensor) -> Tensor | list[Tensor]:
            results = per_channel(x.flatten(1).unsqueeze(-1), *(each.flatten() for each in parameters))
            if several:
                return [y.reshape(each.shape) for y, each in zip(results, kernel.types)]
            return results.reshape(x.shape)

        kernel.run = run
    return kernel


def _with_running_statistics(call: Call) -> Kernel:
    epsilon = call.attribute("epsilon", 1e-5)

    def run(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return (
            torch.native_batch_norm(x, scale, bias, mean, variance, False, 0.0, epsilon)[0]
            if x.numel()
            else x
        )

    return Kernel(run, [call.input()], Stacking.ROWS)


def _with_batch_statistics(call: Call) -> Kernel:
    x, mean_type, variance_type = call.input(0), call.input(3), call.input(4)
    momentum = call.attribute("momentum", 0.9)
    count = x.size // max(mean_type.size, 1)
    unbiased = call.node.domain == GRAPHCORE_DOMAIN
    correction = 1 if not unbiased else count / (count - 1) if count > 1 else math.nan

    def run(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
        y, batch_mean, batch_variance = _normalize(call, x, scale, bias, correction)
        batch_variance = batch_variance * correction
        new_mean, new_variance = batch_mean.lerp(mean, momentum), batch_variance.lerp(variance, momentum)
        return y, new_mean, new_variance, batch_mean, batch_variance

    types = [x, mean_type, variance_type, mean_type, variance_type]
    return Kernel(run, types, no_gradient=[3, 4], statistics={3: 1, 4: 2})


def _normalize(
    call: Call, x: Tensor, scale: Tensor, bias: Tensor, correction: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the batch's mean and its biased variance."""
    count, epsilon = x.numel() // max(len(scale), 1), call.attribute("epsilon", 1e-5)
    is_torchs = call.options.stable_norm and correction == 1
    if x.numel() and (not is_torchs or (count > _MOST_FOR_PLAIN_SUMS and x.stride(1) == 1)):
        image = x.movedim(1, -1)
        y, mean, variance = _NormalizeColumns.apply(image.reshape(count, -1), scale, bias, call, correction)
        return y.view(image.shape).movedim(-1, 1), mean, variance
    # With a momentum of 1, torch leaves the batch's mean and unbiased variance in these.
    mean, variance = x.new_zeros(scale.shape), x.new_zeros(scale.shape)
    y = torch.batch_norm(x, scale, bias, mean, variance, True, 1.0, epsilon, False)
    return y, mean, variance * ((count - 1) / count) if count > 1 else torch.zeros_like(mean)


class _NormalizeColumns(torch.autograd.Function):
    """Batch normalization of a matrix, with torch's pairwise sums.

    PopART's gradient reads the variance that was saved, so Graphcore's operator has `correction` in it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, bias: Tensor, call: Call, correction: float) -> Any:
        mean = x.mean(0)
        centred = x - mean
        squares = centred * centred
        variance = squares.mean(0) if call.options.stable_norm else plain_moments(call, x, 0)[1][0]
        inverse = (variance + call.attribute("epsilon", 1e-5)).rsqrt()
        ctx.save_for_backward(centred, inverse / math.sqrt(correction), scale)
        ctx.mark_non_differentiable(mean, variance)
        return torch.addcmul(bias, centred, scale * inverse, out=squares), mean, variance

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (centred, inverse, scale), gradient = ctx.saved_tensors, gradients[0]
        products = centred * gradient
        for_scale, for_bias = products.sum(0) * inverse, gradient.sum(0)
        factor = scale * inverse
        share = factor / -len(centred)
        for_x = torch.addcmul(for_bias * share, centred, for_scale * inverse * share, out=products)
        return for_x.addcmul_(gradient, factor), for_scale, for_bias, None, None
