"""Sees every torch function that the model calls, and decides what the tracer records for it."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function

from ipu_kit.capture import in_place, indexing, value_checks
from ipu_kit.capture.bindings import Bindings
from ipu_kit.capture.dataflow import SHAPE_ONLY, Dataflow, Events, is_mask
from ipu_kit.capture.findings import STATE_FIX, Findings
from ipu_kit.capture.model_state import Slot, traced_copy
from ipu_kit.capture.patching import patched
from ipu_kit.capture.rewrites import REWRITES, OnnxOp, Refusal
from ipu_kit.capture.tensors import map_leaves, map_tensors, tensors_in
from ipu_kit.capture.torchscript import Tracer, onnx_symbolic

# Run outside the trace, so that sizes are plain ints, as in eager PyTorch.
_METADATA = frozenset(
    "shape size dim ndim ndimension numel nelement __len__ dtype device layout stride storage_offset "
    "is_contiguous is_floating_point is_complex is_cuda is_cpu is_meta is_nested is_sparse is_quantized is_leaf "
    "requires_grad grad_fn element_size data_ptr untyped_storage __hash__ __repr__ __format__ retain_grad "
    "result_type _version _base".split()
)
_VALUE_READS = {
    "__bool__": "A branch or bool()",
    "is_nonzero": "is_nonzero()",
    "__contains__": "An `in` test",
    "equal": "equal()",
    "allclose": "allclose()",
    "item": ".item()",
    "__int__": "int()",
    "__index__": "Use as a Python index or size",
    "__float__": "float()",
    "__complex__": "complex()",
    "tolist": ".tolist()",
    "numpy": ".numpy()",
    "__array__": "Conversion to NumPy",
    "__dlpack__": "Export through DLPack",
}
_VALUE_FIX = (
    "Keep the value in tensors, with torch.where or a mask in place of a branch, or compute it before the "
    "model and pass it in. Put a mere check under `if not torch.jit.is_tracing():`."
)
_SHAPE_FIX = "Keep the shape fixed: use torch.where, masked_fill or topk, or pad and pass a mask."
# Each is one ONNX operator that is given the shape of the result.
_TO_SHAPE = {
    **dict.fromkeys(
        "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze".split(), "Reshape"
    ),
    **dict.fromkeys(["expand", "expand_as", "broadcast_to"], "Expand"),
}
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "double": torch.float64}


@dataclass(frozen=True)
class Call:
    func: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    @property
    def operands(self) -> list[Tensor]:
        return list(tensors_in((self.args, self.kwargs)))


class Interceptor(TorchFunctionMode):
    """Functions of constants run outside the trace. The rest are rewritten if need be, then recorded.

    torch turns the mode off while it handles a call, so `with self:` marks code that adds to the trace.
    """

    def __init__(
        self,
        tracer: Tracer,
        flow: Dataflow,
        findings: Findings,
        slots: Sequence[Slot],
        dtypes: set[torch.dtype],
    ) -> None:
        """`dtypes` are the float types that the model is stored in, which are traced as fp32."""
        super().__init__()
        self.tracer = tracer
        self.flow = flow
        self.findings = findings
        self.bindings = Bindings(tracer, flow, findings, self)
        self.read: set[int] = set()  # the id of each Memory whose values were used
        self._stand_ins = {id(slot.original): slot.stand_in for slot in slots}
        self._slots = {id(flow.memory(slot.stand_in)): slot for slot in slots}
        self._widened = dtypes - {torch.float32}
        self._last_uniform: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        elif name == "__set__":
            name = f"set {func.__self__.__name__}"
        if _CASTS.get(name) in self._widened:
            func, name = Tensor.float, "float"
        with self.tracer.paused():
            args, kwargs = map_leaves(self.substitute, (tuple(args), dict(kwargs or {})))
            return (
                func(*args, **kwargs) if name in _METADATA else self._handle(Call(func, name, args, kwargs))
            )

    @contextmanager
    def installed(self) -> Iterator[None]:
        # torch 2.0 does not show basic indexing to a mode.
        hidden = ("__getitem__", "__setitem__") if torch.__version__ < "2.2" else ()
        overridable = wrap_torch_function(lambda tensor, *_: (tensor,))
        with patched(Tensor, **{name: overridable(getattr(Tensor, name)) for name in hidden}), self:
            yield

    @contextmanager
    def off(self) -> Iterator[None]:
        """For our own code, when the model calls it outside a torch function."""
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def substitute(self, leaf: Any) -> Any:
        """What the trace uses in place of an argument, which the model may have kept outside its modules."""
        if isinstance(leaf, torch.dtype):
            return torch.float32 if leaf in self._widened else leaf
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) in self._stand_ins:
            return self._stand_ins[id(leaf)]
        is_foreign = not leaf.is_cpu or (leaf.dtype in self._widened and not self.flow.varies(leaf))
        return traced_copy(leaf) if is_foreign else leaf

    def _handle(self, call: Call) -> Any:
        if getattr(call.func, "__globals__", None) is vars(torch.nn.functional):
            with self:
                return _see_through(call.func)(*call.args, **call.kwargs)
        if call.name not in SHAPE_ONLY:
            self.read.update(id(self.flow.memory(tensor)) for tensor in call.operands)
        if call.name in _SPECIAL:
            return _SPECIAL[call.name](self, call)
        if call.kwargs.get("out") is not None:
            return self._write_out(call)
        if in_place.writes_first_argument(call.name):
            return self._write_in_place(call)
        return self._compute(call)

    def _compute(self, call: Call) -> Any:
        operands = call.operands[1:] if call.name in SHAPE_ONLY else call.operands
        if not self.flow.varies(operands):
            self.flow.events = Events()
            result = self._run_untraced(call)
            if not self.flow.events.random:
                return result
        if call.name in _VALUE_READS:
            return self._read_value(call)
        if call.name in REWRITES:
            result = self._rewrite(call)
            if result is not NotImplemented:
                return result
        result = self._record(call)
        if call.name == "rand":
            self._last_uniform = result
        return result

    def _rewrite(self, call: Call) -> Any:
        try:
            with self:
                result = REWRITES[call.name](*call.args, **call.kwargs)
        except Refusal as refusal:
            self.findings.report(*refusal.args)
            return NotImplemented
        return self._emit(call, result) if isinstance(result, OnnxOp) else result

    def _emit(self, call: Call, node: OnnxOp) -> Any:
        inputs = [tensor for tensor in node.inputs if tensor is not None]
        if not torch.is_grad_enabled():
            inputs = [self._without_gradient(tensor) for tensor in inputs]
        result = self._run_untraced(call)
        results = list(tensors_in(result))
        if not any(results[0] is tensor for tensor in call.operands):
            self.bindings.emit(results, inputs, onnx_symbolic(node.op, node.attrs, len(results)))
        return result

    def _run_untraced(self, call: Call) -> Any:
        result = call.run()
        self._note_views(result, call.operands)
        return result

    def _note_views(self, result: Any, operands: list[Tensor]) -> None:
        for tensor in tensors_in(result):
            memory = self.flow.memory(tensor)
            parents = [operand for operand in operands if self.flow.memory(operand) is memory]
            if parents and all(tensor is not parent for parent in parents):
                self.bindings.note_view(tensor, parents[0], detached=False)

    def _record(self, call: Call) -> Any:
        if not torch.is_grad_enabled():
            call = Call(call.func, call.name, *map_tensors(self._without_gradient, (call.args, call.kwargs)))
        operands = call.operands
        if call.name in _TO_SHAPE and not any(isinstance(arg, torch.dtype) for arg in call.args):
            return self._record_reshape(call)
        values = [self.bindings.value(tensor) for tensor in operands]
        self.flow.events = Events()
        with self.tracer.recording(self.findings.site()):
            result = call.run()
        self._report_events(call.name)
        for tensor, value in zip(operands, values):
            if tensor is result:  # a conversion that had nothing to do
                self.bindings.bind(tensor, value)
        self._note_views(result, operands)
        return result

    def _without_gradient(self, tensor: Tensor) -> Tensor:
        return self.bindings.detach(tensor) if tensor.requires_grad else tensor

    def _record_reshape(self, call: Call) -> Tensor:
        source, *sizes = call.operands
        if not call.name.endswith("_as") and self.flow.varies(sizes):
            self.findings.report(f"The shape that {call.name}() makes depends on tensor values.", _SHAPE_FIX)
        result = self._run_untraced(call)
        if result.shape == source.shape:
            self.bindings.bind(result, self.bindings.value(source))
        else:
            shape = torch.tensor(result.shape, dtype=torch.int64)
            op = _TO_SHAPE[call.name]
            attrs = {"allowzero": 1} if op == "Reshape" and 0 in result.shape else {}
            self.bindings.emit([result], [source, shape], onnx_symbolic(op, attrs))
        return result

    def _report_events(self, name: str) -> None:
        events = self.flow.events
        if events.dynamic_shapes and not value_checks.only_validates():
            cause = events.dynamic_shapes[0]
            self.findings.report(f"The shape that {cause} makes depends on tensor values.", _SHAPE_FIX)
        elif events.scalar_read and not value_checks.only_validates():
            what = "A slice" if name == "__getitem__" else f"{name}()"
            message = f"{what} takes a number or a size from a tensor's value, which changes from run to run."
            self.findings.report(message, _SHAPE_FIX)

    def _read_value(self, call: Call) -> Any:
        answer = value_checks.general_path_answer()
        if answer is not None:
            return answer
        if not value_checks.only_validates():
            message = "reads a value that changes from run to run. A static graph would keep the example's."
            self.findings.report(f"{_VALUE_READS[call.name]} {message}", _VALUE_FIX)
        return call.func(*map_tensors(Tensor.detach, call.args), **call.kwargs)

    def _write_in_place(self, call: Call) -> Any:
        target = call.args[0] if call.args else call.operands[0]
        if not isinstance(target, Tensor):
            self.findings.report(f"{call.name}() cannot be captured.", "Use one operator for each tensor.")
            return target
        if call.name not in in_place.METADATA_WRITES and not self._may_write(target):
            return target
        if not self.flow.varies(call.operands) and call.name not in in_place.RANDOM_WRITES:
            return call.run()
        function = in_place.out_of_place(call.name)
        if function is None:
            self.findings.report(
                f"{call.name}() cannot be captured.", "Use operators that return a new tensor."
            )
            return target
        with self:
            new = function(
                target, *call.args[1:], **{k: v for k, v in call.kwargs.items() if v is not target}
            )
        if call.name in in_place.METADATA_WRITES:
            value = self.bindings.value(new)
            self.bindings.bind(call.run(), value)
        else:
            self._assign(target, new)
        return target

    def _write_out(self, call: Call) -> Any:
        kwargs = dict(call.kwargs)
        out = kwargs.pop("out")
        with self:
            result = call.func(*call.args, **kwargs)
        for target, new in zip(tensors_in(out), tensors_in(result)):
            if self._may_write(target):
                self._assign(target if target.shape == new.shape else target.resize_(new.shape), new)
        return out

    def _assign(self, target: Tensor, new: Tensor) -> None:
        with self:
            new = indexing.fit(new.to(target.dtype), target.shape)
        if not self.flow.varies((target, new)):
            target.copy_(new)
        elif new is not target:
            self.bindings.assign(target, new)

    def _may_write(self, target: Tensor) -> bool:
        memory = self.flow.memory(target)
        slot = self._slots.get(id(memory))
        if memory.temporary or (slot is not None and slot.is_counter):
            return True
        what = f"'{slot.name}'" if slot else "a tensor that outlives the call"
        self.findings.report(f"forward writes to {what}. The device would lose that update.", STATE_FIX)
        return False

    def _get_item(self, call: Call) -> Any:
        tensor, index = call.args
        if not self.flow.varies(call.operands):
            return self._run_untraced(call)
        with self:
            items = indexing.parse(index, tensor.dim(), self._varies)
            if not indexing.is_basic(items) and not any(map(is_mask, items)):
                return indexing.gather(tensor, items)
        return self._record(Call(call.func, call.name, (tensor, _simplified(items)), {}))

    def _set_item(self, call: Call) -> None:
        tensor, index, values = call.args
        if not self._may_write(tensor):
            return
        if not self.flow.varies(call.operands):
            call.run()
            return
        with self:
            values = torch.as_tensor(values, dtype=tensor.dtype)
            items = indexing.parse(index, tensor.dim(), self._varies)
            part = tensor[tuple(items)] if indexing.is_basic(items) else None
        if part is None:
            self._assign(tensor, self._scatter(tensor, items, values))
        elif not part.is_set_to(values):  # as it is after `tensor[index] += ...`
            self._assign(part, values)

    def _index_put(self, call: Call) -> Tensor:
        if not self.flow.varies(call.operands):
            return call.run()

        def put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
            with self:
                items = indexing.parse(tuple(indices), input.dim(), self._varies)
            return self._scatter(input, items, values, accumulate)

        return put(*call.args, **call.kwargs)

    def _scatter(self, tensor: Tensor, items: list[Any], values: Tensor, accumulate: bool = False) -> Tensor:
        with self:
            updated = indexing.scatter(tensor, items, values, self._varies, accumulate)
        if updated is None:
            self.findings.report(
                "The number of values assigned through a mask depends on the mask.", _SHAPE_FIX
            )
        return tensor if updated is None else updated

    def _varies(self, value: Any) -> bool:
        with torch._C.DisableTorchFunction():
            return self.flow.varies(value)

    def _detach(self, call: Call) -> Tensor:
        return self.bindings.detach(call.operands[0])

    def _less(self, call: Call) -> Any:
        """LayerDrop skips a layer if `torch.rand([]) < p`, which for p = 0 is no branch at all."""
        if len(call.args) == 2 and call.args[0] is self._last_uniform:
            draw, bound = call.args
            if isinstance(bound, (int, float)) and bound <= 0:
                return torch.zeros(draw.shape, dtype=torch.bool)
        return self._compute(call)

    def _set_data(self, call: Call) -> None:
        tensor, new = call.args
        if self._may_write(tensor):
            self.findings.report("Assigning to `.data` cannot be captured.", "Use `tensor.data.copy_(...)`.")
        del new

    def _own_autograd(self, call: Call) -> Any:
        if call.name == "register_hook":
            if call.args[0].requires_grad:
                message = "A hook on a tensor's gradient would not run on the device."
                self.findings.report(
                    message, "Remove it, or express it in forward with detach().", "gradient"
                )
            return torch.utils.hooks.RemovableHandle(type("Hooks", (dict,), {})())
        raise Refusal(
            "forward takes gradients itself, and PopART differentiates only the loss.",
            "Write the derivative out with tensor operators.",
        )


_SPECIAL: dict[str, Callable[[Interceptor, Call], Any]] = {
    "__getitem__": Interceptor._get_item,
    "__setitem__": Interceptor._set_item,
    "index_put": Interceptor._index_put,
    "detach": Interceptor._detach,
    "data": Interceptor._detach,
    "set data": Interceptor._set_data,
    "lt": Interceptor._less,
    "__lt__": Interceptor._less,
    "requires_grad_": lambda _, call: call.run(),
    **dict.fromkeys(["register_hook", "grad", "backward"], Interceptor._own_autograd),
}


def _simplified(items: list[Any]) -> tuple[Any, ...]:
    """Without the whole-axis slices at the end, each of which the tracer would record."""
    while items and isinstance(items[-1], slice) and items[-1] == slice(None):
        items = items[:-1]
    return tuple(items)


@lru_cache(maxsize=None)
def _see_through(func: Any) -> Callable[..., Any]:
    """A copy of a torch.nn.functional function that runs its body under a mode instead of handing itself over."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    namespace = {**func.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    copy = types.FunctionType(func.__code__, namespace, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy
