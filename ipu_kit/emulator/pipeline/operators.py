"""The operators of the forward pass, as PopART's patterns leave them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import Iterator, Mapping

from ipu_kit.emulator.engine import Graph, Node
from ipu_kit.emulator.enums import RecomputeType

RECOMPUTE_ATTRIBUTE = "__recompute_output_in_backward_pass"
STREAMED_SEED, SEED = "randomSeed___fromHost", "randomSeed___updated"

_RANDOM = {
    "Dropout",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "ShapedDropout",
}
# These do nothing if they keep their input's type and shape.
_IDLE_IF_UNCHANGED = {"Cast", "Expand", "Flatten", "Reshape", "Squeeze", "Tile", "Unsqueeze"}
_VARIADIC = {"Concat", "Max", "Mean", "Min", "Sum"}


class Kind(enum.Enum):
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    COPY = enum.auto()  # to another IPU; its place is the one that it reads from
    SEED = enum.auto()  # makes the step's seed, and is never recomputed


@dataclass(eq=False)
class Operator:
    op: str
    inputs: list[str]  # an omitted one is the empty string
    outputs: list[str]
    stage: int
    ipu: int
    kind: Kind = Kind.FORWARD
    mark: RecomputeType = RecomputeType.Undefined
    node: Node | None = None  # the one that it is, or is a part of
    added: bool = False  # by a pattern, so that PopART numbers it after the model's own

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.inputs)))

    @property
    def writes(self) -> list[str]:
        return list(filter(None, self.outputs))


def forward_operators(graph: Graph, stages: Mapping[Node, int], ipus: Mapping[Node, int]) -> list[Operator]:
    """In program order."""
    operators: list[Operator] = []
    sources: dict[str, str] = {}
    producers: dict[str, Operator] = {}
    for node in graph.nodes:
        inputs = [sources.get(name, name) for name in node.inputs]
        undone = _undone_transpose(graph, node, producers.get(inputs[0])) if node.op == "Transpose" else None
        if undone or is_removed(graph, node):
            sources[node.outputs[0]] = undone or inputs[0]
            continue
        mark = RecomputeType(node.attributes.get(RECOMPUTE_ATTRIBUTE, 0))
        if graph.loss in node.writes:  # PopART counts it to the backward pass, which is never recomputed.
            mark = RecomputeType.Checkpoint
        operator = Operator(
            node.op, inputs, list(node.outputs), stages[node], ipus[node], mark=mark, node=node
        )
        operators += _parts(graph, operator, node)
        producers.update(dict.fromkeys(node.writes, operator))
    read = {graph.loss, *graph.anchors, *(name for operator in operators for name in operator.reads)}
    operators = [each for each in operators if each.op != "Transpose" or each.outputs[0] in read]
    if graph.random:
        operators.insert(0, Operator("GetRandomSeed", [STREAMED_SEED], [SEED], 0, 0, Kind.SEED))
    return operators


def disabled_for(graph: Graph, node: Node) -> frozenset[str]:
    return graph.options.disabled_patterns.union(node.attributes.get("__exclude_patterns", ()))


def is_removed(graph: Graph, node: Node) -> bool:
    """An operator that does nothing becomes an Identity, which goes unless its output is needed by name."""
    off = disabled_for(graph, node)
    if "PostNRepl" in off or not {graph.loss, *graph.anchors}.isdisjoint(node.writes):
        return False
    return node.op == "Identity" or ("OpToIdentity" not in off and _is_idle(graph, node))


def permutation(graph: Graph, transpose: Node) -> list[int]:
    return list(transpose.attributes.get("perm") or range(graph.types[transpose.inputs[0]].rank)[::-1])


def _undone_transpose(graph: Graph, node: Node, before: Operator | None) -> str | None:
    """The input of the Transpose that this one reverses, even if that is in another stage."""
    if before is None or before.op != "Transpose" or before.node is None or node.outputs[0] in graph.anchors:
        return None
    first = permutation(graph, before.node)
    is_reverse = [first[axis] for axis in permutation(graph, node)] == sorted(first)
    is_on = not disabled_for(graph, node) & {"PostNRepl", "TransposeToIdentityOrReshapePattern"}
    return before.inputs[0] if is_reverse and is_on else None


def _is_idle(graph: Graph, node: Node) -> bool:
    if node.op in _VARIADIC:
        return len(node.reads) == 1
    if node.op == "Transpose":
        return permutation(graph, node) == sorted(permutation(graph, node))
    if node.op == "Scale":
        return node.attributes.get("scale") == 1
    if node.op == "Dropout":
        return len(node.writes) == 1 and not (graph.training and node.attributes.get("ratio", 0.5))
    may_be_idle = node.op in _IDLE_IF_UNCHANGED or node.op.startswith("Reduce")
    return may_be_idle and graph.types[node.inputs[0]] == graph.types[node.outputs[0]]


def _parts(graph: Graph, operator: Operator, node: Node) -> Iterator[Operator]:
    output = operator.writes[0]
    if node.op in ("Conv", "ConvTranspose", "Gemm") and any(node.inputs[2:]):
        unbiased = f"{output}__unbiased"
        product = replace(operator, inputs=operator.inputs[:2], outputs=[unbiased])
        yield from _with_reshapes(graph, product, node)
        yield replace(operator, op="Add", inputs=[unbiased, operator.inputs[2]])
    elif node.op == "Split" and "SplitOp" not in disabled_for(graph, node):
        yield from (replace(operator, op="Slice", outputs=[name], added=True) for name in operator.writes)
    elif node.op in _RANDOM:
        seed = f"{output}__seed"
        yield Operator("ModifyRandomSeed", [SEED], [seed], operator.stage, operator.ipu, added=True)
        yield replace(operator, inputs=[*operator.inputs[:1], seed])
    else:
        yield from _with_reshapes(graph, operator, node)


def _with_reshapes(graph: Graph, operator: Operator, node: Node) -> Iterator[Operator]:
    """A matrix product is taken at rank 3 or more, between Reshapes that have its place and its mark."""
    if node.op not in ("Gemm", "MatMul") or min(graph.types[name].rank for name in node.inputs[:2]) >= 3:
        yield operator
        return
    output, operands = operator.outputs[0], list(operator.inputs)
    for index, name in enumerate(operator.inputs):
        if name not in graph.constants:
            operands[index] = f"{name}__for_{output}_{index}"
            yield replace(operator, op="Reshape", inputs=[name], outputs=[operands[index]], added=True)
    yield replace(operator, op="MatMul", inputs=operands, outputs=[f"{output}__product"])
    yield replace(operator, op="Reshape", inputs=[f"{output}__product"], added=True)
