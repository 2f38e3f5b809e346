"""What the steps of legalisation share: facts about the graph, and the replacement of a node by a formula."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Callable

from ipu_kit import spec
from ipu_kit.graph import ops
from ipu_kit.graph.dtypes import Unsupported
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.gradients import tensors_with_gradients
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.lowering.value import Value
from ipu_kit.graph.onnx_export import DOMAIN_VERSION
from ipu_kit.graph.prune import prune

# Takes a node and its inputs, None for an omitted one. Returns a tensor, or a list with one for each output.
Form = Callable[..., Any]


class Survey:
    """Facts about one graph, each worked out when it is first asked for."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def producers(self) -> dict[str, Node]:
        return self.graph.producers()

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        return self.graph.consumers()

    @cached_property
    def with_gradient(self) -> set[str]:
        return tensors_with_gradients(self.graph) if self.graph.training else set()

    @cached_property
    def reaching_loss(self) -> set[str]:
        """The tensors that the loss depends on in any way, through a Detach or an index too."""
        return self.graph.upstream([self.graph.loss]) if self.graph.loss else set()

    def is_differentiated(self, node: Node) -> bool:
        return not self.with_gradient.isdisjoint(node.outputs)

    def uniform(self, name: str) -> float | None:
        """The value that all the tensor's elements have, if it is made from a constant."""
        while name in self.producers and self.producers[name].op in ops.VIEWS | {"Cast"}:
            name = self.producers[name].inputs[0]
        value = self.graph.constants.get(name)
        if value is None or not value.size or (value != value.flat[0]).any():
            return None
        return value.flat[0].item()


def limits_of(node: Node) -> dict[str, Any]:
    """Empty for a custom operator, whatever its name."""
    return {} if DOMAIN_VERSION in node.attrs else spec.limits(node.op)


def again(node: Node, *inputs: Value | None, **changes: Any) -> list[Value]:
    """The node's own operator on other inputs. `changes` are to its attributes, or its `domain`."""
    emitter = next(filter(None, inputs)).emitter
    names = [value.name if value else "" for value in inputs]
    made = emitter.multi_op(
        node.op, names, len(node.outputs), **{**node.attrs, "domain": node.domain, **changes}
    )
    return [Value(emitter, name) for name in made]


def with_same_types(node: Node, inputs: Sequence[Value | None]) -> list[Value]:
    """The node on other inputs, with the output types that it has. It may be a custom operator."""
    emitter = next(filter(None, inputs)).emitter
    names = tuple(name and emitter.fresh(node.op) for name in node.outputs)
    emitter.graph.types.update({new: emitter.type(old) for new, old in zip(names, node.outputs) if old})
    emitter.keep(replace(node, inputs=tuple(x.name if x else "" for x in inputs), outputs=names))
    return [Value(emitter, name) for name in names]


def rewrite(graph: Graph, forms: Mapping[Node, Form]) -> Graph:
    """A form that raises `Unsupported` leaves its node as it is, with a problem."""
    emitter = Emitter(graph)
    for node in graph.nodes:
        if node not in forms:
            emitter.keep(node)
            continue
        start = len(emitter.at(node).graph.nodes)
        try:
            results = forms[node](node, *(Value(emitter, name) if name else None for name in node.inputs))
        except Unsupported as error:
            emitter.graph.problems.append(node.problem(error.kind, f"{node.op}: {error.message}", error.fix))
            emitter.keep(node)
            continue
        names = [result.name for result in (results if isinstance(results, list) else [results])]
        for name, result in zip(node.outputs, emitter.adopt(start, node, names)):
            if name and name != result:
                emitter.identity(result, name)
    return prune(emitter.graph)
