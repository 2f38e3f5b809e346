"""Which variables a session has, and how each is laid out over the replicas."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper

from ipu_kit.emulator import model_files
from ipu_kit.emulator.engine import Graph, TensorType
from ipu_kit.emulator.enums import CommGroupType, VariableRetrievalMode
from ipu_kit.emulator.exceptions import NotEmulatedError
from ipu_kit.emulator.model_files import value_of
from ipu_kit.emulator.replica_groups import VariableSettings
from ipu_kit.emulator.session import loss_scaling
from ipu_kit.emulator.session.option_rules import local_replicas
from ipu_kit.emulator.session.serialization import Slices, parts_of
from ipu_kit.emulator.session.variables import Variable
from ipu_kit.emulator.settings import CommGroup, SessionOptions
from ipu_kit.emulator.updates import StateTensor, Updater


class Layout:
    def __init__(self, model: onnx.ModelProto, options: SessionOptions) -> None:
        self._model, self._options, self._replicas = model, options, local_replicas(options)
        keys = ("__comm_group_type", "__comm_group_size", "__variable_settings")
        kinds, sizes, modes = (model_files.tensor_settings(model, key) for key in keys)
        self._shared = VariableSettings()
        self._settings = {}
        for name in {*kinds, *modes}:
            domain = CommGroup(CommGroupType(kinds.get(name, 0)), sizes.get(name, 0))
            self._settings[name] = VariableSettings(domain, VariableRetrievalMode(modes.get(name, 0)))

    def differs_between_replicas(self) -> bool:
        return any(each.numReplicasReturningVariable(self._replicas) > 1 for each in self._settings.values())

    def grouped_types(self) -> dict[str, TensorType]:
        """The types, on one replica, of the initializers that hold a value for each replica group."""
        types, everyone = {}, self._options.getGlobalReplicationFactor()
        for tensor in self._model.graph.initializer:
            settings = self._settings.get(tensor.name, self._shared)
            if settings.getGroupCount(everyone) > 1:
                if everyone > self._replicas:
                    raise NotEmulatedError("A replica group that spans processes")
                shape = tuple(settings.shapeOnReplica(list(tensor.dims), everyone, tensor.name))
                types[tensor.name] = TensorType(helper.tensor_dtype_to_np_dtype(tensor.data_type), shape)
        return types

    def weights(self, graph: Graph) -> dict[str, Variable]:
        weights = {
            name: self._variable(graph.types[name], value, name) for name, value in graph.variables.items()
        }
        for name in graph.statistics:
            weights[name].drifts = True
        if not graph.training:
            for name in weights.keys() - {*graph.updated, *graph.statistics, *graph.anchors}:
                weights[name].read_only = len(weights[name].returning_replicas) == 1
        return weights

    def optimizer_variables(self, updater: Updater, sliced: dict[str, Slices]) -> dict[str, Variable]:
        """The variables that training adds. Those that the model holds start from its values."""
        shared = list(updater.shared_state)
        if self._options.automaticLossScalingSettings.enabled:
            shared.append(StateTensor(loss_scaling.FACTOR, np.ones((), np.float32)))
            if self._options.automaticLossScalingSettings.updatePeriod > 1:
                counters = loss_scaling.HISTOGRAM_COUNTER, loss_scaling.UPDATE_COUNTER
                shared += [StateTensor(name, np.array(-1, np.int32)) for name in counters]
        variables = {each.name: self._state(each, "state", "") for each in shared}
        for name, state in updater.state.items():
            variables.update(
                {each.name: self._state_of_weight(each, name, updater) for each in state.values()}
            )
        for name, each in updater.accumulators.items():
            variables[each.name] = self._state(each, "accumulator", name)
        if self._options.automaticLossScalingSettings.enabled and updater.reduction.micro_batches > 1:
            counts = StateTensor(loss_scaling.COUNTS, np.zeros(2, np.float32))
            variables[counts.name] = self._state(counts, "accumulator", "")
        for name in [name for name, variable in variables.items() if variable.owner in sliced]:
            whole = variables.pop(name)
            variables.update(parts_of(name, whole, sliced[whole.owner]))
        for tensor in self._model.graph.initializer:
            if tensor.name in variables:
                variable, value = variables[tensor.name], value_of(tensor)
                if (value.dtype, value.shape) != (variable.type.dtype, variable.host_shape):
                    raise NotEmulatedError(f"Optimizer state of an unexpected type, as '{tensor.name}' is,")
                variable.value = value
        return variables

    def _state_of_weight(self, tensor: StateTensor, weight: str, updater: Updater) -> Variable:
        grouped = self._settings.get(weight, self._shared).getGroupCount(self._replicas) > 1
        if not (grouped and updater.reduces_over_all_replicas(weight)):
            return self._state(tensor, "state", weight)
        # It has no groups on the host, yet follows each group's weight on the device.
        variable = self._state(tensor, "state", "")
        variable.drifts = True
        return variable

    def _state(self, tensor: StateTensor, role: str, owner: str) -> Variable:
        variable = self._variable(TensorType.of(tensor.initial), tensor.initial, owner)
        variable.value = np.broadcast_to(tensor.initial, variable.host_shape)
        variable.role, variable.owner = role, owner
        variable.streamed = not self._options.disableOptimizerStateTensorStreams
        return variable

    def _variable(self, tensor: TensorType, value: np.ndarray, laid_out_as: str) -> Variable:
        settings = self._settings.get(laid_out_as, self._shared)
        everyone = settings.getRetrievalMode() is VariableRetrievalMode.AllReplicas
        return Variable(tensor, value, settings.groups(self._replicas), every_replica_returns=everyone)
