"""Everything that a session's constructor works out, and refuses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ipu_kit.emulator import log, model_files
from ipu_kit.emulator.data_flow import DataFlow
from ipu_kit.emulator.devices import DeviceInfo, is_ipu_target
from ipu_kit.emulator.engine import GraphOptions, TensorType, load_graph
from ipu_kit.emulator.enums import (
    AccumulateOuterFragmentSchedule,
    AnchorReturnTypeId,
    CommGroupType,
    MeanReductionStrategy,
    ReductionType,
    ReplicatedStreamMode,
    VariableRetrievalMode,
)
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception
from ipu_kit.emulator.optimizers import Optimizer
from ipu_kit.emulator.patterns import Patterns, disabled_patterns
from ipu_kit.emulator.replica_groups import VariableSettings
from ipu_kit.emulator.session import loss_scaling, option_rules, pipelining, placement
from ipu_kit.emulator.session.probes import INTERNAL_PREFIXES, Probe, find_probes
from ipu_kit.emulator.session.variables import Variable, Variables
from ipu_kit.emulator.settings import CommGroup, SessionOptions
from ipu_kit.emulator.tensor_info import InputShapeInfo
from ipu_kit.emulator.updates import Reduction, StateTensor, Updater

_FLOAT_SCALAR = TensorType(np.dtype("float32"), ())


class Blueprint:
    def __init__(
        self,
        source: str | bytes,
        data_flow: DataFlow,
        device: DeviceInfo,
        shapes: InputShapeInfo,
        patterns: Patterns,
        options: SessionOptions,
        loss: str | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        self.data_flow, self.device, self.options = data_flow, device, options
        model = model_files.parse_model(source)
        self.raw_initializers = {each.name for each in model.graph.initializer if each.HasField("raw_data")}
        model_files.unpack_halves(model)
        if optimizer is None and not data_flow.nAnchors():
            raise popart_exception("An InferenceSession needs at least one anchor.")
        option_rules.check_at_construction(options, device, training=optimizer is not None)
        self.replicas = option_rules.local_replicas(options)
        self.ipus = device.numIpus // self.replicas
        self.external = model_files.inline_external_data(model)
        self._settings = _variable_settings(model)
        modes = model_files.tensor_settings(model, "__replicated_stream_mode")
        self.broadcast = {name for name, mode in modes.items() if mode == int(ReplicatedStreamMode.Broadcast)}
        self.model_inputs = {value.name for value in model.graph.input}
        self.graph = load_graph(
            model,
            [name for name in data_flow.anchors() if not name.startswith(INTERNAL_PREFIXES)],
            loss=loss,
            input_types={
                **{name: info._type for name, info in shapes._infos.items()},
                **self._grouped(model),
            },
            options=self._graph_options(patterns),
        )
        self._place()
        scaling = options.automaticLossScalingSettings.enabled
        self.tracked = loss_scaling.tracked_tensors(self.graph, options, optimizer) if scaling else []
        weights = {name: self._weight(name, value) for name, value in self.graph.variables.items()}
        self.updater = None if optimizer is None else self._make_updater(optimizer, weights)
        self.variables = Variables(
            {**weights, **self._state(model, weights)}, self.replicas, options.enableVariablesCaching
        )
        self.types = {
            **self.graph.types,
            **{name: each.type for name, each in self.variables.by_name.items()},
        }
        self.probes = self._anchored_probes()
        self.types.update({name: probe.type for name, probe in self.probes.items()})
        self.initializers = {tensor.name for tensor in model.graph.initializer}
        self.skeleton = self._without_variables(model)

    @property
    def needs_seed(self) -> bool:
        return self.graph.random or self.options.enableStochasticRounding

    def check_at_compilation(self) -> None:
        option_rules.check_at_compilation(self.options, self.device)
        placement.check_ipus_exist(self.placement, self.ipus)
        periodic = any(
            self.data_flow.art(name).id() is AnchorReturnTypeId.EveryN for name in self.data_flow.anchors()
        )
        if periodic and self.options.enablePipelining:
            raise popart_exception("A pipeline cannot have an EveryN anchor.")

    def _graph_options(self, patterns: Patterns) -> GraphOptions:
        options, hardware = self.options, is_ipu_target(self.device)
        for name in ("enableStochasticRounding", "enableFloatingPointChecks"):
            if getattr(options, name) and not hardware:
                log.write("devicex", "WARN", f"{name} has no effect on a device that is not an IPU.")
        return GraphOptions(
            constant_weights=options.constantWeights,
            strict_op_versions=options.strictOpVersions,
            narrow_constants=options.enableSupportedDataTypeCasting,
            stochastic_rounding=options.enableStochasticRounding and hardware,
            floating_point_checks=options.enableFloatingPointChecks and hardware,
            strided_group_norm=options.groupNormStridedChannelGrouping,
            disabled_patterns=disabled_patterns(patterns),
        )

    def _grouped(self, model: onnx.ModelProto) -> dict[str, TensorType]:
        """The types, on one replica, of the initializers that hold a value for each replica group."""
        types = {}
        for tensor in model.graph.initializer:
            settings = self._settings.get(tensor.name)
            if settings and settings.getGroupCount(self.options.getGlobalReplicationFactor()) > 1:
                if self.options.getGlobalReplicationFactor() > self.replicas:
                    raise NotEmulatedError("A replica group that spans processes")
                shape = settings.shapeOnReplica(list(tensor.dims), self.replicas, tensor.name)
                types[tensor.name] = TensorType(
                    helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(shape)
                )
        return types

    def _place(self) -> None:
        self.placement = placement.assign_ipus(self.graph, self.options, self.ipus)
        pipelining.check_recomputation(self.graph, self.options)
        if self.options.enablePipelining:
            pipelining.check_pipeline(self.graph, self.placement, self.options, self.data_flow, self.ipus)

    def _weight(self, name: str, value: np.ndarray) -> Variable:
        settings = self._settings.get(name)
        return Variable(
            self.graph.types[name],
            value,
            settings.groups(self.replicas) if settings else [range(self.replicas)],
            drifts=name in self.graph.statistics,
            every_replica_returns=bool(
                settings and settings.getRetrievalMode() is VariableRetrievalMode.AllReplicas
            ),
        )

    def _make_updater(self, optimizer: Optimizer, weights: dict[str, Variable]) -> Updater:
        options = self.options
        mean = options.accumulationAndReplicationReductionType is ReductionType.Mean
        reduction = Reduction(
            accumulating=options.enableGradientAccumulation,
            micro_batches=options.accumulationFactor,
            replicas=options.getGlobalReplicationFactor(),
            mean=mean,
            running=mean
            and options.meanAccumulationAndReplicationReductionStrategy is MeanReductionStrategy.Running,
        )
        updater = Updater(
            optimizer, {name: weights[name].of_group(0) for name in self.graph.trained}, reduction
        )
        serial = options.accumulateOuterFragmentSettings.schedule is AccumulateOuterFragmentSchedule.Serial
        if updater.clipping and options.enablePipelining and serial:
            raise popart_exception(
                "To clip in a pipeline, change accumulateOuterFragmentSettings.schedule from Serial."
            )
        for name in self.graph.trained:
            summed = updater.reduces_over_all_replicas(name) and reduction.accumulating
            if len(weights[name].groups) > 1 and (updater.clipping or summed):
                raise NotEmulatedError("Clipping, or accumulating in the velocity, with replica groups")
        return updater

    def _state(self, model: onnx.ModelProto, weights: dict[str, Variable]) -> dict[str, Variable]:
        """The variables that training adds. Those that the model holds start from its values."""
        if self.updater is None:
            return {}
        options, everyone = (
            self.options,
            Variable(_FLOAT_SCALAR, np.ones((), np.float32), [range(self.replicas)]),
        )
        factor = [StateTensor(loss_scaling.FACTOR, everyone.value)] if self.tracked else []
        owned = [
            (weights[name], each) for name, state in self.updater.state.items() for each in state.values()
        ]
        owned += [(everyone, each) for each in (*self.updater.shared_state, *factor)]
        streamed = not options.disableOptimizerStateTensorStreams
        variables = {each.name: _beside(weight, each, "state", streamed) for weight, each in owned}
        for name in self.graph.trained:
            if len(weights[name].groups) > 1 and self.updater.reduces_over_all_replicas(name):
                for each in self.updater.state[
                    name
                ].values():  # It has no groups, yet follows each one's weight.
                    variables[each.name] = replace(_beside(everyone, each, "state", streamed), drifts=True)
        for name, each in self.updater.accumulators.items():
            variables[each.name] = _beside(
                weights[name], each, "accumulator", not options.disableGradAccumulationTensorStreams
            )
        for tensor in model.graph.initializer:
            if tensor.name in variables:
                variable, value = variables[tensor.name], numpy_helper.to_array(tensor)
                if (value.dtype, value.shape) != (variable.type.dtype, variable.host_shape):
                    raise NotEmulatedError(
                        f"Optimizer state '{tensor.name}' of another type or shape than the optimizer's"
                    )
                variable.value = value
        return variables

    def _anchored_probes(self) -> dict[str, Probe]:
        probes = (
            find_probes(self.graph, self.variables, self.updater, self.data_flow, bool(self.tracked))
            if self.updater
            else {}
        )
        for name in sorted({*self.data_flow.anchors()} - {*self.graph.anchors, *probes}):
            if self.updater is None:
                raise popart_exception(f"The anchor '{name}' is not a tensor of an InferenceSession.")
            raise NotEmulatedError(f"Anchoring PopART's internal tensor '{name}'")
        return {name: probes[name] for name in self.data_flow.anchors() if name in probes}

    def _without_variables(self, model: onnx.ModelProto) -> bytes:
        """The model for `modelToHost` to fill in, without a second copy of the weights."""
        for tensor in model.graph.initializer:
            if tensor.name in self.variables.by_name:
                model_files.drop_data(tensor)
        return model.SerializeToString()


def _beside(weight: Variable, tensor: StateTensor, role: str, streamed: bool) -> Variable:
    """A variable that is laid out over the replicas as `weight` is."""
    variable = Variable(TensorType.of(tensor.initial), tensor.initial, weight.groups, role, streamed=streamed)
    variable.value = np.broadcast_to(tensor.initial, variable.host_shape)
    variable.every_replica_returns = weight.every_replica_returns
    return variable


def _variable_settings(model: onnx.ModelProto) -> dict[str, VariableSettings]:
    keys = ("__comm_group_type", "__comm_group_size", "__variable_settings")
    kinds, sizes, modes = (model_files.tensor_settings(model, key) for key in keys)
    return {
        name: VariableSettings(
            CommGroup(CommGroupType(kinds.get(name, 0)), sizes.get(name, 0)),
            VariableRetrievalMode(modes.get(name, 0)),
        )
        for name in {*kinds, *modes}
        if kinds.get(name) or modes.get(name)
    }
