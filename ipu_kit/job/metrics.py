"""Sums over evaluated rows, which can be merged across processes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ipu_kit.errors import ConfigError, ModelError, near_matches
from ipu_kit.graph.losses import IGNORED_LABEL
from ipu_kit.job.schema import METRICS, Best
from ipu_kit.job.user_code import blamed_on


@dataclass(frozen=True)
class Measures:
    """What a job wants of an evaluation, beside the loss and the accuracy."""

    named: tuple[str, ...] = ()
    custom: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    shifts_labels: bool = False  # A causal language model's scores are for the next position's label.


@dataclass
class Tally:
    rows: int = 0
    sums: dict[str, float] = field(default_factory=dict)  # of each scalar output, over its terms
    terms: dict[str, int] = field(default_factory=dict)
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)  # of a label and the prediction for it
    classes: int = 0
    kept: list[tuple[Mapping[str, np.ndarray], np.ndarray]] = field(
        default_factory=list
    )  # for custom metrics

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
            self._count(labels > 0.5, scores > 0, 2)
        elif labels.dtype.kind in "iub" and scores.shape[-1] > 1 and _has_a_row_for_each(scores, labels):
            self._count(labels, scores.argmax(-1), scores.shape[-1])

    def _count(self, labels: np.ndarray, predicted: np.ndarray, classes: int) -> None:
        pairs = zip(labels.astype(np.int64).ravel().tolist(), predicted.astype(np.int64).ravel().tolist())
        self.pairs.update(pair for pair in pairs if pair[0] != IGNORED_LABEL)
        self.classes = classes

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
        if self.pairs:
            correct = sum(count for (label, predicted), count in self.pairs.items() if label == predicted)
            measured["accuracy"] = correct / sum(self.pairs.values())
        return {**measured, "rows": self.rows} if measured else {}

    def class_scores(self) -> dict[str, float]:
        """Of class 1 if there are two. Otherwise the mean over the classes that occur or are predicted."""
        actual: Counter[int] = Counter()
        predicted: Counter[int] = Counter()
        for (label, prediction), count in self.pairs.items():
            actual[label] += count
            predicted[prediction] += count
        classes = [1] if self.classes == 2 else sorted({*actual, *predicted})
        hits, real, found = np.array([[self.pairs[c, c], actual[c], predicted[c]] for c in classes]).T
        totals = {"f1": (real + found) / 2, "precision": found, "recall": real}
        return {name: float(np.mean(hits / np.maximum(total, 0.5))) for name, total in totals.items()}

    def _merge(self, other: Tally) -> None:
        self.rows += other.rows
        self.pairs.update(other.pairs)
        self.classes = max(self.classes, other.classes)
        self.kept += other.kept
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
            self.terms[name] = self.terms.get(name, 0) + other.terms[name]


def named_metrics(tally: Tally, names: Iterable[str], loss: float | None) -> dict[str, float]:
    metrics = {}
    for name in names:
        if name == "perplexity":
            if loss is None:
                raise ConfigError("train.metrics: perplexity needs a loss, and evaluation has none.")
            metrics[name] = math.exp(min(loss, 700))
        elif not tally.pairs:
            raise ConfigError(
                f"train.metrics: {name} needs a classifier: integer labels, and scores with the classes on the last "
                "axis, as the only output or as `logits`."
            )
        elif name != "accuracy":
            metrics[name] = tally.class_scores()[name]
    return metrics


def custom_metrics(tally: Tally, custom: Mapping[str, Callable[..., Any]]) -> dict[str, float]:
    if not tally.kept:
        return {}
    outputs = {name: np.concatenate([part[name] for part, _ in tally.kept]) for name in tally.kept[0][0]}
    labels = np.concatenate([part for _, part in tally.kept])
    metrics = {}
    for own_name, metric in custom.items():
        with blamed_on(f"The metric {own_name}"):
            result = metric(outputs, labels)
        for name, value in (result if isinstance(result, Mapping) else {own_name: result}).items():
            if name in ("step", "rows") or not hasattr(value, "__float__") or np.ndim(value):
                raise ModelError(
                    f"The metric {own_name} returned {name}: {value!r:.60}. Return a number, or a dict of numbers "
                    "under other names than step and rows."
                )
            metrics[str(name)] = float(value)
    return metrics


def require_metric(best: Best, metrics: Iterable[str]) -> None:
    names = [name for name in metrics if name != "rows"]
    if best.metric not in names:
        raise ConfigError(
            f"train.best is {best.metric!r}, but evaluation gives {', '.join(names) or 'no metrics'}."
            f"{near_matches(best.metric.lower(), {*names, *METRICS})}"
        )


def _has_a_row_for_each(scores: np.ndarray, labels: np.ndarray) -> bool:
    return labels.shape in (scores.shape[:-1], (*scores.shape[:-1], 1))


def describe_metrics(metrics: Mapping[str, Any]) -> str:
    parts = [
        f"{name} {value:.2%}" if name == "accuracy" else f"{name} {value:.4g}"
        for name, value in metrics.items()
        if name != "rows"
    ]
    return f"{', '.join(parts)} on {metrics['rows']:,} rows"
