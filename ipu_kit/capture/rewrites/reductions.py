"""Rewrites of reductions, norms, scans and products of matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.findings import Refusal
from ipu_kit.capture.rewrites.table import REWRITES, OnnxOp, along, rewrites
from ipu_kit.capture.tensors import tensors_in


def _axes(input: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    axes = [dim] if isinstance(dim, int) else list(dim or range(input.dim()))
    return [axis % input.dim() for axis in axes] if input.dim() else []


def _sum(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return input.sum(_axes(input, dim), keepdim) if input.dim() else input


def _variance(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    if isinstance(dim, bool):  # var(input, unbiased)
        dim, unbiased = None, dim
    count = math.prod(input.shape[axis] for axis in _axes(input, dim))
    mean = _sum(input, dim, True) / count
    freedom = count - (int(unbiased is not False) if correction is None else correction)
    variance = _sum((input - mean).square(), dim, keepdim) / max(freedom, 0)
    return variance, mean.reshape(variance.shape)


def _deviation(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _variance(*args, **kwargs)
    return _root(variance, 2), mean


def _root(total: Tensor, degree: float) -> Tensor:
    """At zero its gradient is zero, as torch's is, and not NaN."""
    is_zero = total == 0
    safe = total.masked_fill(is_zero, 1)
    return (safe.sqrt() if degree == 2 else safe ** (1 / degree)).masked_fill(is_zero, 0)


@rewrites("linalg_vector_norm")
def vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    if ord == 2:
        return _root(_sum(x * x, dim, keepdim), 2)
    if math.isinf(ord):
        return (
            (Tensor.amax if ord > 0 else Tensor.amin)(x.abs(), _axes(x, dim), keepdim) if x.dim() else x.abs()
        )
    if ord in (0, 1):
        return _sum(x.abs() if ord else (x != 0).to(x.dtype), dim, keepdim)
    # A zero has no gradient, and makes a norm of negative order zero.
    is_zero = x == 0
    root = _root(_sum((x.abs().masked_fill(is_zero, 1) ** ord).masked_fill(is_zero, 0), dim, keepdim), ord)
    return root if ord > 0 else root.masked_fill(_sum(is_zero, dim, keepdim) > 0, 0)


@rewrites("norm")
def norm(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, **named: Any) -> Any:
    if p == "nuc":
        return NotImplemented
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, named.get("dtype"))


@rewrites("linalg_norm")
def linalg_norm(input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, **named: Any) -> Any:
    if ord in ("fro", None) or len(_axes(input, dim)) == 1:
        return norm(input, ord, dim, keepdim, **named)
    return NotImplemented


@rewrites("cosine_similarity")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    first, second = (x / vector_norm(x, 2, dim, True).clamp(min=eps) for x in torch.broadcast_tensors(x1, x2))
    return _sum(first * second, dim)


@rewrites("pairwise_distance")
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


@rewrites("cdist")
def cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: Any = None) -> Tensor:
    if p != 2 or max(x1.shape[-2], x2.shape[-2]) <= 25 or compute_mode == "donot_use_mm_for_euclid_dist":
        return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    squares = (x1 * x1).sum(-1).unsqueeze(-1) + (x2 * x2).sum(-1).unsqueeze(-2)
    return _root((squares - 2 * x1 @ x2.transpose(-2, -1)).clamp(min=0), 2)


@rewrites("pdist")
def pdist(input: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(input), len(input), 1)
    return vector_norm(input[first] - input[second], p, -1)


@rewrites("renorm")
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    norms = vector_norm(input, p, [axis for axis in range(input.dim()) if axis != dim % input.dim()], True)
    is_kept = norms <= maxnorm
    return input * (maxnorm / (norms.masked_fill(is_kept, 1) + 1e-7)).masked_fill(is_kept, 1)


@rewrites("nansum")
def nansum(input: Tensor, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return _sum(input.masked_fill(input.isnan(), 0).to(dtype or input.dtype), dim, keepdim)


@rewrites("diff")
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    if n and (prepend is not None or append is not None):
        input = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    for _ in range(min(n, input.shape[dim])):
        later, earlier = (input.narrow(dim, start, input.shape[dim] - 1) for start in (1, 0))
        input = later != earlier if input.dtype == torch.bool else later - earlier
    return input


def _scan(combine: Callable[[Tensor, Tensor], Tensor], input: Tensor, dim: int) -> Tensor:
    """Every prefix combined, in a logarithmic number of steps."""
    size, reach = input.shape[dim] if input.dim() else 1, 1
    while reach < size:
        combined = combine(input.narrow(dim, 0, size - reach), input.narrow(dim, reach, size - reach))
        input, reach = torch.cat([input.narrow(dim, 0, reach), combined], dim), 2 * reach
    return input


def _running_best(input: Tensor, dim: int, beats: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    values = _scan(lambda old, new: torch.where(beats(new, old), new, old), input, dim)
    if not input.dim():
        return [values, torch.tensor(0)]
    steps = torch.arange(input.shape[dim]).reshape(along(input, dim))
    return [values, _scan(torch.maximum, steps * (input == values), dim)]


def _extreme(find: Callable[..., Tensor], input: Tensor, dim: Any, keepdim: bool = False) -> Any:
    """`max` and `min` along an axis give the whole gradient to the first of equal elements."""
    if not isinstance(dim, int) or not input.requires_grad or not input.dim():
        return NotImplemented
    index = find(input, dim, True)
    steps = torch.arange(input.shape[dim]).reshape(along(input, dim))
    return input.masked_fill(steps != index, 0).sum(dim), index


@rewrites("one_hot")
def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Refusal("one_hot() takes its width from the largest value in its input.", "Pass num_classes.")
    return (input.unsqueeze(-1) == torch.arange(num_classes)).long()


@rewrites("einsum")
def einsum(equation: Any, *operands: Any) -> Any:
    if not isinstance(equation, str):
        return NotImplemented
    return OnnxOp("Einsum", list(tensors_in(operands)), {"equation": equation})


@rewrites("linalg_cross")
def cross(input: Tensor, other: Tensor, dim: int = -1) -> Tensor:
    return input.roll(2, dim) * other.roll(1, dim) - input.roll(1, dim) * other.roll(2, dim)


@rewrites("bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = (input1 @ weight.transpose(0, 1).flatten(1)).unflatten(-1, (weight.shape[0], weight.shape[2]))
    output = (halfway * input2.unsqueeze(-2)).sum(-1)
    return output if bias is None else output + bias


@rewrites("inner")
def inner(input: Tensor, other: Tensor) -> Tensor:
    return torch.tensordot(input, other, ([-1], [-1])) if input.dim() and other.dim() else input * other


@rewrites("kron")
def kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.dim(), other.dim())
    left, right = ([1] * (rank - x.dim()) + list(x.shape) for x in (input, other))
    product = input.reshape([n for size in left for n in (size, 1)]) * other.reshape(
        [n for size in right for n in (1, size)]
    )
    return product.reshape([a * b for a, b in zip(left, right)])


def _scaled_sum(input: Tensor, product: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return product * alpha + input * beta if beta else product * alpha


def _blas_sum(input: Tensor, product: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """BLAS skips a product that is scaled by zero, and so any NaN in it."""
    return _scaled_sum(input, product if alpha else torch.zeros_like(product), beta, alpha)


REWRITES.update(
    var=lambda *args, **kwargs: _variance(*args, **kwargs)[0],
    std=lambda *args, **kwargs: _deviation(*args, **kwargs)[0],
    max=partial(_extreme, torch.argmax),
    min=partial(_extreme, torch.argmin),
    var_mean=_variance,
    std_mean=_deviation,
    dist=lambda input, other, p=2: vector_norm(input - other, p),
    count_nonzero=lambda input, dim=None: _sum((input != 0).long(), dim),
    nanmean=lambda input, dim=None, keepdim=False, dtype=None: (
        nansum(input, dim, keepdim, dtype) / _sum((~input.isnan()).long(), dim, keepdim)
    ),
    aminmax=lambda input, dim=None, keepdim=False: [
        extreme(input, _axes(input, dim), keepdim) for extreme in (Tensor.amin, Tensor.amax)
    ],
    matmul=lambda input, other: OnnxOp("MatMul", [input, other]),
    __rmatmul__=lambda input, other: OnnxOp("MatMul", [other, input]),
    trace=lambda input: input.diagonal().sum(),
    cumprod=lambda input, dim, dtype=None: _scan(torch.mul, input.to(dtype or input.dtype), dim),
    logcumsumexp=lambda input, dim: _scan(torch.logaddexp, input, dim),
    cummax=lambda input, dim: _running_best(input, dim, torch.ge),
    cummin=lambda input, dim: _running_best(input, dim, torch.le),
    linalg_vecdot=lambda x, y, dim=-1: (x * y).sum(dim),
    addmm=lambda input, mat1, mat2, beta=1, alpha=1: (
        NotImplemented if alpha and beta and mat1.numel() else _blas_sum(input, mat1 @ mat2, beta, alpha)
    ),
    addmv=lambda input, mat, vec, **scales: _blas_sum(input, mat @ vec, **scales),
    addr=lambda input, vec1, vec2, **scales: _scaled_sum(input, vec1.unsqueeze(1) * vec2, **scales),
    baddbmm=lambda input, batch1, batch2, **scales: _scaled_sum(input, batch1 @ batch2, **scales),
    addbmm=lambda input, batch1, batch2, **scales: _blas_sum(input, (batch1 @ batch2).sum(0), **scales),
)


@rewrites("_grouped_mm")
def grouped_mm(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: Any = None
) -> Any:
    """Rows times their own expert's matrix. Which rows those are varies, so every expert sees all rows."""
    if offs is None or (input.dim(), mat2.dim()) != (2, 3):
        return NotImplemented
    experts = torch.searchsorted(offs, torch.arange(len(input)), right=True)
    chosen = experts == torch.arange(len(mat2)).unsqueeze(1)
    return ((input @ mat2) * chosen.unsqueeze(-1)).sum(0)
