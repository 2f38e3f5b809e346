"""Element types and shapes, as PopART's API spells them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ipu_kit.emulator.bindings import bound, convert
from ipu_kit.emulator.engine import TensorType
from ipu_kit.emulator.enums import DataType
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception

_DTYPES: dict[str, np.dtype] = {
    "FLOAT": np.dtype("float32"),
    "FLOAT16": np.dtype("float16"),
    "DOUBLE": np.dtype("float64"),
    "BOOL": np.dtype("bool"),
    **{
        f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}")
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_ARRAY_DTYPES = frozenset(_NAMES) - {np.dtype("float64")}


def dtype_named(name: str) -> np.dtype:
    """The NumPy type for a name such as "FLOAT16"."""
    if name in _DTYPES:
        return _DTYPES[name]
    if name in DataType.__members__:
        raise NotEmulatedError(f"The data type {name}")
    raise popart_exception(f"'{name}' is not a data type. Choose from {', '.join(_DTYPES)}.")


def type_name(dtype: np.dtype) -> str:
    return _NAMES[dtype]


def host_array(array: Any) -> np.ndarray:
    """`array`, if PopART takes arrays of its type from the host."""
    if not isinstance(array, (np.ndarray, np.generic)):
        raise TypeError(f"expected a NumPy array, got {type(array).__name__}")
    if array.dtype not in _ARRAY_DTYPES:
        raise popart_exception(f"PopART takes no arrays of type {array.dtype}. Convert it with `astype`.")
    return np.asarray(array)


@bound("TensorInfo", "_TensorInfoCore")
class TensorInfo:
    """`TensorInfo(array)`, or `TensorInfo(dtype, shape)` with a type name, a DataType or a NumPy type."""

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], np.ndarray):
            args = (args[0].dtype, args[0].shape)
        if len(args) != 2:
            raise TypeError("TensorInfo takes an array, or a data type and a shape")
        dtype, shape = args
        if isinstance(dtype, (np.dtype, type)):
            dtype = _NAMES[np.dtype(dtype)]
        name = dtype.name if isinstance(dtype, DataType) else convert(dtype, "std::string")
        self._type = TensorType(dtype_named(name), tuple(convert(shape, "std::vector<int64_t>")))

    def shape(self) -> list[int]:
        return list(self._type.shape)

    def rank(self) -> int:
        return self._type.rank

    def dim(self, i: int) -> int:
        if not 0 <= i < self.rank():
            raise popart_exception(f"A tensor of shape {self.shape()} has no dimension {i}.")
        return self._type.shape[i]

    def nelms(self) -> int:
        return math.prod(self._type.shape)

    def nbytes(self) -> int:
        return self.nelms() * self._type.dtype.itemsize

    def dataType(self) -> DataType:
        return DataType[self.data_type()]

    def data_type(self) -> str:
        return _NAMES[self._type.dtype]

    def data_type_lcase(self) -> str:
        return self._type.dtype.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and self._type == other._type

    def __repr__(self) -> str:
        return f"TensorInfo({self.data_type()!r}, {self.shape()})"


def getTensorInfo(array: np.ndarray, /) -> TensorInfo:
    return TensorInfo(host_array(array))


@bound("InputShapeInfo")
class InputShapeInfo:
    """Types for the inputs whose shapes the model leaves open."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, name: str, info: TensorInfo, /) -> None:
        self._infos[convert(name, "TensorId")] = convert(info, "TensorInfo")

    def has(self, name: str, /) -> bool:
        return name in self._infos

    def get(self, name: str, /) -> TensorInfo:
        if name not in self._infos:
            raise popart_exception(f"This InputShapeInfo has no entry for '{name}'.")
        return self._infos[name]
