"""The operator methods of `builder.aiOnnx` and `builder.aiGraphcore`, made from the API table."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ipu_kit import spec
from ipu_kit.emulator.bindings import bind, convert
from ipu_kit.emulator.builder.draft import Draft
from ipu_kit.emulator.builder.windows import check_window
from ipu_kit.emulator.enums import DataType, ReductionType, ScatterReduction
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception
from ipu_kit.emulator.settings import CommGroup
from ipu_kit.emulator.tensor_info import host_array

_CPP_TYPES = {
    "INT": "int64_t",
    "FLOAT": "float",
    "STRING": "std::string",
    "INTS": "std::vector<int64_t>",
    "FLOATS": "std::vector<float>",
    "STRINGS": "std::vector<std::string>",
}
_LABEL_KEYWORDS = ("debugContext", "debug_context", "debugPrefix", "debugName", "name")
_ATTRIBUTE_OF_KEYWORD = {"outputFullSequence": "output_full_sequence", "commGroup": "__collectiveCommGroup"}
_GRAPHCORE_OUTPUTS = {
    "Abort": 0,
    "Ctc": 2,
    "CtcBeamSearchDecoder": 3,
    "GroupNormalization": 3,
    "LSTM": 2,
    "ReduceMedian": 2,
    "Sort": 2,
    "SplineBasis": 2,
}
# Their keywords do not map one to one onto attributes, and the engine runs neither.
_NOT_BUILT = ("multiconv", "groupedscatterreduce")


@dataclass(frozen=True)
class _Operator:
    name: str
    kinds: dict[str, str]  # of the attributes, as AttributeProto names them
    outputs: range
    inputs: range


@lru_cache(maxsize=None)
def _onnx_names() -> dict[str, str]:
    return {schema.name.lower(): schema.name for schema in onnx.defs.get_all_schemas_with_history()}


@lru_cache(maxsize=None)
def _operator(domain: str, version: int, method: str) -> _Operator:
    if domain == spec.ONNX_DOMAIN:
        schema = onnx.defs.get_schema(_onnx_names()[method.replace("logical_", "")], version)
        kinds = {name: str(each.type).rpartition(".")[2] for name, each in schema.attributes.items()}
        outputs = range(schema.min_output, schema.max_output + 1)
        return _Operator(schema.name, kinds, outputs, range(schema.min_input, schema.max_input + 1))
    if method in _NOT_BUILT:
        raise NotEmulatedError(f"Builder.aiGraphcore.{method}")
    operators = spec.popart_ops()["ops"][domain].items()
    name, entry = next((name, entry) for name, entry in operators if entry["builder_method"] == method)
    kinds = {key: attribute.get("type", "INT") for key, attribute in entry["attributes"].items()}
    return _Operator(name, kinds, range(_GRAPHCORE_OUTPUTS.get(name, 1), sys.maxsize), range(sys.maxsize))


def _plain(keyword: str, value: Any) -> Any:
    """An argument as its attribute stores it."""
    if isinstance(value, (ReductionType, ScatterReduction)):
        name = value.name.replace("NoReduction", "None")
        return name if isinstance(value, ReductionType) else name.lower()
    if isinstance(value, CommGroup):
        return [int(value.type), value.replicaGroupSize]
    if keyword in ("to", "outDataType"):
        if convert(value, "std::string") not in DataType.__members__:
            raise popart_exception(f"'{value}' is not a data type, such as 'FLOAT16'.")
        if value.startswith("FLOAT8"):
            raise NotEmulatedError(f"The data type {value}")
        return onnx.TensorProto.DataType.Value(value)
    if keyword in ("separator", "openBracket", "closeBracket"):
        return ord(value)
    return convert(value, "ReductionType") if keyword == "reduction" else value


def _attribute(name: str, kind: str, value: Any) -> onnx.AttributeProto:
    if kind == "TENSOR":
        value = numpy_helper.from_array(host_array(np.asarray(value)), name)
        if (
            value.data_type == onnx.TensorProto.BOOL
        ):  # PopART packs the bytes at the front of a word for each.
            value.int32_data.extend(
                np.frombuffer(value.raw_data + bytes(3 * len(value.raw_data)), "<i4").tolist()
            )
            value.ClearField("raw_data")
    elif kind == "GRAPH":
        value = value._draft.model.graph
    else:
        value = convert(value, _CPP_TYPES[kind])
    return helper.make_attribute(name, value, attr_type=getattr(onnx.AttributeProto, kind))


class Opset:
    """One domain's operators at one version."""

    def __init__(self, draft: Draft, domain: str, version: int) -> None:
        self._draft, self._domain, self.version = draft, domain, version
        core, wrapper = (
            ("AiOnnxOpset", "AiOnnx") if domain == spec.ONNX_DOMAIN else ("AiGraphcoreOpset", "AiGraphcore")
        )
        self._name, classes = f"{wrapper}{version}", spec.popart_api()["classes"]
        self._methods = {**classes[f"{core}{version}"]["methods"], **classes[f"builder.{wrapper}"]["methods"]}

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or method not in self._methods:
            raise AttributeError(f"Opset {self.version} of {self._domain} has no operator {method!r}")
        return partial(self._add, method)

    def __str__(self) -> str:
        return self._name

    def __dir__(self) -> list[str]:
        return sorted(self._methods)

    def _add(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        operator = _operator(self._domain, self.version, method)
        overloads = self._methods[method]
        if args and isinstance(args[-1], str):  # Where there is a choice, a final string is the label.
            overloads = sorted(overloads, key=lambda overload: len(overload["args"]))
        arguments = bind(method, overloads, args, kwargs)
        label = "".join(convert(arguments.pop(keyword, ""), "std::string") for keyword in _LABEL_KEYWORDS)
        inputs = self._inputs(operator, arguments.pop("args", []))
        count = arguments.pop("num_outputs", None)
        if arguments.pop("is_value_sparse", False):
            raise popart_exception("PopART has no sparse constants.")
        attributes = self._attributes(operator, method, arguments)
        if operator.name == "Init":
            attributes.append(helper.make_attribute("tensor_type", 0))  # an activation
        if self._domain == spec.ONNX_DOMAIN:
            check_window(operator.name, [self._draft.types.get(name) for name in inputs], arguments)
        wanted = operator.outputs.start if count is None else convert(count, "unsigned")
        if wanted not in operator.outputs:
            raise popart_exception(f"{operator.name} cannot have {wanted} outputs.")
        outputs = self._draft.add_node(
            self._domain, self.version, operator.name, inputs, wanted, attributes, label
        )
        if count is None and (len(outputs) < 2 or operator.name == "Ctc"):
            return outputs[0] if outputs else None
        return outputs

    def _inputs(self, operator: _Operator, args: Any) -> list[str]:
        single = self._domain == spec.GRAPHCORE_DOMAIN and operator.name == "Reshape"
        inputs = convert([args] if single else args, "std::vector<TensorId>")
        fewest, most = operator.inputs.start, operator.inputs.stop - 1
        if len(inputs) not in operator.inputs:
            raise popart_exception(f"{operator.name} takes {fewest} to {most} inputs, not {len(inputs)}.")
        # Resize may leave out its scales, in favour of sizes.
        if "" in inputs[: fewest - (operator.name == "Resize" and self.version == 11)]:
            raise popart_exception(f"The first {fewest} inputs of {operator.name} cannot be left out.")
        return inputs

    def _attributes(
        self, operator: _Operator, method: str, arguments: dict[str, Any]
    ) -> list[onnx.AttributeProto]:
        """ONNX operators leave out the attributes that have their default values."""
        defaults = {arg["name"]: arg.get("default") for arg in self._methods[method][0]["args"]}
        attributes = []
        for keyword, value in arguments.items():
            name = _ATTRIBUTE_OF_KEYWORD.get(keyword, keyword)
            if value is None:
                continue
            if name not in operator.kinds:
                raise NotEmulatedError(f"The argument '{keyword}' of {method}")
            attribute = _attribute(name, operator.kinds[name], _plain(keyword, value))
            default = defaults[keyword] if self._domain == spec.ONNX_DOMAIN else None
            if default is None or attribute != _attribute(name, operator.kinds[name], default):
                attributes.append(attribute)
        return attributes
