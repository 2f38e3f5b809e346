"""Rewrites of convolutions."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ipu_kit.capture.rewrites.table import OnnxOp, per_axis, rewrites


@rewrites("conv1d", "conv2d", "conv3d")
def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor | OnnxOp:
    rank = weight.dim() - 2
    if input.dim() == rank + 1:
        batched = getattr(torch, f"conv{rank}d")
        return batched(input.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0)
    if padding == "same":
        totals = [step * (size - 1) for step, size in zip(per_axis(dilation, rank), weight.shape[2:])]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = per_axis(0 if isinstance(padding, str) else padding, rank) * 2
    return OnnxOp("Conv", [input, weight, bias], _attributes(weight, stride, pads, dilation, groups))


@rewrites("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> Tensor | OnnxOp:
    rank = weight.dim() - 2
    if input.dim() == rank + 1:
        batched = getattr(torch, f"conv_transpose{rank}d")
        settings = (stride, padding, output_padding, groups, dilation)
        return batched(input.unsqueeze(0), weight, bias, *settings).squeeze(0)
    attrs = _attributes(weight, stride, per_axis(padding, rank) * 2, dilation, groups)
    if any(per_axis(output_padding, rank)):
        attrs["output_padding"] = per_axis(output_padding, rank)
    return OnnxOp("ConvTranspose", [input, weight, bias], attrs)


@rewrites("convolution", "_convolution")
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_: bool,
) -> Tensor | OnnxOp:
    if transposed:
        return conv_transpose(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(input, weight, bias, stride, padding, dilation, groups)


@rewrites("conv_tbc")
def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    return torch.conv1d(input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad).permute(2, 0, 1)


def _attributes(
    weight: Tensor, stride: int | Sequence[int], pads: list[int], dilation: int | Sequence[int], groups: int
) -> dict[str, int | list[int]]:
    rank = weight.dim() - 2
    return {
        "dilations": per_axis(dilation, rank),
        "group": groups,
        "kernel_shape": list(weight.shape[2:]),
        "pads": pads,
        "strides": per_axis(stride, rank),
    }
