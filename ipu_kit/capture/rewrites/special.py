"""Rewrites of special functions, as series in elementary operators that are good to about fp32's precision.

Both sides of a `where` are computed, so each is given an argument at which its gradient is finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipu_kit.capture.rewrites.table import REWRITES, in_fp32, rewrites

_SHIFT = 6  # Asymptotic series are summed this far up, and a recurrence leads back.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)  # B2, B4, B6, B8
# From M. Giles, "Approximating the erfinv function" (2010).
_ERFINV_CENTRE = (
    *(1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087),
    *(-4.39150654e-06, -3.5233877e-06, 3.43273939e-07, 2.81022636e-08),
)
_ERFINV_TAIL = (
    *(2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773),
    *(-0.00367342844, 0.00134934322, 0.000100950558, -0.000200214257),
)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """From the constant term up."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _with_slope(value: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    """`value`, with the exact derivative in place of the series's own."""
    if not x.requires_grad:
        return value
    x = x.masked_fill(~(x.isfinite() & slope.isfinite()), 0)
    return value.detach() + (x - x.detach()) * slope.detach().nan_to_num()


def _reflected(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where x is negative; 1 - x there and x elsewhere; and there, its distance from a whole number."""
    is_negative = x < 0
    return is_negative, torch.where(is_negative, 1 - x, x), torch.where(is_negative, x - x.round(), 0.5)


def _skipped(x: Tensor) -> Tensor:
    return x.unsqueeze(-1) + torch.arange(_SHIFT)


@rewrites("lgamma", "special_gammaln")
@in_fp32
def lgamma(input: Tensor) -> Tensor:
    is_negative, x, part = _reflected(input.float())
    far = x + _SHIFT
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI[:3], 1)]
    stirling = (far - 0.5) * far.log() - far + _polynomial(far**-2, terms) / far + math.log(2 * math.pi) / 2
    value = stirling - _skipped(x).log().sum(-1)
    value = torch.where(is_negative, math.log(math.pi) - (math.pi * part).sin().abs().log() - value, value)
    return value.masked_fill(x.isinf(), math.inf)


@rewrites("mvlgamma", "special_multigammaln")
@in_fp32
def mvlgamma(input: Tensor, p: int) -> Tensor:
    return lgamma(input.unsqueeze(-1) - torch.arange(p) / 2).sum(-1) + p * (p - 1) / 4 * math.log(math.pi)


@rewrites("digamma", "special_digamma", "special_psi")
@in_fp32
def digamma(input: Tensor) -> Tensor:
    is_negative, x, part = _reflected(input.float())
    far = x + _SHIFT
    terms = [number / (2 * k) for k, number in enumerate(_BERNOULLI[:3], 1)]
    value = far.log() - 0.5 / far - _polynomial(far**-2, [0, *terms]) - _skipped(x).reciprocal().sum(-1)
    angle = math.pi * part
    value = torch.where(is_negative, value - math.pi * angle.cos() / angle.sin(), value)
    return value.masked_fill(part == 0, math.nan)


def _zeta(power: int, x: Tensor) -> Tensor:
    """Hurwitz's, for a positive x, by Euler and Maclaurin's sum."""
    far = x + _SHIFT
    terms = [
        number * math.comb(power + 2 * k - 2, 2 * k - 1) / (2 * k) for k, number in enumerate(_BERNOULLI, 1)
    ]
    tail = far ** (1 - power) * (0.5 / far + _polynomial(far**-2, [1 / (power - 1), *terms]))
    return (_skipped(x) ** -power).sum(-1) + tail


@rewrites("polygamma", "special_polygamma")
@in_fp32
def polygamma(n: Any, input: Any) -> Tensor:
    if isinstance(n, Tensor):  # the method
        n, input = input, n
    if n == 0:
        return digamma(input)
    is_negative, x, part = _reflected(input.float())
    sign, value, part = (-1) ** (n + 1), _zeta(n + 1, x), part - part.floor()
    # The sum over all whole numbers has a period of one.
    whole = _zeta(n + 1, part) + sign * _zeta(n + 1, 1 - part)
    return torch.where(is_negative, whole - sign * value, value) * float(sign * math.factorial(n))


@rewrites("erfinv", "special_erfinv")
@in_fp32
def erfinv(input: Tensor) -> Tensor:
    x = input.detach().float()
    depth = -((1 - x) * (1 + x)).log()
    centre, tail = _polynomial(depth - 2.5, _ERFINV_CENTRE), _polynomial(depth.sqrt() - 3, _ERFINV_TAIL)
    value = x * torch.where(depth < 5, centre, tail).masked_fill(x.abs() == 1, math.inf)
    return _with_slope(value, input, (value * value).exp() * (math.sqrt(math.pi) / 2))


def _fitted(function: Callable[[Tensor], Tensor], degree: int) -> Callable[[Tensor], Tensor]:
    """A polynomial in (x - 4) / (x + 4) for a function that levels off as x goes from 0 to infinity."""
    series = np.polynomial.Chebyshev.interpolate(
        lambda t: function(torch.from_numpy(4 * (1 + t) / (1 - t))).numpy(), degree
    )
    coefficients = np.polynomial.chebyshev.cheb2poly(series.coef).tolist()
    return lambda x: _polynomial(1 - 8 / (x + 4), coefficients)


_ERFCX = _fitted(lambda x: torch.special.erfcx(x) * (1 + x), 11)
_I0E = _fitted(lambda x: torch.special.i0e(x) * (1 + x).sqrt(), 17)
_I1E = _fitted(lambda x: torch.special.i1e(x) * (1 + x) ** 1.5 / x, 17)


def _normal_tail(input: Tensor) -> tuple[Tensor, Tensor]:
    """The probability beyond |x|, as a factor and an exponent, which cannot underflow."""
    x = input.detach().abs() / math.sqrt(2)
    return _ERFCX(x) / (2 + 2 * x), -x * x


@rewrites("special_log_ndtr")
@in_fp32
def log_ndtr(input: Tensor) -> Tensor:
    factor, exponent = _normal_tail(input)
    tail, is_negative = factor * exponent.exp(), input < 0
    slope = torch.where(is_negative, 1 / factor, exponent.exp() / (1 - tail)) / math.sqrt(2 * math.pi)
    return _with_slope(torch.where(is_negative, factor.log() + exponent, (-tail).log1p()), input, slope)


@rewrites("special_erfcx")
@in_fp32
def erfcx(input: Tensor) -> Tensor:
    x = input.detach().float()
    value = _ERFCX(x.abs()) / (1 + x.abs())
    value = torch.where(x < 0, 2 * (x * x).exp() - value, value)
    return _with_slope(value, input, 2 * x * value - 2 / math.sqrt(math.pi))


def _bessel(order: int, scaled: bool, input: Tensor) -> Tensor:
    """The modified function of the first kind; if `scaled`, times exp(-|x|)."""
    x = input.detach().float()
    size = x.abs()
    growth = (1 + size).rsqrt() if scaled else (1 + size).rsqrt() * size.exp()
    zeroth, first_over_x = _I0E(size) * growth, _I1E(size) * growth / (1 + size)
    value, slope = (x * first_over_x, zeroth - first_over_x) if order else (zeroth, x * first_over_x)
    return _with_slope(value, input, slope - x.sign() * value if scaled else slope)


@rewrites("special_xlog1py")
def xlog1py(input: Any, other: Any) -> Tensor:
    input, other = torch.as_tensor(input), torch.as_tensor(other)
    return input * torch.where((input == 0) & (other <= -1), 0.0, other).log1p()


_BESSELS = {
    (0, False): "i0 special_i0 special_modified_bessel_i0",
    (0, True): "special_i0e",
    (1, False): "special_i1 special_modified_bessel_i1",
    (1, True): "special_i1e",
}
REWRITES.update(
    {name: in_fp32(partial(_bessel, *kind)) for kind, names in _BESSELS.items() for name in names.split()}
)
