"""Rewrites of random functions, in terms of uniform and normal draws."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.rewrites.table import OnnxOp, rewrites


@rewrites("rand", "rand_like")
def rand(*args: Any, **kwargs: Any) -> Tensor | OnnxOp:
    shape = _random_shape(args, kwargs)
    return OnnxOp("RandomUniform", [], {"shape": shape}) if shape else torch.rand(1)


@rewrites("randn", "randn_like")
def randn(*args: Any, **kwargs: Any) -> Tensor | OnnxOp:
    shape = _random_shape(args, kwargs)
    return OnnxOp("RandomNormal", [], {"shape": shape}) if shape else torch.randn(1)


@rewrites("randperm")
def randperm(n: int, **_: Any) -> Tensor:
    return torch.rand(n).argsort()


def _random_shape(args: Any, kwargs: dict[str, Any]) -> list[int]:
    first = args[0] if args else kwargs.get("size", kwargs.get("input"))
    if isinstance(first, Tensor) and len(args) < 2:
        return list(first.shape)
    return [int(size) for size in (first if isinstance(first, (list, tuple)) else args)]


@rewrites("bernoulli")
def bernoulli(input: Tensor, p: float | None = None, *, generator: Any = None) -> Tensor:
    return (torch.rand(input.shape) < (input.detach() if p is None else p)).to(input.dtype)


@rewrites("normal")
def normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, **_: Any) -> Tensor:
    mean, std = torch.as_tensor(mean).detach(), torch.as_tensor(std).detach()
    return torch.randn(size or torch.broadcast_shapes(mean.shape, std.shape)) * std + mean


@rewrites("randint")
def randint(*args: Any, low: int = 0, high: int | None = None, size: Any = None, **_: Any) -> Tensor:
    *bounds, shape = args if size is None else (*args, size)
    start, stop = [low, *bounds, *([] if high is None else [high])][-2:]
    return (torch.rand(shape) * (stop - start)).long().clamp(max=stop - start - 1) + start


@rewrites("randint_like")
def randint_like(input: Tensor, *bounds: int, **options: Any) -> Tensor:
    return randint(*bounds, size=input.shape, **options)


@rewrites("multinomial")
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    """Each category runs a race at its own rate, and the first to finish is drawn."""
    rates = input.detach().unsqueeze(-2).expand(*input.shape[:-1], num_samples if replacement else 1, -1)
    speeds = rates / torch.empty(rates.shape).exponential_().clamp(min=1e-20)
    return speeds.argmax(-1) if replacement else speeds.squeeze(-2).topk(num_samples).indices
