"""Shadow dtypes: a model runs in fp32 here, and sees the float types that its tensors would have in torch.

So it branches on a dtype as it would, and each operator is known to be fp16 or fp32. Real fp16 tensors would
round an epsilon to zero before the graph had it, and torch 2.0 has few CPU kernels for them.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from types import CodeType, FrameType
from typing import Any, Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ipu_kit.capture.tensors import tensors_in
from ipu_kit.capture.trace.call import name_of, words

Proceed = Callable[[Any, Any, Any], Any]  # takes a function, its arguments and its keywords

_METHODS = {
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_LEGACY_NAMES = {
    torch.float16: "torch.HalfTensor",
    torch.bfloat16: "torch.BFloat16Tensor",
    torch.float32: "torch.FloatTensor",
    torch.float64: "torch.DoubleTensor",
}
_CASTS = frozenset({*_METHODS, "to", "type", "type_as"})
_QUESTIONS = words("dtype element_size result_type")
_ON_DTYPES = words("can_cast promote_types")
_FOLLOW_FIRST = words("__setitem__ expand_as reshape_as view_as new_tensor grid_sample")
# torch promotes nothing in these. They are also where a model's own fp32 ends, unless it goes on asking for it.
_NORMS = words("batch_norm group_norm instance_norm layer_norm rms_norm")
_PRODUCTS = words(
    "addmm baddbmm bilinear bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d einsum "
    "gru gru_cell linear lstm lstm_cell matmul mm multi_head_attention_forward rnn_relu rnn_relu_cell rnn_tanh "
    "rnn_tanh_cell scaled_dot_product_attention"
)


@dataclass(frozen=True)
class _Shadow:
    dtype: torch.dtype = torch.float32
    is_weight: bool = False  # or made of weights alone
    kept: bool = False  # The model asked for fp32, for this tensor or one before it.
    is_cast: bool = False  # It asked for this very one.


_PLAIN = _Shadow()


class FloatTypes(TorchFunctionMode):
    """A mode by itself, or a step of another through `call`."""

    def __init__(
        self, weights: Collection[Tensor], inputs: Collection[Tensor], varies: Callable[[Tensor], bool]
    ) -> None:
        """Only a tensor that `varies` is rounded by `half()`, or kept in fp32 by `float()`."""
        super().__init__()
        given = {tensor.dtype for tensor in (*weights, *inputs) if tensor.is_floating_point()}
        self.widened = (given | {torch.float16}) - {torch.float32}
        self.precision: str | None = None  # of the call that is running: "fp16", "fp32" or no preference
        self._is_half_model = any(tensor.dtype == torch.float16 for tensor in weights or inputs)
        self._varies = varies
        self._shadows = WeakIdKeyDictionary()
        self._last_asked = _PLAIN
        self.is_busy = False

    def declare(self, stand_in: Tensor, original: Tensor, *, is_weight: bool = False) -> None:
        if original.dtype in self.widened:
            self._shadows[stand_in] = self._shadows[original] = _Shadow(original.dtype, is_weight)

    def dtype(self, tensor: Tensor) -> torch.dtype:
        return self._shadow(tensor).dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype in self.widened else value

        return self.call(
            func, args, kwargs or {}, lambda func, args, kwargs: func(*map(widen, args), **kwargs)
        )

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Proceed) -> Any:
        """`proceed` computes in fp32. The calls that it makes meanwhile belong to this one."""
        if self.is_busy:
            return proceed(func, args, kwargs)
        self.is_busy = True
        try:
            return self._call(func, name_of(func), args, kwargs, proceed)
        finally:
            self.is_busy, self.precision = False, None

    def _call(
        self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], proceed: Proceed
    ) -> Any:
        if name in _ON_DTYPES:
            return func(*args, **kwargs)
        if name in _QUESTIONS or (name == "type" and len(args) == 1 and not kwargs):
            # torch's own layers would refuse an fp32 input to fp16 weights, which a session converts.
            return proceed(func, args, kwargs) if _is_torch(_caller()) else self._answer(name, args)
        asked = self._asked(name, args, kwargs)
        if asked is None and not self._shadows:
            return proceed(func, args, kwargs)
        operands = list(tensors_in((args, kwargs)))
        floats = [tensor for tensor in operands if tensor.is_floating_point()]
        computed = made = asked or self._promoted(name, floats)
        if name in _NORMS and floats:
            made = replace(made, dtype=self.dtype(floats[0]), kept=self._shadow(floats[0]).is_cast)
        if asked is not None:
            func, args, kwargs = self._in_fp32(func, name, args, kwargs)
        if floats or asked is not None:
            self.precision = self._precision(computed)
        elif self._is_half_model:  # A float that is made of integers is fp32.
            self.precision = "fp32"
        result = proceed(func, args, kwargs)
        if name in _CASTS and asked is not None:
            result = self._cast(args[0], result, asked, proceed)
        for tensor in tensors_in(result):
            if (
                made != _PLAIN
                and tensor.dtype == torch.float32
                and all(tensor is not each for each in operands)
            ):
                is_view = len(floats) == 1 and tensor._base is not None and self._shadow(floats[0]).is_cast
                self._shadows[tensor] = replace(made, is_cast=True) if is_view and made.kept else made
        return result

    def _shadow(self, tensor: Tensor) -> _Shadow:
        return self._shadows.get(tensor) or (
            _PLAIN if tensor.dtype == torch.float32 else _Shadow(tensor.dtype)
        )

    def _precision(self, shadow: _Shadow) -> str | None:
        if shadow.dtype == torch.float16:
            return "fp16"
        return "fp32" if shadow.kept or self._is_half_model else None

    def _answer(self, name: str, args: Sequence[Any]) -> Any:
        if name == "result_type":
            like = [
                torch.empty((1,) * each.dim(), dtype=self.dtype(each)) if isinstance(each, Tensor) else each
                for each in args
            ]
            return torch.result_type(*like)
        self._last_asked = self._shadow(args[0])
        if name == "dtype":
            return self._last_asked.dtype
        return getattr(torch.empty(0, dtype=self._last_asked.dtype), name)()

    def _asked(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Shadow | None:
        """The float type that a call names, if it does."""
        given = [*args[1:], *kwargs.values()]
        source = self._shadow(args[0]) if args and isinstance(args[0], Tensor) else _PLAIN
        if name in ("to", "type_as") and given and isinstance(given[0], Tensor):
            model = self._shadow(given[0])
            return replace(model, is_weight=source.is_weight) if model.dtype.is_floating_point else None
        dtype = _METHODS.get(name) or next((each for each in given if isinstance(each, torch.dtype)), None)
        if name == "type" and dtype is None:
            legacy = given[0] if isinstance(given[0], str) else f"torch.{getattr(given[0], '__name__', '')}"
            dtype = next((each for each, text in _LEGACY_NAMES.items() if text == legacy), None)
        if dtype is None or not dtype.is_floating_point or name == "view":
            return None
        is_of_floats = args and isinstance(args[0], Tensor) and args[0].is_floating_point()
        makes_new = name.startswith("new_") or name.endswith("_like")
        kept = False
        if (
            dtype in (torch.float32, torch.float64)
            and is_of_floats
            and not makes_new
            and self._varies(args[0])
        ):
            # In an fp32 model `to(torch.float32)` and `to(x.dtype)` get the same argument, and mean opposites.
            frame = _caller()
            names = _METHODS if name in _METHODS else _argument_names(frame.f_code, frame.f_lasti, name)
            is_literal = not _LITERALS.isdisjoint(names)
            kept = is_literal or ("dtype" in names and self._last_asked.kept)
        return _Shadow(dtype, source.is_weight, kept, kept)

    def _in_fp32(
        self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Sequence[Any], Mapping[str, Any]]:
        def widen(value: Any) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and value in self.widened else value

        if name in _METHODS or name == "type":
            asked = self._asked(name, args, kwargs)
            return (
                (Tensor.float, args[:1], {})
                if asked and asked.dtype in self.widened
                else (func, args, kwargs)
            )
        return func, tuple(map(widen, args)), {key: widen(value) for key, value in kwargs.items()}

    def _cast(self, source: Tensor, result: Tensor, asked: _Shadow, proceed: Proceed) -> Tensor:
        """A tensor of its own, where the cast in fp32 had nothing to do."""
        before = self._shadow(source)
        narrows = (
            asked.dtype == torch.float16 and before.dtype.is_floating_point and before.dtype != asked.dtype
        )
        if narrows and self._varies(result):
            return proceed(Tensor.float, (proceed(Tensor.half, (result,), {}),), {})
        if result is not source and result.dtype != before.dtype:
            return result
        if asked.dtype != before.dtype:
            return proceed(Tensor.clone, (result,), {})
        if asked == before or asked.dtype != torch.float32:
            return result
        with torch.enable_grad():  # torch would return the tensor itself, with its gradient
            return proceed(Tensor.view_as, (result, result), {})

    def _promoted(self, name: str, floats: Sequence[Tensor]) -> _Shadow:
        if not floats:
            return _PLAIN
        if (
            name in _FOLLOW_FIRST
            or name.startswith("__i")
            or (name.endswith("_") and not name.endswith("__"))
        ):
            floats = floats[:1]
        shadows = [self._shadow(tensor) for tensor in floats]
        deciding = [each for each, tensor in zip(shadows, floats) if tensor.dim()] or shadows
        kept = any(each.kept for each in deciding)
        if name in _PRODUCTS or name in _NORMS:
            deciding = [each for each in shadows[name in _NORMS :] if each.is_weight] or deciding
        if name in _PRODUCTS and kept and not any(each.is_cast for each in shadows):
            kept = all(each.kept for each, tensor in zip(shadows, floats) if self._varies(tensor))
        dtype = reduce(torch.promote_types, [each.dtype for each in deciding])
        if name in _PRODUCTS and any(each.dtype == torch.float32 for each in deciding):
            dtype = torch.float32  # torch would refuse an input of another type, which a session converts.
        return _Shadow(dtype, all(each.is_weight for each in shadows), kept and dtype != torch.float16)


_LITERALS = words("float float32 double float64 FloatTensor DoubleTensor")


def _caller() -> FrameType:
    """The frame that called the torch function."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith("ipu_kit.capture")
        or frame.f_code.co_name == "handle_torch_function"
        or (_is_torch(frame) and frame.f_globals["__name__"] in ("torch.nn.functional", "torch._tensor"))
    ):
        frame = frame.f_back
    return frame


def _is_torch(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch.")


@lru_cache(maxsize=4096)
def _argument_names(code: CodeType, offset: int, function: str) -> frozenset[str]:
    """The attribute and variable names in the arguments of the call to `function` at this bytecode offset."""
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.offset < offset and instruction.opname.startswith("LOAD_"):
            if instruction.argval == function:
                names = []
            elif instruction.opname != "LOAD_CONST" and isinstance(instruction.argval, str):
                names.append(instruction.argval)
    # Only a name that ends an argument counts, as `float` in `to(y.float().dtype)` does not.
    return frozenset(name for name in names if name == "dtype" or "dtype" not in names[-1:])
