"""Batch, group, instance and local response normalization."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, graphcore_op, onnx_op
from ipu_kit.spec import GRAPHCORE_DOMAIN


def _check_parameters(call: Call, roles: list[str], shape: tuple[int, ...]) -> None:
    for index, role in enumerate(roles, 1):
        found = call.float_input(index)
        call.require(found.shape == shape, f"'{role}' is {found}, and {call.input()} needs {list(shape)}")


def _mixed_precision(call: Call) -> str:
    if all(call.input(index).dtype == call.input().dtype for index in (1, 2)):
        return ""
    return (
        f"its scale {call.input(1)} and bias {call.input(2)} must have the type of its input, {call.input()}"
    )


@onnx_op("BatchNormalization")
@graphcore_op("BatchNormalization")
def batch_norm(call: Call) -> Kernel:
    """The number of outputs sets the mode, whatever the kind of session."""
    x = call.float_input()
    call.require(x.rank >= 3, f"the input must have rank 3 or more, and is {x}. Reshape it to [N, C, 1].")
    spatial = call.attribute("spatial", 1)
    _check_parameters(call, ["scale", "B", "mean", "var"], x.shape[1:2] if spatial else x.shape[1:])
    kernel = _with_batch_statistics(call) if len(call.node.writes) > 1 else _with_running_statistics(call)
    kernel.device_refusal = _mixed_precision(call)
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
    epsilon, momentum = call.attribute("epsilon", 1e-5), call.attribute("momentum", 0.9)
    count = x.size // max(mean_type.size, 1)
    unbiased = call.node.domain == GRAPHCORE_DOMAIN

    def run(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
        # With a momentum of 1, torch leaves the batch's mean and unbiased variance in these.
        batch_mean, batch_variance = mean.new_zeros(mean.shape), mean.new_zeros(mean.shape)
        y = torch.batch_norm(x, scale, bias, batch_mean, batch_variance, True, 1.0, epsilon, False)
        if not unbiased:
            batch_variance = batch_variance * ((count - 1) / count) if count > 1 else torch.zeros_like(mean)
        new_mean, new_variance = batch_mean.lerp(mean, momentum), batch_variance.lerp(variance, momentum)
        return y, new_mean, new_variance, batch_mean, batch_variance

    types = [x, mean_type, variance_type, mean_type, variance_type]
    return Kernel(run, types, no_gradient=[3, 4], statistics={3: 1, 4: 2})


@graphcore_op("GroupNormalization")
def group_norm(call: Call) -> Kernel:
    x, groups, epsilon = call.float_input(), call.attribute("num_groups"), call.attribute("epsilon", 1e-5)
    call.require(x.rank >= 2, f"the input must have rank 2 or more, and is {x}")
    channels, area = x.shape[1], math.prod(x.shape[2:])
    call.require(groups > 0 and channels % groups == 0, f"{groups} groups do not divide the channels of {x}")
    _check_parameters(call, ["scale", "B"], (channels,))

    def adjacent(x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale, bias = scale.contiguous(), bias.contiguous()
        y, mean, inverse = torch.native_group_norm(
            x.contiguous(), scale, bias, len(x), channels, area, groups, epsilon
        )
        return y, mean.detach().flatten(), inverse.detach().flatten()

    def strided(x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        order = torch.arange(channels).view(-1, groups).t().flatten()
        y, mean, inverse = adjacent(x[:, order], scale[order], bias[order])
        return y[:, order.argsort()], mean, inverse

    def whole_rows(x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y, mean, inverse = torch.native_layer_norm(x, [channels], scale, bias, epsilon)
        return y, mean.detach().flatten(), inverse.detach().flatten()

    statistic = x.with_shape([x.shape[0] * groups])
    run = strided if call.options.strided_group_norm else adjacent
    run = whole_rows if groups == 1 and x.rank == 2 else run
    return Kernel(run, [x, statistic, statistic], Stacking.ROWS, device_refusal=_mixed_precision(call))


@onnx_op("InstanceNormalization")
def instance_norm(call: Call) -> Kernel:
    x, epsilon = call.float_input(), call.attribute("epsilon", 1e-5)
    call.require(x.rank >= 2, f"the input must have rank 2 or more, and is {x}")
    channels = x.shape[1]
    _check_parameters(call, ["scale", "B"], (channels,))

    def run(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return torch.group_norm(x.contiguous(), channels, scale, bias, epsilon)

    return Kernel(run, [x], Stacking.ROWS, device_refusal=_mixed_precision(call))


@graphcore_op("NormalizeImage")
def normalize_image(call: Call) -> Kernel:
    """The image has its three channels last, and gains a fourth of zeros."""
    x, factor = call.input(), call.attribute("scale")
    call.require(x.rank == 4 and x.shape[-1] == 3, f"the image must be [N, H, W, 3], and is {x}")
    _check_parameters(call, ["offsets", "scales"], (3,))
    result = x.with_shape((*x.shape[:-1], 4)).with_dtype(x.dtype if x.is_float else "float16")
    return Kernel(
        lambda x, offsets, scales: functional.pad((x * factor - offsets) * scales, [0, 1]), [result]
    )


@onnx_op("LRN")
def local_response_norm(call: Call) -> Kernel:
    x, size = call.float_input(), call.attribute("size")
    call.require(size >= 1, f"'size' must be positive, and is {size}")
    call.require(x.rank >= 2, f"the input must have rank 2 or more, and is {x}")
    alpha, beta, bias = (
        call.attribute("alpha", 1e-4),
        call.attribute("beta", 0.75),
        call.attribute("bias", 1.0),
    )
    pads = [0, 0] * (x.rank - 2) + [(size - 1) // 2, size // 2]

    def run(x: Tensor) -> Tensor:
        sums = functional.pad(x.square(), pads).unfold(1, size, 1).sum(-1)
        return x * (bias + alpha / size * sums) ** -beta

    return Kernel(run, [x], Stacking.ROWS)
