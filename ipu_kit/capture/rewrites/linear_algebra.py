"""Rewrites of solvers and matrix factorisations. PopART has none, so each takes a fixed number of steps."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.findings import Refusal
from ipu_kit.capture.rewrites.table import REWRITES, in_fp32, rewrites

_LARGEST_UNROLLED = 128  # columns, each of which costs some twenty operators


def _grid(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Row and column numbers that broadcast with it."""
    return torch.arange(matrix.shape[-2]).unsqueeze(1), torch.arange(matrix.shape[-1])


def _diagonal(matrix: Tensor) -> Tensor:
    rows, columns = _grid(matrix)
    return torch.where(rows == columns, matrix, 0).sum(-1)


def _columns_to_eliminate(matrix: Tensor) -> range:
    count = min(matrix.shape[-2:])
    if count > _LARGEST_UNROLLED:
        raise Refusal(
            f"Factorising, inverting or solving with a matrix is unrolled, for at most {_LARGEST_UNROLLED} "
            f"columns, and this one has {count}.",
            "Factorise it before the model, and use torch.linalg.solve_triangular, which takes any size.",
            "operator",
        )
    return range(count)


def _triangular_inverse(matrix: Tensor, upper: bool, unitriangular: bool = False) -> Tensor:
    """Each step joins the inverses of neighbouring diagonal blocks, so n rows take 2 log2(n) products."""
    rows, columns = _grid(matrix)
    triangle = rows < columns if upper else rows > columns
    inverse = torch.eye(len(rows))
    if not unitriangular:
        inverse = inverse * _diagonal(matrix).reciprocal().unsqueeze(-1)
    for step in range((len(rows) - 1).bit_length()):
        joining = triangle & ((rows ^ columns) >> step == 1)
        inverse = inverse - inverse @ torch.where(joining, matrix, 0) @ inverse
    return inverse


@rewrites("linalg_solve_triangular")
@in_fp32
def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    inverse = _triangular_inverse(input, upper, unitriangular).expand(input.shape)
    return inverse @ B if left else B @ inverse


@rewrites("triangular_solve")
@in_fp32
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    matrix = A.mT if transpose else A
    solution = solve_triangular(matrix, input, upper=upper != transpose, unitriangular=unitriangular)
    return solution, A.expand(*solution.shape[:-2], -1, -1)


def _first_failure(failed: Tensor) -> Tensor:
    """LAPACK's `info`: the step at which a factorisation broke down, from 1, or 0."""
    return (failed.int().argmax(-1) + 1) * failed.any(-1)


@rewrites("linalg_cholesky_ex")
@in_fp32
def cholesky(input: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """torch reads one triangle, and gives the gradient of a symmetric matrix."""
    rows, columns = _grid(input)
    matrix = input.mT if upper else input
    symmetric = (matrix + matrix.mT) / 2
    rest = symmetric + (torch.where(rows >= columns, matrix, matrix.mT) - symmetric).detach()
    found = []
    for step in _columns_to_eliminate(input):
        column = rest[..., :1] / rest[..., :1, :1].sqrt()
        found.append(torch.nn.functional.pad(column, (0, 0, step, 0)))
        rest = rest[..., 1:, 1:] - column[..., 1:, :] * column[..., 1:, :].mT
    factor = torch.cat(found, -1)
    return factor.mT if upper else factor, _first_failure(~(_diagonal(factor) > 0))


@rewrites("cholesky_inverse")
@in_fp32
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    factor = input.mT if upper else input
    inverse = _triangular_inverse(factor, upper=False)
    if factor.requires_grad:  # torch gives the triangle that it does not read a gradient too
        inverse = inverse - inverse @ (factor - factor.detach()).triu(1) @ inverse
    return inverse.mT @ inverse


def _swapped(matrix: Tensor, step: int, pivot: Tensor) -> Tensor:
    """With row `step` and row `pivot` exchanged."""
    rows, _ = _grid(matrix)
    chosen = torch.where(rows == pivot, matrix, 0).sum(-2, keepdim=True)
    return torch.where(rows == step, chosen, torch.where(rows == pivot, matrix.narrow(-2, step, 1), matrix))


@rewrites("linalg_lu_factor_ex")
@in_fp32
def lu_factor(A: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Gaussian elimination with partial pivoting."""
    rows, columns = _grid(A)
    pivots, failed = [], []
    for step in _columns_to_eliminate(A):
        sizes = A.detach().narrow(-1, step, 1).abs().masked_fill(rows < step, -1)
        pivots.append(sizes.argmax(-2, keepdim=True))
        A = _swapped(A, step, pivots[-1])
        row = A.narrow(-2, step, 1)
        head = row.narrow(-1, step, 1)
        failed.append(head == 0)
        factors = A.narrow(-1, step, 1) / head.masked_fill(failed[-1], 1)
        reduced = torch.where(columns == step, factors, A - factors * row)
        A = torch.where((rows > step) & (columns >= step), reduced, A)
    return A, torch.cat(pivots, -1).squeeze(-2) + 1, _first_failure(torch.cat(failed, -1).squeeze(-2))


def _permutation(factors: Tensor, pivots: Tensor) -> Tensor:
    """The P of A = P L U."""
    order, _ = _grid(factors)
    for step, pivot in enumerate(pivots.unbind(-1)):
        order = _swapped(order, step, pivot[..., None, None] - 1)
    return (order == torch.arange(factors.shape[-2])).float().mT


@rewrites("lu_unpack")
def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    rank = min(LU_data.shape[-2:])
    lower = LU_data[..., :rank].tril(-1) + torch.eye(LU_data.shape[-2], rank)
    return _permutation(LU_data, LU_pivots), lower, LU_data[..., :rank, :].triu()


def _lu_inverse(factors: Tensor, pivots: Tensor) -> Tensor:
    lower = _triangular_inverse(factors, upper=False, unitriangular=True)
    return _triangular_inverse(factors, upper=True) @ (lower @ _permutation(factors, pivots).mT)


@rewrites("linalg_lu_solve")
@in_fp32
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    inverse = _lu_inverse(LU, pivots)
    inverse = inverse.mT if adjoint else inverse
    return inverse @ B if left else B @ inverse


@rewrites("linalg_inv_ex")
@in_fp32
def inverse(A: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    factors, pivots, info = lu_factor(A)
    return _lu_inverse(factors, pivots), info


@rewrites("_linalg_solve_ex")
@in_fp32
def solve(A: Tensor, B: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    factors, pivots, info = lu_factor(A)
    is_vector = B.dim() == 1 or B.shape == A.shape[:-1]
    return lu_solve(factors, pivots, B.unsqueeze(-1) if is_vector else B, left), factors, pivots, info


@rewrites("_linalg_slogdet")
@in_fp32
def slogdet(A: Tensor) -> tuple[Tensor, Tensor]:
    factors, pivots, _ = lu_factor(A)
    diagonal = _diagonal(factors)
    signs = diagonal.detach().sign() * torch.where(pivots == torch.arange(A.shape[-1]) + 1, 1.0, -1.0)
    return signs.prod(-1), diagonal.abs().log().sum(-1)


@rewrites("logdet")
@in_fp32
def logdet(input: Tensor) -> Tensor:
    sign, logarithm = slogdet(input)
    return logarithm.masked_fill(sign < 0, math.nan)


@rewrites("cov")
def cov(input: Tensor, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    samples = (input if input.dim() == 2 else input.reshape(1, input.numel())).float()
    weights = torch.ones(samples.shape[1])
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given
    total = weights.sum()
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    centred = samples - (samples * weights).sum(1, keepdim=True) / total
    return (centred @ (centred * weights).T / freedom.clamp(min=0)).squeeze()


@rewrites("corrcoef")
def corrcoef(input: Tensor) -> Tensor:
    covariance = cov(input)
    if not covariance.dim():
        return covariance / covariance
    deviations = _diagonal(covariance).sqrt()
    return (covariance / deviations.unsqueeze(1) / deviations).clamp(-1, 1)


REWRITES.update(
    cholesky=lambda input, upper=False: cholesky(input, upper)[0],
    cholesky_solve=in_fp32(lambda input, input2, upper=False: cholesky_inverse(input2, upper) @ input),
    linalg_lu=lambda A, pivot=True: lu_unpack(*lu_factor(A)[:2]),
)
