"""Preprocessing: settles what follows from a job's data, and turns tables and images into the model's arrays."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from ipu_kit.errors import ConfigError
from ipu_kit.job import hugging_face
from ipu_kit.job.data.cells import LabelReader, LabelSurvey, RowReader, label_column, survey_labels
from ipu_kit.job.data.images import ImageFolder, Images, processed, scaled
from ipu_kit.job.data.numeric import NumericSplit
from ipu_kit.job.data.sources import SPLITS, Sources
from ipu_kit.job.data.splits import DatasetSplit, Split
from ipu_kit.job.data.tables import Table
from ipu_kit.job.data.text import PackedSplit, PaddedSplit, TextFormat, Texts
from ipu_kit.job.models import Signature
from ipu_kit.job.schema import Job

_log = logging.getLogger(__name__)
_FLOAT_LOSSES = ("mse", "l1", "bce_with_logits")
_GENERATING = ("CausalLM", "LMHeadModel", "Seq2SeqLM", "ConditionalGeneration")
_NO_LIMIT = 1 << 20


def settle(job: Job, sources: Sources, trained: Mapping[str, Any]) -> tuple[Job, bool]:
    """The job with its labels' names, its feature columns and its model's head, and whether labels are floats.

    What the job leaves open is taken from `trained`, the resolved job of a checkpoint, and else from the data.
    """
    job = job.model_copy(update={"data": job.data.model_copy(), "model": job.model.model_copy(deep=True)})
    data, model, raw = job.data, job.model, _first_raw(job, sources)
    was = trained.get("data", {})
    data.labels, data.features = data.labels or was.get("labels"), data.features or was.get("features")
    if isinstance(raw, Table) and not data.inputs and raw.find("text") and (model.hf or data.tokenizer):
        data.text = "text"
    data.text = data.text or (None if data.features else was.get("text"))
    if raw is None and not (data.text or data.labels):
        return job, False
    if model.hf:
        was = trained.get("model", {})
        model.hf_class = model.hf_class or was.get("class")
        if "num_labels" in was.get("args", {}):
            model.args.setdefault("num_labels", was["args"]["num_labels"])
    survey = _survey(job, raw)
    if survey and survey.words and not data.labels:
        data.labels = list(hugging_face.classes_for(model, survey.words) if model.hf else survey.words)
        _log.info("the classes are %s", ", ".join(data.class_names[:20]) + ", ..." * (len(data.labels) > 20))
    if isinstance(raw, Table) and not data.inputs:
        label = label_column(raw, data, needed=False)
        data.features = [name for name in raw.columns if name not in (label, "", "Unnamed: 0")]
        _log.info("the features are %s", ", ".join(data.features[:20]) + ", ..." * (len(data.features) > 20))
    if model.hf:
        _choose_head(job, survey, images=isinstance(raw, ImageFolder))
    if job.loss and job.loss.name:
        return job, job.loss.name in _FLOAT_LOSSES
    is_classifier = "ForSequenceClassification" in (model.hf_class or "")
    if survey and survey.width:  # Lists keep their own type, unless they are a classifier's several labels.
        return job, survey.width == 1 or is_classifier
    return job, is_classifier and model.args.get("num_labels") == 1


def _first_raw(job: Job, sources: Sources) -> Table | ImageFolder | None:
    """Inference can do without the training file."""
    for name in SPLITS:
        source = getattr(job.data, name)
        if job.data.may_have(name) and not (source and source.file and not os.path.exists(source.file)):
            return sources.raw(name)
    return None


def _generates(job: Job) -> bool:
    return (job.model.hf_class or "").endswith(_GENERATING) or (
        job.generate is not None and not job.model.hf_class
    )


def _survey(job: Job, raw: Table | ImageFolder | None) -> LabelSurvey | None:
    if job.data.labels:
        return LabelSurvey(words=job.data.class_names)
    if isinstance(raw, ImageFolder):
        return LabelSurvey(words=raw.classes) if raw.classes else None
    if raw is None or (job.data.text and _generates(job)):
        return None
    column = label_column(raw, job.data, needed=job.optimizer is not None and raw.key == "data.train")
    survey = survey_labels(raw, column, job.data.decimal) if column else None
    if survey and len(survey.words) == 1 and raw.key == "data.train" and job.optimizer:
        raise raw.error(
            None, f"has only the label {survey.words[0]!r} in {column!r}. A classifier needs two or more."
        )
    return survey


def _choose_head(job: Job, survey: LabelSurvey | None, *, images: bool) -> None:
    model = job.model
    if model.hf_class is None and survey:
        model.hf_class = f"AutoModelFor{'Image' if images else 'Sequence'}Classification"
    elif model.hf_class is None:
        model.hf_class = hugging_face.classifier_class(model) or hugging_face.generating_class(model)
    if survey and not job.data.labels and "ForSequenceClassification" in (model.hf_class or ""):
        is_number = job.loss is not None and job.loss.name in _FLOAT_LOSSES
        saved = len(hugging_face.saved_classes(model))
        count = survey.width or (1 if is_number or saved == 1 else max(survey.classes, saved, 2))
        if "id2label" not in model.args:
            model.args.setdefault("num_labels", count)
    elif survey and job.loss and job.loss.name == "bce_with_logits":
        model.args.setdefault("num_labels", 1)


class Encoder:
    def __init__(self, job: Job, model: Any, signature: Signature, *, float_labels: bool) -> None:
        self._job, self._model, self._signature, self._float_labels = job, model, signature, float_labels
        self._config: Any = getattr(model, "config", None)
        self._generates = getattr(model, "can_generate", bool)()
        self.image_processor: Any = None

    def split(self, raw: Table | ImageFolder, *, training: bool) -> Split:
        """`training` says that these are the job's training rows."""
        data = self._job.data
        training = training and self._job.optimizer is not None
        if data.collate_fn:
            raise ConfigError(
                f"data.collate_fn joins the samples of a factory's Dataset, and {raw.key} is none."
            )
        if data.pack and not (data.text and isinstance(raw, Table)):
            raise ConfigError(f"data.pack joins texts, and {raw.key} has none. Set data.text.")
        if isinstance(raw, ImageFolder):
            return self._images(raw)
        if data.text:
            return self._texts(raw, training)
        reader = self._reader(raw, training)
        label = reader.labels and reader.labels.column
        columns = [raw.require(name, "data.features") for name in data.features or ()]
        columns = columns or [name for name in raw.columns if name and name != label]
        if not columns or label in columns:
            raise raw.error(
                None, "needs columns for the model beside its labels. See data.features and data.label."
            )
        return NumericSplit(reader, columns, data.decimal, self._input_name("features"))

    def _input_name(self, usual: str) -> str:
        names = self._signature.names
        return usual if usual in names or not names else names[0]

    def _reader(self, table: Table, training: bool) -> RowReader:
        column = label_column(table, self._job.data, needed=training)
        labels = LabelReader(table, column, self._job.data, floats=self._float_labels) if column else None
        return RowReader(table, labels, training=training)

    def _images(self, folder: ImageFolder) -> Split:
        job, size = self._job, self._job.data.image_size
        if job.model.hf and not size:
            self.image_processor = self.image_processor or hugging_face.load_image_processor(job.model)
            prepare = partial(processed, self.image_processor)
        else:
            prepare = partial(scaled, [size] if isinstance(size, int) else size)
        if folder.other_files:
            _log.warning("%s: %d files that are not images are left out", folder.key, folder.other_files)
        images = Images(
            folder, job.data.class_names or folder.classes, self._input_name("pixel_values"), prepare
        )
        split = DatasetSplit(folder.key, images, job.seed, job.data.workers, fix="set data.image_size")
        split.summary = {"rows": split.rows, "left_out": folder.other_files}
        return split

    @cached_property
    def tokenizer(self) -> Any:
        job = self._job
        name = job.data.tokenizer or job.model.hf or getattr(self._model, "name_or_path", None)
        if not name:
            raise ConfigError(
                "data.text needs a tokenizer. Set data.tokenizer to the name or the folder of one."
            )
        tokenizer = hugging_face.load_tokenizer("data.tokenizer", name, job.model)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if tokenizer.pad_token is None:
            raise ConfigError(f"data.tokenizer: {name} has no token to pad with. Give it a pad_token.")
        if getattr(self._config, "pad_token_id", 0) is None and not self._generates:
            self._config.pad_token_id = (
                tokenizer.pad_token_id
            )  # A decoder's head looks for the last other token.
        return tokenizer

    def _texts(self, table: Table, training: bool) -> Split:
        job, data = self._job, self._job.data
        columns = [table.require(name, "data.text") for name in data.inputs]
        task: Any = "classes"
        if self._generates and self._config.is_encoder_decoder:
            task, target = "seq2seq", label_column(table, data, needed=training)
            if len(columns) > 1 or (training and not target):
                raise ConfigError(
                    "An encoder-decoder takes one column in data.text, and its target in data.label."
                )
            columns += filter(None, [target])
        elif self._generates and data.label:
            raise ConfigError("data.label: a causal language model learns its own text. Leave the key out.")
        elif self._generates or (
            not job.model.hf and not data.label and self._is_unlabelled(table, training)
        ):
            task = "next_token" if job.loss else "language"
        reader = (
            self._reader(table, training) if task == "classes" else RowReader(table, None, training=training)
        )
        if training and task == "classes" and not reader.labels:
            raise table.error(
                None, f"has no labels. Set data.label to one of {', '.join(table.columns[:20])}."
            )
        texts = Texts(reader, columns, self.text_format(task))
        return PackedSplit(texts, job.seed) if data.pack and training else PaddedSplit(texts)

    def _is_unlabelled(self, table: Table, training: bool) -> bool:
        """Whether a model of the user's own is trained on text alone, and so is a language model."""
        has_labels = self._job.data.labels or label_column(table, self._job.data, needed=False)
        return self._job.optimizer is not None and not has_labels and (training or table.key == "data.eval")

    def text_format(self, task: Any) -> TextFormat:
        tokenizer, names, length = self.tokenizer, self._signature.names, self._job.data.max_length
        longest = getattr(self._config, "max_position_embeddings", None) or _NO_LIMIT
        embeddings = getattr(getattr(self._model, "base_model", None), "embeddings", None)
        skipped = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        longest -= 0 if skipped is None else skipped + 1
        if length and length > longest:
            raise ConfigError(
                f"data.max_length is {length}, but the model has {longest} positions. Lower it."
            )
        least = tokenizer.num_special_tokens_to_add(len(self._job.data.inputs) > 1) + len(
            self._job.data.inputs
        )
        if length and length < least:
            raise ConfigError(f"data.max_length is {length}, which leaves no room for text. Raise it.")
        return TextFormat(
            tokenizer,
            task,
            longest=min(longest, tokenizer.model_max_length),
            length=length,
            ids_name=self._input_name("input_ids"),
            takes_mask="attention_mask" in names,
            takes_types="token_type_ids" in names and "token_type_ids" in tokenizer.model_input_names,
        )
