"""Operators that draw random numbers. Each micro-batch's numbers come from its own seed."""

from __future__ import annotations

import math
from typing import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, graphcore_op, onnx_op
from ipu_kit.emulator.engine.model import TensorType
from ipu_kit.emulator.engine.protos import read_dtype
from ipu_kit.emulator.engine.randomness import generator, random_uint16

_LEVELS = 2**16  # an IPU, too, compares 16 random bits with the probability


def _drawn(seeds: Sequence[int], draw: Callable[[int], np.ndarray], shape: Sequence[int]) -> Tensor:
    values = draw(seeds[0]) if len(seeds) == 1 else np.stack([draw(seed) for seed in seeds])
    return torch.from_numpy(values.reshape(shape))


def _dropout(call: Call, mask_shape: Sequence[int]) -> Kernel:
    x, ratio = call.input(), call.attribute("ratio", 0.5)
    call.require(0 <= ratio < 1, f"the ratio must be in [0, 1), and is {ratio}")
    with_mask = len(call.node.outputs) > 1
    types = [x, x.with_dtype(bool)] if with_mask else [x]
    if not call.training or ratio == 0:
        idle = (lambda x: (x, torch.ones_like(x, dtype=torch.bool))) if with_mask else lambda x: x
        return Kernel(idle, types, Stacking.FIRST, exact=True, view=True)
    threshold, count = np.uint16(min(round(ratio * _LEVELS), _LEVELS - 1)), math.prod(mask_shape)
    shape, scale = (*call.lead, *[1] * (x.rank - len(mask_shape)), *mask_shape), 1 / (1 - ratio)

    def run(seeds: Sequence[int], x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        kept = _drawn(seeds, lambda seed: random_uint16(seed, count) >= threshold, shape)
        y = x * kept.view(torch.uint8).float().mul_(scale)
        return (y, kept) if with_mask else y

    return Kernel(run, types, Stacking.ALL, random=True)


@onnx_op("Dropout")
def dropout(call: Call) -> Kernel:
    return _dropout(call, call.float_input().shape)


@graphcore_op("ShapedDropout")
def shaped_dropout(call: Call) -> Kernel:
    x, shape = call.float_input(), call.attribute("shape")
    call.require(call.broadcast(x.shape, shape) == x.shape, f"the shape {shape} does not broadcast to {x}")
    return _dropout(call, shape)


def _sampling(call: Call, sample: Callable[[np.random.Generator, int], np.ndarray]) -> Kernel:
    call.require("seed" not in call.node.attributes, "PopART takes no 'seed' attribute. Call setRandomSeed.")
    like = call.node.op.endswith("Like")
    result = call.input() if like else TensorType(np.dtype("float32"), tuple(call.attribute("shape")))
    if "dtype" in call.node.attributes:
        result = result.with_dtype(read_dtype(call.attribute("dtype")))
    call.require(
        result.dtype.name in ("float16", "float32"), f"it gives float16 or float32, not {result.dtype}"
    )
    shape = (*call.lead, *result.shape)

    def run(seeds: Sequence[int], *_: Tensor) -> Tensor:
        return _drawn(seeds, lambda seed: sample(generator(seed), result.size).astype(np.float32), shape)

    return Kernel(run, [result], Stacking.OWN, random=True)


@onnx_op("RandomNormal", "RandomNormalLike")
def random_normal(call: Call) -> Kernel:
    mean, scale = call.attribute("mean", 0.0), call.attribute("scale", 1.0)
    return _sampling(call, lambda rng, count: mean + scale * rng.standard_normal(count))


@onnx_op("RandomUniform", "RandomUniformLike")
def random_uniform(call: Call) -> Kernel:
    low, high = call.attribute("low", 0.0), call.attribute("high", 1.0)
    return _sampling(call, lambda rng, count: low + (high - low) * rng.random(count))
