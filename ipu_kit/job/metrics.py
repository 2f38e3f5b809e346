"""Sums over evaluated rows, which can be merged across processes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ipu_kit.graph.losses import IGNORED_LABEL


@dataclass
class Tally:
    rows: int = 0
    sums: dict[str, float] = field(default_factory=dict)  # of each scalar output, over its terms
    terms: dict[str, int] = field(default_factory=dict)
    correct: int = 0
    labelled: int = 0

    def add(self, outputs: Mapping[str, np.ndarray], rows: int, terms: Mapping[str, int]) -> None:
        scalars = {name: terms[name] for name, value in outputs.items() if np.ndim(value) == 0}
        self._merge(
            Tally(rows, {name: float(outputs[name]) * count for name, count in scalars.items()}, scalars)
        )

    def add_predictions(self, outputs: Mapping[str, np.ndarray], labels: np.ndarray, binary: bool) -> None:
        """Count the right answers, if the outputs are a classifier's: class scores, or `binary` logits."""
        arrays = [value for value in outputs.values() if np.ndim(value)]
        scores = outputs.get("logits", arrays[0] if len(arrays) == 1 else None)
        if scores is None:
            return
        if binary:
            self.correct += int(((scores.ravel() > 0) == (labels.ravel() > 0.5)).sum())
            self.labelled += labels.size
        elif labels.dtype.kind in "iub" and scores.shape[-1] > 1 and _has_a_row_for_each(scores, labels):
            self.correct += int((scores.argmax(-1).ravel() == labels.ravel()).sum())
            self.labelled += int((labels.astype(np.int64) != IGNORED_LABEL).sum())

    @classmethod
    def total(cls, parts: Iterable[Tally]) -> Tally:
        total = cls()
        for part in parts:
            total._merge(part)
        return total

    def means(self) -> dict[str, float]:
        return {name: value / max(1, self.terms[name]) for name, value in self.sums.items()}

    def metrics(self) -> dict[str, Any]:
        """Empty if there is nothing to measure."""
        measured = self.means()
        if self.labelled:
            measured["accuracy"] = self.correct / self.labelled
        return {**measured, "rows": self.rows} if measured else {}

    def _merge(self, other: Tally) -> None:
        self.rows += other.rows
        self.correct += other.correct
        self.labelled += other.labelled
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
            self.terms[name] = self.terms.get(name, 0) + other.terms[name]


def _has_a_row_for_each(scores: np.ndarray, labels: np.ndarray) -> bool:
    return labels.shape in (scores.shape[:-1], (*scores.shape[:-1], 1))


def describe_metrics(metrics: Mapping[str, Any]) -> str:
    parts = [
        f"{name} {value:.2%}" if name == "accuracy" else f"{name} {value:.4g}"
        for name, value in metrics.items()
        if name != "rows"
    ]
    return f"{', '.join(parts)} on {metrics['rows']:,} rows"
