"""A job's generator: what `ipu-kit generate` runs, and what `check`, `plan`, `compile` and `export` cover."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipu_kit.capture.bundle import Bundle
from ipu_kit.errors import ConfigError
from ipu_kit.job import settings
from ipu_kit.job.hugging_face import load_tokenizer
from ipu_kit.job.inference import choose_checkpoint
from ipu_kit.job.schema import Generate, Job
from ipu_kit.job.workload import Workload

if TYPE_CHECKING:
    from ipu_kit.generation import Generator
    from ipu_kit.strategy import IpuStrategy

_log = logging.getLogger(__name__)
# They say how training feeds the IPUs.
_FOR_TRAINING = (
    "accumulation_factor",
    "batches_per_step",
    "enable_pipelining",
    "replicated_graph_count",
    "replicated_tensor_sharding",
)


@dataclass(frozen=True)
class GeneratorBuild:
    """`strategy.build_generator(**arguments)`, and likewise `check_generator` and `plan_generator`."""

    strategy: IpuStrategy
    arguments: dict[str, Any]


def can_generate(model: Any) -> bool:
    return model.generates if isinstance(model, Bundle) else getattr(model, "can_generate", bool)()


def with_generator(
    job: Job, trained: Mapping[str, Any] | None = None
) -> tuple[Workload, GeneratorBuild | None]:
    """A job has a generator if it has the section `generate`, or a model that generates and nothing else to do."""
    workload = Workload(job, trained, generating=not job.has_rows)
    is_implied = not job.has_rows and job.optimizer is None and can_generate(workload.model)
    return workload, generator_build(workload) if job.generate is not None or is_implied else None


def only_generates(job: Job, generator: GeneratorBuild | None) -> bool:
    return generator is not None and not job.has_rows and job.optimizer is None


def generator_build(workload: Workload) -> GeneratorBuild:
    job, model = workload.job, workload.model
    section = job.generate or Generate.model_validate({})
    strategy = settings.training_strategy(job)
    if job.optimizer is not None:
        own_ipus = strategy.num_ipus and max(strategy.num_ipus // strategy.replicated_graph_count, 1)
        options = {name: value for name, value in strategy.to_dict().items() if name not in _FOR_TRAINING}
        strategy = type(strategy)(**{**options, "num_ipus": own_ipus})
    arguments = {**section.model_dump(exclude={"tokenizer"}), "model": model}
    return GeneratorBuild(
        settings.evaluation_strategy(job, strategy),
        {**arguments, "tokenizer": _tokenizer(job, section, model)},
    )


def _tokenizer(job: Job, section: Generate, model: Any) -> Any:
    """A bundle brings its own. A model that was saved without one can still be checked and exported."""
    name = section.tokenizer or job.data.tokenizer or job.model.hf or getattr(model, "name_or_path", None)
    if not name or (section.tokenizer is None and Path(name).is_dir() and not _has_tokenizer(Path(name))):
        return None
    return load_tokenizer("generate.tokenizer", name, job.model)


def _has_tokenizer(folder: Path) -> bool:
    return any(path for pattern in ("token*", "vocab*", "*.model") for path in folder.glob(pattern))


def open_generator(job: Job, checkpoint: Path | None = None) -> tuple[Generator, Path | None]:
    """With the weights that `infer` would take."""
    checkpoint = choose_checkpoint(job, checkpoint)
    build = generator_build(Workload(job, generating=True))
    if (
        build.arguments["tokenizer"] is None
        and not job.model.bundle
        and can_generate(build.arguments["model"])
    ):
        raise ConfigError("The model has no tokenizer. Name one with generate.tokenizer.")
    return start_generator(build, checkpoint), checkpoint


def start_generator(build: GeneratorBuild, checkpoint: Path | None, **fallbacks: Any) -> Generator:
    """`fallbacks` stand in for the keys that the section `generate` leaves out."""
    arguments = {**fallbacks, **{name: value for name, value in build.arguments.items() if value is not None}}
    generator = build.strategy.build_generator(**arguments)
    if status := generator.session.cache_status:
        _log.info("cache %s", "hit" if status.hit else f"miss: {status.reason}")
    try:
        if checkpoint is not None:
            generator.session.load(checkpoint)
    except BaseException:
        generator.close()
        raise
    return generator
