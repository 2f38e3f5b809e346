"""`PoplarExecutor`, with the weights and the optimizer state kept apart on the host and on the device."""

import itertools
import time
from pathlib import Path

import torch
from poptorch import _machine
from poptorch._native import ENUMS, Error, parse_options
from poptorch._ops import Trace
from poptorch._updates import Updater
from torch.func import functional_call

_CONNECTIONS = ENUMS["ConnectionType"]
_NARROWER = {torch.int64: torch.int32, torch.float64: torch.float32}


class PoplarExecutor:
    def __init__(self, model, options, training, poptorch_version, optimizer=None, user_model=None):
        options._freeze()
        self.options = options.clone()
        self.options._freeze()
        self._values = values = self.options.toDict()
        if not training and values["gradient_accumulation"] != 1:
            raise Error("Inference cannot accumulate gradients.", "poptorch_py_error")
        if values["output_mode"] != ENUMS["OutputMode"].All:
            raise NotImplementedError("The stand-in returns all outputs.")
        self._model, self._optimizer, self._updater = model, optimizer, None
        self._per_update = values["gradient_accumulation"] * values["replication_factor"]
        self._count = values["device_iterations"] * self._per_update
        self._signature = self._weights = None
        self._attached = self._dirty_host_weights = self._host_rng_state_is_dirty = False
        self._lost_its_device = False
        self._cached_rng_state = [values.get("random_seed", 0)]
        self._seed, self._generator, self._compiles = 0, [], 0
        if training:
            model.__class__ = type(f"Poptorch{type(model).__name__}", (type(model),), {})
            optimizer.state_dict = self._optimizer_state
        _machine.executors.append(self)

    def _host(self):
        return {**dict(self._model.named_parameters()), **dict(self._model.named_buffers())}

    def compile(self, *args, **kwargs):
        parse_options(self._values)
        assert all(len(tensor) % self._count == 0 for tensor in args if tensor.dim()), "The batch is uneven."
        self._weights = {name: _copy(tensor) for name, tensor in self._host().items()}
        with torch.random.fork_rng(devices=[]):
            _, trace, gradients = self._forward(self._weights, args, 0)
        self._notes = trace.notes
        self._check_placement()
        self._run_compiler()
        if self._optimizer:
            names = {id(tensor): name for name, tensor in self._host().items()}
            self._updater = Updater(self._optimizer, names, {name: self._weights[name] for name in gradients})
        self._signature = _signature(args)
        if self._values["connection_type"] != _CONNECTIONS.Never:
            self.attachToDevice()

    def _check_placement(self):
        values, ipus = self._values, [ipu for ipu, _ in itertools.groupby(note.ipu for note in self._notes)]
        needed = (max(ipus) + 1) * values["replication_factor"]
        self._ipus = 0 if values.get("use_model") else 1 << (needed - 1).bit_length()
        if self._ipus > needed and not values["auto_round_num_ipus"]:
            raise Error(f"{needed} IPUs is no power of two.")
        depth, have = (
            (2 * len(ipus) - 1, values["gradient_accumulation"])
            if self._optimizer
            else (len(ipus), self._count)
        )
        if values["execution_mode"] == 0 and have < depth:
            raise Error(f"A pipeline of {depth} stages is not filled.")
        updates_buffers = self._optimizer and any(note.what == "native_batch_norm" for note in self._notes)
        if updates_buffers and values["broadcast_buffers"] and values["replication_factor"] > 1:
            raise Error("Buffers cannot be broadcast.")

    def _run_compiler(self):
        values = self._values
        if values["connection_type"] == _CONNECTIONS.Always:
            self._require_free_ipus()
        cached = Path(values["cachePath"], "1.popef") if values.get("enableEngineCaching") else None
        is_hit = cached is not None and cached.exists()
        for progress in (0, 100) if is_hit else (0, 3, 3, 40, 41, 100):
            values.get("compilation_progress_bar_fn", min)(progress, 100)
            time.sleep(_machine.compile_seconds * (progress == 40))
        if _machine.compile_error:
            raise _machine.compile_error
        self._compiles += not is_hit
        if cached is not None:
            cached.parent.mkdir(parents=True, exist_ok=True)
            cached.write_bytes(b"executable")

    def _require_free_ipus(self):
        if self._ipus > _machine.ipus - _machine.taken:
            raise Error(f"Failed to acquire {self._ipus} IPU(s)")

    def _forward(self, weights, inputs, index):
        rows = [tensor.chunk(self._count)[index] if tensor.dim() else tensor for tensor in inputs]
        trained = {name: tensor for name, tensor in weights.items() if tensor.requires_grad}
        strategy = self.options._execution_strategy
        with Trace(strategy) as trace:
            outputs = functional_call(self._model, weights, tuple(rows))
        if not self._optimizer:
            return outputs, trace, {}
        if trace.loss is None:
            raise Error("No tensor is marked as the loss.")
        scale = self._optimizer.loss_scaling
        with Trace(strategy):
            found = torch.autograd.grad(trace.loss * scale, list(trained.values()), allow_unused=True)
        return outputs, trace, {name: g.float() / scale for name, g in zip(trained, found) if g is not None}

    def __call__(self, *args, **kwargs):
        assert self._values["connection_type"] != _CONNECTIONS.Never, "An offline target cannot run."
        if not self.isCompiled():
            self.compile(*args)
        if not self._attached:
            self.attachToDevice()
        if _signature(args) != self._signature:
            raise Error("The inputs differ from those that were compiled for.", "poptorch_py_error")
        if _machine.step_error:
            raise _machine.step_error
        self._upload_optimizer_state()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._seed)
            updates = range(0, self._count, self._per_update)
            results = [outputs for first in updates for outputs in self._iterate(args, first)]
        self._seed += 1
        self._host_rng_state_is_dirty = True
        if self._optimizer:
            self._dirty_host_weights = self._optimizer.host_state_is_dirty = True
        return tuple(_joined(parts) for parts in zip(*results))

    def _iterate(self, inputs, first):
        results, total = [], {}
        for index in range(first, first + self._per_update):
            weights = self._weights
            if index % self._values["replication_factor"]:  # Only the first replica's buffers are read back.
                weights = {name: t if t.requires_grad else t.clone() for name, t in weights.items()}
            outputs, _, gradients = self._forward(weights, inputs, index)
            results.append([tensor.detach().clone() for tensor in outputs])
            total = {name: total.get(name, 0) + g / self._per_update for name, g in gradients.items()}
        if self._optimizer:
            is_running = self._optimizer.accum_type == torch.float16
            self._updater.update(total, 1 if is_running else self._per_update)
        return results

    def copyWeightsToHostIfNeeded(self):
        if self._dirty_host_weights:
            self.copyWeightsToHost()

    def copyWeightsToHost(self):
        self._require_attached()
        self._dirty_host_weights = False
        for name, tensor in self._host().items():
            tensor.detach().copy_(self._weights[name].detach())

    def copyWeightsToDevice(self):
        self._require_attached()
        self._dirty_host_weights = False
        for name, tensor in self._host().items():
            assert tensor.is_contiguous(), f"{name} is read from its address."
            self._weights[name].detach().copy_(tensor.detach())

    def setOptimizer(self, optimizer):
        assert optimizer is self._optimizer
        if self._attached:
            self._updater.take_values(optimizer)
            self._upload_optimizer_state()

    def _optimizer_state(self):
        optimizer = self._optimizer
        if optimizer.host_state_is_dirty:
            self._require_attached()
            optimizer.set_state_dict(self._updater.read())
            optimizer.ipu_state_is_dirty = False
        return optimizer.get_state_dict()

    def _upload_optimizer_state(self):
        optimizer = self._optimizer
        if optimizer and optimizer.ipu_state_is_dirty:
            assert not optimizer.host_state_is_dirty
            self._updater.write(optimizer.state_dict())
            optimizer.ipu_state_is_dirty = False

    @property
    def rng_state(self):
        if self._host_rng_state_is_dirty:
            self._require_attached()
            self._host_rng_state_is_dirty = False
            self._cached_rng_state = [self._seed, *(self._generator or [0] * 4 * max(self._ipus, 1))]
        return self._cached_rng_state

    @rng_state.setter
    def rng_state(self, state):
        self._host_rng_state_is_dirty, self._cached_rng_state = False, list(state)
        if self._attached:
            self._seed, *self._generator = state

    def isCompiled(self):
        return self._signature is not None

    def isAttachedToDevice(self):
        if self._lost_its_device:
            raise Error("An attempt to attach has failed, and left no device.")
        return self._attached

    def _require_attached(self):
        if not self._attached:
            raise Error("No device is attached.", "poptorch_py_error")

    def attachToDevice(self):
        assert not self._attached and self.isCompiled()
        assert not self._lost_its_device, "PopTorch would follow a null pointer."
        self._lost_its_device = True
        self._require_free_ipus()
        self._lost_its_device = False
        _machine.taken += self._ipus
        self._attached = True
        self.copyWeightsToDevice()
        self._seed, *self._generator = self._cached_rng_state
        if self._optimizer:
            has_state = self._optimizer.has_state()
            self._optimizer.ipu_state_is_dirty, self._optimizer.host_state_is_dirty = has_state, not has_state
            self._upload_optimizer_state()

    def detachFromDevice(self):
        self._require_attached()
        self._cached_rng_state = self.rng_state
        self.copyWeightsToHostIfNeeded()
        if self._optimizer:
            self._optimizer_state()
        self._release()

    def _release(self):
        _machine.taken -= self._ipus
        self._attached = False
        for tensor in [*self._weights.values(), *(self._updater.state.values() if self._updater else ())]:
            tensor.detach().fill_(99)  # The next job's data

    def destroy(self):
        if self._attached:
            self._release()
        self._signature = None


def _copy(tensor):
    copy = tensor.detach().clone()
    return torch.nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copy


def _signature(inputs):
    return [(tensor.dtype, tensor.shape) for tensor in inputs]


def _joined(parts):
    """Along axis 0, which a scalar gains only if there are several."""
    tensor = parts[0] if len(parts) == 1 else torch.cat([torch.atleast_1d(part) for part in parts])
    return tensor.to(_NARROWER.get(tensor.dtype, tensor.dtype))
