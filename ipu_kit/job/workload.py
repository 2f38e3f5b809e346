"""Turns a Job into the arguments of `IpuStrategy.build`, `check` and `plan`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from ipu_kit.capture.bundle import warn_if_changed
from ipu_kit.errors import ConfigError, ModelError, Problem, raise_problems
from ipu_kit.job import settings
from ipu_kit.job.data.binding import Binding, bind, refuse_integers_for_floats
from ipu_kit.job.data.encoding import Encoder, settle
from ipu_kit.job.data.preview import Preview, preview, report_non_finite
from ipu_kit.job.data.sources import Sources
from ipu_kit.job.data.splits import Split, seed_generators
from ipu_kit.job.data.text import PackedSplit, PaddedSplit
from ipu_kit.job.hugging_face import trained_head
from ipu_kit.job.metrics import Measures, require_metric
from ipu_kit.job.models import load_model, signature_of
from ipu_kit.job.packing import packed_view
from ipu_kit.job.schema import METRICS, Job
from ipu_kit.job.sentence_encoders import SentenceEncoder, read_sentence_encoder
from ipu_kit.job.user_code import call_factory

if TYPE_CHECKING:
    from ipu_kit.session.session import Session
    from ipu_kit.strategy import IpuStrategy

_log = logging.getLogger(__name__)
_DEFAULT_MICRO_BATCH = 8
_DEFAULT_LENGTH = 512  # tokens. Every row costs the whole length, and a model may allow many thousands.
_MOST_REPEATED_BYTES = 1 << 26


@dataclass(frozen=True)
class Build:
    """One session of a job: `strategy.build(**arguments)`, fed from `split` through `binding`."""

    strategy: IpuStrategy
    arguments: dict[str, Any]
    _feed: tuple[Split, Binding] | None  # A graph's own shapes are enough to check, plan and compile it.
    measures: Measures = field(default_factory=Measures)

    @property
    def split(self) -> Split:
        return self._require_feed()[0]

    @property
    def binding(self) -> Binding:
        return self._require_feed()[1]

    def open(self) -> Session:
        session = self.strategy.build(**self.arguments)
        if status := session.cache_status:
            _log.info("cache %s", "hit" if status.hit else f"miss: {status.reason}")
        return session

    def _require_feed(self) -> tuple[Split, Binding]:
        if self._feed is None:
            raise ConfigError("The job has no rows to run. Set data.train, or data.eval for inference.")
        return self._feed


class Workload:
    """A job's model, loss and data, each made once. `trained` is the resolved job of the checkpoint to be loaded."""

    def __init__(
        self, job: Job, trained: Mapping[str, Any] | None = None, *, generating: bool = False
    ) -> None:
        if job.file and job.file.is_file():
            warn_if_changed(job.file)
        self.data = Sources(job.data, job.seed, by_steps=job.train.steps is not None)
        self.job, float_labels = settle(job, self.data, trained or {})
        section = self.job.model
        if section.hf and not (section.hf_class or job.has_rows or job.generate):  # No data chooses a head.
            section.hf_class = "AutoModel" if self.sentences else trained_head(section)
        self._previews: dict[Split, Preview] = {}
        seed_generators(job.seed)
        self.model = load_model(
            self.job.model, self.job.data.class_names, generating=generating or job.generate is not None
        )
        self.loss = self._make_loss()
        self._signature = signature_of(self.model, job.target)
        self.data.encoder = Encoder(self.job, self.model, self._signature, float_labels=float_labels)

    @cached_property
    def strategy(self) -> IpuStrategy:
        strategy = settings.training_strategy(self.job)
        if strategy.micro_batch_size is None:
            strategy.micro_batch_size = self._signature.rows or _DEFAULT_MICRO_BATCH
        return strategy

    @cached_property
    def sentences(self) -> SentenceEncoder | None:
        return read_sentence_encoder(self.job.model) if self.job.model.hf else None

    @property
    def takes_text(self) -> bool:
        is_named = self.job.data.text or getattr(self.model, "main_input_name", "") == "input_ids"
        return isinstance(self.model, torch.nn.Module) and bool(is_named)

    def text_inference(self) -> Build:
        """For texts that are yet to come, so with shapes from the tokenizer and the model, and no labels."""
        form = self.data.encoder.text_format("classes")
        usual = (self.sentences and self.sentences.max_length) or _DEFAULT_LENGTH
        strategy = settings.evaluation_strategy(self.job, self.strategy)
        example = form.example(strategy.micro_batch_size or 1, form.length or min(form.longest, usual))
        return Build(
            strategy, {"model": self.model, "inputs": example, "loss": None, "optimizer": None}, None
        )

    def training(self) -> Build:
        if self.job.optimizer is None:
            raise ConfigError("optimizer: training needs one, such as {name: adamw, lr: 1e-3}.")
        split, strategy = self.data.get("train"), self.strategy
        is_ragged = isinstance(split, PackedSplit) or _predicts_tokens(split)
        is_open = (
            "loss_normalization" not in self.job.strategy.model_fields_set and strategy.runtime == "popart"
        )
        if is_ragged and is_open:  # Rows hold unequal numbers of targets, and each should count the same.
            strategy = strategy.copy(loss_normalization="update")
        return self._build(strategy, split, self.job.optimizer.build())

    def inference(self, split: Split | None = None) -> Build:
        """For `split`; by default the evaluation rows, else the training rows."""
        split = split or self.data.get("eval") or self.data.get("train")
        if split is None and self.takes_text:
            return self.text_inference()
        if isinstance(split, PackedSplit):
            split = PaddedSplit(split.texts)
        build = self._build(settings.evaluation_strategy(self.job, self.strategy), split, None)
        needs_scores = self._measures.custom or set(self._measures.named) - {"perplexity"}
        if _predicts_tokens(split) and build.binding.labels and not needs_scores:
            build.arguments["outputs"] = [
                "loss"
            ]  # Scores for every token and word would swamp the host link.
        return replace(build, measures=self._measures)

    @cached_property
    def _measures(self) -> Measures:
        custom: dict[str, Callable[..., Any]] = {}
        for position, section in enumerate(self.job.train.metrics):
            if section.factory is not None:
                key = f"train.metrics.{position}"
                name = section.factory.rpartition(":")[2]
                custom[name] = call_factory(key, section.factory, section.args)
                if not callable(custom[name]):
                    raise ModelError(f"{key}.factory returned no function. Return `metric(outputs, labels)`.")
        shifts = getattr(self.model, "can_generate", bool)() and not self.model.config.is_encoder_decoder
        return Measures(tuple(self.job.train.named_metrics), custom, shifts and self.loss is None)

    def builds(self, training: bool = False) -> dict[str, Build]:
        """The sessions that running the job would compile, under "train" and "eval"."""
        if self.job.optimizer is None and not training:
            return {"eval": self.inference()}
        builds = {"train": self.training()}
        if self.data.get("eval") is not None:
            builds["eval"] = self.inference()
            if self.loss is not None and not builds["eval"].binding.to_loss:
                _log.warning("data.eval has no labels, so training can report no metrics on it")
        elif self.job.train.eval_every is not None:
            _log.warning("train.eval_every has no effect: the job has no evaluation rows")
        asked = [key for key in ("metrics", "best", "patience") if getattr(self.job.train, key)]
        if asked and (
            "eval" not in builds or (self.job.data.names_columns and not builds["eval"].binding.labels)
        ):
            raise ConfigError(f"train.{asked[0]} needs rows with labels to evaluate on. Set data.eval.")
        best = self.job.train.best
        if best and self.job.model.hf and not self._measures.custom and not best.metric.endswith("_loss"):
            require_metric(best, ("loss", *METRICS))  # Any other model may return numbers of its own.
        return builds

    def _build(self, strategy: IpuStrategy, split: Split | None, optimizer: Any) -> Build:
        model, signature = self.model, self._signature
        if isinstance(split, PackedSplit):
            if self.loss not in (None, "cross_entropy"):
                raise ConfigError("data.pack takes the model's own loss, or cross_entropy. Leave `loss` out.")
            model = packed_view(model, split.slots)
            signature = signature_of(model)
        arguments = {"model": model, "loss": self.loss, "optimizer": optimizer}
        if split is None:
            if isinstance(self.model, torch.nn.Module):
                key = "data.train" if optimizer else "data.eval"
                raise ConfigError(f"The job has no rows to take the inputs' shapes from. Set {key}.")
            return Build(strategy, {**arguments, "inputs": None, "target": self.job.target}, None)
        size = strategy.micro_batch_size or 1
        _refuse_huge_micro_batch(split, size)
        is_new = split not in self._previews
        if is_new:
            example, self._previews[split] = preview(split, size)
        else:
            example = split.example(size, also=self._previews[split].extreme_rows)
        settled: dict[str, Any] = {
            "target": self.job.target,
            "has_loss": self.loss is not None,
            "training": bool(optimizer),
        }
        binding = bind(split.key, list(example), signature, **settled)
        if not optimizer and binding.depends_on_order:
            binding = bind(split.key, self._in_training_order(list(example)), signature, **settled)
        loss = self.loss if binding.to_loss else None
        arguments.update(inputs=binding.inputs(example), loss=loss, target=binding.target)
        refuse_integers_for_floats(split.key, arguments["inputs"], self._signature)
        if is_new:
            # Inference without a loss still has a result for every other row.
            needs_all = bool(optimizer) or loss is not None
            report_non_finite(
                split.key, self._previews[split], binding.fed, strategy, arguments, fatal=needs_all
            )
        return Build(strategy, arguments, (split, binding))

    def _in_training_order(self, names: list[str]) -> list[str]:
        """So that an array reaches the same input as its namesake did in training."""
        try:
            training = self.data.get("train")
        except ConfigError:  # Inference can do without the training file.
            return names
        order = list(training.example(1)) if training else []
        return sorted(names, key=order.index) if set(names) <= set(order) else names

    def _make_loss(self) -> Any:
        section = self.job.loss
        if section is None or section.factory is None:
            return section and section.name
        loss = call_factory("loss", section.factory, section.args)
        if not callable(loss):
            raise ModelError(f"loss.factory returned {type(loss).__name__}. Return `loss(output, target)`.")
        return loss


def _predicts_tokens(split: Split | None) -> bool:
    return isinstance(split, (PaddedSplit, PackedSplit)) and split.texts.form.task != "classes"


def _refuse_huge_micro_batch(split: Split, size: int) -> None:
    """A few rows are repeated to fill a micro-batch, so that a sample of the data is enough for a plan."""
    if (size - split.rows) * split.row_bytes > _MOST_REPEATED_BYTES:
        message = f"micro_batch_size is {size:,}, but {split.key} has only {split.rows:,} rows."
        raise_problems([Problem("config", message, "Lower it, or train.global_batch_size if that sets it.")])


def cache_report(session: Session) -> dict[str, Any] | None:
    status = session.cache_status
    return None if status is None else {"hit": status.hit, "reason": status.reason}
