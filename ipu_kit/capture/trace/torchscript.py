"""The one seam to torch's TorchScript tracer and ONNX exporter, which are deprecated and partly private.

The exporter's stages are driven directly instead of through `torch.onnx.export`, which copies and merges
weights, changes the model's modes, stops at the first unsupported operator and prints when it fails.
"""

from __future__ import annotations

import importlib
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Callable

import torch

from ipu_kit.capture.tensors import patched

OPSET = 17
UNSUPPORTED_DOMAIN = "unsupported"

Symbolic = Callable[..., Any]  # (exporter's graph context, *input values) -> one value or several

_C: Any = torch._C
_LOCK = threading.RLock()  # the exporter keeps its settings in globals
_EMITTED = "ipu_kit::emitted"
# TorchScript's passes accept only operators that have a schema.
_LIBRARY = torch.library.Library("ipu_kit", "FRAGMENT" if torch.__version__ >= "2.1" else "DEF")
_LIBRARY.define("emitted(Tensor[] inputs) -> Tensor")


class ExportFailure(Exception):
    """torch gave up on the trace as a whole."""


@dataclass(frozen=True)
class ExportedNode:
    """An ONNX node, with tensors by number. `site` is what `Tracer.recording` was given, where known."""

    op: str
    domain: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    attrs: dict[str, Any]
    site: int | None


@dataclass(frozen=True)
class Exported:
    nodes: list[ExportedNode]
    inputs: list[int]
    outputs: list[int]
    types: dict[int, tuple[torch.dtype, tuple[int, ...]]]  # of the outputs of custom operators


class Tracer:
    """A running trace. It binds each tensor object to a value of the graph; binding it anew changes no data."""

    def __init__(self) -> None:
        self._state = _C._get_tracing_state()
        self._constants: set[int] = set()
        self.symbolics: list[Symbolic] = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        previous = _C._get_tracing_state()
        _C._set_tracing_state(None)
        try:
            yield
        finally:
            _C._set_tracing_state(previous)

    @contextmanager
    def recording(self, site: int | None = None) -> Iterator[None]:
        previous = _C._get_tracing_state()
        _C._set_tracing_state(self._state)
        self._state.push_scope("" if site is None else str(site))
        try:
            yield
        finally:
            self._state.pop_scope()
            _C._set_tracing_state(previous)

    def value(self, tensor: torch.Tensor) -> Any:
        """The graph value that `tensor` is bound to, or None. Needs `recording`, as do the methods below."""
        try:
            value = _C._get_value_trace(tensor)
        except RuntimeError:
            return None
        # The tracer silently makes a constant of a tensor that it does not know.
        is_frozen = value.node().kind() == "prim::Constant" and value.unique() not in self._constants
        return None if is_frozen else value

    def bind(self, tensor: torch.Tensor, value: Any) -> None:
        _C._set_value_trace(tensor, value)

    def constant(self, snapshot: torch.Tensor) -> Any:
        value = self._state.graph().insertConstant(snapshot)
        self._constants.add(value.unique())
        return value

    def emit(self, results: Sequence[torch.Tensor], inputs: Sequence[Any], symbolic: Symbolic) -> None:
        """Bind `results` to the ONNX nodes that `symbolic` will make from the values `inputs`."""
        graph = self._state.graph()
        packed = graph.insertNode(graph.create("prim::ListConstruct", list(inputs), 1)).output()
        packed.setType(_C.ListType.ofTensors())
        for position, result in enumerate(results):
            node = graph.insertNode(graph.create(_EMITTED, [packed], 1))
            node.i_("symbolic", len(self.symbolics)).i_("position", position)
            node.output().inferTypeFrom(result)
            self.bind(result, node.output())
        self.symbolics.append(symbolic)


def onnx_symbolic(op: str, attrs: Mapping[str, Any], outputs: int = 1) -> Symbolic:
    """Makes one node. `op` is "Name" or "domain::Name"."""
    suffixes = {int: "i", bool: "i", float: "f", str: "s"}
    typed = {
        f"{name}_{suffixes[type(value[0] if isinstance(value, list) else value)]}": value
        for name, value in attrs.items()
    }
    return lambda context, *inputs: context.op(op, *inputs, **typed, outputs=outputs)


def is_recording() -> bool:
    """False while paused, and inside an operator that the tracer has recorded as a whole."""
    return _C._get_tracing_state() is not None


def export(function: Callable[[Tracer], Sequence[torch.Tensor]], inputs: Sequence[torch.Tensor]) -> Exported:
    """Trace `function`, which reads `inputs`, and convert the trace to ONNX nodes.

    An operator that cannot be converted becomes a node in UNSUPPORTED_DOMAIN, with a `reason` if one is known.
    """
    tracers = []

    def traced(*_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tracers.append(Tracer())
        return tuple(function(tracers[0]))

    try:
        with _LOCK:
            graph, _ = _C._create_graph_by_tracing(traced, tuple(inputs), lambda _: "", False, True)
            return _read(_convert(graph, tracers[0].symbolics))
    except (RuntimeError, IndexError) as error:
        raise ExportFailure(_first_line(error)) from error


def _first_line(error: Exception) -> str:
    """Without the graph that the exporter appends, or its request for a bug report."""
    return re.split(r"\n| +\[Caused by| Please feel free", str(error).strip())[0].rstrip(". ")


def _exporter_module(name: str) -> Any:
    try:
        return importlib.import_module(f"torch.onnx._internal.torchscript_exporter.{name}")
    except ImportError:  # before torch 2.9
        return importlib.import_module(f"torch.onnx.{name}")


def _convert(graph: Any, symbolics: Sequence[Symbolic]) -> Any:
    utils, settings = _exporter_module("utils"), _exporter_module("_globals").GLOBALS
    for version in range(9, OPSET + 1):
        _exporter_module(f"symbolic_opset{version}")  # registers its symbolics
    converter = _NodeConverter(utils, symbolics)
    # torch's C++ side looks the converter up by name, in a module that depends on the version.
    host = torch.onnx if utils.__name__ == "torch.onnx.utils" else utils
    with patched(host, _run_symbolic_function=converter), patched(
        settings, export_onnx_opset_version=OPSET, in_onnx_export=True
    ):
        return utils._optimize_graph(graph, torch.onnx.OperatorExportTypes.ONNX, params_dict={})


class _NodeConverter:
    """Converts one traced node. It takes the exporter's place, so none of our symbolics is ever registered."""

    def __init__(self, utils: Any, symbolics: Sequence[Symbolic]) -> None:
        self._utils = utils
        self._stock = utils._run_symbolic_function
        self._symbolics = symbolics
        self._emitted: dict[int, Sequence[Any]] = {}

    def __call__(self, graph: Any, block: Any, node: Any, inputs: Any, env: Any, *rest: Any) -> Any:
        def context() -> Any:
            return self._utils.jit_utils.GraphContext(graph, block, OPSET, node, {}, env, *rest[:-1])

        try:
            if node.kind() == _EMITTED:
                return self._run_symbolic(context(), node, inputs[0])
            return self._stock(graph, block, node, inputs, env, *rest)
        except Exception as error:
            missing = isinstance(error, torch.onnx.errors.UnsupportedOperatorError)
            reason = "" if missing else _first_line(error)
            return _placeholder(context(), node, inputs, reason)

    def _run_symbolic(self, context: Any, node: Any, packed: Any) -> Any:
        key = node.i("symbolic")
        if key not in self._emitted:
            outputs = self._symbolics[key](context, *packed.node().inputs())
            self._emitted[key] = outputs if isinstance(outputs, (tuple, list)) else [outputs]
        output = self._emitted[key][node.i("position")]
        if not output.node().kind().startswith("prim::"):
            output.setType(node.output().type())
        return output


def _placeholder(context: Any, node: Any, inputs: Sequence[Any], reason: str) -> Any:
    operands = []
    for value in filter(None, inputs):
        is_list = value.node().kind() == "prim::ListConstruct"
        operands += list(value.node().inputs()) if is_list else [value]
    # They only keep the nodes before it alive. Constants may be strings, on which the exporter fails.
    operands = [value for value in operands if not value.node().kind().endswith("::Constant")]
    made = context.op(
        f"{UNSUPPORTED_DOMAIN}::operator",
        *operands,
        name_s=node.kind(),
        reason_s=reason,
        outputs=node.outputsSize(),
    )
    for new, old in zip(made if isinstance(made, tuple) else [made], node.outputs()):
        new.setType(old.type())
    return made


def _read(graph: Any) -> Exported:
    nodes, types = [], {}
    for node in graph.nodes():
        if node.mustBeNone():
            continue
        domain, op = node.kind().split("::")
        site = node.scopeName().rpartition("/")[2]
        inputs = tuple(None if value.node().mustBeNone() else value.unique() for value in node.inputs())
        outputs = tuple(value.unique() for value in node.outputs())
        if domain in ("prim", "aten") or any(True for _ in node.blocks()):
            domain, attrs = UNSUPPORTED_DOMAIN, {"name": node.kind(), "reason": "it needs control flow"}
        else:
            attrs = {name: _attribute(node, name) for name in node.attributeNames()}
        if domain != "onnx":
            typed = [value for value in node.outputs() if value.isCompleteTensor()]
            types.update(
                {value.unique(): (value.type().dtype(), tuple(value.type().sizes())) for value in typed}
            )
        domain = "" if domain == "onnx" else domain
        nodes.append(ExportedNode(op, domain, inputs, outputs, attrs, int(site) if site.isdigit() else None))
    return Exported(
        nodes,
        [value.unique() for value in graph.inputs()],
        [value.unique() for value in graph.outputs()],
        types,
    )


def _attribute(node: Any, name: str) -> Any:
    return getattr(node, node.kindOf(name))(name)
