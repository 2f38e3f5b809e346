"""Drives one PopART session: its steps, its variables, and its hold on the device."""

from __future__ import annotations

import re
import shutil
import tempfile
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ipu_kit.backends.base import first_seed, is_random
from ipu_kit.backends.executable import export_model
from ipu_kit.backends.popart.compiler import Compiler
from ipu_kit.backends.popart.variables import read_variables
from ipu_kit.errors import ConfigError, DeviceError, warn
from ipu_kit.graph.ir import TensorType
from ipu_kit.graph.streams import without_empty_outputs
from ipu_kit.graph.updates import updates
from ipu_kit.host import hardware
from ipu_kit.host.devices import Device
from ipu_kit.host.faults import translate, translated_errors
from ipu_kit.host.launch import Launch
from ipu_kit.optim.popart_optimizer import make_popart_optimizer
from ipu_kit.prepare.prepared import Prepared, state_variables
from ipu_kit.strategy.session_options import requested_values

_LOSS_SCALE_FACTOR = "lossScaleUpdateFactor"
_SYNTHETIC = "With synthetic data nothing comes back from the device"
# With an updatePeriod, these variables hold the place in it: the last micro-batch, and the last update.
_PERIOD_COUNTER = re.compile(r"\d+ \(ai\.graphcore\.(Histogram|LossScaleUpdate):1\)_counter")


def _expected_variables(prepared: Prepared) -> dict[str, TensorType]:
    graph = prepared.graph
    variables = {**{name: graph.types[name] for name in graph.weights}, **state_variables(prepared)}
    if graph.training and prepared.strategy.loss_scaling == "auto":
        variables[_LOSS_SCALE_FACTOR] = TensorType(np.dtype("float32"), ())
    return variables


class PopartBackend:
    def __init__(self, prepared: Prepared, device: Device, launch: Launch) -> None:
        graph = prepared.graph
        self.device = device
        self._prepared, self._popart = prepared, device.popart()
        self._model_file = self._write_model()
        self._variables, self._launch = _expected_variables(prepared), launch
        self._compiler = compiler = Compiler(prepared, device, launch, self._model_file, self._variables)
        compiler.compile()
        self.cache_status = compiler.cache_status
        mode = requested_values(prepared.strategy).get("syntheticDataMode", "SyntheticDataMode.Off")
        self._is_synthetic = mode != "SyntheticDataMode.Off"
        if self._is_synthetic:
            warn(f"{_SYNTHETIC}: float outputs are NaN, others are 0, and no weight can be read.")

        step, observed = prepared.step, prepared.observed
        sides = (graph, without_empty_outputs(graph))
        anchored = {port.tensor: side.types[port.tensor] for side in sides for port in side.outputs}
        anchored.update(observed.anchors)
        self._anchors = {
            name: TensorType(
                type_.dtype, (step.replicas if name in observed.final else step.micro_batches, *type_.shape)
            )
            for name, type_ in anchored.items()
        }
        consumers = graph.consumers()
        # PopART drops an input that nothing reads, and warns if it is fed all the same.
        self._unread = [
            port.tensor
            for port in graph.inputs
            if not consumers[port.tensor] and port.tensor not in self._anchors
        ]
        self._scales_itself = _LOSS_SCALE_FACTOR in self._variables
        names = self._session.getTensorIds() if self._scales_itself and self._session is not None else ()
        self._period_counters = {  # each with its counts in one update
            counter[0]: step.accumulation_factor if counter[1] == "Histogram" else 1
            for counter in filter(None, map(_PERIOD_COUNTER.fullmatch, sorted(names)))
        }
        counter_type = TensorType(np.dtype("int32"), ())
        self._variables = {**self._variables, **dict.fromkeys(self._period_counters, counter_type)}

        self._is_random = is_random(prepared)
        self._first_replica = prepared.step.replicas * launch.rank
        self._attached = False
        self._changes_variables = graph.training or bool(updates(graph))
        self._stale = False  # whether a step has put PopART's host copies out of date
        self._downloaded = False  # since the last step or upload, so that reading in parts costs one download
        self._parked: dict[str, np.ndarray] = {}  # while detached: variables to upload on attaching
        self._random_state: dict[str, Any] = {"seed": first_seed(prepared, launch)}
        self._needs_broadcast = graph.training and launch.world_size > 1

    @property
    def _session(self) -> Any:
        return self._compiler.session

    def _write_model(self) -> Path:
        """A file, which the compiling child reads too, spares holding the weights in memory twice more."""
        try:
            folder = Path(tempfile.mkdtemp(prefix="ipu_kit-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            model = export_model(self._prepared, external_data_dir=folder)
            (folder / "model.onnx").write_bytes(model.SerializeToString())
        except OSError as error:
            raise DeviceError(
                f"The model cannot be written for PopART: {error}. Point TMPDIR at free space."
            ) from error
        return folder / "model.onnx"

    def onnx_model(self) -> onnx.ModelProto:
        return onnx.load(str(self._model_file), load_external_data=False)

    def run(self, streams: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if not self._attached:
            self.attach()
        if self._unread:
            streams = {name: array for name, array in streams.items() if name not in self._unread}
        anchors = {name: np.empty(type_.shape, type_.dtype) for name, type_ in self._anchors.items()}
        if self._is_synthetic:
            for array in anchors.values():
                array.fill(np.nan if array.dtype.kind == "f" else 0)
        self._downloaded = False
        self._stale = self._changes_variables and not self._is_synthetic
        try:
            self._session.run(self._popart.PyStepIO(streams, {n: x for n, x in anchors.items() if x.size}))
        except Exception as error:
            raise translate(self._popart, error, "The run") from error
        return anchors

    def read(self, names: Collection[str]) -> dict[str, np.ndarray]:
        if not names:
            return {}
        if self._is_synthetic:
            raise ConfigError(f"{_SYNTHETIC}, so no weight can be read. Leave synthetic_data_mode out.")
        if not self._attached:
            return {name: self._parked[name].copy() for name in names}
        with translated_errors(self._popart, "Reading the weights"):
            if not self._downloaded:
                self._session.weightsToHost()
                self._downloaded = True
            return read_variables(
                self._popart, self._session, {name: self._variables[name] for name in names}
            )

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        arrays = {
            name: np.asarray(array, self._variables[name].dtype, order="C") for name, array in arrays.items()
        }
        if not self._attached:
            self._parked.update({name: array.copy() for name, array in arrays.items()})
            return
        # PopART uploads every variable from its host copies, which would roll the others back.
        others = self.read([name for name in self._variables if name not in arrays]) if self._stale else {}
        with translated_errors(self._popart, "Writing the weights"):
            self._upload({**others, **arrays})

    def _upload(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._downloaded = False
        if arrays:
            self._session.writeWeights(self._popart.PyWeightsIO(dict(arrays)))
        if self._needs_broadcast:
            self._session.broadcastWeights(0)
        self._session.weightsFromHost()
        self._stale = self._needs_broadcast = False

    def update_optimizer(self) -> None:
        description = self._prepared.describe_optimizer()
        if description is not None and self._attached:
            with translated_errors(self._popart, "Updating the optimizer"):
                self._session.updateOptimizerFromHost(make_popart_optimizer(self._popart, description))

    def hidden_state(self) -> dict[str, Any]:
        state = self._read_random_state()
        if self._scales_itself:
            state["loss_scale_factor"] = float(self.read([_LOSS_SCALE_FACTOR])[_LOSS_SCALE_FACTOR])
        for name, per_update in list(self._period_counters.items())[:1]:
            state["loss_scale_updates"] = (int(self.read([name])[name]) + 1) // per_update
        return state

    def set_hidden_state(self, state: Mapping[str, Any]) -> None:
        if self._period_counters:
            done = state.get("loss_scale_updates", 0)
            self.write({name: np.array(done * count - 1) for name, count in self._period_counters.items()})
        if self._scales_itself and "loss_scale_factor" in state:
            self.write({_LOSS_SCALE_FACTOR: np.array(state["loss_scale_factor"])})
        if "seed" in state:
            own = self._read_random_state()
            # The generator's state has one entry for each tile, so it fits only a device of the same size.
            fits = len(state.get("generator", ())) == len(own.get("generator", ()))
            self._random_state = {key: state[key] for key in own if key == "seed" or fits}
            if self._attached:
                self._write_random_state()

    def _read_random_state(self) -> dict[str, Any]:
        if not self._attached or not self._is_random:
            return dict(self._random_state)
        with translated_errors(self._popart, "Reading the random state"):
            # Each replica adds its index to the seed that is set, and the first one's is read back.
            state = {"seed": (self._session.getRandomSeed() - self._first_replica) % 2**64}
            if self._prepared.graph.training and self._prepared.strategy.enable_stochastic_rounding:
                state["generator"] = list(self._session.getRNGState())
        return state

    def _write_random_state(self) -> None:
        if not self._is_random:  # PopART has no seed then, and prints a warning if given one.
            return
        with translated_errors(self._popart, "Setting the random state"):
            self._session.setRandomSeed(self._random_state["seed"])
            if "generator" in self._random_state:
                self._session.setRNGState(self._random_state["generator"])

    def attach(self) -> None:
        if self._attached:
            return
        with translated_errors(self._popart, "Attaching"):
            own = self._compiler.device_info
            if not own.isAttached:
                found = hardware.reattach(
                    own, self.device, self._launch, self._prepared.strategy.attach_timeout
                )
                if found is not own:
                    self._compiler.move_to(found)
            self._session.loadEngineAndConnectStreams()
            self._upload(self._parked)
        self._attached, self._parked = True, {}
        if hardware.is_hardware_like(self.device):
            hardware.holders.add(self)
        # A cached executable brings the seed and the learning rate of the session that compiled it.
        self._write_random_state()
        self.update_optimizer()

    def detach(self) -> None:
        if self._attached:
            self._parked = {} if self._is_synthetic else self.read(self._variables)
            self._random_state = self._read_random_state()
            self._release()

    def close(self) -> None:
        if self._compiler.device_info is not None:
            self._release()
        self._compiler.session = self._compiler.device_info = None
        self._parked = {}

    def _release(self) -> None:
        self._attached = False
        hardware.holders.discard(self)
        with translated_errors(self._popart, "Detaching"):
            self._compiler.device_info.detach()
