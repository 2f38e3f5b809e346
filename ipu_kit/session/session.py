"""`Session`: a compiled model, its weights and its optimizer state, on a device."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

import ipu_kit
from ipu_kit.backends.base import Backend
from ipu_kit.capture.example import common_rows
from ipu_kit.errors import ConfigError, DeviceError, ModelError, warn
from ipu_kit.graph.precision import LARGEST_HALF
from ipu_kit.host.launch import Launch
from ipu_kit.host.memory import naming_host_memory
from ipu_kit.optim.state import State, check_state
from ipu_kit.prepare.observe import named_tensors
from ipu_kit.prepare.prepared import Prepared
from ipu_kit.quant import quantization_report
from ipu_kit.session.batching import Batching
from ipu_kit.session.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from ipu_kit.session.frozen import FrozenWeights, weights_to_write
from ipu_kit.session.gradients import observed_gradients
from ipu_kit.session.guards import GuardCheck
from ipu_kit.session.loss_weights import LossWeights
from ipu_kit.session.optimizer_state import OptimizerState
from ipu_kit.session.predict import count_targets, count_terms, predict
from ipu_kit.session.signature import Signature
from ipu_kit.session.weights import ModelWatch, Weights

if TYPE_CHECKING:
    from onnx import ModelProto

_Method = TypeVar("_Method", bound="Callable[..., Any]")


def _locked(method: _Method) -> _Method:
    """Calls from several threads take turns: a step changes the weights, the counters and the seed together."""

    @functools.wraps(method)
    def call(self: Session, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock, naming_host_memory():
            return method(self, *args, **kwargs)

    return cast(_Method, call)


class Session:
    """Made by `IpuStrategy.build`. Use it in a `with` block, or call `close`, to give the IPUs back."""

    def __init__(
        self, prepared: Prepared, backend: Backend, module: torch.nn.Module | None, launch: Launch
    ) -> None:
        step = prepared.step
        self._lock = threading.RLock()
        self.device = backend.device
        self.micro_batch_size = step.micro_batch_size
        self.samples_per_step = step.rows  # the rows that one `run` takes in this process
        self.updates_per_run = step.batches_per_step if prepared.optimizer else 0
        self.input_names = [port.name for port in prepared.graph.inputs if not port.is_internal]
        self.output_names = [port.name for port in prepared.graph.outputs if not port.is_internal]
        self.buffer_names = [
            name
            for name, entry in prepared.graph.state.items()
            if entry.persistent and not entry.is_parameter
        ]
        self.quantization = quantization_report(prepared.graph)
        self.step = 0  # weight updates so far

        self._prepared, self._backend, self._module, self._launch = prepared, backend, module, launch
        self._closed, self._watch = False, ModelWatch(module if prepared.optimizer else None)
        if any(port.host_dtype == "float64" and not port.is_internal for port in prepared.graph.outputs):
            warn("An IPU has no float64, so the model is computed in float32 and its results are widened.")
        self._batching = Batching(prepared.graph, step, prepared.lowered)
        self.batch_axes = {
            o.port.name: o.batch_axis for o in self._batching.outputs if not o.port.is_internal
        }
        self._loss_weights = LossWeights(prepared, launch)
        self._weights = Weights(prepared.graph, backend)
        self._frozen = FrozenWeights(self._weights, launch)
        self._optimizer = prepared.optimizer and OptimizerState(
            prepared, prepared.optimizer, backend, self._weights
        )
        if self.device.kind != "offline":
            backend.attach()
        self.cache_status = backend.cache_status

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        mode = "closed" if self._closed else "training" if self._optimizer else "inference"
        return f"<ipu_kit.Session, {mode}, on {self.device}, {self.samples_per_step} rows per call>"

    @property
    def onnx_model(self) -> ModelProto:
        """The model that PopART was given."""
        return self._backend.onnx_model()

    @property
    def tensor_names(self) -> list[str]:
        """PopART's names for the tensors that `observe` takes after "tensor:"."""
        return list(named_tensors(self._prepared))

    @functools.cached_property
    def signature(self) -> Signature:
        """The types and shapes of the inputs and outputs."""
        return Signature(self._batching, is_stateful=self._weights.is_stateful)

    @property
    def loss_scaling(self) -> float | str:
        """The loss scale, or "auto". With `variable_loss_scaling` it can be set between runs."""
        return self._prepared.current_settings.loss_scaling

    @loss_scaling.setter
    @_locked
    def loss_scaling(self, scale: float) -> None:
        optimizer, graph = self._require_optimizer(), self._prepared.graph
        if not self._prepared.strategy.variable_loss_scaling:
            raise ConfigError(
                "The loss scale is compiled in. Build with variable_loss_scaling=True to change it."
            )
        largest = LARGEST_HALF if graph.types[graph.loss or ""].dtype == "float16" else 1e38
        if not isinstance(scale, (int, float)) or not 0 < scale <= largest:
            raise ConfigError(
                f"loss_scaling must be above 0 and at most {largest:g} for this loss, got {scale!r}."
            )
        optimizer.bound.loss_scale = float(scale)
        self._backend.update_optimizer()

    @_locked
    def run(self, /, *inputs: Any, **named_inputs: Any) -> dict[str, Any]:
        """One step over `samples_per_step` rows. The results are tensors if an input is, else arrays."""
        self._require_device()
        batching, optimizer = self._batching, self._optimizer
        arrays, as_tensors = batching.arrays(inputs, named_inputs)
        streams = batching.streams(arrays)
        if optimizer:
            optimizer.refresh()
            self._watch.warn_of_edits()
        streams.update(self._loss_weights.streams(streams))
        guards = GuardCheck(self._prepared, self._launch, arrays)
        results = guards.note(self._backend.run(streams))
        if optimizer:
            self.step += self.updates_per_run
            optimizer.bound.note_step(self.updates_per_run)
            self._weights.note_training(self.updates_per_run * batching.step.accumulation_factor)
        guards.enforce()
        outputs = batching.outputs_for(arrays)
        shaped = [results[output.port.tensor].reshape(output.shape) for output in outputs]
        named = batching.results(outputs, shaped, as_tensors)
        batching.write_back(named, inputs, named_inputs)
        if self._prepared.observed.anchors:
            gradients = observed_gradients(self._prepared, results, self._launch)
            named.update({name: torch.from_numpy(x) if as_tensors else x for name, x in gradients.items()})
        return named

    @_locked
    def predict(self, /, *inputs: Any, **named_inputs: Any) -> dict[str, Any]:
        """Infer on any number of rows. An output with no batch axis, such as the loss, is the mean over them."""
        self._require_device()
        if self._optimizer:
            raise ConfigError("`predict` would train this session. Build another without an optimizer.")
        batching = self._batching
        arrays, as_tensors = batching.arrays(inputs, named_inputs)
        if (
            self._weights.is_stateful
            and common_rows({name: a.shape for name, a in arrays.items()}) % self.samples_per_step
        ):
            raise ModelError(
                "This model writes to its buffers, which would take in `predict`'s padding. Give it a multiple of "
                f"{self.samples_per_step} rows."
            )
        outputs = batching.outputs_for(arrays)
        guards = GuardCheck(self._prepared, self._launch, arrays)
        with self._launch.equal_calls(self._backend.run) as run:  # Ranks may have unequal numbers of rows.
            joined = predict(batching, lambda streams: guards.note(run(streams)), arrays, outputs)
        guards.enforce()
        named = batching.results(outputs, joined, as_tensors)
        batching.write_back(named, inputs, named_inputs)
        return named

    def count_terms(self, /, *inputs: Any, **named_inputs: Any) -> dict[str, float]:
        """How many rows or labels each of `predict`'s means is over. Weigh by it to join several calls."""
        arrays, _ = self._batching.arrays(inputs, named_inputs)
        return count_terms(self._batching, arrays)

    def count_targets(self, /, *inputs: Any, **named_inputs: Any) -> dict[str, list[float]]:
        """For each output that adds up means over targets, such as two cross-entropies, each mean's count."""
        arrays, _ = self._batching.arrays(inputs, named_inputs)
        return count_targets(self._batching, arrays)

    @_locked
    def state_dict(self) -> dict[str, torch.Tensor]:
        """Copies of the weights and buffers, whole, under the model's own names and in its dtypes."""
        self._require_device()
        return self._weights.state_dict()

    @_locked
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all weights and buffers. The optimizer's state stays as it is."""
        self._require_device()
        self._weights.load(self._weights.checked(state))
        self._watch.accept()

    @_locked
    def reset_state(self) -> None:
        """The buffers that forward writes go back to their values at the build. The parameters stay."""
        self._require_device()
        self._weights.reset_state()

    @_locked
    def optimizer_state_dict(
        self, format: str = "torch", *, names: Mapping[str, str] | None = None, transpose: Sequence[str] = ()
    ) -> dict[str, Any]:
        """The optimizer's state as "torch", "popart", "poptorch" or "paddle" has it.

        `names` maps our parameter names to theirs, and `transpose` lists the weights they store as [in, out].
        """
        optimizer = self._require_optimizer()
        return optimizer.exported(format, optimizer.read(), names=names, transpose=transpose)

    @_locked
    def load_optimizer_state_dict(
        self,
        state: Mapping[str, Any],
        format: str = "torch",
        *,
        names: Mapping[str, str] | None = None,
        transpose: Sequence[str] = (),
    ) -> None:
        """The inverse of `optimizer_state_dict`. Load the weights first: Combined SGD's state depends on them."""
        optimizer = self._require_optimizer()
        imported = optimizer.imported(format, state, names=names, transpose=transpose)
        parts = optimizer.parts_of(imported)
        if format in ("torch", "poptorch"):
            optimizer.bound.restore(state)
        optimizer.write_parts(imported, parts)

    @_locked
    def device_state_dict(self) -> dict[str, Any]:
        """What an exact resume needs beside the weights and the optimizer, as JSON: the seed and the loss scale."""
        self._require_device()
        return self._backend.hidden_state()

    @_locked
    def load_device_state_dict(self, state: Mapping[str, Any]) -> None:
        self._require_device()
        self._backend.set_hidden_state(state)

    @_locked
    def sync(self, *, weights_only: bool = False) -> None:
        """Copy the weights into the torch model and the state into the optimizer, which can then go on alone."""
        self._require_device()
        if self._module is None:
            raise ConfigError(
                "`sync` needs a torch model to write to. Use `state_dict` or `save` for this one."
            )
        self._watch.warn_of_edits(by_value=True)
        self._weights.copy_into(self._module)
        self._watch.accept()
        if self._optimizer and not weights_only:
            self._optimizer.bound.write_state(self._optimizer.read())

    @_locked
    def save(
        self,
        directory: str | os.PathLike[str],
        *,
        extra: Mapping[str, Any] | None = None,
        frozen_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        """Write a checkpoint, with `extra` as JSON in it. Every process calls this, and rank 0 writes.

        With `frozen_dir`, the parameters that are not trained are stored there once, for all checkpoints to share.
        """
        self._require_device()
        frozen = self._frozen.store(frozen_dir) if frozen_dir is not None and self._optimizer else None
        # On every rank, since reading the device is a collective.
        checkpoint = self._checkpoint(extra or {}, self._frozen.names if frozen else set())
        checkpoint.frozen = frozen
        self._launch.on_first_rank(lambda: write_checkpoint(directory, checkpoint))

    @_locked
    def load(self, directory: str | os.PathLike[str], *, weights_only: bool = False) -> dict[str, Any]:
        """Continue from a checkpoint, and return its `extra`. An inference session takes only the weights.

        With `weights_only`, the optimizer, the step count and the seed stay as they are.
        """
        self._require_device()
        checkpoint = read_checkpoint(directory, mapped=True)
        weights = self._weights.checked(checkpoint.weights)
        if self._optimizer and not weights_only:
            self._resume_training(self._optimizer, checkpoint.optimizer_state, checkpoint.meta)
        self._weights.load(weights)
        self._watch.accept()
        if not weights_only:
            self.step = checkpoint.meta.get("step", 0)
        return checkpoint.meta.get("extra", {})

    @_locked
    def detach(self) -> None:
        """Give the IPUs up for a while. Nothing is lost, and the next `run` takes them back."""
        if not self._closed:
            self._backend.detach()

    @_locked
    def attach(self) -> None:
        self._require_device()
        self._backend.attach()

    @_locked
    def close(self) -> None:
        """Give the IPUs up for good. What was not synced or saved is gone."""
        self._closed = True
        self._backend.close()

    def _checkpoint(self, extra: Mapping[str, Any], left_out: set[str]) -> Checkpoint:
        meta = {
            "ipu_kit": ipu_kit.__version__,
            "device": self.device.kind,
            "step": self.step,
            "extra": dict(extra),
        }
        weights, parts = weights_to_write(self._weights, self._launch, lambda name: name not in left_out)
        if not self._optimizer:
            return Checkpoint(weights, None, meta, parts)
        self._optimizer.refresh()
        meta["optimizer"] = self._optimizer.bound.spec.to_dict()
        meta["loss_scaling"] = self.loss_scaling
        meta["device_state"] = self._backend.hidden_state()
        return Checkpoint(weights, self._optimizer.read(), meta, parts)

    def _resume_training(
        self, optimizer: OptimizerState, state: State | None, meta: Mapping[str, Any]
    ) -> None:
        if state is None:
            warn("The checkpoint holds no optimizer state, so only its weights are loaded.")
            return
        saved = meta.get("optimizer", {})
        if saved.get("algorithm", optimizer.bound.spec.algorithm) == optimizer.bound.spec.algorithm:
            check_state(state, optimizer.bound.spec, optimizer.shapes)
        optimizer.bound.restore(saved)
        optimizer.write(state)
        if self._prepared.strategy.variable_loss_scaling and meta.get("loss_scaling", "auto") != "auto":
            self.loss_scaling = meta["loss_scaling"]
        self._backend.set_hidden_state(meta.get("device_state", {}))

    def _require_device(self) -> None:
        if self._closed:
            raise DeviceError("The session is closed. Call `sync` or `save` inside its `with` block.")
        if self.device.kind == "offline":
            raise DeviceError(
                "The session was only compiled, for device='offline'. Build it on a device to use it."
            )

    def _require_optimizer(self) -> OptimizerState:
        self._require_device()
        if not self._optimizer:
            raise ConfigError("An inference session has no optimizer state. Pass `optimizer` to `build`.")
        self._optimizer.refresh()
        return self._optimizer
