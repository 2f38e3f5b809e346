"""One `run`: batches per step, each over accumulated micro-batches, each on every replica."""

from __future__ import annotations

from typing import Mapping

import numpy as np
import torch

from ipu_kit.emulator import log
from ipu_kit.emulator.engine import Program
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_runtime_error
from ipu_kit.emulator.host_io import IStepIO
from ipu_kit.emulator.session import distributed, loss_scaling
from ipu_kit.emulator.session.anchors import Anchor
from ipu_kit.emulator.session.blueprint import Blueprint
from ipu_kit.emulator.session.seeds import Seeds
from ipu_kit.emulator.updates import Updater

Arrays = Mapping[str, np.ndarray]  # each of shape [micro-batch, replica, *tensor]


def make_anchors(blueprint: Blueprint) -> dict[str, Anchor]:
    flow = blueprint.data_flow
    factors = (flow.batchesPerStep(), blueprint.options.accumulationFactor, blueprint.replicas)
    return {name: Anchor(blueprint.types[name], flow.art(name), *factors) for name in flow.anchors()}


class StepRunner:
    """Replicas that share all their variables form one lane, whose micro-batches go to the engine together."""

    def __init__(self, blueprint: Blueprint, program: Program) -> None:
        options, device, replicas = blueprint.options, blueprint.device, blueprint.replicas
        self._blueprint, self._program, self._variables = blueprint, program, blueprint.variables
        self._anchors = make_anchors(blueprint)
        self._computed_anchors = [name for name in self._anchors if name not in blueprint.probes]
        self._updates_in_flight = (
            bool(blueprint.graph.trained)
            and options.enablePipelining
            and not options.enableGradientAccumulation
        )
        self._accumulation = options.accumulationFactor
        self._micro_batches = blueprint.data_flow.batchesPerStep() * self._accumulation
        self._scaler = loss_scaling.LossScaler(options) if blueprint.tracked else None
        self.processes = options.getGlobalReplicationFactor() // replicas
        offset = options.globalReplicaOffset if options.enableDistributedReplicatedGraphs else 0
        state_length = 2 * device.numIpus * device.tilesPerIPU * device.numWorkerContexts * 4
        self.seeds = Seeds(options.getGlobalReplicationFactor(), offset, state_length)
        variables = self._variables.by_name
        apart = any(each.drifts or len(each.groups) > 1 for each in variables.values())
        self._lanes = [range(first, first + 1) for first in range(replicas)] if apart else [range(replicas)]
        self._copies = [(name, group) for name in blueprint.graph.trained for group in variables[name].groups]
        self._targets = [self._targets_of(lane) for lane in self._lanes]

    def _targets_of(self, lane: range) -> list[tuple[int, str, bool]]:
        """The copies of weights that a lane's gradients go to, and whether another copy gets the same gradient."""
        updater, targets = self._blueprint.updater, []
        for position, (name, group) in enumerate(self._copies):
            shared = len(group) < self._blueprint.replicas and bool(
                updater and updater.reduces_over_all_replicas(name)
            )
            if shared or lane[0] in group:
                targets.append((position, name, shared))
        return targets

    def upload(self) -> None:
        self._variables.upload()
        if self._blueprint.updater is not None:
            self._blueprint.updater.bind(
                [(name, self._variables.memory[group[0]]) for name, group in self._copies]
            )

    def forget(self) -> None:
        self._variables.forget()
        if self._blueprint.updater is not None:
            self._blueprint.updater.bind([])
        if self._scaler is not None:
            self._scaler.updates = 0

    def check_sizes(self, io: IStepIO) -> None:
        blueprint = self._blueprint
        inputs, outputs = io._sizes_to_check()
        for name, size in inputs.items():
            if name not in blueprint.model_inputs:
                raise popart_runtime_error(f"'{name}' is not an input of the model.")
            if name in blueprint.types and name not in blueprint.graph.unused_streams:
                _check_size(name, size, self._micro_batches * self._feeds(name), blueprint.types[name].shape)
            else:
                log.write("devicex", "WARN", f"The input '{name}' is not used.")
        for name, size in outputs.items():
            if name not in self._anchors:
                raise popart_runtime_error(f"'{name}' is not an anchor of this session.")
            _check_size(name, size, self._anchors[name].count, self._anchors[name].type.shape)

    def run(self, io: IStepIO) -> None:
        self._variables.require_uploaded()
        if self._updates_in_flight:
            raise NotEmulatedError(
                "Training a pipeline without gradient accumulation, whose updates overlap,"
            )
        inputs = {name: self._read(io, name) for name in self._blueprint.graph.streams}
        outputs = {
            name: io._buffer(name, each.type, each.count).reshape(each.layout)
            for name, each in self._anchors.items()
        }
        updater = self._blueprint.updater
        if updater is None:
            self._compute(inputs, outputs, 0, self._micro_batches, 1.0)
        else:
            for first in range(0, self._micro_batches, self._accumulation):
                self._train(updater, inputs, outputs, first)
        for name, anchor in self._anchors.items():
            io._deliver(name, anchor.type, outputs[name])

    def _feeds(self, name: str) -> int:
        return 1 if name in self._blueprint.broadcast else self._blueprint.replicas

    def _read(self, io: IStepIO, name: str) -> np.ndarray:
        tensor, feeds, replicas = self._blueprint.types[name], self._feeds(name), self._blueprint.replicas
        array = io._read(name, tensor, self._micro_batches * feeds).reshape(
            self._micro_batches, feeds, *tensor.shape
        )
        return array if feeds == replicas else array.repeat(replicas, axis=1)

    def _train(self, updater: Updater, inputs: Arrays, outputs: Arrays, first: int) -> None:
        scaler, loss_scale = self._scaler, updater.loss_scale
        if scaler is not None:
            factor = self._variables.memory[0][loss_scaling.FACTOR]
            loss_scale *= float(factor)
        gradients = self._compute(inputs, outputs, first, self._accumulation, loss_scale)
        if self.processes > 1:
            distributed.sum_in_place(gradients)
            distributed.sum_in_place([scaler.counts] if scaler and scaler.counting else [])
        stochastic = self._blueprint.graph.options.stochastic_rounding
        updater.update(gradients, loss_scale, self.seeds.for_update() if stochastic else None)
        if scaler is not None:
            scaler.finish_update(factor)
        for name, probe in self._blueprint.probes.items():
            shape = (self._accumulation, self._blueprint.replicas, *probe.type.shape)
            values = np.broadcast_to(np.asarray(probe.read(), probe.type.dtype), shape)
            self._anchors[name].record(outputs[name], first, values)

    def _compute(
        self, inputs: Arrays, outputs: Arrays, first: int, count: int, loss_scale: float
    ) -> list[torch.Tensor]:
        """Run `count` micro-batches on every replica, and sum the gradients for each copy of a weight."""
        graph, memory = self._blueprint.graph, self._variables.memory
        sums: dict[int, torch.Tensor] = {}
        for lane, targets in zip(self._lanes, self._targets):
            replicas, size = slice(lane.start, lane.stop), count * len(lane)
            result = self._program.run(
                memory[lane[0]] if memory else {},
                {
                    name: each[first : first + count, replicas].reshape(size, *each.shape[2:])
                    for name, each in inputs.items()
                },
                self.seeds.for_micro_batches(count, lane) if graph.random else [0] * size,
                loss_scale,
                self._scaler.observe if self._scaler else None,
            )
            for name in self._computed_anchors:
                values = result.anchors[name].reshape(count, len(lane), *graph.types[name].shape)
                self._anchors[name].record(outputs[name][:, replicas], first, values)
            for position, name, shared in targets:
                gradient = result.gradients[name].clone() if shared else result.gradients[name]
                sums[position] = sums[position].add_(gradient) if position in sums else gradient
        self.seeds.advance(count)
        return [sums[position] for position in range(len(sums))]


def _check_size(name: str, size: int, count: int, shape: tuple[int, ...]) -> None:
    expected = count * int(np.prod(shape))
    if size != expected:
        raise popart_runtime_error(
            f"A step streams {count} tensors of shape {list(shape)} for '{name}', which is {expected} "
            f"elements. Its array has {size}."
        )
