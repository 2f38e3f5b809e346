"""What a session's constructor does to a model: fold constants, infer types, differentiate and prune."""

from __future__ import annotations

from collections import ChainMap, Counter
from typing import Mapping, Sequence

import numpy as np
import onnx

from ipu_kit.emulator.engine.definition import Call, Kernel
from ipu_kit.emulator.engine.duplicates import Duplicates
from ipu_kit.emulator.engine.gradients import needing_gradient, reached_from_loss
from ipu_kit.emulator.engine.inference import (
    HOST_OPS,
    check_version,
    define,
    evaluate,
    is_foldable,
    output_types,
)
from ipu_kit.emulator.engine.model import GRADIENT_PREFIX, Graph, GraphOptions, Node, TensorType, ancestors
from ipu_kit.emulator.engine.protos import read_input_type, read_node, read_opsets, read_tensor
from ipu_kit.emulator.engine.subgraphs import inlined
from ipu_kit.emulator.engine.updated import check_updates
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception
from ipu_kit.spec import reserved_prefixes


def load_graph(
    model: onnx.ModelProto,
    anchors: Sequence[str],
    *,
    loss: str | None = None,
    input_types: Mapping[str, TensorType] | None = None,
    options: GraphOptions | None = None,
) -> Graph:
    """Fold, type and prune a model, for training if `loss` is given.

    `input_types` is the session's InputShapeInfo. An entry for an initializer gives the shape that the graph
    sees, where the stored value has a leading axis of replica groups. External data must be loaded already.
    """
    _check_names(model.graph)
    loader = _Loader(tuple(anchors), loss, options or GraphOptions())
    loader.add_inputs(model.graph, input_types or {})
    opsets = read_opsets({each.domain: each.version for each in model.opset_import})
    for index, proto in enumerate(model.graph.node):
        for each in inlined(proto):
            loader.add_node(read_node(each, opsets, index))
    return loader.finish()


def _check_names(graph: onnx.GraphProto) -> None:
    for name, count in Counter(each.name for each in graph.input).items():
        if count > 1:
            raise popart_exception(f"The model lists the input '{name}' {count} times.")
    # Saved optimizer state is stored under reserved names, as initializers that are listed as inputs.
    initializers = {each.name for each in graph.initializer}
    prefixes = reserved_prefixes()
    for name in (each.name for each in (*graph.input, *graph.output) if each.name not in initializers):
        for prefix in prefixes:
            if prefix in name:
                raise popart_exception(f"The name '{name}' contains '{prefix}', which PopART reserves.")


class _Loader:
    def __init__(self, anchors: tuple[str, ...], loss: str | None, options: GraphOptions) -> None:
        self.anchors, self.loss, self.options = anchors, loss, options
        self.types: dict[str, TensorType] = {}
        self.streams: list[str] = []
        self.constants: dict[str, np.ndarray] = {}
        self.variables: dict[str, np.ndarray] = {}
        self.kernels: dict[Node, Kernel] = {}
        self.producers: dict[str, Node] = {}
        self.duplicates = Duplicates()
        self.derived: dict[str, np.ndarray] = {}  # values of unfolded nodes, worked out for static inputs

    def add_inputs(self, graph: onnx.GraphProto, input_types: Mapping[str, TensorType]) -> None:
        consumed = {name for node in graph.node for each in inlined(node) for name in each.input}
        frozen = self.loss is None and self.options.constant_weights
        for proto in graph.initializer:
            if proto.name in consumed:
                value = (self.constants if frozen else self.variables)[proto.name] = read_tensor(proto)
                self.types[proto.name] = input_types.get(proto.name) or TensorType.of(value)
        initializers = {each.name for each in graph.initializer}
        for each in graph.input:
            if each.name not in initializers:
                self.types[each.name] = input_types.get(each.name) or read_input_type(each)
                self.streams.append(each.name)

    def add_node(self, node: Node) -> None:
        check_version(node, self.options)
        call = Call(node, [self.types.get(name) for name in node.inputs], self.options, self.loss is not None)
        for name in node.reads:
            call.require(name in self.types, f"its input '{name}' is not made by any earlier node")
        for name in node.writes:
            call.require(name not in self.types, f"its output '{name}' already exists")
        call.known = self._constant if node.op in {"Tile", "ConstantOfShape"} else self._known
        kernel = define(call)
        if self.duplicates.adopt_attributes(node, self.anchors):
            kernel = define(call)
        node.static_names = {index: node.inputs[index] for index in node.static_inputs}
        node.inputs = tuple("" if i in node.static_inputs else name for i, name in enumerate(node.inputs))
        self.types.update(output_types(node, kernel))
        if self._folds(node):
            self.constants[node.outputs[0]] = evaluate(node, kernel, self.constants)
        else:
            empty = [name for name in node.reads if name in self.constants and not self.types[name].size]
            if empty and node.op not in ("Concat", "Resize"):
                call.refuse(f"its input '{empty[0]}' is a constant with no elements, which PopART removes")
            self.kernels[node] = kernel
            self.producers.update(dict.fromkeys(node.writes, node))

    def _folds(self, node: Node) -> bool:
        if node.op in HOST_OPS:
            return True
        constant = all(name in self.constants for name in node.reads)
        return constant and is_foldable(node) and node.outputs[0] not in (*self.anchors, self.loss)

    def _constant(self, name: str) -> np.ndarray | None:
        return self.constants.get(name)

    def _known(self, name: str) -> np.ndarray | None:
        """A tensor's value at construction. PopART looks through variables for this, and foldable nodes."""
        values = ChainMap(self.derived, self.constants, self.variables)
        node = self.producers.get(name)
        if name not in values and node and is_foldable(node):
            inputs = [self._known(each) for each in node.reads]
            if all(each is not None for each in inputs):
                self.derived[name] = evaluate(node, self.kernels[node], values)
        return values.get(name)

    def finish(self) -> Graph:
        reached = self._differentiate()
        self._check_anchors(reached)
        statistics = self._statistics()
        check_updates(list(self.kernels), self.variables, reached)
        watched = [name[len(GRADIENT_PREFIX) :] for name in self.anchors if name not in self.types]
        roots = [*filter(self.types.__contains__, self.anchors), *statistics.values()]
        roots += [self.loss] if self.loss else []
        nodes = ancestors(list(self.kernels), roots) if self.options.prune else list(self.kernels)
        live = {*self.anchors, *(name for node in nodes for name in (*node.reads, *node.writes))}
        variables = {name: value for name, value in self.variables.items() if name in live}
        self._check_trainable()
        trained = tuple(name for name in variables if name in reached and name not in statistics)
        differentiated = needing_gradient(nodes, self.kernels, self.types, [*trained, *watched], reached)
        types = {name: each for name, each in self.types.items() if name in live}
        types.update({GRADIENT_PREFIX + name: types[name] for name in list(types) if name in differentiated})
        return Graph(
            nodes=nodes,
            types=types,
            streams=tuple(name for name in self.streams if name in live),
            unused_streams=tuple(name for name in self.streams if name not in live),
            constants={name: value for name, value in self.constants.items() if name in live},
            variables=variables,
            trained=trained,
            statistics=statistics,
            differentiated=frozenset(differentiated),
            anchors=self.anchors,
            loss=self.loss,
            random=self.options.stochastic_rounding or any(each.random for each in self.kernels.values()),
            options=self.options,
        )

    def _differentiate(self) -> set[str]:
        if self.loss is None:
            return set()
        if self.loss not in self.producers:
            raise popart_exception(f"The loss '{self.loss}' is not the output of any operator in the model.")
        found = self.types[self.loss]
        if found.size > 1:
            raise popart_exception(
                f"The loss '{self.loss}' must have one element, and is {found}. Reduce it, e.g. with IdentityLoss."
            )
        reached = reached_from_loss(list(self.kernels), self.kernels, self.types, self.loss)
        if not found.is_float:
            raise NotEmulatedError(f"Differentiating a loss of the type {found.dtype}")
        return reached

    def _check_anchors(self, reached: set[str]) -> None:
        for name in self.anchors:
            forward = name[len(GRADIENT_PREFIX) :] if name.startswith(GRADIENT_PREFIX) else None
            if name in self.types or forward in reached:
                continue
            hint = (
                f" '{forward}' exists, but no gradient reaches it from a loss."
                if forward in self.types
                else ""
            )
            raise popart_exception(f"The anchor '{name}' is not a tensor of the model.{hint}")

    def _check_trainable(self) -> None:
        consumed = {name for node in self.kernels for name in node.reads} if self.loss else ()
        for name, value in self.variables.items():
            if name in consumed and not self.types[name].is_float:
                raise popart_exception(
                    f"The initializer '{name}' is {value.dtype}, and a training session takes only floating "
                    "point variables. Put it in a Constant node."
                )

    def _statistics(self) -> dict[str, str]:
        statistics = {}
        for node, kernel in self.kernels.items():
            applies = self.loss or node.op == "CopyVarUpdate"
            for source, target in kernel.statistics.items() if applies else ():
                name = node.inputs[source]
                if name in self.producers and self.producers[name].op == "Detach":
                    name = self.producers[name].inputs[0]
                if name in self.variables:
                    statistics[name] = node.outputs[target]
        return statistics
