from __future__ import annotations

from typing import Collection, Mapping, Sequence

import numpy as np
import torch

from ipu_kit.emulator.engine.model import GradientObserver, Graph, GroupResult, Progress


class Program:
    graph: Graph

    def run(
        self,
        variables: Mapping[str, torch.Tensor],
        streams: Mapping[str, np.ndarray],
        seeds: Sequence[int],
        loss_scale: float = 1.0,
        observer: GradientObserver | None = None,
    ) -> GroupResult:
        """Run `len(seeds)` micro-batches, in order, with the same weights.

        `variables` come from `to_torch`; those in `graph.statistics` are updated in place. Each stream has
        the shape [micro-batches, *tensor] and the tensor's dtype, and is only read.
        """
        raise NotImplementedError


def compile_graph(graph: Graph, progress: Progress | None = None, observed: Collection[str] = ()) -> Program:
    """Turn a graph into Python over torch. The gradients of the `observed` tensors go to a run's observer."""
    raise NotImplementedError
