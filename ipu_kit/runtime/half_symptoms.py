"""Compares a run in fp16 with one in fp32: whether the results differ, and in which scopes that starts."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Node
from ipu_kit.graph.precision.values import HALF, LARGEST_HALF, MOVES, SMALLEST_NORMAL_HALF, magnitude
from ipu_kit.runtime.measurement import Measurement, Summary

TOLERANCE = 3e-2  # of an output's largest value
_NORM_TOLERANCE = 5e-2
# Among this many inputs of a Relu or the like, rounding takes some across the kink, which changes their gradients
# altogether and does no harm. The tolerance is then a cosine of 0.99.
_MANY_KINKS, _TOLERANCE_WITH_KINKS = 4096, 0.14
_KINKED = frozenset({"Abs", "Clip", "LeakyRelu", "Max", "MaxPool", "Min", "Relu"})
# Beside the largest gradient, one that is zero in exact arithmetic is this much rounding noise.
_HALF_NOISE, _FLOAT_NOISE = 1e-2, 1e-5
# A few elements may all cancel by chance, as a classifier's bias does on balanced labels.
_FEW_ELEMENTS, _NOISE_OF_FEW = 16, 0.2


@dataclass(frozen=True)
class Difference:
    what: str
    share: float  # infinite if it is NaN or infinity
    scope: str = ""

    def __str__(self) -> str:
        if math.isinf(self.share):
            return f"{self.what} is not finite"
        return f"{self.what} is {self.share:.0%} off" if self.share < 10 else f"{self.what} is far off"


def output_difference(half: Measurement, wide: Measurement) -> Difference | None:
    """The worst that is more than rounding explains."""
    found = []
    for name, expected in wide.outputs.items():
        actual, expected = _comparable(half.outputs[name], expected)
        error = float(np.abs(actual - expected).max(initial=0)) / (magnitude(expected) or 1.0)
        if not (error <= TOLERANCE and _error(actual, expected) <= _NORM_TOLERANCE):
            found.append(
                Difference(f"the output {name!r}", max(_error(actual, expected), np.nan_to_num(error)))
            )
    return max(found, key=lambda each: each.share, default=None)


def gradient_difference(half: Measurement, wide: Measurement) -> Difference | None:
    """The first going backwards that is more than rounding explains, or else is not finite."""
    largest = max(map(_root_mean_square, wide.weight_gradients.values()), default=0.0)
    names = {tensor: name for name, entry in wide.graph.state.items() for tensor in entry.layout.tensors}
    kinks = sum(wide.graph.types[node.inputs[0]].size for node in wide.graph.nodes if node.op in _KINKED)
    tolerance = _TOLERANCE_WITH_KINKS if kinks >= _MANY_KINKS else _NORM_TOLERANCE
    found = []
    readers = {
        name: node for node in wide.graph.nodes for name in node.inputs if name in wide.weight_gradients
    }
    for tensor, reader in reversed(readers.items()):
        expected = wide.weight_gradients[tensor]
        actual = half.weight_gradients.get(tensor, np.zeros_like(expected))
        # An optimizer such as Adam moves a weight with a small gradient as far as any, unless it is zero.
        is_lost = _root_mean_square(expected) > _FLOAT_NOISE * largest and _is_flushed(actual, expected)
        noise = _NOISE_OF_FEW if expected.size <= _FEW_ELEMENTS else _HALF_NOISE
        error = _error(actual, expected, 0.0 if is_lost else noise * largest)
        if error > tolerance:
            found.append(
                Difference(f"the gradient of {names.get(tensor, tensor)!r}", error, str(reader.scope))
            )
    return max(found, key=lambda each: math.isinf(each.share), default=None)


def _comparable(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In float32, with zeros where both hold the same infinity or NaN."""
    actual, expected = (np.asarray(each, np.float32).ravel() for each in (actual, expected))
    if np.isfinite(expected).all():
        return actual, expected
    same = ~np.isfinite(expected) & ((actual == expected) | np.isnan(expected))
    return np.where(same, 0, actual), np.where(np.isfinite(expected), expected, np.where(same, 0, -actual))


def _root_mean_square(array: np.ndarray) -> float:
    scale = magnitude(array) or 1.0
    return scale * float(np.linalg.norm(array.ravel() / scale)) / math.sqrt(max(array.size, 1))


def _error(actual: np.ndarray, expected: np.ndarray, floor: float = 0.0) -> float:
    actual, expected = _comparable(actual, expected)
    if not np.isfinite(actual).all():
        return math.inf
    return _root_mean_square(actual - expected) / (max(_root_mean_square(expected), floor) or 1.0)


def _is_flushed(actual: np.ndarray, expected: np.ndarray) -> bool:
    return _root_mean_square(np.where(actual == 0, expected, 0)) > 0.5 * _root_mean_square(expected)


def _in_fp32(wide: dict[str, Summary], name: str) -> Summary | None:
    """The fp32 graph lacks the casts, whose names go on from those of their inputs."""
    return wide.get(name) or wide.get(name.partition("@float")[0])


def overflowing(half: Measurement, wide: Measurement) -> list[Node]:
    """The nodes that read or write an fp16 tensor whose true values are too large for it."""
    beyond = {
        name
        for name, type_ in half.graph.types.items()
        if type_.dtype == HALF and (true := _in_fp32(wide.values, name)) and true.peak > LARGEST_HALF
    }
    return [node for node in half.graph.nodes if not beyond.isdisjoint([*node.inputs, *node.outputs])]


def forward_symptoms(
    half: Measurement, wide: Measurement, suspects: Collection[tuple[str, ...]]
) -> list[Problem]:
    """In the order of the forward pass. Only in one of the `suspects` does a loss of accuracy count."""
    steps = [(node, node.inputs, node.outputs) for node in half.graph.nodes]
    return list(_symptoms(steps, half, wide, suspects, backward=False))


def backward_symptoms(
    half: Measurement, wide: Measurement, suspects: Collection[tuple[str, ...]]
) -> list[Problem]:
    steps = [(node, node.outputs, node.inputs) for node in reversed(half.graph.nodes)]
    loss = half.graph.producers()[half.graph.loss or ""]
    if half.loss_scale > LARGEST_HALF and half.graph.types[loss.outputs[0]].dtype == HALF:
        message = f"The loss is fp16, so its gradient, the loss scale of {half.loss_scale:g}, overflows."
        return [loss.problem("verify", message)]
    found = list(_symptoms(steps, half, wide, suspects, backward=True))
    lost, weight = [each for each in found if "underflows" in each.message], gradient_difference(half, wide)
    if not (lost and weight):
        return found
    # One loss scale mends every underflow, so the first stands for all, at the first weight that it harms.
    message = (
        f"{lost[0].message} That starts in {repr(lost[0].scope) if lost[0].scope else 'the top-level scope'}."
    )
    return [*(each for each in found if each not in lost), Problem("verify", message, scope=weight.scope)]


def _symptoms(
    steps: list[tuple[Node, tuple[str, ...], tuple[str, ...]]],
    half: Measurement,
    wide: Measurement,
    suspects: Collection[tuple[str, ...]],
    *,
    backward: bool,
) -> Iterator[Problem]:
    """Where a fault starts, as opposed to where it is handed on. Each step is a node, its sources and its results."""
    ours, theirs = (half.gradients, wide.gradients) if backward else (half.values, wide.values)
    scale = half.loss_scale if backward else 1.0
    pairs = {name: (own, true) for name, own in ours.items() if (true := _in_fp32(theirs, name))}
    pairs = {name: pair for name, pair in pairs.items() if pair[0].sample.shape == pair[1].sample.shape}
    errors = {name: _error(own.sample, true.sample) for name, (own, true) in pairs.items()}
    is_half = {name for name in pairs if half.graph.types[name].dtype == HALF}
    too_large = {name for name in is_half if pairs[name][1].peak * scale > LARGEST_HALF}
    broken = {name for name, (own, true) in pairs.items() if true.is_finite and not own.is_finite}
    drifts = []
    for node, sources, results in steps:
        before = max((errors.get(name, 0.0) for name in sources), default=0.0)
        subject = "A gradient" if backward else "A result"
        subject += "" if node.op in MOVES else f" of {node.op}"
        for name in filter(pairs.__contains__, results):
            reach = f"{pairs[name][1].peak * scale:.3g}" + (
                f" at a loss scale of {scale:g}" if backward else ""
            )
            if name in too_large and too_large.isdisjoint(sources):
                yield node.problem(
                    "verify", f"{subject} overflows: it reaches {reach}, and fp16 ends at 65,504."
                )
            elif name in broken and broken.isdisjoint(sources) and name not in too_large:
                yield node.problem("verify", f"{subject} overflows or is NaN in fp16, and is finite in fp32.")
            elif not before <= _NORM_TOLERANCE < errors[name] or name in broken:
                if node.scope.path in suspects and before < errors[name] < math.inf:
                    drifts.append((errors[name] - before, node, subject, errors[name]))
            elif name in is_half and 0 < pairs[name][1].peak * scale < SMALLEST_NORMAL_HALF:
                if backward or node.scope.path in suspects:
                    message = (
                        f"{subject} underflows: it reaches only {reach}, and fp16 loses digits below 6e-05."
                    )
                    yield node.problem("verify", message)
            elif node.scope.path in suspects:
                drifts.append((errors[name] - before, node, subject, errors[name]))
    if drifts and not broken:
        _, node, subject, error = max(drifts, key=lambda drift: drift[0])
        yield node.problem("verify", f"{subject} drifts from its value in fp32, by {error:.1%}.")
