"""Output types of PopART's operators, with the checks that PopART makes on their inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper as onnx_helper

from ipu_kit import spec
from ipu_kit.graph.dtypes import BOOL, INT32, Unsupported, from_code, narrow, to_code
from ipu_kit.graph.ir import TensorType
from ipu_kit.graph.onnx_export import make_attributes
from ipu_kit.graph.onnx_import import static_type


@dataclass(frozen=True)
class Operands:
    """What is known about one operator's inputs before it runs. An omitted input has no type."""

    types: Sequence[TensorType | None]
    values: Sequence[np.ndarray | None]
    attrs: Mapping[str, Any]

    def __getitem__(self, index: int) -> TensorType:
        type_ = self.types[index] if index < len(self.types) else None
        if type_ is None:
            raise Unsupported(f"Input {index} is missing.")
        return type_

    @property
    def given(self) -> list[TensorType]:
        return [type_ for type_ in self.types if type_ is not None]

    def ints(self, index: int) -> list[int]:
        value = self.values[index] if index < len(self.values) else None
        if value is None:
            raise Unsupported(f"Input {index} must be a constant.")
        return value.ravel().tolist()

    def shaped(self, shape: Sequence[int]) -> TensorType:
        """The first input's dtype, in another shape."""
        return TensorType(self[0].dtype, tuple(shape))


def infer_types(op: str, domain: str, operands: Operands, count: int = 1) -> list[TensorType]:
    """The types of the first `count` outputs."""
    rule = (_GRAPHCORE_RULES if domain else _ONNX_RULES).get(op)
    if spec.operator(op, domain) is None or (domain and rule is None):
        raise Unsupported(f"The output types of {domain or spec.ONNX_DOMAIN} {op} are not known.")
    if op == "Pad":  # PopART wants its value as float32 whatever is padded, which ONNX does not allow.
        operands = Operands(operands.types[:2], operands.values[:2], operands.attrs)
    types = rule(operands) if rule else infer_with_onnx(op, spec.NEWEST_OPSET, operands, count)
    types = [types] if isinstance(types, TensorType) else types
    if len(types) < count:
        raise Unsupported(f"It has {len(types)} outputs on PopART, not {count}.")
    return types[:count]


def infer_with_onnx(op: str, opset: int, operands: Operands, count: int) -> list[TensorType]:
    """Asks the ONNX library, which is slower but knows every standard operator."""
    inputs = [f"in{index}" if type_ else "" for index, type_ in enumerate(operands.types)]
    outputs = [f"out{index}" for index in range(count)]
    node = onnx_helper.make_node(op, inputs, outputs)
    node.attribute.extend(make_attributes({k: v for k, v in operands.attrs.items() if k[:2] != "__"}))
    types = {
        name: onnx_helper.make_tensor_type_proto(to_code(type_.dtype), type_.shape)
        for name, type_ in zip(inputs, operands.types)
        if type_
    }
    data = {
        name: onnx.numpy_helper.from_array(value, name)
        for name, value in zip(inputs, operands.values)
        if value is not None and value.size <= 64
    }
    try:
        found = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(op, opset), node, types, data)
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        onnx.defs.SchemaError,
    ) as error:
        raise Unsupported(f"ONNX rejects it: {str(error).splitlines()[0]}") from error
    results = [static_type(found[name]) if name in found else None for name in outputs]
    if None in results:
        raise Unsupported(f"Inputs of shapes {_shapes(operands.given)} give it no fixed output shape.")
    return [TensorType(narrow(type_.dtype), type_.shape) for type_ in results if type_]


def normal_axis(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise Unsupported(f"Axis {axis} does not exist in a tensor of rank {rank}.")
    return axis % rank


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    if all(shape == shapes[0] for shape in shapes):
        return tuple(shapes[0])
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise Unsupported(f"Shapes {listed} do not broadcast.") from None


def resolve_shape(type_: TensorType, shape: Sequence[int], zero_copies: bool = True) -> tuple[int, ...]:
    """A Reshape's target with its 0 and -1 entries filled in."""
    old = type_.shape
    dims = [old[i] if dim == 0 and zero_copies and i < len(old) else int(dim) for i, dim in enumerate(shape)]
    if dims.count(-1) == 1 and 0 not in dims:
        dims[dims.index(-1)] = type_.size // -math.prod(dims)
    if math.prod(dims) != type_.size or min(dims, default=0) < 0:
        raise Unsupported(f"Shape {list(old)} cannot be reshaped to {list(shape)}.")
    return tuple(dims)


def slice_range(size: int, start: int, end: int, step: int = 1) -> range:
    """The positions that ONNX's Slice takes from an axis."""
    if step == 0:
        raise Unsupported("A slice's step cannot be 0.")
    # Going backwards from before the axis, Python takes nothing while ONNX starts at 0.
    return range(size)[max(start, -size) : end : step]


def slice_ranges(operands: Operands) -> list[range]:
    """For each axis, the positions that a Slice takes."""
    shape, count = operands[0].shape, len(operands.types)
    axes = operands.ints(3) if count > 3 else range(len(shape))
    steps = operands.ints(4) if count > 4 else [1] * len(shape)
    ranges = [range(size) for size in shape]
    for axis, start, end, step in zip(axes, operands.ints(1), operands.ints(2), steps):
        ranges[axis] = slice_range(shape[normal_axis(axis, len(shape))], start, end, step)
    return ranges


def _shapes(types: Sequence[TensorType]) -> str:
    return " and ".join(str(list(type_.shape)) for type_ in types)


def _common_dtype(types: Sequence[TensorType]) -> np.dtype:
    if any(type_.dtype != types[0].dtype for type_ in types):
        found = " and ".join(dict.fromkeys(type_.dtype.name for type_ in types))
        raise Unsupported(f"Its inputs mix {found}.", "Cast them to one type.", "dtype")
    return types[0].dtype


def _same(x: Operands) -> TensorType:
    return x[0]


def _elementwise(x: Operands) -> TensorType:
    return TensorType(_common_dtype(x.given), broadcast(*(type_.shape for type_ in x.given)))


def _predicate(x: Operands) -> TensorType:
    return TensorType(BOOL, _elementwise(x).shape)


def _where(x: Operands) -> TensorType:
    if x[0].dtype != BOOL:
        raise Unsupported(f"Its condition is {x[0].dtype}, not bool.", kind="dtype")
    return TensorType(_common_dtype([x[1], x[2]]), broadcast(x[0].shape, x[1].shape, x[2].shape))


def _matmul(x: Operands) -> TensorType:
    left, right = x[0].shape, x[1].shape
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        raise Unsupported(f"Shapes {_shapes(x.given)} cannot be multiplied.")
    columns = right[-1:] if len(right) > 1 else ()
    return TensorType(_common_dtype(x.given), (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns))


def _transpose(x: Operands) -> TensorType:
    rank = len(x[0].shape)
    order = x.attrs.get("perm", range(rank)[::-1])
    if sorted(order) != list(range(rank)):
        raise Unsupported(f"{list(order)} is not an order of the axes of shape {list(x[0].shape)}.")
    return x.shaped([x[0].shape[axis] for axis in order])


def _concat(x: Operands) -> TensorType:
    axis = normal_axis(x.attrs["axis"], len(x[0].shape))
    if len({(len(type_.shape), type_.shape[:axis], type_.shape[axis + 1 :]) for type_ in x.given}) > 1:
        raise Unsupported(f"Shapes {_shapes(x.given)} cannot be joined along axis {axis}.")
    _common_dtype(x.given)
    return _resized(x[0], axis, sum(type_.shape[axis] for type_ in x.given))


def _resized(type_: TensorType, axis: int, *sizes: int) -> TensorType:
    axis = normal_axis(axis, len(type_.shape))
    return TensorType(type_.dtype, (*type_.shape[:axis], *sizes, *type_.shape[axis + 1 :]))


def _reduce(x: Operands) -> TensorType:
    shape = x[0].shape
    axes = {normal_axis(axis, len(shape)) for axis in x.attrs.get("axes") or range(len(shape))}
    kept = (1,) if x.attrs.get("keepdims", 1) else ()
    return x.shaped([dim for axis, size in enumerate(shape) for dim in (kept if axis in axes else (size,))])


def _indices(type_: TensorType) -> TensorType:
    return TensorType(INT32, type_.shape)


def _with_indices(type_: TensorType) -> list[TensorType]:
    return [type_, _indices(type_)]


def _loss(x: Operands, unreduced: Sequence[int]) -> TensorType:
    return x.shaped(unreduced if x.attrs.get("reduction") == "None" else ())


def _nll(x: Operands) -> TensorType:
    if x[0].shape[:-1] != x[1].shape or x[1].dtype.kind not in "iu":
        raise Unsupported(f"Labels of {x[1].dtype} {list(x[1].shape)} do not fit scores {list(x[0].shape)}.")
    return _loss(x, x[1].shape)


def _group_norm(x: Operands) -> list[TensorType]:
    channels, groups = x[0].shape[1], x.attrs["num_groups"]
    if channels % groups or {x[1].shape, x[2].shape} != {(channels,)}:
        raise Unsupported(f"Shapes {_shapes(x.given)} do not make {groups} groups of channels.")
    _common_dtype(x.given)
    return [x[0], *[x.shaped([x[0].shape[0] * groups])] * 2]


def _batch_norm(x: Operands) -> list[TensorType]:
    if len(x[0].shape) < 3 or any(x[index].shape != x[0].shape[1:2] for index in range(1, 5)):
        raise Unsupported(f"Shapes {_shapes(x.given)} do not agree on the channels.")
    return [x[0], x[3], x[4], x[3], x[4]]


def _subsample(x: Operands) -> TensorType:
    strides = [*x.attrs["strides"], *[1] * len(x[0].shape)]
    return x.shaped([-(-size // stride) for size, stride in zip(x[0].shape, strides)])


def _dynamic_slice(x: Operands) -> TensorType:
    sizes = dict(zip(x.attrs["axes"], x.attrs["sizes"]))
    return x.shaped([sizes.get(axis, size) for axis, size in enumerate(x[0].shape)])


def _grouped_gather(x: Operands) -> TensorType:
    grouped = x.attrs.get("group_size", 1) > 1
    return _resized(x[0], x.attrs.get("axis", 0), *x[1].shape[grouped:])


def _lstm(x: Operands) -> list[TensorType]:
    steps, batch, _ = x[0].shape
    state = (batch, x[1].shape[2])
    return [x.shaped((steps, *state) if x.attrs.get("output_full_sequence", 1) else state), x.shaped(state)]


def _init(x: Operands) -> TensorType:
    return TensorType(from_code(spec.onnx_type_code(x.attrs["data_type"])), tuple(x.attrs["shape"]))


def _ctc(x: Operands) -> list[TensorType]:
    dtype = from_code(x.attrs["outDataType"]) if x.attrs.get("outDataType") else x[0].dtype
    return [TensorType(dtype, _loss(x, x[0].shape[1:2]).shape), TensorType(dtype, x[0].shape)]


if TYPE_CHECKING:
    _Rule = Callable[[Operands], TensorType | list[TensorType]]


def _each(names: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


_ONNX_RULES: dict[str, _Rule] = {
    **_each("Abs Acos Acosh Asin Asinh Atan Atanh Ceil Clip Cos Cosh CumSum Elu Erf Exp Floor", _same),
    **_each("HardSigmoid Identity InstanceNormalization LRN LeakyRelu Log LogSoftmax Neg Not PRelu", _same),
    **_each("Reciprocal Relu Round ScatterElements Selu Shrink Sigmoid Sign Sin Sinh Softmax", _same),
    **_each("Softplus Softsign Sqrt Tan Tanh ThresholdedRelu", _same),
    **_each("Add And Div Max Mean Min Mod Mul Or Pow Sub Sum", _elementwise),
    **_each("Equal Greater IsInf IsNaN Less", _predicate),
    **_each("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin", _reduce),
    **_each("ReduceProd ReduceSum ReduceSumSquare", _reduce),
    "BatchNormalization": _batch_norm,
    "Cast": lambda x: TensorType(from_code(x.attrs["to"]), x[0].shape),
    "Concat": _concat,
    "Dropout": lambda x: [x[0], TensorType(BOOL, x[0].shape)],
    "Expand": lambda x: x.shaped(broadcast(x[0].shape, x.ints(1))),
    "Gather": lambda x: _resized(x[0], x.attrs.get("axis", 0), *x[1].shape),
    "MatMul": _matmul,
    "Reshape": lambda x: x.shaped(resolve_shape(x[0], x.ints(1))),
    "Slice": lambda x: x.shaped([len(taken) for taken in slice_ranges(x)]),
    "TopK": lambda x: _with_indices(_resized(x[0], x.attrs.get("axis", -1), *x.ints(1))),
    "Transpose": _transpose,
    "Where": _where,
}

_GRAPHCORE_RULES: dict[str, _Rule] = {
    **_each("BitwiseNot CopyVarUpdate Detach DynamicAdd DynamicUpdate DynamicZero Expm1 Gelu GeluErf", _same),
    **_each("IncrementMod Log1p NearbyInt Nop PrintTensor ReplicatedAllReduce Reverse Round Scale", _same),
    **_each("ShapedDropout Swish TensorRemap", _same),
    **_each("Atan2 BitwiseAnd BitwiseOr BitwiseXnor BitwiseXor Fmod Remainder ScaledAdd", _elementwise),
    **_each("IdentityLoss L1", lambda x: _loss(x, x[0].shape)),
    "Abort": lambda x: [],
    "AllReduce": lambda x: x.given,
    "BatchNormalization": _batch_norm,
    "Bucketize": lambda x: _indices(x[0]),
    "Ctc": _ctc,
    "DynamicSlice": _dynamic_slice,
    "GroupNormalization": _group_norm,
    "GroupedGather": _grouped_gather,
    "Init": _init,
    "LSTM": _lstm,
    "Nll": _nll,
    "ReduceMedian": lambda x: _with_indices(_reduce(x)),
    "ScatterReduce": lambda x: _resized(x[0], x.attrs.get("axis", -1), x.attrs["axis_size"]),
    "SequenceSlice": lambda x: x[1],
    "Sort": lambda x: _with_indices(x[0]),
    "Subsample": _subsample,
}
GRAPHCORE_TYPED = frozenset(_GRAPHCORE_RULES)
