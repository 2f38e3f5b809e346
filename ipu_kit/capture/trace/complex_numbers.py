"""The complex arithmetic that rotary position embeddings use. PopART has no complex type.

A varying complex tensor is bound to the graph value of its real view, whose last axis holds the two parts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.tensors import tensors_in
from ipu_kit.capture.trace.call import Call
from ipu_kit.capture.trace.recorder import Recorder

_FROM_REALS: dict[str, Callable[..., Tensor]] = {
    "view_as_complex": lambda pairs: pairs,
    "complex": lambda real, imag: _pairs(real, imag),
    "polar": lambda size, angle: _pairs(size * angle.cos(), size * angle.sin()),
}
# These take the real and the imaginary part of each argument.
_FROM_PARTS: dict[str, Callable[..., Tensor]] = {
    "view_as_real": lambda a, b: _pairs(a, b),
    "real": lambda a, b: a,
    "imag": lambda a, b: b,
    "abs": lambda a, b: _pairs(a, b).norm(dim=-1),
    "conj": lambda a, b: _pairs(a, -b),
    "add": lambda a, b, c, d: _pairs(a + c, b + d),
    "sub": lambda a, b, c, d: _pairs(a - c, b - d),
    "mul": lambda a, b, c, d: _pairs(a * c - b * d, a * d + b * c),
}


def _pairs(real: Tensor, imag: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(real, imag), -1)


def is_complex_call(call: Call) -> bool:
    is_transform = call.name.startswith(("fft_", "stft")) and not call.name.endswith("shift")
    dtypes = [getattr(value, "dtype", value) for value in (*call.operands, *call.args, *call.kwargs.values())]
    return (
        is_transform
        or call.name in (*_FROM_REALS, "cfloat", "cdouble", "chalf")
        or any(isinstance(dtype, torch.dtype) and dtype.is_complex for dtype in dtypes)
    )


def record_complex(recorder: Recorder, call: Call) -> Any:
    result, bindings = call.run(), recorder.bindings
    if call.name in _FROM_REALS and not call.kwargs:
        with recorder.intercepting:
            real_form = _FROM_REALS[call.name](*call.args)
    elif call.name in _FROM_PARTS and not call.kwargs:
        parts = [part for argument in call.args for part in _parts(recorder, argument)]
        with recorder.intercepting:
            real_form = _FROM_PARTS[call.name](*parts)
    else:
        message = f"{call.name}() needs complex numbers, which PopART does not have."
        recorder.findings.report(message, "Compute with the real and imaginary parts.", "operator")
        for tensor in tensors_in(result):
            shape = [*tensor.shape, 2] if tensor.is_complex() else tensor.shape
            bindings.bind(tensor, bindings.value(torch.zeros(shape)))
        return result
    bindings.bind(result, bindings.value(recorder.operand(real_form)))
    # A write could not be followed between the real and the complex view.
    recorder.flow.memory(result).writable = False
    return result


def _parts(recorder: Recorder, argument: Any) -> tuple[Tensor, ...]:
    tensor = torch.as_tensor(argument)
    if not tensor.is_complex():
        return tensor, torch.zeros(())
    pairs = torch.view_as_real(tensor.resolve_conj())
    if recorder.flow.varies(tensor):
        recorder.bindings.bind(pairs, recorder.bindings.value(tensor))
    with recorder.intercepting:
        return pairs.unbind(-1)
