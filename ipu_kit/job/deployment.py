"""A job as it is deployed: its trained weights in a generator or an inference session, for `serve` and `bench`."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipu_kit.errors import ConfigError, IpuKitError
from ipu_kit.host.launch import current_launch
from ipu_kit.job.data.sources import SPLITS
from ipu_kit.job.generating import can_generate, generator_build, start_generator
from ipu_kit.job.inference import choose_checkpoint, warn_of_another_model
from ipu_kit.job.run_state import trained_job
from ipu_kit.job.schema import Job
from ipu_kit.job.workload import Build, Workload

if TYPE_CHECKING:
    from ipu_kit.generation import Generator
    from ipu_kit.session.session import Session


class Deployment:
    """With `forward`, a model that can generate is taken for its forward pass."""

    def __init__(self, job: Job, checkpoint: Path | None = None, *, forward: bool = False) -> None:
        if current_launch().world_size > 1:
            raise ConfigError(
                "This command runs in one process. Start it without a launcher, with more replicas."
            )
        self.checkpoint = choose_checkpoint(job, checkpoint)
        trained = trained_job(self.checkpoint)
        self.workload = Workload(job, trained, generating=not job.has_rows and not trained)
        self.job, self.labels = self.workload.job, self._labels()
        self.generates = not forward and (job.generate is not None or can_generate(self.workload.model))

    def _labels(self) -> list[str]:
        names = getattr(getattr(self.workload.model, "config", None), "id2label", None) or {}
        return self.workload.job.data.class_names or [str(names[number]) for number in sorted(names)]

    def open_generator(self, **fallbacks: Any) -> Generator:
        return start_generator(generator_build(self.workload), self.checkpoint, **fallbacks)

    def open_session(self, build: Build) -> Session:
        session = build.open()
        try:
            if self.checkpoint is not None:
                warn_of_another_model(self.job, session.load(self.checkpoint))
        except BaseException:
            session.close()
            raise
        return session

    def inference(self) -> Build:
        """The session that `infer` builds, and so finds in the cache, unless texts must do without the rows."""
        data = self.job.data
        files = [source.file for source in (getattr(data, name) for name in SPLITS) if source and source.file]
        has_rows = self.job.has_rows and all(map(os.path.exists, files))
        if self.workload.takes_text and not (has_rows and (data.max_length or not data.text)):
            return self.workload.text_inference()
        build = self.workload.inference()
        arguments = {name: value for name, value in build.arguments.items() if name != "outputs"}
        return replace(build, arguments=arguments)

    @cached_property
    def tokenizer(self) -> Any:
        """None if the job names none and the model was saved without one."""
        if self.job.data.text or self.job.data.tokenizer:
            return self.workload.data.encoder.tokenizer
        try:
            return self.workload.data.encoder.tokenizer if self.workload.takes_text else None
        except IpuKitError:
            return None

    @property
    def pad_token_id(self) -> int | None:
        own = getattr(getattr(self.workload.model, "config", None), "pad_token_id", None)
        return getattr(self.tokenizer, "pad_token_id", own)
