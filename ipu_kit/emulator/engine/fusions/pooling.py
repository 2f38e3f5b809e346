"""Max pooling that is spelled out as comparisons of neighbours, as ipu_kit does for training. torch's is faster."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, fused_op
from ipu_kit.emulator.engine.fusions.rewriter import Rewriter, fused, private_name
from ipu_kit.emulator.engine.model import Node
from ipu_kit.emulator.engine.ops.pooling import MAX_POOLS


class _Strided(NamedTuple):
    source: str
    axis: int
    start: int
    step: int


@fused_op("FirstMaxPool")
def first_max_pool(call: Call) -> Kernel:
    """The first of a window's largest elements gets its gradient."""
    kernel, strides, result = (call.attribute(name) for name in ("kernel", "strides", "result"))
    pool, wanted = MAX_POOLS[len(kernel)], (slice(None), slice(None), *map(slice, result.shape[2:]))
    return Kernel(lambda x: pool(x, kernel, strides)[wanted], [result], Stacking.ROWS, exact=True)


def from_comparisons(rewriter: Rewriter, node: Node) -> list[Node] | None:
    if node.op != "Where" or not _takes_the_larger(rewriter, *node.inputs):
        return None
    result = rewriter.graph.types[node.outputs[0]]
    second, first = (_strided(rewriter, name) for name in node.inputs[1:])
    if not (first and second and first.start == 0 and second == first._replace(start=second.start)):
        return None
    if result.rank - 2 not in MAX_POOLS or first.axis < 2:
        return None
    source, index = first.source, first.axis - 2
    kernel, strides = [1] * (result.rank - 2), [1] * (result.rank - 2)
    before = rewriter.producer(source, "FirstMaxPool")
    # Ties go in reading order only if the later axes were pooled first.
    if before and set(before.attributes["kernel"][:index]) <= {1}:
        source, kernel, strides = (
            before.inputs[0],
            *(list(before.attributes[key]) for key in ("kernel", "strides")),
        )
    shift = second.start * strides[index]
    if shift > kernel[index]:
        return None
    kernel[index] += shift
    strides[index] *= first.step
    return [fused("FirstMaxPool", node, [source], kernel=kernel, strides=strides, result=result)]


def before_relu(rewriter: Rewriter, node: Node) -> list[Node] | None:
    """The two commute, and after the pool there are fewer elements."""
    relu = rewriter.private_producer(node.inputs[0], "Relu") if node.op == "FirstMaxPool" else None
    if relu is None:
        return None
    pooled = private_name(node, "pooled")
    return [
        replace(node, inputs=relu.inputs, outputs=(pooled,)),
        replace(relu, inputs=(pooled,), outputs=node.outputs),
    ]


def _takes_the_larger(rewriter: Rewriter, condition: str, second: str, first: str) -> bool:
    """Whether the condition is `(second > first) | isnan(second)`."""

    def operands(name: str, op: str) -> list[str]:
        node = rewriter.producer(name, op)
        return [(operands(each, "Detach") or [each])[0] for each in node.inputs] if node else []

    tests, types = operands(condition, "Or"), rewriter.graph.types
    found = [operands(name, op) for name, op in zip(tests, ("Greater", "IsNaN"))]
    return found == [[second, first], [second]] and types[first] == types[second]


def _strided(rewriter: Rewriter, name: str) -> _Strided | None:
    """`name` as every nth element of one axis of another tensor."""
    subsample = rewriter.producer(name, "Subsample")
    cut = rewriter.producer(subsample.inputs[0] if subsample else name, "Slice")
    if cut is None or {index: each.size for index, each in cut.static_inputs.items()} != {1: 1, 2: 1, 3: 1}:
        return None
    start, axis = (cut.static_inputs[index].item() for index in (1, 3))
    steps = {
        i: step for i, step in enumerate(subsample.attributes["strides"] if subsample else ()) if step != 1
    }
    return (
        _Strided(cut.inputs[0], axis, start, steps.get(axis, 1))
        if start >= 0 and set(steps) <= {axis}
        else None
    )
