"""The operators of the backward pass: the stage of each, and the forward tensors that it reads."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterator, Mapping, NamedTuple, Sequence

from ipu_kit.emulator.engine import GRADIENT_PREFIX, Graph
from ipu_kit.emulator.enums import RecomputeType
from ipu_kit.emulator.pipeline.operators import Kind, Operator, disabled_for

# What a gradient reads, from each operator's gradInputInfo: "0" is input 0, "y0" output 0, "own" the input whose
# gradient it is, and "kept" an output that only the gradient sees. A "|" separates the inputs' own lists.
_SAVED_BY_GROUP = {
    "": """Add Cast Concat DepthToSpace Expand Flatten Identity IdentityLoss Mean Neg Pad ReduceMean ReduceSum Reshape
        Resize Reverse Scale Slice SpaceToDepth Split Squeeze Sub Subsample Sum Tile Transpose Unsqueeze""",
    "y0": "Clip Exp Expm1 LeakyRelu ReduceLogSum Relu Sigmoid Softmax Sqrt Tanh",
    "y1": "ReduceMedian Sort TopK",
    "1": "Dropout DynamicSlice DynamicUpdate DynamicZero Gather GatherElements Scatter ScatterElements ShapedDropout",
    "0": "OneHot Where",
    "1|0": "Conv ConvTranspose MatMul Mul",
    "1|0 1": "Div",
    "0 1|0 y0": "Pow",
    "own y0": """AveragePool GlobalAveragePool GlobalMaxPool Max MaxPool Min ReduceL2 ReduceLogSumExp ReduceMax
        ReduceMin""",
    "0 1 kept": "BatchNormalization GroupNormalization InstanceNormalization",
    "0 y0 kept": "GRU LSTM RNN",
}
_SAVED = {op: saved.split("|") for saved, ops in _SAVED_BY_GROUP.items() for op in ops.split()}


class _Gradient(NamedTuple):
    """A gradient or a term of it, and the place of the operator that it was first given to."""

    name: str
    stage: int
    ipu: int


def backward_operators(graph: Graph, forward: Sequence[Operator]) -> list[Operator]:
    """Those that lead to a weight's update or an anchor. A gradient's stage mirrors its operator's at the loss."""
    needed = _differentiated(graph, forward)
    producers = {name: operator for operator in forward for name in operator.writes}
    last = producers[str(graph.loss)].stage
    terms: dict[str, list[_Gradient]] = defaultdict(list)
    operators: list[Operator] = []

    def add(op: str, inputs: list[str], result: _Gradient) -> _Gradient:
        name, stage, ipu = result
        operators.append(Operator(op, inputs, [name], stage, ipu, Kind.BACKWARD, RecomputeType.Checkpoint))
        return result

    def total(name: str) -> _Gradient:
        found = terms[name] or [_Gradient(GRADIENT_PREFIX + name, last, producers[str(graph.loss)].ipu)]
        if len(found) == 1:
            return found[0]
        latest = max(found, key=lambda term: term.stage)
        return add("Sum", [term.name for term in found], latest._replace(name=GRADIENT_PREFIX + name))

    for number, operator in reversed(list(enumerate(forward))):
        incoming = [total(name).name for name in operator.writes if name in needed]
        for index, name in enumerate(operator.inputs if incoming else ()):
            if name not in needed or operator.op == "Detach":
                continue
            term = _Gradient(
                f"{GRADIENT_PREFIX}{name}__{number}_{index}", 2 * last - operator.stage, operator.ipu
            )
            saved = list(_saved(operator, index))
            if operator.op == "MatMul":  # The Transpose does not depend on the loss, so it can be recomputed.
                operand = _untransposed(graph, saved[0], producers)
                saved = [add("Transpose", [operand], term._replace(name=f"{term.name}__operand")).name]
            if _passes_unchanged(graph, operator, index):
                terms[name].append(term._replace(name=incoming[0]))
            elif _accumulates_apart(graph, operator, index):
                add("SparseAccumulate", [*incoming, *saved], term)
            else:
                terms[name].append(add(operator.op, [*incoming, *saved], term))
    for name in filter(terms.__getitem__, graph.trained):
        gradient = total(name)
        add("Accumulate", [gradient.name], gradient._replace(name=f"{name}__accumulated"))
    return operators


def _differentiated(graph: Graph, forward: Sequence[Operator]) -> set[str]:
    """The graph's own such tensors, and those inside the nodes that PopART takes apart."""
    needed = set(graph.differentiated)
    for operator in forward:
        is_live = operator.node is not None and not needed.isdisjoint(operator.node.writes)
        if is_live and not needed.isdisjoint(operator.reads):
            needed.update(name for name in operator.writes if name not in graph.types)
    return needed


def _saved(operator: Operator, index: int) -> Iterator[str]:
    if operator.op not in _SAVED:
        yield from operator.reads
        return
    lists = _SAVED[operator.op]
    for item in lists[min(index, len(lists) - 1)].split():
        if item == "kept":
            kept = f"{operator.writes[0]}__kept"
            operator.outputs += [kept] if kept not in operator.outputs else []
            yield kept
        elif item.startswith("y"):
            yield operator.outputs[int(item[1:])]
        else:
            yield operator.inputs[index if item == "own" else int(item)]


def _accumulates_apart(graph: Graph, operator: Operator, index: int) -> bool:
    """Under the pattern TiedGather, a table's lookup adds its gradient to the accumulator by itself."""
    is_lookup = operator.op == "Gather" and operator.inputs[index] in graph.variables
    return is_lookup and operator.node is not None and "TiedGather" not in disabled_for(graph, operator.node)


def _passes_unchanged(graph: Graph, operator: Operator, index: int) -> bool:
    """The gradient of a term that is not broadcast is an Identity, which PopART removes."""
    is_term = operator.op in ("Add", "Sum") or (operator.op == "Sub" and index == 0)
    if (
        not is_term
        or operator.node is None
        or disabled_for(graph, operator.node) & {"OpToIdentity", "PostNRepl"}
    ):
        return False
    result = graph.types[operator.outputs[0]]
    return graph.types.get(operator.inputs[index], result).shape == result.shape


def _untransposed(graph: Graph, operand: str, producers: Mapping[str, Operator]) -> str:
    """The gradient's Transpose cancels one in the forward pass. That is why a Linear's weight is not stashed."""
    name = operand
    while name in producers:
        producer = producers[name]
        name = producer.inputs[0] if producer.inputs else ""
        rank = graph.types[name].rank if name in graph.types else 0
        if producer.op == "Transpose" and producer.node is not None:
            order = producer.node.attributes.get("perm") or range(rank)[::-1]
            return name if list(order) == [*range(rank - 2), rank - 1, rank - 2] else operand
        if producer.op != "Identity" and not (producer.op == "Reshape" and producer.added and rank == 2):
            break
    return operand
