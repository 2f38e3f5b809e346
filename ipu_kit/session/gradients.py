"""Observed gradients: from PopART's scaled ones for each micro-batch to torch's for each update."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ipu_kit.host.launch import Launch
from ipu_kit.prepare.observe import FINAL_LOSS_SCALE, GLOBAL_NORM, GRADIENT_PREFIX
from ipu_kit.prepare.prepared import Prepared
from ipu_kit.prepare.request import GRAD_NORM, TENSOR


def observed_gradients(
    prepared: Prepared, anchors: Mapping[str, np.ndarray], launch: Launch
) -> dict[str, np.ndarray]:
    """In fp32 and before clipping, with one entry for each update."""
    observed, updates = prepared.observed, prepared.step.batches_per_step
    gradients = _of_each_update(prepared, anchors, launch) if observed.results or observed.norm else {}
    results = {TENSOR + name: anchors[name].copy() for name in observed.tensors}
    if GLOBAL_NORM in anchors:
        assert prepared.optimizer is not None
        settings = prepared.current_settings.merged_with(prepared.optimizer.spec)
        is_scaled = prepared.optimizer.spec.rule.popart_class == "SGD"
        scale = settings.fixed_loss_scale * settings.summed_gradients if is_scaled else 1
        results[GRAD_NORM] = anchors[GLOBAL_NORM].reshape(updates, -1)[:, -1] / np.float32(scale)
    elif observed.norm:
        squares = (
            np.square(each.reshape(updates, -1), dtype=np.float64).sum(1) for each in gradients.values()
        )
        results[GRAD_NORM] = np.sqrt(sum(squares)).astype(np.float32)
    for name, parameter in observed.results.items():
        layout = prepared.graph.state[parameter].layout
        wholes = (layout.join({part: gradients[part][n] for part in layout.tensors}) for n in range(updates))
        results[name] = np.stack(list(wholes))
    return results


def _of_each_update(
    prepared: Prepared, anchors: Mapping[str, np.ndarray], launch: Launch
) -> dict[str, np.ndarray]:
    assert prepared.optimizer is not None
    step, settings = prepared.step, prepared.current_settings.merged_with(prepared.optimizer.spec)
    scales = anchors.get(FINAL_LOSS_SCALE, np.full(step.micro_batches, settings.fixed_loss_scale, np.float32))
    if prepared.strategy.gradient_reduction == "mean":
        scales = scales * (step.micro_batches_per_update * launch.world_size)
    own = {
        name[len(GRADIENT_PREFIX) :]: (array / scales.reshape(-1, *[1] * (array.ndim - 1)))
        .reshape(step.batches_per_step, -1, *array.shape[1:])
        .sum(1)
        for name, array in anchors.items()
        if name.startswith(GRADIENT_PREFIX)
    }
    everyones = launch.all_gather(own) if own else []
    return {name: np.sum([each[name] for each in everyones], 0) for name in own}
