"""ONNX's element types, and the narrower ones that stand in for them on an IPU."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
from onnx import TensorProto

from ipu_kit.errors import ModelError, ProblemKind

BOOL = np.dtype(np.bool_)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)

_NUMPY_DTYPES: dict[int, np.dtype] = {
    TensorProto.FLOAT: FLOAT32,
    TensorProto.DOUBLE: np.dtype(np.float64),
    **{
        TensorProto.DataType.Value(name.upper()): np.dtype(name)
        for name in (
            "bool",
            "float16",
            "int8",
            "int16",
            "int32",
            "int64",
            "uint8",
            "uint16",
            "uint32",
            "uint64",
        )
    },
}
_ONNX_CODES = {dtype: code for code, dtype in _NUMPY_DTYPES.items()}
_NARROWER: dict[np.dtype, np.dtype] = {
    INT64: INT32,
    np.dtype(np.uint64): np.dtype(np.uint32),
    np.dtype(np.float64): FLOAT32,
}


class Unsupported(ModelError):
    """Why one operator cannot be built. A pass turns it into a problem of the node it is working on."""

    def __init__(self, message: str, fix: str = "", kind: ProblemKind = "operator") -> None:
        super().__init__(f"{message} Fix: {fix}" if fix else message)
        self.message, self.fix, self.kind = message, fix, kind


def dtype_name(code: int) -> str:
    """The NumPy or torch name of an ONNX element type."""
    if code in _NUMPY_DTYPES:
        return _NUMPY_DTYPES[code].name
    return (
        TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"type {code}"
    )


def from_code(code: int) -> np.dtype:
    """The dtype that holds an ONNX element type. NumPy has no bfloat16, so float32 holds that."""
    if code == TensorProto.BFLOAT16:
        return FLOAT32
    if code not in _NUMPY_DTYPES:
        fix = "Use float32, float16, integers of 8 bits or more, or bool."
        raise Unsupported(f"An IPU cannot compute with {dtype_name(code)} tensors.", fix, "dtype")
    return _NUMPY_DTYPES[code]


def to_code(dtype: npt.DTypeLike) -> int:
    return _ONNX_CODES[np.dtype(dtype)]


def narrow(dtype: npt.DTypeLike) -> np.dtype:
    """The dtype on the device, which has no 64-bit types."""
    dtype = np.dtype(dtype)
    if dtype not in _ONNX_CODES:
        fix = "Use float32, float16, integers or bool."
        raise Unsupported(f"An IPU cannot compute with {dtype} tensors.", fix, "dtype")
    return _NARROWER.get(dtype, dtype)


def limits(dtype: np.dtype) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def clamp(array: np.ndarray) -> np.ndarray:
    """`array` in its device dtype, with finite values beyond that dtype's range moved to its ends."""
    dtype = narrow(array.dtype)
    if dtype == array.dtype:
        return array
    ends = np.array(limits(dtype), array.dtype)
    return np.where(np.isfinite(array), np.clip(array, *ends), array).astype(dtype)


def first_overflow(array: np.ndarray) -> float | None:
    """A value that narrowing would spoil. Those near the wide type's own limits only mean "no limit"."""
    low, high = limits(narrow(array.dtype))
    beyond = (array > high) | (array < low)
    spoiled = array[beyond & (np.abs(array.astype(np.float64)) < 0.999 * limits(array.dtype)[1])]
    return spoiled.flat[0].item() if spoiled.size else None
