"""The Open Inference Protocol's tensors, as JSON and in Triton's binary tensor extension."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from typing import Any, Dict, List, Optional

import numpy as np
from pydantic import Field
from starlette.responses import Response
from typing_extensions import Annotated

from ipu_kit.errors import near_matches
from ipu_kit.serving.limits import Refusal
from ipu_kit.serving.messages import Message, json_response, to_json

HEADER_LENGTH = "Inference-Header-Content-Length"
TEXT = np.dtype(object)  # of str
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{
        f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}")
        for sign in ("", "U")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": TEXT,
}
DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}, "O": {str}}
_LENGTH = struct.Struct("<I")  # It precedes each element of BYTES.


class _Input(Message):
    name: str
    datatype: str
    shape: List[Annotated[int, Field(ge=0, lt=2**31)]] = Field(max_length=16)
    parameters: Optional[Dict[str, Any]] = None
    data: Any = None


class _Output(Message):
    name: str
    parameters: Optional[Dict[str, Any]] = None


class InferenceRequest(Message):
    id: Optional[str] = None
    parameters: Optional[Dict[str, Any]] = None
    inputs: List[_Input] = Field(min_length=1, max_length=1024)
    outputs: Optional[List[_Output]] = Field(None, max_length=1024)

    def wanted(self, available: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """The outputs to return, each with its parameters."""
        default = {"binary_data": bool((self.parameters or {}).get("binary_data_output"))}
        asked = {each.name: {**default, **(each.parameters or {})} for each in self.outputs or ()}
        for name, parameters in asked.items():
            require_known("output", name, available)
            _refuse_shared_memory(parameters)
        return asked or dict.fromkeys(available, default)


def require_known(side: str, name: str, known: Mapping[str, Any]) -> None:
    if name not in known:
        hint = near_matches(name[:100], known)
        raise Refusal(400, f"The model has no {side} {name[:100]!r}, only {', '.join(known)}.{hint}")


def read_request(body: bytes, header_length: str | None) -> tuple[InferenceRequest, dict[str, np.ndarray]]:
    try:
        end = len(body) if header_length is None else int(header_length)
    except ValueError:
        end = -1
    if not 0 < end <= len(body) and header_length is not None:
        raise Refusal(400, f"{HEADER_LENGTH} must be the length of the JSON at the start of the body.")
    request, rest, arrays = InferenceRequest.read(body[:end]), memoryview(body)[end:], {}
    for each in request.inputs:
        parameters = each.parameters or {}
        _refuse_shared_memory(parameters)
        size = parameters.get("binary_data_size")
        try:
            if each.name in arrays:
                raise ValueError("it is given twice")
            if each.datatype not in _DTYPES:
                raise ValueError(f"its datatype must be one of {', '.join(_DTYPES)}")
            if size is None:
                flat = _from_json(each.data, _DTYPES[each.datatype])
            elif type(size) is int and 0 <= size <= len(rest):
                flat, rest = _from_bytes(rest[:size], _DTYPES[each.datatype]), rest[size:]
            else:
                raise ValueError(f"its binary_data_size must be within the {len(rest)} bytes that are left")
            if flat.size != math.prod(each.shape):
                raise ValueError(f"it has {flat.size} values, and the shape {each.shape}")
            arrays[each.name] = flat.reshape(each.shape)
        except (ValueError, ArithmeticError, struct.error) as error:
            raise Refusal(400, f"The input {each.name[:100]!r} cannot be read: {error}.") from None
    if len(rest):
        raise Refusal(400, f"The body ends in {len(rest)} bytes that belong to no input.")
    return request, arrays


def _refuse_shared_memory(parameters: Mapping[str, Any]) -> None:
    if "shared_memory_region" in parameters:
        raise Refusal(400, "The server has no shared memory. Send and take the tensors in the body.")


def _from_json(data: Any, dtype: np.dtype) -> np.ndarray:
    if not isinstance(data, list):
        raise ValueError("it needs `data`, a list")
    values = np.array(data, object).ravel()  # NumPy would itself turn 1.5, true or "1" into 1.
    if not set(map(type, values)) <= _JSON_TYPES[dtype.kind]:
        raise ValueError(f"its data must be a flat or evenly nested list of {DATATYPES[dtype]} values")
    if dtype.kind in "iu" and values.size:
        limits = np.iinfo(dtype)
        if values.min() < limits.min or values.max() > limits.max:
            raise ValueError(f"it holds a value beyond {DATATYPES[dtype]}")
    with np.errstate(over="raise"):
        return values.astype(np.float64).astype(dtype) if dtype.kind == "f" else values.astype(dtype)


def _from_bytes(data: memoryview, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8) != 0
    if dtype != TEXT:
        return np.frombuffer(data, dtype)
    texts, end = [], 0
    while end < len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        if end > len(data):
            raise ValueError("its last element is cut short")
        texts.append(str(data[start:end], "utf-8"))
    return np.array(texts, object)


def write_response(
    head: Mapping[str, Any], arrays: Mapping[str, np.ndarray], wanted: Mapping[str, Mapping[str, Any]]
) -> Response:
    outputs, blobs = [], []
    for name, parameters in wanted.items():
        array = arrays[name]
        output: dict[str, Any] = {
            "name": name,
            "datatype": DATATYPES[array.dtype],
            "shape": list(array.shape),
        }
        if parameters["binary_data"]:
            blobs.append(_to_bytes(array))
            output["parameters"] = {"binary_data_size": len(blobs[-1])}
        elif array.dtype.kind == "f" and not np.isfinite(array).all():
            raise Refusal(
                422, f"The output {name!r} holds NaN or infinity, which JSON cannot. Ask for binary_data."
            )
        else:
            output["data"] = array.ravel().tolist()
        outputs.append(output)
    if not blobs:
        return json_response({**head, "outputs": outputs})
    header = to_json({**head, "outputs": outputs}).encode()
    return Response(
        b"".join([header, *blobs]), 200, {HEADER_LENGTH: str(len(header))}, "application/octet-stream"
    )


def _to_bytes(array: np.ndarray) -> bytes:
    if array.dtype != TEXT:
        return array.tobytes()
    return b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, array.ravel()))
