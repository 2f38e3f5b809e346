"""Everything that a session's constructor works out, and refuses."""

from __future__ import annotations

import dataclasses

import onnx

from ipu_kit.emulator import log, model_files
from ipu_kit.emulator.data_flow import DataFlow
from ipu_kit.emulator.devices import DeviceInfo, is_ipu_target
from ipu_kit.emulator.engine import Graph, GraphOptions, load_graph
from ipu_kit.emulator.enums import (
    AnchorReturnTypeId,
    MeanReductionStrategy,
    ReductionType,
    ReplicatedStreamMode,
)
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception
from ipu_kit.emulator.optimizers import Optimizer
from ipu_kit.emulator.patterns import Patterns, disabled_patterns, known_pattern
from ipu_kit.emulator.session import half_losses, loss_scaling, option_rules, pipelining, placement
from ipu_kit.emulator.session.clipping import check_clipping
from ipu_kit.emulator.session.layout import Layout
from ipu_kit.emulator.session.probes import Probe, computed_for, find_probes
from ipu_kit.emulator.session.serialization import sliced_updates
from ipu_kit.emulator.session.tied_tables import check_tied_lookups
from ipu_kit.emulator.session.variables import Variable, Variables
from ipu_kit.emulator.settings import SessionOptions
from ipu_kit.emulator.tensor_info import InputShapeInfo
from ipu_kit.emulator.updates import Reduction, Updater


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
        model = self._read(source)
        if optimizer is None and not data_flow.nAnchors():
            raise popart_exception("An InferenceSession needs at least one anchor.")
        option_rules.check_at_construction(options, device, training=optimizer is not None)
        self.replicas = option_rules.local_replicas(options)
        self.ipus = device.numIpus // self.replicas

        layout = Layout(model, options)
        self.graph = self._load(model, loss, shapes, patterns, layout)
        self.placement = placement.assign_ipus(self.graph, options, self.ipus)
        placement.check_shared_axes(self.graph, self.placement)
        pipelining.check_recomputation(self.graph, options)

        scaling = options.automaticLossScalingSettings.enabled
        self.tracked = loss_scaling.tracked_tensors(self.graph, options, optimizer) if scaling else []
        if self.graph.training and (scaling or options.ensureFp32LossScaleTensor):
            half_losses.check_half_loss(self.graph)
        half_losses.check_widened_sums(self.graph)
        variables = layout.weights(self.graph)
        self.updater = None if optimizer is None else self._make_updater(optimizer, variables)
        if optimizer is not None and self.updater is not None:
            sliced = sliced_updates(self.graph)
            if options.enableGradientAccumulation:
                check_tied_lookups(self.graph, sliced, optimizer)
            check_clipping(self.updater, sliced, options, self.graph.options.disabled_patterns)
            variables.update(layout.optimizer_variables(self.updater, sliced))
        self.stashed: set[str] = set()
        if options.enablePipelining:
            self.stashed = pipelining.check_pipeline(
                self.graph, self.placement, options, data_flow, self.ipus, self.tracked
            )
        self.variables = Variables(variables, self.replicas, options.enableVariablesCaching)
        self.probes = self._anchored_probes()
        self.types = dict(self.graph.types)
        self.types.update({name: variable.type for name, variable in variables.items()})
        self.types.update({name: probe.type for name, probe in self.probes.items()})
        self.skeleton = self._without_variables(model)

    @property
    def needs_seed(self) -> bool:
        return self.graph.random or self.options.enableStochasticRounding

    def check_at_compilation(self) -> None:
        option_rules.check_at_compilation(self.options, self.device)
        placement.check_ipus_exist(self.placement, self.ipus)
        return_types = {self.data_flow.art(name).id() for name in self.data_flow.anchors()}
        if AnchorReturnTypeId.EveryN in return_types and self.options.enablePipelining:
            raise popart_exception("A pipeline cannot have an EveryN anchor.")

    def _read(self, source: str | bytes) -> onnx.ModelProto:
        """Note how the model stores its tensors."""
        model = model_files.parse_model(source)
        self.model_inputs = {value.name for value in model.graph.input}
        self.initializers = {tensor.name for tensor in model.graph.initializer}
        self.raw_initializers = {each.name for each in model.graph.initializer if each.HasField("raw_data")}
        modes = model_files.tensor_settings(model, "__replicated_stream_mode")
        self.broadcast = {name for name, mode in modes.items() if mode == int(ReplicatedStreamMode.Broadcast)}
        self.external = model_files.external_extents(model)
        return model_files.unpack_halves(model)

    def _load(
        self,
        model: onnx.ModelProto,
        loss: str | None,
        shapes: InputShapeInfo,
        patterns: Patterns,
        layout: Layout,
    ) -> Graph:
        anchors = list(dict.fromkeys(filter(None, map(computed_for, self.data_flow.anchors()))))
        input_types = {**{name: info._type for name, info in shapes._infos.items()}, **layout.grouped_types()}
        options = _graph_options(self.options, self.device, patterns)
        if layout.differs_between_replicas():  # Such a weight is a variable, whatever constantWeights says.
            options = dataclasses.replace(options, constant_weights=False)
        graph = load_graph(model, anchors, loss=loss, input_types=input_types, options=options)
        if model.graph.node and not graph.nodes and graph.constants.keys().isdisjoint(graph.anchors):
            raise popart_exception("There is nothing to compute: no operator leads to an anchor or the loss.")
        for node in graph.nodes:
            for name in node.attributes.get("__exclude_patterns", ()):
                known_pattern(name)
        return graph

    def _make_updater(self, optimizer: Optimizer, weights: dict[str, Variable]) -> Updater:
        options, trained = self.options, {name: weights[name].of_group(0) for name in self.graph.trained}
        updater = Updater(optimizer, trained, _reduction(options))
        sizes = [each.initial.size for state in updater.state.values() for each in state.values()]
        option_rules.check_updates(options, optimizer, sizes)
        for name in trained:
            summed = updater.reduces_over_all_replicas(name) and options.enableGradientAccumulation
            if len(weights[name].groups) > 1 and (updater.clipping or summed):
                raise NotEmulatedError("Clipping, or accumulating in the velocity, with replica groups")
        return updater

    def _anchored_probes(self) -> dict[str, Probe]:
        anchors, probes = self.data_flow.anchors(), {}
        if self.updater is not None:
            probes = find_probes(self.graph, self.variables, self.updater, self.data_flow, bool(self.tracked))
        for name in anchors:
            summed = name in self.variables.by_name and computed_for(name)
            if name not in self.graph.anchors and name not in probes and not summed:
                if self.updater is None:
                    raise popart_exception(f"The anchor '{name}' is not a tensor of an InferenceSession.")
                raise NotEmulatedError(f"Anchoring PopART's internal tensor '{name}'")
        return {name: probes[name] for name in anchors if name in probes}

    def _without_variables(self, model: onnx.ModelProto) -> bytes:
        """The model for `modelToHost` to fill in, without a second copy of the weights."""
        for tensor in model.graph.initializer:
            if tensor.name in self.variables.by_name:
                model_files.drop_data(tensor)
        model_files.inline_external_data(model)
        return model.SerializeToString()


def _graph_options(options: SessionOptions, device: DeviceInfo, patterns: Patterns) -> GraphOptions:
    hardware = is_ipu_target(device)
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
        stable_norm=options.enableStableNorm,
        disabled_patterns=disabled_patterns(patterns),
    )


def _reduction(options: SessionOptions) -> Reduction:
    mean = options.accumulationAndReplicationReductionType is ReductionType.Mean
    strategy = options.meanAccumulationAndReplicationReductionStrategy
    return Reduction(
        accumulating=options.enableGradientAccumulation,
        micro_batches=options.accumulationFactor,
        replicas=options.getGlobalReplicationFactor(),
        mean=mean,
        running=mean and strategy is MeanReductionStrategy.Running,
    )
