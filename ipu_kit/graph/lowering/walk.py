"""The one walk over the graph that applies the rules, and what it does when a rule cannot be applied."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Container, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import NodeProto

from ipu_kit import spec
from ipu_kit.errors import Problem
from ipu_kit.graph.dtypes import Unsupported, narrow
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Graph, Node, Port, TensorType
from ipu_kit.graph.lowering import foreign, functions
from ipu_kit.graph.lowering.rules import RULES, Rule, Site
from ipu_kit.graph.lowering.value import Value
from ipu_kit.graph.onnx_import import read_node, safe_name
from ipu_kit.graph.prune import prune, reads
from ipu_kit.graph.shapes import infer_with_onnx


def lower(graph: Graph, *, custom_ops: Mapping[str, Any] | None = None) -> Graph:
    """The graph in PopART's operators, with 32-bit types. What cannot be lowered is listed in `problems`."""
    graph = prune(graph)
    emitter = Emitter(graph)
    _narrow_sources(emitter)
    read = {name for node in graph.nodes for name in reads(node)} | {port.tensor for port in graph.outputs}
    walk = Walk(emitter, graph.opset, read, custom_ops or {})
    for node in graph.nodes:
        walk.visit(node)
    _finish_outputs(walk, graph)
    emitter.graph.opset = spec.NEWEST_OPSET
    return emitter.finish()


def lower_node(emitter: Emitter, node: Node, opset: int) -> None:
    """Appends one ONNX node to a lowered graph. Its outputs keep their names, unless it adds a problem."""
    walk = Walk(emitter, opset)
    walk.visit(node)
    for name in node.outputs:
        result = walk.bound.get(name)
        if isinstance(result, Value) and result.name != name:
            emitter.identity(result.name, name)


class _Untyped(Exception):
    """A tensor lies downstream of a problem that has been reported already."""


@dataclass
class Walk:
    """The lowering of one graph, or of one pass through a subgraph or a function body."""

    emitter: Emitter
    opset: int
    read: Container[str] | None = None  # None if any output may be read
    custom_ops: Mapping[str, Any] = field(default_factory=dict)
    # What each of the source's names has become: a tensor, a sequence, or None for an empty optional.
    bound: MutableMapping[str, Any] = field(default_factory=dict)

    def is_read(self, name: str) -> bool:
        return bool(name) and (self.read is None or name in self.read)

    def lookup(self, name: str) -> Any:
        if not name or name in self.bound:
            return self.bound.get(name)
        type_ = self.emitter.graph.types.get(name)
        if type_ is None:
            raise _Untyped(name)
        return Value(
            self.emitter, name if type_.size else self.emitter.constant(np.zeros(type_.shape, type_.dtype))
        )

    def visit(self, node: Node) -> None:
        """Lowers a node of the main graph. It raises nothing."""
        emitter = self.emitter.at(node)
        start = len(emitter.graph.nodes)
        try:
            results = self.apply(node)
        except _Untyped as error:
            if not emitter.graph.problems:
                message = f"{node.op} reads {error}, which nothing before it produces."
                emitter.graph.problems.append(node.problem("capture", message, "Export the model again."))
            self._give_up(node, None)
        except Unsupported as error:
            self._give_up(node, node.problem(error.kind, f"{node.op}: {error.message}", error.fix))
        except Exception as error:  # A malformed node can break a rule in any way.
            message = f"{node.op}: Its inputs or attributes are not valid ({type(error).__name__}: {error})."
            self._give_up(node, node.problem("operator", message, "Run onnx.checker on the model."))
        else:
            self._adopt(node, results, start)

    def apply(self, node: Node) -> Sequence[Any]:
        rule = self._rule(node)
        attrs = {name: value for name, value in node.attrs.items() if not name.startswith("__")}
        if rule.attributes is not None and (unknown := sorted(attrs.keys() - rule.attributes)):
            raise Unsupported(
                f"The attribute {unknown[0]!r} is not supported.", "Export with an older opset."
            )
        inputs = [self.lookup(name) for name in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        results = rule.function(Site(node, self), *inputs, **attrs)
        results = results if isinstance(results, tuple) else (results,)
        if any(map(self.is_read, node.outputs[len(results) :])):
            raise Unsupported(f"Only its first {len(results)} outputs are supported.")
        return results

    def run_body(
        self,
        nodes: Iterable[NodeProto],
        arguments: dict[str, Any],
        outputs: Sequence[str],
        opset: int | None = None,
    ) -> list[Any]:
        """Lowers a subgraph, which sees the names around it, or a function body, which has its own `opset`."""
        body = [read_node(proto, self.emitter.origin.scope) for proto in nodes]
        outputs = [safe_name(name) for name in outputs]
        read = {name for node in body for name in reads(node)}.union(outputs)
        own = {safe_name(name): value for name, value in arguments.items()}
        bound = own if opset else ChainMap(own, self.bound)
        inner = Walk(self.emitter, opset or self.opset, read, self.custom_ops, bound)
        for node in body:
            try:
                if any(map(inner.is_read, node.outputs)):
                    own.update(zip(node.outputs, inner.apply(node)))
                    own.pop("", None)
            except Unsupported as error:
                raise Unsupported(f"{node.op} inside it: {error.message}", error.fix, error.kind) from error
        return [inner.lookup(name) for name in outputs]

    def _rule(self, node: Node) -> Rule:
        standard = None if node.domain else RULES.get(node.op)
        return foreign.rule_for(node, self.custom_ops) or standard or functions.rule_for(node, self.opset)

    def _adopt(self, node: Node, results: Sequence[Any], start: int) -> None:
        tensors = [result.name if isinstance(result, Value) else "" for result in results]
        for name, result, tensor in zip(node.outputs, results, self.emitter.adopt(start, node, tensors)):
            if name:
                self.bound[name] = result.named(tensor) if tensor else result

    def _give_up(self, node: Node, problem: Problem | None) -> None:
        """Keeps the node as it is, with output types if ONNX can tell them, so that the walk can go on."""
        graph = self.emitter.graph
        if problem:
            graph.problems.append(problem)
        found = (self.bound.get(name) for name in node.inputs)
        inputs = [value.name if isinstance(value, Value) else name for name, value in zip(node.inputs, found)]
        self.emitter.keep(replace(node, inputs=tuple(inputs)))
        if node.domain or not all(name in graph.types for name in inputs if name):
            return
        operands = self.emitter.operands(inputs, node.attrs)
        # ONNX wants its indices in 64 bits, so its second chance is with those.
        wide = [
            TensorType(np.dtype("int64"), t.shape) if t and t.dtype == "int32" else t for t in operands.types
        ]
        for attempt in (operands, replace(operands, types=wide)):
            try:
                types = infer_with_onnx(node.op, self.opset, attempt, len(node.outputs))
            except (Unsupported, TypeError, ValueError):
                continue
            graph.types.update({name: type_ for name, type_ in zip(node.outputs, types) if name})
            return


def _narrow_sources(emitter: Emitter) -> None:
    graph = emitter.graph
    for name, type_ in list(graph.types.items()):
        try:
            if name in graph.constants:
                emitter.constant(graph.constants[name], name=name)
            else:
                graph.types[name] = TensorType(narrow(type_.dtype), type_.shape)
        except Unsupported as error:
            graph.problems.append(Problem(error.kind, f"{name!r}: {error.message}", error.fix))
            del graph.types[name]


def _finish_outputs(walk: Walk, source: Graph) -> None:
    """Each output becomes the result of a node of its own, as PopART can anchor nothing else."""
    graph, producers = walk.emitter.graph, source.producers()
    last = source.nodes[-1] if source.nodes else walk.emitter.origin
    taken: set[str] = set()
    graph.outputs = []
    for port in source.outputs:
        origin = producers.get(port.tensor, last)
        walk.emitter.at(origin)
        try:
            anchored = _anchored(walk, port, taken)
        except Unsupported as error:
            graph.problems.append(
                origin.problem(error.kind, f"Output {port.name!r}: {error.message}", error.fix)
            )
            anchored = port
        taken.add(anchored.tensor)
        graph.outputs.append(anchored)
        if port.tensor == source.loss and (port.name == "loss" or graph.loss not in taken):
            graph.loss = anchored.tensor


def _anchored(walk: Walk, port: Port, taken: Container[str]) -> Port:
    try:
        result = walk.lookup(port.tensor)
    except _Untyped:
        if walk.emitter.graph.problems:
            return port
        raise Unsupported("Nothing produces it.", "Export the model again.", "capture") from None
    if not isinstance(result, Value):
        raise Unsupported("It is a sequence or an optional, but only tensors can leave an IPU.", kind="dtype")
    name = result.name
    if result.producer is None or name in taken:
        name = walk.emitter.identity(name, "" if port.tensor in walk.emitter.graph.types else port.tensor)
    return Port(port.name, name, port.host_dtype or result.dtype.name)
