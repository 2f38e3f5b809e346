"""Automatic loss scaling: count the large float16 gradients, then halve or double a factor."""

from __future__ import annotations

from typing import Mapping

import numpy as np
import torch

from ipu_kit.emulator.engine import Graph, Node
from ipu_kit.emulator.enums import GradientTensorTrackingMethod
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.emulator.optimizers import Optimizer
from ipu_kit.emulator.session.option_rules import refuse_first
from ipu_kit.emulator.settings import SessionOptions

FACTOR = "lossScaleUpdateFactor"
# With an updatePeriod, each Histogram counts micro-batches and the update counts updates, from -1 and modulo
# the period. PopART's names begin with the operator's number.
HISTOGRAM_COUNTER = "1 (ai.graphcore.Histogram:1)_counter"
UPDATE_COUNTER = "2 (ai.graphcore.LossScaleUpdate:1)_counter"
COUNTS = "Accum___autoLossScaleStats"

_LARGEST_HALF = 65504
_VIEWS = {"Concat", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_WEIGHTED = {"BatchNormalization", "GroupNormalization", "InstanceNormalization"}
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


def tracked_tensors(graph: Graph, options: SessionOptions, optimizer: Optimizer | None) -> list[str]:
    """The tensors whose gradients are counted, once the settings are found sound."""
    settings = options.automaticLossScalingSettings
    named, method = settings.toTrackTensors, settings.gradientTensorTrackingMethod
    refuse_first(
        {
            "Automatic loss scaling needs a TrainingSession.": optimizer is None,
            "Automatic loss scaling needs a lossScaling that is not constant.": (
                optimizer and optimizer._loss_scale_is_const
            ),
            "Automatic loss scaling excludes scaled_optimizer_state.": (
                optimizer and optimizer._structure.get("scaled_optimizer_state")
            ),
            "In a pipeline, automatic loss scaling needs gradient accumulation.": (
                options.enablePipelining and not options.enableGradientAccumulation
            ),
            "toTrackTensors and the method GradientsOfUserSpecifiedTensors go together.": (
                (named is None) == (method is GradientTensorTrackingMethod.GradientsOfUserSpecifiedTensors)
            ),
            "binEdgeLocation must lie between 0 and 1.": not 0 <= settings.binEdgeLocation <= 1,
        }
    )
    for name in named or ():
        if name not in graph.types or not graph.types[name].is_half:
            raise popart_exception(
                f"toTrackTensors names '{name}', which is not a FLOAT16 tensor of the model."
            )
    if named is None:
        products = method is GradientTensorTrackingMethod.ConvAndMatmulGradients
        nodes = [node for node in graph.nodes if node.op in _PRODUCTS] if products else _countable(graph)
        named = [name for node in nodes for name in node.reads]
    tracked = sorted({name for name in named if name in graph.differentiated and graph.types[name].is_half})
    if not tracked:
        raise popart_exception("Automatic loss scaling has no FLOAT16 gradient to track.")
    return tracked


def _countable(graph: Graph) -> list[Node]:
    """PopART skips the backward operators that only change a view, or that read the loss scale or a weight."""
    losses = [node for node in graph.nodes if graph.loss in node.writes]
    fused = {name for node in losses if node.op == "Nll" for name in node.reads}
    return [
        node
        for node in graph.nodes
        if node.op not in _VIEWS
        and node not in losses
        and not (node.op == "Softmax" and fused.intersection(node.writes))
        and not (node.op in _WEIGHTED and graph.variables.keys() & node.reads)
    ]


class LossScaler:
    """Counts in the first update of each period, and adjusts the factor at that update's end."""

    def __init__(self, options: SessionOptions) -> None:
        settings = options.automaticLossScalingSettings
        self._edge = float(np.float16(_LARGEST_HALF * settings.binEdgeLocation))
        self._threshold, self._period = settings.thresholdUpperCountProportion, max(settings.updatePeriod, 1)
        if not 0 <= self._threshold <= 1:
            raise popart_exception("thresholdUpperCountProportion must lie between 0 and 1.")
        self.counts = torch.zeros(2, dtype=torch.int64, device="cpu")  # below the edge, and in all
        self._accumulation = options.accumulationFactor if options.enableGradientAccumulation else 1
        self.counting = self._adjusting = True

    def start_update(self, variables: Mapping[str, torch.Tensor]) -> None:
        if self._period > 1:
            histogram, update, length = (
                variables[HISTOGRAM_COUNTER],
                variables[UPDATE_COUNTER],
                self._accumulation,
            )
            self.counting = int(histogram.add_(length).remainder_(length * self._period)) < length
            self._adjusting = int(update.add_(1).remainder_(self._period)) == 0

    def observe(self, name: str, gradient: torch.Tensor) -> None:
        if self.counting:
            self.counts[0] += torch.count_nonzero(gradient.abs() < self._edge)
            self.counts[1] += gradient.numel()

    def finish_update(self, factor: torch.Tensor) -> None:
        if self._adjusting:
            below, total = self.counts.tolist()
            factor.mul_(0.5 if total - below > self._threshold * total else 2)
            self.counts.zero_()
