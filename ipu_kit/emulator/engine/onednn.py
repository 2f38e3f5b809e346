"""oneDNN's linear and convolution kernels, where this build of torch has them.

These operators are not public, so they are tried once against the public ones, which stand in if that fails.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN's name and algorithm for each activation that it applies as it writes a result. Its own ReLU turns
# NaN into 0, which would hide a fault, so that one is applied afterwards.
ACTIVATIONS = {"": ("none", ""), "Relu": ("none", ""), "GeluErf": ("gelu", "none"), "Gelu": ("gelu", "tanh")}

# Below this many multiplications, the cost of calling oneDNN outweighs its speed.
_LEAST_PRODUCTS = {"inference": 1_500_000, "training": 3_000_000}
_LEAST_EXTENT = 8


def pays_for_linear(rows: int, inner: int, columns: int, training: bool) -> bool:
    large = rows * inner * columns >= _LEAST_PRODUCTS["training" if training else "inference"]
    return large and min(rows, inner, columns) >= _LEAST_EXTENT and _outruns_mkl() and available()


@lru_cache(maxsize=None)
def _outruns_mkl() -> bool:
    """torch's own product goes to MKL, which leaves AMD's AVX-512 unused and so runs at half oneDNN's speed there.

    The gain needs a full-width AVX-512 unit, which came with the VP2INTERSECT instruction. Elsewhere it is not worth
    oneDNN's rounding error of up to twice MKL's. The choice is not timed: a resumed run must round as the first did.
    """
    # Older releases of torch report nothing.
    processor: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return "AMD" in processor.get("cpu_name", "") and processor.get("avx512_vp2intersect", False)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "") -> Tensor:
    name, algorithm = ACTIVATIONS[activation]
    y = torch.ops.mkldnn._linear_pointwise.default(x, _dense(weight), _contiguous(bias), name, [], algorithm)
    return y.relu_() if activation == "Relu" else y


def pack_for_linear(weight: Tensor, rows: int) -> Tensor:
    """The weight in oneDNN's own layout, which only `packed_linear` can read."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)


def packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, _contiguous(bias), "none", [], "")


def can_pack_for_linear() -> bool:
    return available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, settings: Sequence[Any], activation: str
) -> Tensor:
    """`settings` are the padding, strides, dilations and number of groups. There is no gradient."""
    name, algorithm = ACTIVATIONS[activation]
    operator = torch.ops.mkldnn._convolution_pointwise.default
    y = operator(x, weight, _contiguous(bias), *settings, name, [], algorithm)
    return y.relu_() if activation == "Relu" else y


def pack_for_convolution(weight: Tensor, settings: Sequence[Any], input_shape: Sequence[int]) -> Tensor:
    """The weight in oneDNN's own layout, which only `convolution` can read."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight.contiguous(), *settings, list(input_shape))


class DifferentiableLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradients[0].reshape(-1, len(weight)).contiguous()
        return (
            linear(gradient, weight.t()).view(x.shape) if for_x else None,
            _weight_gradient(gradient, x.reshape(len(gradient), -1), weight) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _weight_gradient(gradient: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """In the weight's own layout, which saves a transposing copy later."""
    return linear(gradient.t(), x.t()) if weight.is_contiguous() else linear(x.t(), gradient.t()).t()


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.is_contiguous() or matrix.t().is_contiguous() else matrix.contiguous()


def _contiguous(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


@lru_cache(maxsize=None)
def available() -> bool:
    x = torch.linspace(-1, 1, 72, dtype=torch.float32, device="cpu").view(2, 4, 3, 3)
    matrix, settings = x.view(8, 9), ([1, 1], [1, 1], [1, 1], 1)
    try:
        packed = pack_for_convolution(x, settings, x.shape)
        pairs = [
            (linear(matrix.t(), matrix.t()), matrix.t() @ matrix),
            (convolution(x, packed, None, settings, "Relu"), functional.conv2d(x, x, padding=1).relu()),
        ]
    except (AttributeError, RuntimeError):
        return False
    return all(torch.allclose(ours, theirs, atol=1e-5) for ours, theirs in pairs)
