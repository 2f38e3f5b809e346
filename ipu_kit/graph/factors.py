"""What the gradient of a product holds on to, once PopART has rewritten it. A pipeline stashes just that."""

from __future__ import annotations

from collections.abc import Mapping

from ipu_kit.graph import ops
from ipu_kit.graph.gradients import tensors_with_gradients
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.stages import stage_positions


def held_factor(graph: Graph, producers: Mapping[str, Node], node: Node, name: str) -> tuple[str, bool]:
    """The tensor behind the operand `name`, and whether what is held is this node's own reshaped copy of it.

    PopART reshapes a MatMul's operands to three axes or more. The gradient transposes them, which cancels a
    Transpose before. That is why a weight of `nn.Linear` is read where it lies, and one of `x @ w` is stashed.
    """
    if node.op != "MatMul":
        return name, False
    left, right, own = (graph.types[each].shape for each in (*node.inputs, name))
    source, swapped = producers.get(name), [*range(len(own) - 2), len(own) - 1, len(own) - 2]
    is_flattened = name == node.inputs[0] and len(left) == 3 and len(right) < 3 and left[0] > 1
    if (
        source is not None
        and source.op == "Transpose"
        and list(source.attrs.get("perm", range(len(own))[::-1])) == swapped
        and not is_flattened
    ):
        return source.inputs[0], False
    return name, is_flattened or (min(len(left), len(right)) < 3 and len(own) < max(len(left), len(right), 3))


def stashes_weights(graph: Graph) -> bool:
    """Whether a pipeline without recomputation would stash a layer's weights for each micro-batch in flight."""
    if not graph.nodes or any(
        name not in graph.types for node in graph.nodes for name in node.outputs if name
    ):
        return False
    producers, positions = graph.producers(), stage_positions(graph)
    last = max(positions.values()) or 1  # The automatic split asks of a graph that it has yet to cut.
    fixed = graph.downstream(graph.weights) - graph.downstream(port.tensor for port in graph.inputs)
    with_gradient = tensors_with_gradients(graph)
    for node in graph.nodes:
        if node.op in ops.PRODUCTS and positions[node] < last:
            for name, other in (node.inputs[:2], node.inputs[1::-1]):
                if (
                    name in fixed
                    and other not in fixed
                    and (other in with_gradient or node.op in ops.RECURRENT)
                ):
                    held, is_copy = held_factor(graph, producers, node, name)
                    if is_copy or held not in graph.weights:
                        return True
    return False
