"""Activation functions, the softmax family and dropout."""

from __future__ import annotations

import math

from ipu_kit.graph.dtypes import BOOL, FLOAT32
from ipu_kit.graph.lowering.creation import refuse_seed, uniform
from ipu_kit.graph.lowering.rules import Site, choice, number, rule
from ipu_kit.graph.lowering.value import Value


@rule("Sigmoid", "Softplus", "Softsign", "Tanh")
def plain(site: Site, x: Value) -> Value:
    return x.op(site.op)


@rule("Relu")
def relu(site: Site, x: Value) -> Value:
    return x.op("Relu") if x.is_float else x.maximum(0)


@rule("Elu", "LeakyRelu", "ThresholdedRelu")
def with_alpha(site: Site, x: Value, *, alpha: float | None = None) -> Value:
    return x.op(site.op, alpha=alpha)


@rule("HardSigmoid")
def hard_sigmoid(site: Site, x: Value, *, alpha: float | None = None, beta: float | None = None) -> Value:
    return x.op("HardSigmoid", alpha=alpha, beta=beta)


@rule("Selu")
def selu(site: Site, x: Value, *, alpha: float | None = None, gamma: float | None = None) -> Value:
    return x.op("Selu", alpha=alpha, gamma=gamma)


@rule("Shrink")
def shrink(site: Site, x: Value, *, bias: float | None = None, lambd: float | None = None) -> Value:
    return x.op("Shrink", bias=bias, lambd=lambd)


@rule("Celu")
def celu(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha > 0:
        return (x / alpha).op("Elu") * alpha
    return (x > 0).where(x, (x / alpha).graphcore("Expm1") * alpha)


@rule("HardSwish")
def hard_swish(site: Site, x: Value) -> Value:
    return x * x.op("HardSigmoid", alpha=1 / 6, beta=0.5)


@rule("Mish")
def mish(site: Site, x: Value) -> Value:
    return x * x.op("Softplus").op("Tanh")


@rule("Swish")
def swish(site: Site, x: Value, *, alpha: float = 1.0) -> Value:
    return x.graphcore("Swish") if alpha == 1 else x * (x * alpha).op("Sigmoid")


@rule("Gelu")
def gelu(site: Site, x: Value, *, approximate: str = "none") -> Value:
    choice("approximate", approximate, ("none", "tanh"))
    return x.graphcore("Gelu" if approximate == "tanh" else "GeluErf")


@rule("PRelu")
def prelu(site: Site, x: Value, slope: Value) -> Value:
    if site.opset < 7 and slope.rank == 1 and x.rank > 1 and slope.size == x.shape[1]:
        slope = slope.along(1, x.rank)
    # PopART's own PRelu has no gradient.
    return (x > 0).where(x, x * slope)


@rule("Hardmax", "LogSoftmax", "Softmax")
def softmax(site: Site, x: Value, *, axis: int | None = None) -> Value:
    if not x.rank:
        return _on_last_axis(site.op, x.reshape([1])).reshape([])
    if site.opset >= 13:
        axis = -1 if axis is None else axis
        return _on_last_axis(site.op, x.move_axis(axis, -1)).move_axis(-1, axis)
    axis = x.axis(min(1, x.rank - 1) if axis is None else axis)
    return _on_last_axis(site.op, x.reshape([*x.shape[:axis], math.prod(x.shape[axis:])])).reshape(x.shape)


def _on_last_axis(op: str, x: Value) -> Value:
    if op == "Hardmax":
        return x.op("ArgMax", axis=x.rank - 1, keepdims=1).equals(x.positions(-1)).cast(x.dtype)
    return x.op(op, axis=x.rank - 1)


@rule("Dropout", note="`ratio` and `training_mode` fixed; no `seed`")
def dropout(
    site: Site,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    is_test: int = 0,
) -> tuple[Value, ...]:
    if site.opset >= 12:
        active = training_mode is not None and number(training_mode, "training_mode")
    else:
        active = site.training and not is_test
    rate = float(number(0.5 if ratio is None else ratio, "ratio")) if active else 0.0
    if rate in (0, 1):
        return x * (1 - rate), x.constant(not rate, BOOL).expand(x.shape)
    refuse_seed(seed)
    if site.training:
        return tuple(x.multi_op("Dropout", 1 + site.wants(1), ratio=rate))
    # PopART's Dropout does nothing in an inference session.
    kept = uniform(site, x.shape) > site.constant(rate, FLOAT32)
    return kept.where(x / (1 - rate), 0), kept
