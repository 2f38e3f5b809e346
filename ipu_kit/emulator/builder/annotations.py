"""The Builder's methods that put attributes on nodes, one node at a time or for a `with` block."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Union

import onnx
from onnx import helper

from ipu_kit import spec
from ipu_kit.emulator.bindings import bind, convert
from ipu_kit.emulator.builder.draft import Draft
from ipu_kit.emulator.enums import RecomputeType
from ipu_kit.emulator.exceptions import popart_exception

Outputs = Union[str, Iterable[str]]

IPU = "__ipu_number"
STAGE = "__pipeline_stage"
PHASE = "__execution_phase"
RECOMPUTE = "__recompute_output_in_backward_pass"
_SERIALIZE_MODES = ("input_channels", "reducing_dim", "output_channels", "none")


class Block:
    """A `with` block that can be entered more than once, as PopART's can."""

    def __init__(self, enter: Callable[[], Callable[[], object]]) -> None:
        self._enter = enter
        self._exits: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        self._exits.append(self._enter())

    def __exit__(self, *error: object) -> None:
        self._exits.pop()()


def _integer(value: Any) -> int:
    return convert(value, "int64_t")


def _location(location: Any) -> list[int]:
    fields = ("storage", "loadTileSet", "storageTileSet", "replicatedTensorSharding")
    domain = convert(location, "TensorLocation").shardingDomain
    return [*(int(getattr(location, field)) for field in fields), int(domain.type), domain.replicaGroupSize]


def _setter(method: str, attribute: str, encode: Callable[[Any], Any]) -> Any:
    """A method that annotates the node with the given outputs or, given only a value, opens a block."""

    def annotate(self: Annotations, *args: Any, **kwargs: Any) -> Block | None:
        named = "nodeOutputNames" in kwargs or (bool(args) and isinstance(args[0], (str, set, list, tuple)))
        overloads = spec.popart_api()["classes"]["_BuilderCore"]["methods"][method]
        arguments = bind(
            method, [each for each in overloads if (len(each["args"]) == 2) == named], args, kwargs
        )
        if not named:
            return self._block(attribute, encode(arguments["value"]))
        self.addNodeAttribute(attribute, encode(arguments["value"]), arguments["nodeOutputNames"])
        return None

    return annotate


def _getter(kind: str) -> Any:
    def get(self: Annotations, attributeName: str, nodeOutputNames: Outputs) -> Any:
        attribute = self._attribute(attributeName, nodeOutputNames)
        if attribute.type != getattr(onnx.AttributeProto, kind):
            raise popart_exception(f"The attribute '{attributeName}' is not of type {kind}.")
        if kind == "STRINGS":
            return [text.decode() for text in attribute.strings]
        return attribute.s.decode() if kind == "STRING" else helper.get_attribute_value(attribute)

    return get


class Annotations:
    _draft: Draft

    def addNodeAttribute(self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"The node has an attribute '{attributeName}' already.")
        empty = isinstance(attributeValue, (list, tuple)) and not attributeValue
        kind = onnx.AttributeProto.INTS if empty else None
        attribute = helper.make_attribute(attributeName, attributeValue, attr_type=kind)
        self._draft.node_of(nodeOutputNames).attribute.append(attribute)

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        self._draft.node_of(nodeOutputNames).attribute.remove(self._attribute(attributeName, nodeOutputNames))

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return [attribute.name for attribute in self._draft.node_of(nodeOutputNames).attribute]

    getInt64NodeAttribute = _getter("INT")
    getInt64VectorNodeAttribute = _getter("INTS")
    getFloatNodeAttribute = _getter("FLOAT")
    getFloatVectorNodeAttribute = _getter("FLOATS")
    getStringNodeAttribute = _getter("STRING")
    getStringVectorNodeAttribute = _getter("STRINGS")

    virtualGraph = _setter("virtualGraph", IPU, _integer)
    pipelineStage = _setter("pipelineStage", STAGE, _integer)
    executionPhase = _setter("executionPhase", PHASE, _integer)
    recomputeOutput = _setter(
        "recomputeOutput", RECOMPUTE, lambda value: int(convert(value, "RecomputeType"))
    )
    outputTensorLocation = _setter("outputTensorLocation", "__output_tensor_location", _location)

    def schedulePriority(self, value: float) -> Block:
        return self._block("__schedule_priority", convert(value, "float"))

    def commGroup(self, type: int = 0, groupSize: int = 0) -> Block:
        return self._block("__collectiveCommGroup", [_integer(type), _integer(groupSize)])

    def outlineAttributes(self, attributes: dict[str, Any], /) -> Block:
        outer = self._draft.attributes.get("__outline", [])
        merged = {**dict(zip(outer[::2], outer[1::2])), **attributes}
        return self._block("__outline", [str(part) for pair in merged.items() for part in pair])

    def hasVirtualGraph(self) -> bool:
        return IPU in self._draft.attributes

    def hasPipelineStage(self) -> bool:
        return STAGE in self._draft.attributes

    def hasExecutionPhase(self) -> bool:
        return PHASE in self._draft.attributes

    def getVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> int:
        return self._current(IPU) if nodeOutputNames is None else self._attribute(IPU, nodeOutputNames).i

    def getPipelineStage(self) -> int:
        return self._current(STAGE)

    def getExecutionPhase(self) -> int:
        return self._current(PHASE)

    def recomputeOutputInBackwardPass(
        self,
        nodeOutputName: Outputs = (),
        value: RecomputeType = RecomputeType.Recompute,
        *,
        nodeOutputNames: Outputs = (),
    ) -> None:
        self.recomputeOutput(nodeOutputName or nodeOutputNames, value)

    def getRecomputeOutputInBackwardPass(
        self, nodeOutputName: Outputs = (), *, nodeOutputNames: Outputs = ()
    ) -> bool:
        return bool(self._attribute(RECOMPUTE, nodeOutputName or nodeOutputNames).i)

    def excludePatterns(self, nodeOutputName: str, patternNames: list[str]) -> None:
        self.addNodeAttribute("__exclude_patterns", patternNames, nodeOutputName)

    def setInplacePreferences(self, nodeOutputName: str, prefs: dict[str, float]) -> None:
        self.addNodeAttribute("__inplace_op_names", list(prefs), nodeOutputName)
        self.addNodeAttribute(
            "__inplace_op_priorities", [float(each) for each in prefs.values()], nodeOutputName
        )

    def setPartialsType(self, nodeOutputName: str, partialsType: str) -> None:
        self._require_op(nodeOutputName, "A partials type", "Conv", "MatMul")
        self.addNodeAttribute("__partials_type", convert(partialsType, "std::string"), nodeOutputName)

    def getPartialsType(self, nodeOutputName: str) -> str:
        given = self.nodeHasAttribute("__partials_type", nodeOutputName)
        return self.getStringNodeAttribute("__partials_type", nodeOutputName) if given else "FLOAT"

    def setAvailableMemoryProportion(
        self,
        nodeOutputName: Outputs = (),
        availableMemoryProportion: float = 0,
        *,
        nodeOutputNames: Outputs = (),
    ) -> None:
        outputs = nodeOutputName or nodeOutputNames
        if not 0 < availableMemoryProportion <= 1:
            raise popart_exception(f"{availableMemoryProportion} is not a proportion above 0 and up to 1.")
        if self.nodeHasAttribute("__available_memory", outputs):
            self.removeNodeAttribute("__available_memory", outputs)
        self.addNodeAttribute("__available_memory", float(availableMemoryProportion), outputs)

    def setEnableConvDithering(self, nodeOutputName: str, enableConvDithering: int) -> None:
        if enableConvDithering not in (0, 1):
            raise popart_exception(f"Convolution dithering is 0 or 1, not {enableConvDithering}.")
        self._require_op(nodeOutputName, "Dithering", "Conv")
        self.addNodeAttribute("__enable_conv_dithering", int(enableConvDithering), nodeOutputName)

    def setSerializeMatMul(
        self, nodeOutputName: set[str], mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        outputs = convert(nodeOutputName, "std::set<TensorId>")
        if mode not in _SERIALIZE_MODES:
            raise popart_exception(f"'{mode}' is not a way to serialise. Choose from {_SERIALIZE_MODES}.")
        if mode != "none":
            for name, value in {
                "mode": mode,
                "factor": _integer(factor),
                "precision": int(keep_precision),
            }.items():
                self.addNodeAttribute(f"__serialize_matmul_{name}", value, outputs)

    def _attribute(self, name: str, outputs: Outputs) -> onnx.AttributeProto:
        for attribute in self._draft.node_of(outputs).attribute:
            if attribute.name == name:
                return attribute
        raise popart_exception(f"The node has no attribute '{name}'.")

    def _require_op(self, output: str, setting: str, *ops: str) -> None:
        op = self._draft.node_of(output).op_type
        if op not in ops:
            raise popart_exception(f"{setting} is a setting of {' and '.join(ops)}, not of {op}.")

    def _current(self, attribute: str) -> int:
        if attribute not in self._draft.attributes:
            raise popart_exception(f"No enclosing `with` block sets {attribute}.")
        return self._draft.attributes[attribute]

    def _block(self, attribute: str, value: Any) -> Block:
        def enter() -> Callable[[], None]:
            outer = self._draft.attributes
            self._draft.attributes = {**outer, attribute: value}
            return lambda: setattr(self._draft, "attributes", outer)

        return Block(enter)
