from __future__ import annotations

from typing import Any, Callable, Iterable

import numpy as np
from onnx import helper

from ipu_kit import spec
from ipu_kit.emulator import model_files
from ipu_kit.emulator.bindings import bind, bound, convert
from ipu_kit.emulator.builder.annotations import RECOMPUTE, Annotations, Block
from ipu_kit.emulator.builder.draft import Draft
from ipu_kit.emulator.builder.operators import Opset
from ipu_kit.emulator.data_flow import InputSettings
from ipu_kit.emulator.engine import TensorType
from ipu_kit.emulator.enums import RecomputeType
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception
from ipu_kit.emulator.replica_groups import VariableSettings
from ipu_kit.emulator.tensor_info import TensorInfo, host_array

_OPSETS = {f"aiOnnxOpset{version}": version for version in range(6, spec.NEWEST_OPSET + 1)}
_DEFAULT_OPSET = spec.popart_api()["constants"]["defaultAiOnnxOpset"]
# The API table does not give the types that tell these methods' overloads apart.
_OVERLOAD_TYPES = {
    "addInputTensor": [
        "TensorInfo, std::string",
        "std::string, std::vector<int64_t>, std::string",
        "TensorInfo, InputSettings, std::string",
        "std::string, std::vector<int64_t>, InputSettings, std::string",
    ],
    "addInitializedInputTensor": ["array, std::string", "array, VariableSettings, std::string"],
}


def _bind(method: str, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    overloads = spec.popart_api()["classes"]["_BuilderCore"]["methods"][method]
    typed = [{**overload, "cpp_types": types} for overload, types in zip(overloads, _OVERLOAD_TYPES[method])]
    return bind(method, typed, args, kwargs)


@bound("Builder", "_BuilderCore")
class Builder(Annotations):
    """Builds an ONNX model, or goes on with the one in `modelProtoOrFilename`."""

    def __init__(
        self,
        modelProtoOrFilename: str | bytes | None = None,
        opsets: dict[str, int] | None = None,
        builderCore: Draft | None = None,
    ) -> None:
        self._draft = builderCore or Draft()
        if modelProtoOrFilename is not None:
            self._draft.load(modelProtoOrFilename)
        self._onnx: Opset | None = None
        if opsets:
            if opsets[spec.GRAPHCORE_DOMAIN] != 1 or opsets[spec.ONNX_DOMAIN] not in _OPSETS.values():
                raise ValueError(f"PopART has ai.onnx opsets 6 to 11 and ai.graphcore opset 1, not {opsets}.")
            self._onnx = Opset(self._draft, spec.ONNX_DOMAIN, opsets[spec.ONNX_DOMAIN])
        self.aiGraphcore = self.aiGraphcoreOpset1 = Opset(self._draft, spec.GRAPHCORE_DOMAIN, 1)

    def __getattr__(self, name: str) -> Opset:
        """`aiOnnx` and `aiOnnxOpsetN`. The first one used fixes the opset."""
        if name != "aiOnnx" and name not in _OPSETS:
            raise AttributeError(f"Builder has no attribute {name!r}")
        if self._onnx is None:
            self._onnx = Opset(self._draft, spec.ONNX_DOMAIN, _OPSETS.get(name, _DEFAULT_OPSET))
        if name in _OPSETS and _OPSETS[name] != self._onnx.version:
            raise RuntimeError(f"This Builder uses opset {self._onnx.version}, so it has no {name}.")
        return self._onnx

    def addInputTensor(self, *args: Any, **kwargs: Any) -> str:
        arguments = _bind("addInputTensor", args, kwargs)
        info = arguments.get("tensorInfo") or TensorInfo(arguments["dataType"], arguments["shape"])
        settings = arguments.get("settings") or InputSettings()
        metadata = {
            "__tile_set": settings.tileSet(),
            "__exchange_strategy": settings.exchangeStrategy(),
            "__replicated_stream_mode": settings.replicatedStreamMode(),
        }
        return self._draft.add_input(
            self._draft.new_name(arguments["debugContext"] or "input"), info._type, metadata
        )

    def addInitializedInputTensor(self, *args: Any, **kwargs: Any) -> str:
        arguments = _bind("addInitializedInputTensor", args, kwargs)
        value, settings = (
            host_array(arguments["initVal"]),
            arguments.get("variableSettings") or VariableSettings(),
        )
        domain = settings.getSharedVariableDomain()
        metadata = {
            "__comm_group_type": domain.type,
            "__comm_group_size": domain.replicaGroupSize,
            "__variable_settings": settings.getRetrievalMode(),
        }
        name = self._draft.new_name(arguments["debugContext"] or "init_input")
        self._draft.add_initializer(name, value)
        return self._draft.add_input(name, TensorType.of(value), metadata)

    def addUntypedInputTensor(self, debugContext: str = "") -> str:
        if self._draft.parent is None:
            raise popart_exception("Only a subgraph can have an input without a type. Use addInputTensor.")
        return self._draft.add_input(self._draft.new_name(debugContext or "input"), None, {})

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        if self._draft.parent is None:
            raise popart_exception("This Builder has no parent graph.")
        self._draft.add_input(tensorId, self._draft.parent.require(tensorId), {})

    def addOutputTensor(self, outputName: str) -> None:
        self._draft.model.graph.output.append(self._draft.value_info(convert(outputName, "TensorId")))

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: list[str],
        attributes: dict[str, Any],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        for key, value in attributes.items():
            kinds = {type(item) for item in value} if isinstance(value, list) else None
            if not isinstance(value, (str, int, float)) and kinds not in ({int}, {float}):
                raise popart_exception(
                    f"The attribute '{key}' must be a string, a number, or a list of one kind of number."
                )
        protos = [helper.make_attribute(key, value) for key, value in attributes.items()]
        names = convert(inputs, "std::vector<TensorId>")
        return self._draft.add_node(domain, opVersion, opName, names, numOutputs, protos, name)

    def reshape_const(
        self, aiOnnx: Opset, args: list[str], shape: Iterable[int], debugContext: str = ""
    ) -> str:
        target = aiOnnx.constant(np.array(shape).astype(np.int64), debugContext=f"{debugContext}_const")
        return aiOnnx.reshape([args[0], target], debugContext)

    def checkpointOutput(self, nodeOutputNames: list[str]) -> list[str]:
        outputs = [self.aiOnnx.identity([name], "Checkpoint") for name in nodeOutputNames]
        for name in outputs:
            self.addNodeAttribute(RECOMPUTE, int(RecomputeType.Checkpoint), name)
            self.excludePatterns(name, ["PreUniRepl", "PostNRepl"])
        return outputs

    def createSubgraphBuilder(self) -> Builder:
        return Builder(builderCore=Draft(self._draft))

    def nameScope(self, name: str) -> Block:
        def enter() -> Callable[[], str]:
            self._draft.scopes.append(convert(name, "std::string"))
            return self._draft.scopes.pop

        return Block(enter)

    def getNameScope(self, name: str = "") -> str:
        return self._draft.scoped(name)

    def setGraphName(self, name: str) -> None:
        self._draft.model.graph.name = name or self._draft.model.graph.name

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        self._draft.model.metadata_props.add(key="__replicationFactor", value=str(replicationFactor))

    def getModelProto(self) -> bytes:
        return self._draft.model.SerializeToString()

    def saveModelProto(self, filename: str) -> None:
        model_files.write_model(self._draft.model, filename)

    def saveInitializersExternally(self, ids: list[str], filename: str) -> None:
        model_files.save_externally(self._draft.model, convert(ids, "std::vector<TensorId>"), filename)

    def getInputTensorIds(self) -> list[str]:
        return [value.name for value in self._draft.model.graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [value.name for value in self._draft.model.graph.output]

    def getValueTensorIds(self) -> list[str]:
        return [value.name for value in self._draft.model.graph.value_info]

    def getTrainableTensorIds(self) -> list[str]:
        return [tensor.name for tensor in self._draft.model.graph.initializer]

    def isInitializer(self, id: str) -> bool:
        return id in self.getTrainableTensorIds()

    def getTensorShape(self, id: str) -> list[int]:
        return list(self._type(id).shape)

    def getTensorDtypeString(self, id: str) -> str:
        return self._type(id).dtype.name

    def _type(self, name: str) -> TensorType:
        tensor = self._draft.require(name)
        if tensor is None:
            raise NotEmulatedError(f"Inferring the type of '{name}' in the Builder")
        return tensor
