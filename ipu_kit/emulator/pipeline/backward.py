"""The operators of the backward pass: the stage of each, and the forward tensors that it reads."""

from __future__ import annotations

from collections import defaultdict
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

from ipu_kit.emulator.engine import GRADIENT_PREFIX, Graph, Node
from ipu_kit.emulator.enums import RecomputeType
from ipu_kit.emulator.pipeline.operators import Kind, Operator, disabled_for, permutation
from ipu_kit.emulator.updates import ACCUMULATOR_PREFIX

# What a gradient reads, from each operator's gradInputInfo: "0" is input 0, "y0" output 0, which PopART adds if the
# model has none, and "own" the input whose gradient it is. A "|" separates the lists for each input's gradient.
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
    "0 1 y1 y2": "GroupNormalization InstanceNormalization",
    "0 1 y3 y4": "BatchNormalization",
    "0 y0 y3": "GRU LSTM RNN",
}
_SAVED = {op: saved.split("|") for saved, ops in _SAVED_BY_GROUP.items() for op in ops.split()}
_VIEWS = {"Concat", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


class _Gradient(NamedTuple):
    """A gradient or a term of it, and the place of the operator that it was first given to."""

    name: str
    stage: int
    ipu: int


def backward_operators(
    graph: Graph, forward: Sequence[Operator], tied: Collection[Node], tracked: set[str]
) -> list[Operator]:
    """Those that lead to a weight's update or an anchor. A gradient's stage mirrors its operator's at the loss."""
    needed = _differentiated(graph, forward)
    producers = {name: operator for operator in forward for name in operator.writes}
    last = producers[str(graph.loss)].stage
    terms: dict[str, list[_Gradient]] = defaultdict(list)
    operators: list[Operator] = []
    counts: list[_Gradient] = []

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
        incoming = [total(name).name for name in operator.writes if terms[name] or name == graph.loss]
        for index, name in enumerate(operator.inputs if incoming else ()):
            if name not in needed or operator.op == "Detach":
                continue
            term = _Gradient(
                f"{GRADIENT_PREFIX}{name}__{number}_{index}", 2 * last - operator.stage, operator.ipu
            )
            saved = list(_saved(operator, index))
            if operator.op == "MatMul":  # Its other operand is first reshaped and transposed on its own.
                operand = _untransposed(graph, saved[0], producers)
                op = "Identity" if operand in graph.types and graph.types[operand].rank > 2 else "Reshape"
                saved = [add(op, [operand], term._replace(name=f"{term.name}__operand")).name]
            if _passes_unchanged(graph, operator, index):
                terms[name].append(term._replace(name=incoming[0]))
            elif operator.node in tied:
                add("SparseAccumulate", [*incoming, *saved], term)
            else:
                terms[name].append(add(operator.op, [*incoming, *saved], term))
                if operator.op not in _VIEWS and operator.node and tracked.intersection(operator.node.reads):
                    counts.append(add("Histogram", [term.name], term._replace(name=f"{term.name}__counts")))
    for name in filter(terms.__getitem__, graph.trained):
        gradient = total(name)
        add("Accumulate", [gradient.name], gradient._replace(name=ACCUMULATOR_PREFIX + name))
    # Automatic loss scaling counts the large values where they arise, and adds the counts up in the latest stage.
    if counts:
        latest = max(counts, key=lambda each: each.stage)
        add("Sum", [each.name for each in counts], latest._replace(name="summedHistograms"))
    return operators


def _differentiated(graph: Graph, forward: Sequence[Operator]) -> set[str]:
    """The graph's own such tensors, and those inside the nodes that PopART takes apart."""
    needed = set(graph.differentiated)
    for operator in forward:
        is_live = operator.node is not None and not needed.isdisjoint(operator.node.writes)
        if is_live and not needed.isdisjoint(operator.reads):
            needed.update(name for name in operator.writes if name not in graph.types)
    return needed


def reads_forward_tensors(op: str) -> bool:
    return _SAVED.get(op) != [""]


def _saved(operator: Operator, index: int) -> Iterator[str]:
    if operator.op not in _SAVED:
        yield from operator.reads
        return
    lists = _SAVED[operator.op]
    for item in lists[min(index, len(lists) - 1)].split():
        if item.startswith("y"):
            position = int(item[1:])
            operator.outputs += [""] * (position + 1 - len(operator.outputs))
            operator.outputs[position] = operator.outputs[position] or f"{operator.writes[0]}__kept{position}"
            yield operator.outputs[position]
        else:
            yield operator.inputs[index if item == "own" else int(item)]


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
            return (
                name
                if permutation(graph, producer.node) == [*range(rank - 2), rank - 1, rank - 2]
                else operand
            )
        if producer.op != "Identity" and not (producer.op == "Reshape" and producer.added and rank == 2):
            break
    return operand
