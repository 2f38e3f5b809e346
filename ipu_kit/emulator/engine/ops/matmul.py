"""Matrix products."""

from __future__ import annotations

import torch
from torch import Tensor

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, onnx_op
from ipu_kit.emulator.engine.model import TensorType
from ipu_kit.emulator.engine.protos import read_dtype


def check_planning_attributes(call: Call) -> None:
    """Attributes that only guide Poplar's planner. They are checked, and change no result here."""
    partials = call.attribute("__partials_type", "float")
    for each in [partials] if isinstance(partials, str) else partials:
        call.require(
            each.lower() in ("half", "float"), f"the partials type is '{each}', not 'half' or 'float'"
        )


def _check_serialization(call: Call, rows: int, inner: int, columns: int) -> None:
    sizes = {"none": 0, "input_channels": rows, "reducing_dim": inner, "output_channels": columns}
    mode = call.choice("__serialize_matmul_mode", list(sizes), "none")
    factor = call.attribute("__serialize_matmul_factor", 1)
    if mode != "none":
        call.require(factor > 0, f"the serialization factor must be positive, and is {factor}")
        call.require(
            sizes[mode] % factor == 0, f"the factor {factor} does not divide its {mode}, {sizes[mode]}"
        )


def _product(call: Call, a: TensorType, b: TensorType) -> TensorType:
    call.require(a.rank and b.rank, f"it takes no scalars, and has {a} and {b}")
    call.same_dtype(a, b)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    call.require(a.shape[-1] == b.shape[-min(b.rank, 2)], f"the inner sizes of {a} and {b} differ")
    check_planning_attributes(call)
    _check_serialization(call, (rows or (1,))[0], a.shape[-1], (columns or (1,))[0])
    result = a.with_shape((*call.broadcast(a.shape[:-2], b.shape[:-2]), *rows, *columns))
    output = call.attribute("__output_type", None)
    if isinstance(output, str):
        return result.with_dtype({"FLOAT": "float32", "FLOAT16": "float16"}.get(output.upper(), result.dtype))
    return result if output is None else result.with_dtype(read_dtype(output))


@onnx_op("MatMul")
def matmul(call: Call) -> Kernel:
    a, b = call.input(0), call.input(1)
    stacking = Stacking.BROADCAST if min(a.rank, b.rank) > 1 else Stacking.LOOP
    return Kernel(torch.matmul, [_product(call, a, b)], stacking)


@onnx_op("Gemm")
def gemm(call: Call) -> Kernel:
    a, b = call.input(0), call.input(1)
    call.require(a.rank == b.rank == 2, f"it takes matrices, and has {a} and {b}")
    flip_a, flip_b = call.attribute("transA", 0), call.attribute("transB", 0)
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    result = _product(
        call, a.with_shape(a.shape[:: -1 if flip_a else 1]), b.with_shape(b.shape[:: -1 if flip_b else 1])
    )
    if call.has(2):
        call.same_dtype(result, call.input(2))
        result = result.with_shape(call.broadcast(result.shape, call.input(2).shape))

    def run(a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        product = torch.matmul(a.mT if flip_a else a, b.mT if flip_b else b)
        product = product if alpha == 1 else (product * alpha).to(a.dtype)
        return product if c is None else product + (c if beta == 1 else (c * beta).to(c.dtype))

    return Kernel(run, [result], Stacking.BROADCAST)
