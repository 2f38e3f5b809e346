"""Operators that make a tensor from a shape or from nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipu_kit.graph.dtypes import FLOAT32, INT32, INT64, Unsupported, from_code, to_code
from ipu_kit.graph.lowering.rules import Site, ints, known, rule
from ipu_kit.graph.lowering.value import Value
from ipu_kit.graph.onnx_import import constant_value

_LONGEST_RANGE = 1 << 28  # 1 GiB of int32, more than an IPU holds


@rule("Constant")
def constant(site: Site, **attrs: Any) -> Value:
    return site.constant(constant_value(attrs))


@rule("ConstantOfShape", note="`shape` fixed")
def constant_of_shape(site: Site, shape: Value, *, value: np.ndarray | None = None) -> Value:
    fill = site.constant(np.float32(0) if value is None else value.reshape(()))
    return fill.expand(ints(shape, "shape"))


@rule("Shape")
def shape_of(site: Site, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return site.constant(x.shape[start:end], INT64)


@rule("Size")
def size_of(site: Site, x: Value) -> Value:
    return site.constant(x.size, INT64)


@rule("Range", note="inputs fixed")
def arange(site: Site, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (known(bound, "length") for bound in (start, limit, delta))
    count = max(math.ceil((last.item() - first.item()) / step.item()), 0)
    if count > _LONGEST_RANGE:
        raise Unsupported(f"Its {count} elements cannot fit an IPU.", kind="memory")
    return site.constant(first.item() + np.arange(count) * step.item(), first.dtype)


@rule("EyeLike")
def eye_like(site: Site, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    return (x.positions(0) + k).equals(x.positions(1)).cast(from_code(dtype) if dtype else x.dtype)


@rule("OneHot", note="`depth` fixed")
def one_hot(site: Site, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (classes,) = ints(depth, "depth")
    indices = indices.cast(INT32).unsqueeze(axis)
    indices = (indices < 0).where(indices + classes, indices)
    hot = indices.equals(indices.constant(np.arange(classes)).along(axis, indices.rank))
    return hot.where(values.pick(0, 1), values.pick(0, 0))


def refuse_seed(seed: float | None) -> None:
    if seed is not None:
        fix = "Remove the attribute and set the strategy's `random_seed`."
        raise Unsupported("PopART takes no seed on a single operator.", fix)


def uniform(site: Site, shape: Sequence[int]) -> Value:
    return _random(site, "RandomUniform", shape, FLOAT32, {})


def _random(site: Site, op: str, shape: Sequence[int], dtype: np.dtype, attrs: dict[str, float]) -> Value:
    drawn = dtype if dtype == np.float16 else FLOAT32
    name = site.walk.emitter.op(op, [], shape=list(shape) or [1], dtype=to_code(drawn), **attrs)  # type: ignore[arg-type]
    return site.value(name).reshape(shape).cast(dtype)


@rule("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", note="no `seed`")
def random(
    site: Site,
    like: Value | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
    **distribution: float,
) -> Value:
    refuse_seed(seed)
    chosen = from_code(dtype) if dtype else like.dtype if like else FLOAT32
    return _random(site, site.op.replace("Like", ""), like.shape if like else shape, chosen, distribution)


@rule("Bernoulli", note="no `seed`")
def bernoulli(site: Site, x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    refuse_seed(seed)
    return (uniform(site, x.shape) < x.cast(FLOAT32)).cast(from_code(dtype) if dtype else x.dtype)


@rule("Multinomial", note="no `seed`")
def multinomial(
    site: Site, x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    refuse_seed(seed)
    # The largest of the log-probabilities plus Gumbel noise is a sample.
    noise = uniform(site, [x.shape[0], sample_size, x.shape[1]]).clip(1e-30, 1 - 1e-7)
    scores = x.cast(FLOAT32).unsqueeze(1) - (-noise.op("Log")).op("Log")
    return scores.op("ArgMax", axis=2, keepdims=0).cast(from_code(dtype))
