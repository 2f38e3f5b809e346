"""Stateful graphs: variables that a CopyVarUpdate replaces in each micro-batch.

PopART schedules such an update last and promises nothing else. It would write to a copy of the variable if it
stood on another IPU, overwrite a view that an output still needs, and try to train an integer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ipu_kit import spec
from ipu_kit.errors import Problem
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Graph, Node, TensorType, Weight
from ipu_kit.graph.ops import MAYBE_VIEWS, VIEWS
from ipu_kit.graph.relayout import relayout, state_name

UPDATE = "CopyVarUpdate"
_ALIASING = VIEWS | MAYBE_VIEWS
_ACCUMULATING = _ALIASING | {
    "Add",
    "Cast",
    "Clip",
    "Div",
    "Max",
    "Min",
    "Mul",
    "Scale",
    "Sub",
    "Where",
    UPDATE,
}
_BASE = 1 << 16


def updates(graph: Graph) -> dict[str, Node]:
    return {node.inputs[0]: node for node in graph.nodes if node.op == UPDATE}


def first_readers(graph: Graph, data_nodes: list[Node]) -> dict[Node, Node]:
    """For an update that no input reaches, such as a counter's, the first node to use what it is made from."""
    found = {}
    for variable, update in updates(graph).items():
        if update in data_nodes:
            continue
        sources = graph.upstream([variable, update.inputs[1]])
        related = graph.downstream(sources & graph.weights.keys())
        if reader := next((node for node in data_nodes if not related.isdisjoint(node.inputs)), None):
            found[update] = reader
    return found


def keep_totals_in_fp32(graph: Graph) -> Graph:
    """In fp16 a counter would stop at 2,048, and a moving average would miss its small steps."""
    totals: set[Node] = set()
    for variable, update in updates(graph).items():
        cycle = _between(graph, variable, update)
        ops = {node.op for node in cycle}
        if ops <= _ACCUMULATING and not ops.isdisjoint(("Add", "Sub")):
            totals.update(cycle)
    if not totals:
        return graph
    nodes = [
        replace(node, settings={"precision": "fp32", **node.settings}) if node in totals else node
        for node in graph.nodes
    ]
    return replace(graph.copy(), nodes=nodes)


def _between(graph: Graph, variable: str, update: Node) -> list[Node]:
    """The nodes through which a variable's old value reaches its new one."""
    reached, needed, nodes = graph.downstream([variable]), {update.inputs[1]}, [update]
    for node in reversed(graph.nodes):
        if any(name in needed and name in reached for name in node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    return nodes


@dataclass(frozen=True)
class Digits:
    """An int32 as two float32 digits, exactly. PopART allows no integer variable in training."""

    high: str
    low: str

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.high, self.low

    def split(self, whole: np.ndarray) -> dict[str, np.ndarray]:
        digits = np.divmod(whole.astype(np.int64), _BASE)
        return {name: np.asarray(digit, np.float32) for name, digit in zip(self.tensors, digits)}

    def join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.asarray(parts[self.high].astype(np.int64) * _BASE + parts[self.low].astype(np.int64))


def settle_updates(graph: Graph, *, pipelined: bool) -> Graph:
    """Put each update beside its variable, in the variable's type, where it can harm no reader."""
    if not updates(graph):
        return graph
    emitter, producers = Emitter(graph), graph.producers()
    found = {}
    for name, update in updates(graph).items():
        while name in producers and producers[name].op in ("Cast", "Identity"):
            name = producers[name].inputs[0]
        if name in graph.weights:
            found[name] = update
        else:
            message = "forward writes to a buffer here that is also sharded or quantised."
            emitter.graph.problems.append(update.problem("config", message, "Drop that setting for it."))
    # The updates move to the end, where PopART will run them. What an ONNX file reads of one is the new value.
    body = [
        replace(node, op="Identity", domain="", inputs=node.inputs[1:]) if node.op == UPDATE else node
        for node in graph.nodes
    ]
    exposed = _exposed(graph, body, found)
    used = {*(name for node in body for name in node.inputs), *(port.tensor for port in graph.outputs)}
    used.update(update.inputs[1] for update in found.values())
    live = [node for node in body if node.op not in ("Cast", "Identity") or node.outputs[0] in used]
    readers = {name: [node for node in live if name in node.inputs] for name in found}
    homes = {name: min(readers[name], key=_stage, default=found[name]) for name in found}
    copied = [(update.inputs[1], name) for name, update in found.items() if update.inputs[1] in found]
    for earlier, name in copied * len(copied):  # A delay line is read where its last link is.
        homes[earlier] = min(homes[earlier], homes[name], key=_stage)
    variables = {name: _Variable(emitter, name, homes[name]) for name in found}
    old: dict[str, str] = {}
    early = {} if graph.training or pipelined else _early(graph, live, found, homes, exposed)

    def read(name: str) -> str:
        if name in variables and name not in old:
            apart = any(node.placement != homes[name].placement for node in readers[name])
            old[name] = variables[name].read(copy=apart or name in exposed or graph.training)
        return old.get(name, name)

    for node in live:
        emitter.keep(replace(node, inputs=tuple(map(read, node.inputs))))
        for value in filter(early.__contains__, node.outputs):
            old[value] = variables[early[value]].write(value, found.pop(early[value]))
    emitter.graph.outputs = [
        replace(port, tensor=read(port.tensor)) if port.tensor in variables else port
        for port in graph.outputs
    ]
    for name, update in found.items():
        variables[name].write(read(update.inputs[1]), update)
        source = producers.get(update.inputs[1])
        if pipelined and source and _stage(source) > _stage(homes[name]):
            emitter.graph.problems.append(_written_too_late(graph, name, homes[name], source))
    return emitter.finish()


def _stage(node: Node) -> int:
    return node.placement.stage or 0


def _aliases(body: list[Node], variables: Iterable[str]) -> dict[str, set[str]]:
    """For each tensor, the variables whose memory it may share."""
    behind = {name: {name} for name in variables}
    for node in body:
        if node.op in _ALIASING:
            shared = {variable for name in node.inputs for variable in behind.get(name, ())}
            behind.update(dict.fromkeys(node.outputs, shared))
    return behind


def _early(
    graph: Graph, body: list[Node], found: Mapping[str, Node], homes: Mapping[str, Node], exposed: set[str]
) -> dict[str, str]:
    """New values, with their variables, that can be stored at once because nothing else needs the old one.

    Their readers then read the variable. Otherwise a KV cache would be held twice until the end of the run.
    """
    behind, producers, early = _aliases(body, found), graph.producers(), {}
    readers = defaultdict(set)
    for node in body:
        for variable in {variable for name in node.inputs for variable in behind.get(name, ())}:
            readers[variable].add(node)
    for name, update in found.items():
        source = producers.get(update.inputs[1])
        is_at_home = source is not None and source.op != UPDATE and source.placement == homes[name].placement
        if is_at_home and name not in exposed and readers[name] <= set(_between(graph, name, update)):
            early[update.inputs[1]] = name
    return early


def _exposed(graph: Graph, body: list[Node], found: Mapping[str, Node]) -> set[str]:
    """The variables whose memory an output, or the new value of another variable, may share."""
    behind = _aliases(body, found)
    exposed = {variable for port in graph.outputs for variable in behind.get(port.tensor, ())}
    return exposed.union(*(behind.get(update.inputs[1], set()) - {name} for name, update in found.items()))


class _Variable:
    """Holds a tensor in types that PopART can update."""

    def __init__(self, emitter: Emitter, name: str, home: Node) -> None:
        graph = emitter.graph
        self._emitter, self._home, self._type = emitter, home, graph.types[name]
        self._parts: tuple[str, ...] = (name,)
        stored = TensorType(np.dtype("float32"), self._type.shape)
        if self._type.is_float:
            return
        if self._type.dtype.itemsize < 4:
            graph.types[name] = stored
        elif graph.training:
            digits, value = Digits(f"{name}@high", f"{name}@low"), graph.weights.pop(name).value
            values = {} if value is None else digits.split(value)
            self._parts = digits.tensors
            graph.weights.update({part: Weight(values.get(part), trainable=False) for part in self._parts})
            graph.types.update(dict.fromkeys(self._parts, stored))
            relayout(graph, {name: digits})

    def read(self, *, copy: bool) -> str:
        emit, dtype = self._emitter.at(self._home), self._type.dtype
        value, *low = (emit.cast(part, dtype) for part in self._parts)
        if low:
            return emit.op("Add", [emit.op("Mul", [value, emit.constant(_BASE, dtype)]), *low])
        # PopART would drop an Identity, or make it a view.
        return emit.op("Add", [value, emit.constant(0, dtype)]) if copy and value in self._parts else value

    def write(self, value: str, update: Node) -> str:
        """Returns `value` as the variable holds it, if that is in the same type."""
        emit = self._emitter.at(replace(update, placement=self._home.placement))
        values = [value]
        if len(self._parts) == 2:
            mask, base = (emit.constant(number, self._type.dtype) for number in (_BASE - 1, _BASE))
            low = emit.op("BitwiseAnd", [value, mask], domain=spec.GRAPHCORE_DOMAIN)
            values = [emit.op("Div", [emit.op("Sub", [value, low]), base]), low]
        for part, new in zip(self._parts, values):
            stored = emit.op(
                UPDATE, [part, emit.cast(new, emit.type(part).dtype)], domain=spec.GRAPHCORE_DOMAIN
            )
        return stored if emit.type(stored) == emit.type(value) else value


def _written_too_late(graph: Graph, variable: str, reader: Node, source: Node) -> Problem:
    return source.problem(
        "placement",
        f"{state_name(graph, variable)!r} is read in pipeline stage {_stage(reader)}, and its new value comes "
        f"from stage {_stage(source)}. By then the next micro-batch has read the old one.",
        "Keep its reads and its write in one stage, or turn enable_pipelining off.",
    )
