"""A compile: captures the model, builds its session, and gives each step's results PopTorch's shapes."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ipu_kit.capture.poptorch_dispatch import dispatch_problems
from ipu_kit.errors import IpuKitError, raise_problems, warn
from ipu_kit.poptorch import _strategy
from ipu_kit.poptorch._arguments import CompiledInputs
from ipu_kit.poptorch._device_optimizer import DeviceOptimizer
from ipu_kit.poptorch._host_weights import fetch_stale
from ipu_kit.poptorch._tracing import TICK, Tracing, compile_hooks, output_name
from ipu_kit.poptorch._utils import reconstructTensorStructure
from ipu_kit.poptorch.enums import CommGroupType, OutputMode
from ipu_kit.poptorch.hints import with_marks_applied
from ipu_kit.poptorch.options import Options, micro_batches_given
from ipu_kit.poptorch.poptorch_core import Error
from ipu_kit.prepare.frontend import Captured, capture
from ipu_kit.prepare.request import TENSOR, Request
from ipu_kit.runtime import first_compile
from ipu_kit.runtime.build import build
from ipu_kit.strategy import IpuStrategy


class Compiled:
    def __init__(
        self, model: nn.Module, options: Options, arguments: dict[str, Any], optimizer: DeviceOptimizer | None
    ) -> None:
        self._options = options
        self.optimizer = optimizer  # None also if it has nothing to train
        self._counts = (
            options.device_iterations,
            options.Training.gradient_accumulation,
            options.replication_factor,
        )
        fetch_stale(model)
        with first_compile.reporting_errors():
            self.inputs = CompiledInputs(arguments, micro_batches_given(options))
            self._tracing = Tracing(model, self.inputs, options._execution_strategy, optimizer is not None)
            strategy, captured = self._capture()
        self._ticks = {} if self.inputs.names else {TICK: torch.zeros(self._counts).flatten()}
        first_compile.stop_if_asked(strategy, captured)
        self.session = build(strategy, captured)
        if self.optimizer:
            self.optimizer.start(self.session)
        if path := os.environ.get("POPTORCH_EXPORT_PROTO_FILE"):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(self.session.onnx_model.SerializeToString())

    def _capture(self) -> tuple[IpuStrategy, Captured]:
        options, tracing = self._options, self._tracing
        raise_problems(_strategy.option_problems(options))
        strategy = _strategy.batching(options, tracing.trace.training)
        with compile_hooks():
            captured = self._trace() if self.optimizer and self.optimizer.has_weights else None
            if captured is None or not (tracing.has_gradient or captured.graph.problems):
                if self.optimizer:
                    warn("The loss depends on no weight that the optimizer trains, so a call changes none.")
                self.optimizer = None
                captured = self._trace()
            _warn_of_lacking_operators(captured, list(tracing.trace.cpu_operands))
        optimizer, training = self.optimizer, self.optimizer is not None
        tracing.apply_writes()
        graph, ipus = captured.graph, _strategy.ipus_of(captured.graph)
        strategy = _strategy.completed(strategy, options, ipus, training)
        if optimizer:
            dtypes = {port.host_dtype for port in (*graph.inputs, *graph.outputs)}
            dtypes.update(entry.host_dtype for entry in graph.state.values())
            strategy = optimizer.applied_to(strategy, has_half="float16" in dtypes)
        graph.problems += _strategy.model_problems(options, graph, tracing.trace, ipus)
        uses_checkpoints = strategy.auto_recomputation == (
            "Pipeline" if strategy.enable_pipelining else "RecomputeAll"
        )
        return strategy, replace(captured, graph=with_marks_applied(graph, uses_checkpoints=uses_checkpoints))

    def _trace(self) -> Captured:
        request = Request(
            self._tracing.module,
            self.inputs.example or {TICK: torch.zeros(1)},
            optimizer=self.optimizer and self.optimizer.for_session(),
            outputs=["*"],
            observe=[TENSOR + anchor[0] for anchor in self._options.anchored_tensors.values()],
        )
        try:
            # The example is one micro-batch already, whichever axis the model takes for the batch.
            return capture(IpuStrategy(keep_module_modes=True), request)
        except IpuKitError:
            if self._tracing.error is None or isinstance(self._tracing.error, IpuKitError):
                raise
            raise self._tracing.error from None

    def run(self, tensors: list[Tensor]) -> tuple[Any, dict[str, Tensor]]:
        """What forward returns, and the anchored tensors."""
        options = self._options
        if options.input_group_size > 1:
            tensors = list(map(self._for_each_replica, tensors))
        # The session looks at the model's parameters, which must not count as a use of them.
        with torch._C.DisableTorchFunctionSubclass():
            results = self.session.run(**dict(zip(self.inputs.names, tensors)), **self._ticks)
        mode, period = options.output_mode, options.output_return_period
        outputs = [
            self._in_mode(results[output_name(number)], shape, mode, period)
            for number, shape in enumerate(self._tracing.shapes)
        ]
        for tensor in outputs:
            tensor.backward = _refuse_backward  # type: ignore[method-assign]
        anchored = {}
        for name, (long_name, follows_outputs, *own_mode) in options.anchored_tensors.items():
            tensor = results[TENSOR + long_name]
            anchored[name] = self._in_mode(
                tensor, tensor.shape[1:], *((mode, period) if follows_outputs else own_mode)
            )
        return reconstructTensorStructure(self._tracing.structure, outputs), anchored

    def _for_each_replica(self, tensor: Tensor) -> Tensor:
        size, replicas = self._options.input_group_size, torch.arange(self._counts[2])
        is_consecutive = self._options.input_cgt == CommGroupType.Consecutive
        groups = replicas // size if is_consecutive else replicas % (len(replicas) // size)
        by_group = tensor.unflatten(0, (self._counts[0] * self._counts[1], len(replicas) // size, -1))
        return by_group[:, groups].flatten(0, 2)

    def _in_mode(self, tensor: Tensor, shape: tuple[int, ...], mode: int, period: int) -> Tensor:
        """The entries that the mode keeps, joined along axis 0. One scalar stays a scalar."""
        if mode != OutputMode.All:
            entries = tensor.reshape(*self._counts, *shape)
            if mode == OutputMode.Sum:
                tensor = entries.sum((0, 1), dtype=tensor.dtype)
            else:
                tensor = entries[period - 1 :: period] if mode == OutputMode.EveryN else entries[-1, -1]
        return tensor.reshape((-1, *shape[1:]) if shape or tensor.numel() > 1 else ())


def _refuse_backward(*_: object, **__: object) -> None:
    raise Error("An executor's results have no backward(). A call of a trainingModel does the whole step.")


def _warn_of_lacking_operators(captured: Captured, cpu_operands: list[str]) -> None:
    module, example = captured.request.module, captured.example
    if module is None or example is None or captured.graph.problems:
        return
    problems = dispatch_problems(module, example, None, training=captured.graph.training, keep_modes=True)
    if lines := [*(replace(problem, fix="") for problem in problems), *cpu_operands]:
        listed = "".join(f"\n- {line}" for line in lines)
        warn(
            "This model runs here, but PopTorch would not compile it. ipu_kit's own runtime, IpuStrategy.build, "
            f"would run it on an IPU.{listed}"
        )
