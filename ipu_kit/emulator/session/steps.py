"""One `run`: batches per step, each over accumulated micro-batches, each on every replica."""

from __future__ import annotations

from typing import Mapping

import numpy as np
import torch

from ipu_kit.emulator.engine import GroupResult, Program
from ipu_kit.emulator.exceptions import NotEmulatedError
from ipu_kit.emulator.host_io import IStepIO
from ipu_kit.emulator.session import distributed, loss_scaling
from ipu_kit.emulator.session.blueprint import Blueprint
from ipu_kit.emulator.session.lanes import make_lanes, weight_copies
from ipu_kit.emulator.session.probes import computed_for
from ipu_kit.emulator.session.seeds import Seeds
from ipu_kit.emulator.session.streams import Streams
from ipu_kit.emulator.updates import Updater

Arrays = Mapping[str, np.ndarray]  # each of shape [micro-batch, replica, *tensor]

_STATE_WORDS_PER_WORKER = 2 * 4


class StepRunner:
    """A compiled session, and what it has on the device."""

    def __init__(self, blueprint: Blueprint, program: Program) -> None:
        options, device, graph = blueprint.options, blueprint.device, blueprint.graph
        self._blueprint, self._program = blueprint, program
        self._variables, self._updater = blueprint.variables, blueprint.updater
        self.streams = Streams(blueprint)
        computed = self.streams.anchors.keys() - blueprint.probes.keys()
        self._sources = {name: computed_for(name) or name for name in computed}
        self._copies = weight_copies(blueprint)
        self._lanes = make_lanes(blueprint, self._copies)
        self._scaler = loss_scaling.LossScaler(options) if blueprint.tracked else None
        self._updates_overlap = options.enablePipelining and not options.enableGradientAccumulation
        self._only_rounds = not any("Dropout" in node.op or "Random" in node.op for node in graph.nodes)
        self.processes = options.getGlobalReplicationFactor() // blueprint.replicas
        self.seeds = Seeds(
            options.getGlobalReplicationFactor(),
            options.globalReplicaOffset if options.enableDistributedReplicatedGraphs else 0,
            device.numIpus * device.tilesPerIPU * device.numWorkerContexts * _STATE_WORDS_PER_WORKER,
        )

    def upload(self) -> None:
        self._variables.upload()
        if self._updater is not None:
            self._updater.bind(
                [(copy.name, self._variables.memory[copy.replicas[0]]) for copy in self._copies]
            )

    def forget(self) -> None:
        self._variables.forget()
        if self._updater is not None:
            self._updater.bind([])

    def run(self, io: IStepIO) -> None:
        self._variables.require_uploaded()
        if self._updates_overlap and self._copies:
            raise NotEmulatedError(
                "Training a pipeline without gradient accumulation, whose updates overlap,"
            )
        streams, updater = self.streams, self._updater
        inputs, outputs = streams.read(io), streams.buffers(io)
        if updater is None:
            self._compute(inputs, outputs, 0, streams.micro_batches, 1.0)
        else:
            for first in range(0, streams.micro_batches, updater.reduction.micro_batches):
                self._train(updater, inputs, outputs, first)
        streams.deliver(io, outputs)

    def _train(self, updater: Updater, inputs: Arrays, outputs: Arrays, first: int) -> None:
        scaler, loss_scale, count = self._scaler, updater.loss_scale, updater.reduction.micro_batches
        if scaler is not None:
            scaler.start_update(self._variables.memory[0])
            factor = self._variables.memory[0][loss_scaling.FACTOR]
            loss_scale *= float(factor)
        gradients = self._compute(inputs, outputs, first, count, loss_scale)
        if self.processes > 1:
            distributed.sum_in_place(gradients)
            distributed.sum_in_place([scaler.counts] if scaler and scaler.counting else [])
        stochastic = self._blueprint.graph.options.stochastic_rounding
        updater.update(gradients, loss_scale, self.seeds.for_update() if stochastic else None)
        if scaler is not None:
            scaler.finish_update(factor)
        for name, probe in self._blueprint.probes.items():
            shape = (count, self._blueprint.replicas, *probe.type.shape)
            values = np.broadcast_to(np.asarray(probe.read(), probe.type.dtype), shape)
            self.streams.anchors[name].record(outputs[name], first, values)

    def _compute(
        self, inputs: Arrays, outputs: Arrays, first: int, count: int, loss_scale: float
    ) -> list[torch.Tensor]:
        """Run `count` micro-batches on every replica, and sum the gradients for each copy of a weight."""
        sums: dict[int, torch.Tensor] = {}
        for lane in self._lanes:
            replicas = slice(lane.replicas.start, lane.replicas.stop)
            rows = {name: array[first : first + count, replicas] for name, array in inputs.items()}
            result = self._run_lane(lane.replicas, rows, count, loss_scale)
            for name, source in self._sources.items():
                values = result.anchors[source]
                values = values.reshape(count, len(lane.replicas), *values.shape[1:])
                values = values if source == name else self._accumulated(values)
                self.streams.anchors[name].record(outputs[name][:, replicas], first, values)
            lane.add_gradients(result.gradients, sums)
        self.seeds.advance(count)
        return [sums[position] for position in range(len(sums))]

    def _run_lane(self, replicas: range, rows: Arrays, count: int, loss_scale: float) -> GroupResult:
        memory, size, random = self._variables.memory, count * len(replicas), self._blueprint.graph.random
        return self._program.run(
            memory[replicas[0]] if memory else {},
            {name: array.reshape(size, *array.shape[2:]) for name, array in rows.items()},
            self.seeds.for_micro_batches(count, replicas, self._only_rounds) if random else [0] * size,
            loss_scale,
            self._scaler.observe if self._scaler else None,
        )

    def _accumulated(self, gradients: np.ndarray) -> np.ndarray:
        """What an accumulator holds after each micro-batch."""
        sums = gradients.cumsum(axis=0, dtype=np.float32)
        if self._updater and self._updater.reduction.running:
            sums /= np.arange(1, len(sums) + 1).reshape(-1, *[1] * (sums.ndim - 1))
        return sums
