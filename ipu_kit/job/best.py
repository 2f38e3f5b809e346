"""Best checkpoint and early stopping. Both follow from the evaluation log, so that a resume changes neither."""

from __future__ import annotations

from typing import Any

from ipu_kit.host.launch import current_launch
from ipu_kit.job.folder import EVALUATIONS, RunFolder
from ipu_kit.job.schema import Train


class Evaluations:
    """A run's evaluations so far. Every rank keeps them, and the first writes them down."""

    def __init__(self, section: Train, folder: RunFolder) -> None:
        self._section, self._folder, self._launch = section, folder, current_launch()
        self._records: list[dict[str, Any]] = []
        self.best: dict[str, Any] | None = None

    def load(self) -> None:
        """Once the folder is rewound. Only a step that has a checkpoint can be the best."""
        folder = self._folder
        self._records, saved = self._launch.all_gather(
            (folder.records(EVALUATIONS), set(folder.checkpoints()))
        )[0]
        for record in self._records:
            if record["step"] in saved and self.is_new_best(record):
                self.best = record
        self._launch.on_first_rank(lambda: folder.mark_best(self.best))

    def has(self, step: int) -> bool:
        return any(record["step"] == step for record in self._records)

    def is_new_best(self, record: dict[str, Any]) -> bool:
        criterion = self._section.criterion
        if criterion is None or criterion.metric not in record:
            return False
        return (
            self.best is None or criterion.sign * (record[criterion.metric] - self.best[criterion.metric]) > 0
        )

    def add(self, record: dict[str, Any]) -> None:
        """A new best must have its checkpoint by now."""
        self._records.append(record)
        self._launch.on_first_rank(lambda: self._folder.append(EVALUATIONS, [record], durable=True))
        if self.is_new_best(record):
            self.best = record
            self._launch.on_first_rank(lambda: self._folder.mark_best(record))

    @property
    def out_of_patience(self) -> bool:
        patience, best = self._section.patience, self.best
        return bool(
            patience and best and sum(record["step"] > best["step"] for record in self._records) >= patience
        )
