"""Resize and Upsample, one axis at a time. The arithmetic on positions is float32, as PopART's is."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, onnx_op
from ipu_kit.emulator.engine.storage_types import to_torch

_HALF = np.float32(0.5)
_CUBIC_A = -0.75  # PopART does not read `cubic_coeff_a`

# Each takes the output positions, the scale and the input's size, and gives positions in the input.
_COORDINATES: dict[str, Callable[[np.ndarray, np.float32, np.float32], np.ndarray]] = {
    "half_pixel": lambda at, scale, size: (at + _HALF) / scale - _HALF,
    "pytorch_half_pixel": lambda at, scale, size: (
        (at + _HALF) / scale - _HALF if size * scale > 1 else at * 0
    ),
    "asymmetric": lambda at, scale, size: at / scale,
    "align_corners": lambda at, scale, size: (
        at if size * scale == 1 else at * (size - 1) / (size * scale - 1)
    ),
}

_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - _HALF),
    "round_prefer_ceil": lambda at: np.floor(at + _HALF),
    "floor": np.floor,
    "ceil": np.ceil,
    "pytorch": np.floor,
}


def _scales(call: Call) -> np.ndarray:
    x = call.input()
    if call.node.opset < 11:
        return call.static(1, "scales")
    given = {i: call.static(i, role) for i, role in [(2, "scales"), (3, "sizes")] if call.has(i)}
    given = {index: value for index, value in given.items() if value.size}
    call.require(len(given) == 1, "exactly one of 'scales' and 'sizes' must hold values")
    if 2 in given:
        return given[2]
    call.require(given[3].shape == (x.rank,), f"it needs one size for each axis of {x}")
    return given[3].astype(np.float32) / np.array(x.shape, np.float32)


@onnx_op("Resize", "Upsample")
def resize(call: Call) -> Kernel:
    x, scales = call.input(), _scales(call)
    call.require(scales.dtype.kind == "f", f"the scales must be floating point, not {scales.dtype}")
    call.require(scales.shape == (x.rank,), f"it needs one scale for each axis of {x}")
    call.choice("exclude_outside", [0], 0)
    modes = ["nearest", "linear", "cubic"] if call.node.op == "Resize" else ["nearest"]
    mode = call.choice("mode", modes, "nearest")
    nearest = call.choice(
        "nearest_mode", list(_NEAREST), "pytorch" if call.node.opset < 11 else "round_prefer_floor"
    )
    transform = call.choice(
        "coordinate_transformation_mode", [*_COORDINATES, "tf_crop_and_resize"], "half_pixel"
    )
    scales = scales.astype(np.float32)
    shape = np.floor(np.array(x.shape, np.float32) * scales).astype(np.int64)
    kernel = Kernel(lambda x: x, [x.with_shape(shape)], Stacking.FIRST, exact=mode == "nearest")
    if transform not in _COORDINATES:
        kernel.device_refusal = f"PopART cannot lower the coordinate transformation '{transform}'"
        return kernel
    if mode == "linear":
        kernel.device_gradient_refusal = "PopART has no gradient for the mode 'linear'"

    locate = _COORDINATES["asymmetric" if (mode, nearest) == ("nearest", "pytorch") else transform]
    passes = []
    for axis, (size, scale, length) in enumerate(zip(x.shape, scales, shape)):
        if length != size or (scale != 1 and nearest != "pytorch"):
            at = locate(np.arange(length, dtype=np.float32), scale, np.float32(size))
            if mode == "nearest":
                passes.append(_nearest_pass(axis - x.rank, size, scale, _NEAREST[nearest](at)))
            else:
                passes.append(_weighted_pass(axis - x.rank, size, at, _WEIGHTS[mode](at - np.floor(at))))

    def run(x: Tensor, *_: Tensor) -> Tensor:
        for each in passes:
            x = each(x)
        return x

    kernel.run = run
    return kernel


def _cubic_weights(fraction: np.ndarray) -> dict[int, np.ndarray]:
    def near(distance: np.ndarray) -> np.ndarray:
        return ((_CUBIC_A + 2) * distance - (_CUBIC_A + 3)) * distance**2 + 1

    def far(distance: np.ndarray) -> np.ndarray:
        return _CUBIC_A * (((distance - 5) * distance + 8) * distance - 4)

    return {-1: far(fraction + 1), 0: near(fraction), 1: near(1 - fraction), 2: far(2 - fraction)}


# The weight of each neighbour, by its offset from the position rounded down.
_WEIGHTS: dict[str, Callable[[np.ndarray], dict[int, np.ndarray]]] = {
    "linear": lambda fraction: {0: 1 - fraction, 1: fraction},
    "cubic": _cubic_weights,
}


def _positions(at: np.ndarray, size: int) -> Tensor:
    return to_torch(at.astype(np.int64).clip(0, size - 1))


def _weighted_pass(dim: int, size: int, at: np.ndarray, weights: dict[int, np.ndarray]) -> Callable[..., Any]:
    taps = [
        (
            _positions(np.floor(at) + offset, size),
            to_torch(weight.astype(np.float32).reshape(-1, *[1] * (-dim - 1))),
        )
        for offset, weight in weights.items()
    ]
    return lambda x: (
        torch.stack([x.index_select(dim, where) * weight for where, weight in taps]).sum(0).to(x.dtype)
    )


def _nearest_pass(dim: int, size: int, scale: np.float32, at: np.ndarray) -> Callable[..., Any]:
    back = np.floor(np.arange(len(at), dtype=np.float32) * (np.float32(1) / scale))
    return partial(_Nearest.apply, dim, _positions(at, size), _positions(back, size))


class _Nearest(torch.autograd.Function):
    """PopART sends gradients back to floor(position / scale), whichever elements the forward pass read."""

    @staticmethod
    def forward(ctx: Any, dim: int, sources: Tensor, targets: Tensor, x: Tensor) -> Tensor:
        ctx.route = dim, targets, x.shape
        return x.index_select(dim, sources)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None, Tensor]:
        dim, targets, shape = ctx.route
        return None, None, None, gradients[0].new_zeros(shape).index_add_(dim, targets, gradients[0])
