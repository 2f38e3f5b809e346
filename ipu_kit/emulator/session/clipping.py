"""Gradient clipping ties all the updates together. These are the ways in which PopART then finds no schedule."""

from __future__ import annotations

from typing import Collection, Mapping

from ipu_kit.emulator.enums import AccumulateOuterFragmentSchedule
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.emulator.session.serialization import Slices
from ipu_kit.emulator.settings import SessionOptions
from ipu_kit.emulator.updates import Updater


def check_clipping(
    updater: Updater,
    sliced: Mapping[str, Slices],
    options: SessionOptions,
    disabled_patterns: Collection[str],
) -> None:
    serial = options.accumulateOuterFragmentSettings.schedule is AccumulateOuterFragmentSchedule.Serial
    accumulating = options.enableGradientAccumulation
    for names, _ in updater.clipping:
        if options.enablePipelining and serial:
            raise popart_exception(
                "To clip in a pipeline, change accumulateOuterFragmentSettings.schedule from Serial."
            )
        updates = sum(len(sliced[name].names) if name in sliced else 1 for name in names)
        if accumulating and updates == 2 and "SumToAdd" not in disabled_patterns:
            raise popart_exception(
                "The schedule has a cycle: the pattern SumToAdd moves the sum of two clipped gradients' norms out "
                "of the accumulated update. Turn it off."
            )
        if not accumulating and any(name in sliced for name in names):
            raise popart_exception(
                "The schedule has a cycle: a serialised matmul updates each slice of its weight before it "
                "computes the next one's gradient, and clipping needs all the gradients first."
            )
