"""Data validation: one pass over a split, so that a bad row is named before the compile and not hours into a run."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ipu_kit.errors import IpuKitError, Problem, raise_problems
from ipu_kit.graph.losses import IGNORED_LABEL
from ipu_kit.job.data.splits import Batch, Split
from ipu_kit.prepare.frontend import capture
from ipu_kit.prepare.request import Request

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

_log = logging.getLogger(__name__)
# A graph with one of these may look for NaN, or leave those values out.
_SELECTING_OPS = frozenset(
    ["IsNaN", "Equal", "Where", "Slice", "Split", "Gather", "GatherElements", "GatherND"]
)


@dataclass
class Preview:
    # By array and kind of extreme: the value, and its row.
    extremes: dict[tuple[str, str], tuple[float, int]] = field(default_factory=dict)
    # By array and "NaN" or "infinity": the first row that has it, and how many do.
    non_finite: dict[tuple[str, str], tuple[int, int]] = field(default_factory=dict)

    @property
    def extreme_rows(self) -> list[int]:
        """Those with the highest and lowest values. In the example, they meet the checks of every range."""
        return sorted({row for _, row in self.extremes.values()})

    def _note_extremes(self, name: str, values: np.ndarray, rows: np.ndarray, kind: str = "") -> None:
        for sign, position in ((1, values.argmax()), (-1, values.argmin())):
            found = sign * values.flat[position].item(), int(rows[position // values.shape[1]])
            key = name, f"{kind}{sign}"
            if key not in self.extremes or found[0] > self.extremes[key][0]:
                self.extremes[key] = found

    def add(self, name: str, array: np.ndarray, rows: np.ndarray) -> None:
        if not array.size:
            return
        values = array.reshape(len(rows), -1)
        if values.dtype.kind in "iu":
            self._note_extremes(name, values, rows)
            if values.min() < 0:
                self._note_extremes(name, np.where(values == IGNORED_LABEL, 0, values), rows, "counted")
        elif values.dtype.kind == "f":
            finite = np.isfinite(values)
            if not finite.all():
                for kind, test in (("NaN", np.isnan), ("infinity", np.isinf)):
                    if len(bad := rows[test(values).any(axis=1)]):
                        first, count = self.non_finite.get((name, kind), (int(bad[0]), 0))
                        self.non_finite[name, kind] = first, count + len(bad)
                values = np.where(finite, values, 0)
            self._note_extremes(name, values, rows)


def preview(split: Split, size: int) -> tuple[Batch, Preview]:
    """An example of `size` rows, followed by the extreme ones. Of a Dataset, only the example is looked at."""
    found = Preview()
    if not split.is_cheap_to_read:
        example, rows = split.example(size), np.arange(min(size, split.rows))
        for name, array in example.items():
            found.add(name, array[rows], rows)
        return example, found
    for block in split.blocks():
        for name, array in split.take(block).items():
            found.add(name, array, block.indices)
    return split.example(size, also=found.extreme_rows), found


def report_non_finite(
    key: str,
    found: Preview,
    fed: Collection[str],
    strategy: IpuStrategy,
    arguments: Mapping[str, Any],
    *,
    fatal: bool,
) -> None:
    """With `fatal`, NaN that the model has no way to leave out is a problem. The rest is a warning."""
    problems = []
    for (name, kind), (first, count) in found.non_finite.items():
        if name not in fed or (kind == "infinity" and "mask" in name):
            continue
        more = f" and {count - 1:,} more" if count > 1 else ""
        message = f"{key}: the array {name!r} holds {kind} in row {first}{more}."
        if fatal and kind == "NaN" and not _may_leave_values_out(strategy, arguments):
            problems.append(Problem("data", message, "Drop those rows, or fill the values in."))
        else:
            _log.warning("%s", message)
    raise_problems(problems)


def _may_leave_values_out(strategy: IpuStrategy, arguments: Mapping[str, Any]) -> bool:
    try:
        graph = capture(strategy, Request(**arguments)).graph
    except IpuKitError:  # The build will report this.
        return True
    return any(node.op in _SELECTING_OPS for node in graph.data_nodes())
