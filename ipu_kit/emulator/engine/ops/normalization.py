"""Normalizations that keep no statistics: group, instance, local response and image."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, graphcore_op, onnx_op
from ipu_kit.emulator.engine.ops.derivatives import stored, with_backward


def check_parameters(call: Call, roles: list[str], shape: tuple[int, ...]) -> None:
    for index, role in enumerate(roles, 1):
        found = call.float_input(index)
        call.require(found.shape == shape, f"'{role}' is {found}, and {call.input()} needs {list(shape)}")


def mixed_precision_refusal(call: Call) -> str:
    if all(call.input(index).dtype == call.input().dtype for index in (1, 2)):
        return ""
    return (
        f"its scale {call.input(1)} and bias {call.input(2)} must have the type of its input, {call.input()}"
    )


def plain_moments(call: Call, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Without `enableStableNorm`: the variance is a difference of squares, from a mean in the input's type."""
    x = x.detach()
    mean = stored(call)(x.mean(dim, keepdim=True))
    return mean, (x.square().mean(dim, keepdim=True) - mean * mean).clamp_min(0)


def _unstable_group_norm(
    call: Call, groups: int, x: Tensor, scale: Tensor, bias: Tensor
) -> tuple[Tensor, ...]:
    rows, per_channel = x.reshape(len(x) * groups, -1), [-1, *[1] * (x.dim() - 2)]
    mean, variance = plain_moments(call, rows, 1)
    inverse = (variance + call.attribute("epsilon", 1e-5)).rsqrt()

    def backward(g: Tensor, y: Tensor, _: Tensor) -> Tensor:
        return (g - g.mean(1, keepdim=True) - y * (g * y).mean(1, keepdim=True)) * inverse

    whitened = with_backward(call, lambda rows: (rows - mean) * inverse, backward)(rows).view(x.shape)
    return whitened * scale.view(per_channel) + bias.view(per_channel), mean.flatten(), inverse.flatten()


@graphcore_op("GroupNormalization")
def group_norm(call: Call) -> Kernel:
    x, groups, epsilon = call.float_input(), call.attribute("num_groups"), call.attribute("epsilon", 1e-5)
    call.require(x.rank >= 2, f"the input must have rank 2 or more, and is {x}")
    channels, area = x.shape[1], math.prod(x.shape[2:])
    call.require(groups > 0 and channels % groups == 0, f"{groups} groups do not divide the channels of {x}")
    check_parameters(call, ["scale", "B"], (channels,))

    def adjacent(x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        if not call.options.stable_norm:
            return _unstable_group_norm(call, groups, x, scale, bias)
        # With three axes torch cannot choose its channels-last kernel, which is far less accurate.
        rows, scale, bias = (each.contiguous() for each in (x.reshape(len(x), channels, area), scale, bias))
        y, mean, inverse = torch.native_group_norm(rows, scale, bias, len(x), channels, area, groups, epsilon)
        return y.view(x.shape), mean.detach().flatten(), inverse.detach().flatten()

    def strided(x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        order = torch.arange(channels).view(-1, groups).t().flatten()
        y, mean, inverse = adjacent(x[:, order], scale[order], bias[order])
        return y[:, order.argsort()], mean, inverse

    def whole_rows(x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y, mean, inverse = torch.native_layer_norm(x, [channels], scale, bias, epsilon)
        return y, mean.detach().flatten(), inverse.detach().flatten()

    statistic = x.with_shape([x.shape[0] * groups])
    run = strided if call.options.strided_group_norm else adjacent
    run = whole_rows if groups == 1 and x.rank == 2 and call.options.stable_norm else run
    return Kernel(run, [x, statistic, statistic], Stacking.ROWS, device_refusal=mixed_precision_refusal(call))


@onnx_op("InstanceNormalization")
def instance_norm(call: Call) -> Kernel:
    x, epsilon = call.float_input(), call.attribute("epsilon", 1e-5)
    call.require(x.rank >= 2, f"the input must have rank 2 or more, and is {x}")
    channels = x.shape[1]
    check_parameters(call, ["scale", "B"], (channels,))

    def run(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        if not call.options.stable_norm:
            return _unstable_group_norm(call, channels, x, scale, bias)[0]
        return torch.group_norm(x.unsqueeze(-1).flatten(2).contiguous(), channels, scale, bias, epsilon).view(
            x.shape
        )

    return Kernel(run, [x], Stacking.ROWS, device_refusal=mixed_precision_refusal(call))


@graphcore_op("NormalizeImage")
def normalize_image(call: Call) -> Kernel:
    """The image has its three channels last, and gains a fourth of zeros."""
    x, factor = call.input(), call.attribute("scale")
    call.require(x.rank == 4 and x.shape[-1] == 3, f"the image must be [N, H, W, 3], and is {x}")
    check_parameters(call, ["offsets", "scales"], (3,))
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

    def base(x: Tensor) -> Tensor:
        return bias + alpha / size * functional.pad(x.square(), pads).unfold(1, size, 1).sum(-1)

    def backward(gradient: Tensor, y: Tensor, x: Tensor) -> Tensor:
        """PopART leaves out what an element does to its neighbours, and the division by `size`."""
        return gradient * (base(x) - 2 * alpha * beta * x * x) * base(x) ** (-beta - 1)

    return Kernel(with_backward(call, lambda x: x * base(x) ** -beta, backward), [x], Stacking.ROWS)
