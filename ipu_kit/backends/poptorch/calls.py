"""Applies the settings that concern single operators, as PopTorch traces each call of a torch function."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ipu_kit.backends.poptorch.scopes import Follower
from ipu_kit.capture.tensors import map_tensors
from ipu_kit.capture.trace.call import Call, name_of
from ipu_kit.capture.trace.interceptor import without_torch_function
from ipu_kit.capture.trace.writes import writes_first_argument

_MATMULS = ("__matmul__", "__rmatmul__", "matmul", "mm")
# Their results come from an operator whose planner reads available_memory_proportion.
_PLANNED = frozenset(
    {*_MATMULS, "addmm", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d",
     "conv_transpose3d", "einsum", "embedding", "gather", "index_select", "linear", "scatter", "scatter_add"}
)  # fmt: skip
# PopTorch sends most new tensors to the IPU, but not these, which a model may go on to write to.
_CPU_FACTORIES = ("empty_strided", "eye")
# Where each takes its probability of dropping: by position, and by keyword.
_DROPOUTS = {
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), (1, "p")),
    **dict.fromkeys(("gru", "lstm", "rnn_relu", "rnn_tanh"), (5, "dropout")),
    "scaled_dot_product_attention": (4, "dropout_p"),
}


class Calls(TorchFunctionMode):
    """`weights` maps the id of each of the user's tensors to the one that PopTorch has in its place."""

    def __init__(
        self,
        poptorch: ModuleType,
        follower: Follower,
        weights: Mapping[int, Tensor],
        *,
        dropout: bool,
        device: torch.device,
    ) -> None:
        super().__init__()
        self._poptorch, self._follower, self._dropout = poptorch, follower, dropout
        self._device = device
        # A loss may hold a parameter itself, and not the module in which it has been replaced.
        self._weights = {**weights, **{id(tensor): tensor for tensor in weights.values()}}
        self._from_weights = dict(self._weights)  # and what is computed from them alone

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, name_of(func), *map_tensors(self._operand, (tuple(args), kwargs or {})))
        call = self._on_device(call)
        if call.name == "multi_head_attention_forward":
            with self:
                return without_torch_function(func)(*call.args, **call.kwargs)
        if call.name in _DROPOUTS and not self._dropout:
            call = _without_dropout(call)
        result = self._serialized(call) if self._serializes(call) else self._planned(call.name, call.run())
        if call.name in _CPU_FACTORIES and "device" not in call.kwargs:
            result = result.to(self._device)
        if isinstance(result, Tensor) and call.operands and all(map(self._is_weight, call.operands)):
            self._from_weights[id(result)] = result
        return result

    def _operand(self, tensor: Tensor) -> Tensor:
        weight = self._weights.get(id(tensor))
        if weight is None:
            return tensor
        if weight.is_floating_point() and weight.dtype != self._follower.dtype:
            weight = self._follower.cast(weight)
            self._from_weights[id(weight)] = weight
        return weight

    def _on_device(self, call: Call) -> Call:
        """PopTorch refuses an operator that mixes its tensors with the CPU's, such as a loss's class weights."""
        devices = {tensor.device.type for tensor in call.operands}
        if self._device.type not in devices or len(devices) == 1:
            return call
        # A write to a copy would be lost in silence, so there PopTorch's error stands.
        writes = call.name == "__setitem__" or writes_first_argument(call.name)
        target = call.args[0] if writes and call.args else call.kwargs.get("out")
        moved = map_tensors(lambda x: x if x is target else x.to(self._device), (call.args, call.kwargs))
        return call.with_arguments(*moved)

    def _is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self._from_weights

    def _planned(self, name: str, result: Any) -> Any:
        proportion = self._follower.settings.get("available_memory_proportion")
        if proportion is None or name not in _PLANNED:
            return result
        return self._poptorch.set_available_memory(result, float(proportion))

    def _serializes(self, call: Call) -> bool:
        factor = self._follower.settings.get("serialize", {}).get("factor", 1)
        if factor == 1 or call.name not in (*_MATMULS, "addmm", "linear"):
            return False
        return any(map(self._is_weight, _terms(call)[:2]))

    def _serialized(self, call: Call) -> Tensor:
        setting = self._follower.settings["serialize"]
        left, right, bias = _terms(call)
        right = right.t() if call.name == "linear" else right
        mode = self._poptorch.MatMulSerializationMode(setting["mode"])
        # Partial sums of a split reduction would otherwise be added in fp16.
        keep_precision = setting["mode"] == "reducing_dim"
        product = self._poptorch.serializedMatMul(left, right, mode, setting["factor"], keep_precision)
        product = _scaled(self._planned(call.name, product), call.kwargs.get("alpha", 1))
        return product if bias is None else product + _scaled(bias, call.kwargs.get("beta", 1))


def _terms(call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
    """The two factors of a product, and what is added to it."""
    names = {
        "linear": ("input", "weight", "bias"),
        "addmm": ("input", "mat1", "mat2"),
        "mm": ("input", "mat2"),
    }
    given = {**dict(zip(names.get(call.name, ("input", "other")), call.args)), **call.kwargs}
    if call.name == "addmm":
        return given["mat1"], given["mat2"], given["input"]
    other = next(given[name] for name in ("weight", "mat2", "other") if name in given)
    return (
        (other, given["input"], None)
        if call.name == "__rmatmul__"
        else (given["input"], other, given.get("bias"))
    )


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else torch.mul(tensor, factor)


def _without_dropout(call: Call) -> Call:
    index, keyword = _DROPOUTS[call.name]
    if len(call.args) > index:
        return call.with_arguments((*call.args[:index], 0.0, *call.args[index + 1 :]), call.kwargs)
    return call.with_arguments(call.args, {**call.kwargs, keyword: 0.0})
