"""Loss normalisation over an update: the weight of each micro-batch, from the targets that it holds."""

from __future__ import annotations

import numpy as np

from ipu_kit.errors import warn
from ipu_kit.graph.means import Arrays, Mean, countable_means_in, weighed_means
from ipu_kit.host.launch import Launch
from ipu_kit.prepare.prepared import Prepared


class LossWeights:
    def __init__(self, prepared: Prepared, launch: Launch) -> None:
        self._step, self._types, self._launch = prepared.step, prepared.graph.types, launch
        self._weighed = weighed_means(prepared.lowered)
        may_warn = (
            prepared.graph.training
            and prepared.step.micro_batches_per_update > 1
            and not {"loss_normalization", "gradient_reduction"} & prepared.strategy.to_dict().keys()
        )
        self._watched = countable_means_in(prepared.lowered, prepared.lowered.loss) if may_warn else []

    def streams(self, streams: Arrays) -> dict[str, np.ndarray]:
        """What a step takes beside the user's `streams`."""
        for mean in self._watched:
            totals = self._totals(mean, streams)
            if (totals != totals[:, :1]).any():
                self._watched = []
                warn(
                    "The micro-batches of an update hold unequal numbers of targets, and each is averaged by "
                    "itself, so the update differs from that of one big batch. Set loss_normalization='update' "
                    "to weigh all targets equally, or 'micro_batch' to keep it so."
                )
                break
        return {
            stream: self._weights(mean, streams).astype(self._types[stream].dtype)
            for stream, mean in self._weighed.items()
        }

    def _totals(self, mean: Mean, streams: Arrays) -> np.ndarray:
        step = self._step
        totals = mean.totals(streams, step.micro_batches)
        return totals.reshape(step.batches_per_step, step.micro_batches_per_update, -1)

    def _weights(self, mean: Mean, streams: Arrays) -> np.ndarray:
        totals = self._totals(mean, streams)
        everyones = self._launch.all_gather(totals.sum(1))
        count = totals.shape[1] * len(everyones)
        return np.array(
            [
                count * mean.divisor(own) / (mean.divisor(whole) or 1)
                for update, whole in zip(totals, np.sum(everyones, 0))
                for own in update
            ]
        )
