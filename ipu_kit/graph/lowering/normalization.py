"""Normalization layers. PopART's GroupNormalization is the fast kernel behind most of them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ipu_kit.graph.dtypes import FLOAT32, Unsupported
from ipu_kit.graph.lowering.reductions import l2_norm
from ipu_kit.graph.lowering.rules import Site, choice, rule
from ipu_kit.graph.lowering.value import Value
from ipu_kit.spec import GRAPHCORE_DOMAIN

# `stash_type` asks for statistics in at least float32, which is how all of these compute them.


def _group_norm(x: Value, scale: Value, bias: Value, groups: int, epsilon: float) -> list[Value]:
    scale, bias = scale.cast(x.dtype), bias.cast(x.dtype)
    attrs = {"num_groups": groups, "epsilon": epsilon}
    return x.multi_op("GroupNormalization", 3, scale, bias, domain=GRAPHCORE_DOMAIN, **attrs)


def normalize_rows(x: Value, scale: Value, bias: Value, epsilon: float) -> Value:
    """LayerNorm over the trailing axes that `scale` covers."""
    rows = x.reshape([-1, scale.size])
    return _group_norm(rows, scale.reshape([-1]), bias.reshape([-1]), 1, epsilon)[0].reshape(x.shape)


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    wide = x.cast(FLOAT32)
    mean = wide.reduce("Mean", axes, keepdims=1)
    centered = wide - mean
    return mean, (centered * centered).reduce("Mean", axes, keepdims=1)


@rule("LayerNormalization")
def layer_norm(
    site: Site,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, ...]:
    axis = x.axis(axis)
    width = math.prod(x.shape[axis:])
    if all(part.size == width and part.rank <= x.rank - axis for part in (scale, bias) if part):
        y = normalize_rows(x, scale, bias or x.full([width], 0), epsilon)
    else:
        y = normalize_rows(x, x.full([width], 1), x.full([width], 0), epsilon) * scale + (bias or 0)
    if not (site.wants(1) or site.wants(2)):
        return (y,)
    mean, variance = _moments(x, range(axis, x.rank))
    return y, mean, (variance + epsilon).op("Sqrt").op("Reciprocal")


@rule("RMSNormalization")
def rms_norm(
    site: Site, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    wide = x.cast(FLOAT32)
    mean_square = (wide * wide).reduce("Mean", range(x.axis(axis), x.rank), keepdims=1)
    return (wide / (mean_square + epsilon).op("Sqrt")).cast(scale.dtype) * scale


@rule("GroupNormalization")
def group_norm(
    site: Site,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    if scale.size != x.shape[1]:  # opset 18 has one scale for each group
        shape = [num_groups, x.shape[1] // num_groups]
        scale, bias = (part.unsqueeze(1).expand(shape).reshape([-1]) for part in (scale, bias))
    return _group_norm(x, scale, bias, num_groups, epsilon)[0]


@rule("InstanceNormalization")
def instance_norm(site: Site, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _group_norm(x, scale, bias, x.shape[1], epsilon)[0]


@rule(
    "BatchNormalization", note="in training mode the running variance is unbiased from opset 14, as in torch"
)
def batch_norm(
    site: Site,
    x: Value,
    *parameters: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 0,
) -> tuple[Value, ...]:
    choice("spatial", spatial, (1,))
    scale, bias, mean, variance = parameters
    on_batch = training_mode if site.opset >= 14 else len(site.node.outputs) > 1 and not is_test
    # PopART wants a rank of 3 or more.
    padded = x if x.rank > 2 else x.reshape([x.shape[0], -1, 1])
    if on_batch and site.training and mean.is_weight and variance.is_weight:
        # Only Graphcore's operator tracks the unbiased variance. Those who read the statistics get ONNX's.
        domain = GRAPHCORE_DOMAIN if site.opset >= 14 and not site.wants(2) else ""
        attrs = {"domain": domain, "epsilon": epsilon, "momentum": momentum}
        y, *statistics = padded.multi_op("BatchNormalization", 5, *parameters, **attrs)
        return y.reshape(x.shape), *statistics
    if not on_batch and not site.training and all(part.dtype == x.dtype for part in parameters):
        return (padded.op("BatchNormalization", *parameters, epsilon=epsilon).reshape(x.shape),)
    if not on_batch:  # PopART cannot differentiate its own frozen form
        return (_normalize(x, scale, bias, mean, variance, epsilon),)
    if site.training and (mean.producer or variance.producer):
        fix = "Pass the running statistics to it directly, or put it in eval mode."
        raise Unsupported("Its running statistics are computed tensors, so their updates would be lost.", fix)
    batch = [moment.reshape([-1]) for moment in _moments(padded, [0, *range(2, padded.rank)])]
    running = [
        old * momentum + new.cast(old.dtype) * (1 - momentum) for old, new in zip((mean, variance), batch)
    ]
    return _normalize(x, scale, bias, batch[0], batch[1], epsilon), *running, *batch


def _normalize(x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    factor = scale.cast(FLOAT32) / (variance.cast(FLOAT32) + epsilon).op("Sqrt")
    mean, factor, bias = (
        part.cast(x.dtype).along(min(1, x.rank - 1), x.rank) for part in (mean, factor, bias)
    )
    return (x - mean) * factor + bias


@rule("MeanVarianceNormalization")
def mean_variance_norm(
    site: Site, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    mean, variance = _moments(x, axes)
    return ((x.cast(FLOAT32) - mean) / (variance.op("Sqrt") + epsilon)).cast(x.dtype)


@rule("LpNormalization")
def lp_norm(site: Site, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    choice("p", p, (1, 2))
    norm = l2_norm(x, [axis], 1) if p == 2 else x.op("Abs").reduce("Sum", [axis], keepdims=1)
    return x / norm.equals(0).where(1, norm)


@rule("LRN")
def local_response_norm(
    site: Site, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return x.op("LRN", size=size, alpha=alpha, beta=beta, bias=bias)
