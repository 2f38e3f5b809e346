"""The model under construction: its names, its tensors' types and its nodes."""

from __future__ import annotations

import itertools
from collections import ChainMap
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ipu_kit import spec
from ipu_kit.emulator import model_files
from ipu_kit.emulator.engine import TensorType, infer_node
from ipu_kit.emulator.exceptions import popart_exception

_IR_VERSION = 4
_OLDEST_OPSET = 6
_graph_numbers = itertools.count()


class Draft:
    def __init__(self, parent: Draft | None = None) -> None:
        self.model = onnx.ModelProto(ir_version=_IR_VERSION)
        self.model.graph.name = f"BuilderGraph_{next(_graph_numbers)}"
        self.parent = parent
        self.scopes: list[str] = []
        self.attributes: dict[str, Any] = {}  # of the enclosing `with` blocks, for every new node
        self.opsets: dict[str, int] = {}
        # A tensor whose type is not known maps to None.
        self.types: ChainMap[str, TensorType | None] = parent.types.new_child() if parent else ChainMap()
        self._values: ChainMap[str, np.ndarray] = parent._values.new_child() if parent else ChainMap()
        self._taken: set[str] = parent._taken if parent else set()
        self._last_suffix: dict[str, int] = {}
        self._nodes: dict[frozenset[str], onnx.NodeProto] = {}

    def load(self, source: str | bytes) -> None:
        self.model = model_files.read_checked_model(source)
        graph = self.model.graph
        self.opsets = {entry.domain or spec.ONNX_DOMAIN: entry.version for entry in self.model.opset_import}
        if not _OLDEST_OPSET <= self.opsets.get(spec.ONNX_DOMAIN, _OLDEST_OPSET) <= spec.NEWEST_OPSET:
            raise popart_exception(
                f"The model uses opset {self.opsets[spec.ONNX_DOMAIN]}. PopART reads opsets {_OLDEST_OPSET} "
                f"to {spec.NEWEST_OPSET}."
            )
        self.types.update({name: None for node in graph.node for name in node.output})
        self.types.update({v.name: _type_of(v) for v in (*graph.value_info, *graph.output, *graph.input)})
        for tensor in graph.initializer:
            self.types[tensor.name] = TensorType(
                helper.tensor_dtype_to_np_dtype(tensor.data_type), (*tensor.dims,)
            )
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                self._values[tensor.name] = numpy_helper.to_array(tensor)
        self._taken.update(self.types)
        for node in graph.node:
            self._record(node)

    def scoped(self, name: str) -> str:
        return "/".join([*self.scopes, name])

    def new_name(self, stem: str) -> str:
        name = base = self.scoped(stem)
        while name in self._taken:
            self._last_suffix[base] = self._last_suffix.get(base, 0) + 1
            name = f"{base}/{self._last_suffix[base]}"
        self._taken.add(name)
        return name

    def add_input(self, name: str, tensor: TensorType | None, settings: Mapping[str, int]) -> str:
        self.types[name] = tensor
        self.model.graph.input.append(self.value_info(name))
        for key, setting in settings.items():
            self.model.metadata_props.add(key=f"{key}/{name}", value=str(int(setting)))
        return name

    def add_initializer(self, name: str, value: np.ndarray) -> None:
        model_files.store(self.model.graph.initializer.add(name=name), value)
        if value.dtype.kind != "f" or value.ndim < 2:  # Only such values can decide a shape.
            self._values[name] = value.copy()

    def add_node(
        self,
        domain: str,
        version: int,
        op: str,
        inputs: Sequence[str],
        output_count: int,
        attributes: Iterable[onnx.AttributeProto],
        label: str,
    ) -> list[str]:
        for name in filter(None, inputs):
            self.require(name)
        self._import_opset(domain, version)
        outputs = [self.new_name(f"{op}:{index}") for index in range(output_count)]
        node = self.model.graph.node.add(op_type=op, input=inputs, output=outputs, attribute=attributes)
        if domain != spec.ONNX_DOMAIN:
            node.domain = domain
        if label or self.scopes:
            node.name = self.scoped(label or op)
        node.attribute.extend([helper.make_attribute(key, value) for key, value in self.attributes.items()])
        self._record(node)
        self.model.graph.value_info.extend([self.value_info(name) for name in outputs])
        return outputs

    def require(self, name: str) -> TensorType | None:
        if name not in self.types:
            raise popart_exception(f"The model has no tensor '{name}'.")
        return self.types[name]

    def node_of(self, outputs: str | Iterable[str]) -> onnx.NodeProto:
        key = frozenset([outputs] if isinstance(outputs, str) else outputs)
        if key not in self._nodes:
            raise popart_exception(
                f"No node has the outputs {sorted(key)}. Name all the outputs of one node."
            )
        return self._nodes[key]

    def value_info(self, name: str) -> onnx.ValueInfoProto:
        tensor = self.types.get(name)
        if tensor is None:
            return helper.make_tensor_value_info(name, onnx.TensorProto.UNDEFINED, None)
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape
        )

    def _import_opset(self, domain: str, version: int) -> None:
        if domain not in self.opsets:
            self.model.opset_import.add(domain="" if domain == spec.ONNX_DOMAIN else domain, version=version)
        if self.opsets.setdefault(domain, version) != version:
            raise popart_exception(f"The model uses opset {self.opsets[domain]} of {domain}, not {version}.")

    def _record(self, node: onnx.NodeProto) -> None:
        self._nodes[frozenset(node.output)] = node
        known = {name: tensor for name in node.input if (tensor := self.types.get(name))}
        types, values = infer_node(node, self.opsets, known, self._values)
        inferred = types or self._infer_with_onnx(node)
        self.types.update({name: inferred.get(name) or self.types.get(name) for name in node.output})
        self._values.update(values)

    def _infer_with_onnx(self, node: onnx.NodeProto) -> dict[str, TensorType | None]:
        """The Builder also knows the types of operators that no session runs."""
        if node.domain or not all(self.types.get(name) for name in filter(None, node.input)):
            return {}
        inputs = [self.value_info(name) for name in dict.fromkeys(filter(None, node.input))]
        opsets = [helper.make_opsetid("", self.opsets[spec.ONNX_DOMAIN])]
        model = helper.make_model(helper.make_graph([node], "node", inputs, []), opset_imports=opsets)
        outputs = onnx.shape_inference.infer_shapes(model).graph.value_info
        return {value.name: _type_of(value) for value in outputs}


def _type_of(value: onnx.ValueInfoProto) -> TensorType | None:
    tensor = value.type.tensor_type
    if not tensor.elem_type or not tensor.HasField("shape"):
        return None
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return TensorType(dtype, tuple(dim.dim_value for dim in tensor.shape.dim))
