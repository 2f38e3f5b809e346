"""TensorBoard curves. Each start draws them anew from the run's logs, so that a resume leaves no stale points."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ipu_kit.job.folder import EVALUATIONS, METRICS, RunFolder
from ipu_kit.job.schema import Job
from ipu_kit.job.user_code import optional_module

_GROUPS = {METRICS: "train", EVALUATIONS: "eval"}


class Curves:
    def __init__(self, job: Job, folder: RunFolder) -> None:
        """Made before the compile, so that a missing package shows at once."""
        wanted = "tensorboard" in job.train.report_to
        self._library = (
            optional_module("torch.utils.tensorboard", "train.report_to", "data") if wanted else None
        )
        self._folder = folder
        self._writer: Any = None

    def start(self) -> None:
        if self._library is None:
            return
        with self._folder.writing():
            for path in self._folder.event_files():
                path.unlink()
            self._writer = self._library.SummaryWriter(str(self._folder.tensorboard), flush_secs=10)
        for log in _GROUPS:
            for record in self._folder.records(log):
                self.add(log, record)

    def add(self, log: str, record: Mapping[str, Any]) -> None:
        for name, value in record.items() if self._writer else ():
            if name not in ("step", "rows"):
                with self._folder.writing():
                    self._writer.add_scalar(f"{_GROUPS[log]}/{name}", value, record["step"])

    def close(self) -> None:
        if self._writer:
            with self._folder.writing():
                self._writer.close()
