"""GraphTransformer: rewrites of a whole ONNX model."""

from __future__ import annotations

from typing import Any, Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ipu_kit.emulator import model_files
from ipu_kit.emulator.bindings import bound, convert
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.emulator.tensor_info import dtype_named

_TRAINING_OUTPUTS = ("mean", "var", "saved_mean", "saved_var")


def _conversion(source: str, target: str) -> Any:
    return lambda self: self._convert(source, target)


@bound("GraphTransformer")
class GraphTransformer:
    def __init__(self, modelProtoOrFilename: str | bytes) -> None:
        self._model = model_files.read_checked_model(modelProtoOrFilename)

    def getModelProto(self) -> bytes:
        return self._model.SerializeToString()

    convertFloatsToHalfs = _conversion("FLOAT", "FLOAT16")
    convertDoublesToFloats = _conversion("DOUBLE", "FLOAT")
    convertDoublesToHalfs = _conversion("DOUBLE", "FLOAT16")
    convertUINT8ToINT32 = _conversion("UINT8", "INT32")
    convertUINT16ToINT32 = _conversion("UINT16", "INT32")
    convertINT8ToINT32 = _conversion("INT8", "INT32")
    convertINT16ToINT32 = _conversion("INT16", "INT32")

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        self._convert("INT64", "INT32", clip)

    def convertInitializersToConstants(self, ids: list[str]) -> None:
        graph = self._model.graph
        initializers = {tensor.name: tensor for tensor in graph.initializer}
        names = convert(ids, "std::vector<TensorId>")
        for name in set(names) - initializers.keys():
            raise popart_exception(f"'{name}' is not an initializer.")
        for name in reversed(names):
            graph.node.insert(0, helper.make_node("Constant", [], [name], name, value=initializers[name]))
        self._remove_inputs(names)

    def convertAllFixedPointInitializersToConstants(self) -> None:
        tensors = self._model.graph.initializer
        fixed = [t.name for t in tensors if helper.tensor_dtype_to_np_dtype(t.data_type).kind in "iub"]
        self.convertInitializersToConstants(fixed)

    def removeUnusedInputs(self) -> None:
        graph = self._model.graph
        used = {name for node in graph.node for name in node.input}
        self._remove_inputs({value.name for value in graph.input} - used)

    def prepareNodesForTraining(self) -> None:
        """Give each BatchNormalization the five outputs that make it use batch statistics."""
        for node in self._model.graph.node:
            if node.op_type == "BatchNormalization" and len(node.output) == 1:
                node.output.extend([f"{node.output[0]}_{role}" for role in _TRAINING_OUTPUTS])

    def saveInitializersExternally(self, ids: list[str], filename: str) -> None:
        model_files.save_externally(self._model, convert(ids, "std::vector<TensorId>"), filename)

    def _remove_inputs(self, names: Collection[str]) -> None:
        for field in (self._model.graph.input, self._model.graph.initializer):
            for index in reversed(range(len(field))):
                if field[index].name in names:
                    del field[index]

    def _convert(self, source: str, target: str, clip: bool = False) -> None:
        """Retype tensors and declarations. As in PopART, a Cast keeps its target type."""
        graph = self._model.graph
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        if any(attribute.HasField("g") or attribute.graphs for attribute in attributes):
            raise popart_exception("GraphTransformer cannot convert the types in a model that has subgraphs.")
        old, new = getattr(onnx.TensorProto, source), getattr(onnx.TensorProto, target)
        model_files.inline_external_data(self._model)
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
            if tensor.data_type == old:
                values = _narrow(tensor.name, numpy_helper.to_array(tensor), dtype_named(target), clip)
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == old:
                value.type.tensor_type.elem_type = new


def _narrow(name: str, values: np.ndarray, dtype: np.dtype, clip: bool) -> np.ndarray:
    if values.dtype == np.int64:
        limited = np.asarray(values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max))
        if not clip and (limited != values).any():
            raise popart_exception(f"'{name}' has values outside {dtype}. Pass clip=True to saturate them.")
        values = limited
    with np.errstate(over="ignore"):
        return values.astype(dtype)
