"""The keys of a job file."""

from __future__ import annotations

import codecs
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Dict, List, Literal, Optional, Tuple, Union

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)
from typing_extensions import Annotated

from ipu_kit import optim
from ipu_kit.config.types import STRICT
from ipu_kit.errors import ConfigError
from ipu_kit.job.schedule import DECAYS, Time
from ipu_kit.strategy.options import StrategyOptions

# Built first, so that Job reuses this large schema instead of building it a second time.
StrategyOptions.model_rebuild()

# The names in graph/losses.py, which is too slow to import for a config error.
LossName = Literal["cross_entropy", "nll", "mse", "l1", "bce_with_logits"]

METRICS = ("accuracy", "f1", "precision", "recall", "perplexity")

_FACTORY = "`file.py:function` or `package.module:function`. It runs as code."
_ARGS = "Keyword arguments for the factory."


class Section(BaseModel):
    """A mapping in a job file."""

    model_config = STRICT

    # A string in place of the mapping is the value of this key.
    shorthand: ClassVar[Optional[str]] = None
    # Exactly one of these keys says where the section's content comes from.
    origins: ClassVar[Tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if cls.shorthand and isinstance(value, str):
            return {cls.shorthand: value}
        return {} if value is None else value  # A section whose keys are all commented out.

    @model_validator(mode="after")
    def _has_one_origin(self) -> Section:
        given = [name for name in self.origins if getattr(self, name) is not None]
        if self.origins and len(given) != 1:
            found = f"has {' and '.join(given)}" if given else "has none"
            raise ValueError(f"it needs exactly one of {', '.join(self.origins)}, but {found}")
        return self

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        reference = handler(core_schema)
        schema = handler.resolve_ref_schema(reference)
        if cls.shorthand:
            schema["type"] = ["object", "string"]
        return reference


class _Buildable(Section):
    """A section whose content may come from the user's own function."""

    factory: Optional[str] = Field(None, description=_FACTORY)
    args: Dict[str, Any] = Field({}, description=_ARGS)

    takes_args: ClassVar[Tuple[str, ...]] = ("factory",)

    @field_validator("factory")
    @classmethod
    def _names_a_function(cls, factory: Optional[str]) -> Optional[str]:
        if factory is not None and not all(factory.rpartition(":")):
            raise ValueError(f"{factory!r} names no function; write it as file.py:function")
        return factory

    @model_validator(mode="after")
    def _args_are_used(self) -> _Buildable:
        if self.args and all(getattr(self, name) is None for name in self.takes_args):
            raise ValueError(f"it has args, which only {' and '.join(self.takes_args)} can take")
        return self


class Lora(Section):
    """Low-rank adapters, which are trained in place of the model's weights. The keys are peft's."""

    KEY_HINTS: ClassVar[Dict[str, str]] = {
        "rank": "it is called r",
        **{key: f"it is called lora_{key}" for key in ("alpha", "dropout")},
    }

    r: int = Field(8, ge=1, description="The rank.")
    lora_alpha: float = Field(8, gt=0, description="An adapter's output is scaled by lora_alpha / r.")
    lora_dropout: float = Field(0, ge=0, lt=1, description="Dropout on an adapter's input.")
    target_modules: Union[List[str], str, None] = Field(
        None, description="The layers to adapt. By default peft's choice for the architecture."
    )
    modules_to_save: List[str] = Field([], description="Modules to train whole, beside a classifier's head.")
    use_rslora: bool = Field(False, description="Scale by lora_alpha / sqrt(r).")


class Model(_Buildable):
    """Where the model comes from."""

    origins = ("factory", "onnx", "hf", "bundle")
    takes_args = ("factory", "hf")

    onnx: Optional[str] = Field(None, description="An ONNX file.")
    hf: Optional[str] = Field(None, description="A Hugging Face model's name or folder.")
    hf_class: Optional[str] = Field(
        None, alias="class", description="The transformers class that loads `hf`."
    )
    bundle: Optional[str] = Field(None, description="A folder written by `ipu-kit export`.")
    lora: Optional[Lora] = None

    @model_validator(mode="after")
    def _hf_keys_fit(self) -> Model:
        if self.hf_class is not None and self.hf is None:
            raise ValueError("it has a class, which only hf can take")
        if self.lora is not None and (self.onnx or self.bundle):
            raise ValueError("it has lora, which only hf and factory can take")
        if self.hf is not None and (self.args.get("trust_remote_code") or "weights_only" in self.args):
            raise ValueError(
                "its args would let the downloaded model run code; load such a model in a factory"
            )
        return self


class Source(_Buildable):
    """The rows of one split."""

    shorthand = "file"
    origins = ("file", "factory")

    file: Optional[str] = Field(None, description="A table, an .npz or .npy file, or a folder of images.")


class Collate(_Buildable):
    """A function that joins a list of samples into a batch, or a factory that returns one."""

    shorthand = "function"
    origins = ("function", "factory")

    function: Optional[str] = Field(None, pattern=r".:.", description=_FACTORY)


class Data(_Buildable):
    """Where the rows come from. `train` and `eval` replace those splits of `builtin` or `factory`."""

    train: Optional[Source] = None
    eval: Optional[Source] = None
    builtin: Optional[Literal["digits"]] = Field(None, description="A data set that ships with ipu_kit.")
    shuffle: bool = Field(True, description="Whether each epoch takes the training rows in a new order.")
    workers: int = Field(0, ge=0, le=1024, description="Processes that read a torch Dataset.")
    collate_fn: Optional[Collate] = None

    text: Union[str, Annotated[List[str], Field(min_length=1, max_length=2)], None] = Field(
        None, description="A table's column of texts, or two for pairs."
    )
    features: Optional[List[str]] = Field(
        None, min_length=1, description="A table's columns of numbers. By default all but the label."
    )
    label: Optional[str] = Field(None, description="A table's column of labels.")
    labels: Optional[List[Union[str, bool, int]]] = Field(
        None, min_length=1, description="The classes in order. By default the training rows', sorted."
    )
    tokenizer: Optional[str] = Field(
        None, description="A tokenizer's name or folder. By default the model's."
    )
    max_length: Optional[int] = Field(None, ge=2, description="Tokens in a row. Longer texts are cut.")
    pack: bool = Field(False, description="Whether training joins several texts into each row.")
    image_size: Union[PositiveInt, Annotated[List[PositiveInt], Field(min_length=2, max_length=2)], None] = (
        Field(None, description="The side, or the height and width, that images are resized to.")
    )
    encoding: str = Field("utf-8", description="The encoding of a table that is text.")
    decimal: Literal[".", ","] = Field(".", description="The decimal mark in a table that is text.")

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str) -> str:
        try:
            codecs.lookup(name)
            "".encode(name)
        except LookupError:
            raise ValueError(f"{name!r} is no text encoding; try utf-8, utf-16 or cp1252") from None
        return name

    @property
    def inputs(self) -> list[str]:
        """The columns that the job names for the model."""
        return [self.text] if isinstance(self.text, str) else self.text or self.features or []

    @property
    def names_columns(self) -> bool:
        return bool(self.inputs or self.label)

    @property
    def class_names(self) -> list[str]:
        return [str(name) for name in self.labels or ()]

    @model_validator(mode="after")
    def _has_one_whole_source(self) -> Data:
        if self.builtin is not None and self.factory is not None:
            raise ValueError("it has both builtin and factory; keep one")
        if self.text and self.features:
            raise ValueError("it has both text and features; keep one")
        if self.label in self.inputs:
            raise ValueError(f"it has {self.label!r} both as the label and as an input")
        if len(set(self.class_names)) < len(self.class_names):
            raise ValueError("its labels name a class twice")
        return self

    def may_have(self, split: str) -> bool:
        return bool(getattr(self, split) or self.builtin or self.factory)


class Loss(_Buildable):
    """A loss by name, or a factory that returns `loss(output, target)`."""

    shorthand = "name"
    origins = ("name", "factory")

    name: Optional[LossName] = None


class Optimizer(Section):
    """An optimizer. Keys beyond these are the arguments of its torch class."""

    model_config = ConfigDict(extra="allow")
    shorthand = "name"

    name: str = Field(description="Such as sgd, adam or adamw.")
    groups: List[Dict[str, Any]] = Field(
        [], description="Other arguments for the parameters that match the patterns under `params`."
    )

    def build(self) -> optim.Optimizer:
        return optim.Optimizer(self.name, groups=self.groups, **(self.model_extra or {}))

    @model_validator(mode="after")
    def _builds(self) -> Optimizer:
        try:
            self.build()
        except ConfigError as error:
            raise ValueError(str(error)) from None
        return self


class Schedule(Section):
    """How the learning rate moves: a linear warm-up, then a decay."""

    shorthand = "name"

    name: Literal["constant", "linear", "cosine", "polynomial", "inverse_sqrt", "exponential", "step"] = (
        "constant"
    )
    warmup_steps: Optional[int] = Field(None, ge=0, description="Updates over which the rate rises.")
    warmup_ratio: Optional[float] = Field(None, ge=0, le=1, description="The same, as a share of the run.")
    final_factor: Optional[float] = Field(None, ge=0, le=1, description="The share of the rate at the end.")
    power: Optional[float] = Field(None, gt=0, description="The exponent of a polynomial decay.")
    gamma: Optional[float] = Field(None, gt=0, le=1, description="The factor of each drop.")
    milestones: Optional[List[int]] = Field(
        None, min_length=1, description="The update counts after which the rate drops."
    )

    @model_validator(mode="after")
    def _keys_fit_the_decay(self) -> Schedule:
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise ValueError("it has both warmup_steps and warmup_ratio; keep one")
        defaults = DECAYS[self.name].defaults
        for key in ("final_factor", "power", "gamma", "milestones"):
            if key not in defaults and getattr(self, key) is not None:
                users = " or ".join(name for name, decay in DECAYS.items() if key in decay.defaults)
                raise ValueError(f"it has {key}, which only a schedule named {users} can take")
            if key in defaults and defaults[key] is None and getattr(self, key) is None:
                raise ValueError(f"it needs {key} when its name is {self.name}")
        return self

    def factor(self, step: int, total: int) -> float:
        """What multiplies the learning rate in the update that follows `step` updates, out of `total`."""
        warmup = self.warmup_steps or round((self.warmup_ratio or 0) * total)
        if step < warmup:
            return (step + 1) / warmup
        decay = DECAYS[self.name]
        given = self.model_dump(include=set(decay.defaults), exclude_none=True)
        return decay.factor(Time(step, warmup, total), **{**decay.defaults, **given})


class Metric(_Buildable):
    """A metric by name, or a factory that returns `metric(outputs, labels)`."""

    shorthand = "name"
    origins = ("name", "factory")

    name: Optional[Literal["loss", "accuracy", "f1", "precision", "recall", "perplexity"]] = None


class Best(Section):
    """The metric that says which checkpoint is the best."""

    shorthand = "metric"

    metric: str
    mode: Optional[Literal["min", "max"]] = Field(
        None, description="By default min for a name that ends in loss, error or perplexity, else max."
    )

    @property
    def sign(self) -> int:
        """What turns the metric into a score to maximise."""
        lower = self.mode == "min" if self.mode else self.metric.endswith(("loss", "error", "perplexity"))
        return -1 if lower else 1


class Train(Section):
    """How long training runs, and what it leaves behind."""

    KEY_HINTS: ClassVar[Dict[str, str]] = {
        **dict.fromkeys(("lr", "learning_rate"), "it is called optimizer.lr"),
        **dict.fromkeys(("seed", "random_seed"), "it is called strategy.random_seed"),
        **dict.fromkeys(("max_grad_norm", "clip_grad_norm"), "it is called strategy.max_grad_norm"),
        **{key: f"it is called schedule.{key}" for key in ("warmup_steps", "warmup_ratio")},
        **{key: f"it is called data.{key}" for key in ("shuffle", "workers")},
        **{key: f"{key} is a section of its own, beside train" for key in ("schedule", "eval_strategy")},
        "metric_for_best_model": "it is called train.best",
        "early_stopping_patience": "it is called train.patience",
        "batch_size": "set train.global_batch_size or strategy.micro_batch_size",
    }

    epochs: Optional[int] = Field(None, ge=1, description="Passes over the training rows. By default one.")
    steps: Optional[int] = Field(None, ge=1, description="Weight updates, in place of epochs.")
    global_batch_size: Optional[int] = Field(
        None, ge=1, description="Rows in one update, over all processes. It sets accumulation_factor."
    )
    output_dir: Optional[str] = Field(None, description="The run's folder. By default runs/<job name>.")
    checkpoint_every: Optional[int] = Field(None, ge=1, description="Updates between checkpoints.")
    keep_last: Optional[int] = Field(None, ge=1, description="Checkpoints to keep. By default all.")
    eval_every: Optional[int] = Field(None, ge=1, description="Updates between evaluations.")
    metrics: List[Metric] = Field([], description="What evaluation reports beside the loss and the accuracy.")
    best: Optional[Best] = None
    patience: Optional[int] = Field(
        None, ge=1, description="Evaluations with no new best before the run stops."
    )
    init_from: Optional[str] = Field(
        None, description="A checkpoint or a run whose weights a new run starts from."
    )
    report_to: List[Literal["tensorboard"]] = Field([], description="Where the curves go, beside the logs.")

    @field_validator("metrics", "report_to", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def criterion(self) -> Optional[Best]:
        return self.best or (Best.model_validate("loss") if self.patience else None)

    @property
    def named_metrics(self) -> list[str]:
        names = [metric.name for metric in self.metrics] + [self.best and self.best.metric]
        return [name for name in METRICS if name in names]

    @model_validator(mode="after")
    def _has_one_length(self) -> Train:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("it has both epochs and steps; keep one")
        return self


class Generate(Section):
    """The generator of a language model: the arguments of `build_generator`."""

    KEY_HINTS: ClassVar[Dict[str, str]] = {
        key: f"it is called generate.defaults.{key}"
        for key in (
            "max_new_tokens",
            "do_sample",
            "temperature",
            "top_k",
            "top_p",
            "num_beams",
            "stop_strings",
        )
    }

    batch_size: Optional[int] = Field(None, ge=1, description="Rows on the device. Each beam takes one.")
    max_length: Optional[int] = Field(None, ge=2, description="Positions in a row, the prompt's included.")
    max_source_length: Optional[int] = Field(None, ge=1, description="Tokens that an encoder takes.")
    chunk_size: Optional[int] = Field(None, ge=0, description="Tokens of a prompt that one step reads.")
    candidates: Union[int, Literal["all"], None] = Field(
        None, description="The best logits that a row returns."
    )
    tokenizer: Optional[str] = Field(
        None, description="A tokenizer's name or folder. By default the model's."
    )
    defaults: Dict[str, Any] = Field({}, description="Settings such as max_new_tokens and temperature.")


@dataclass
class _Origin:
    """Jobs with the same keys are equal, wherever each was read from."""

    file: Optional[Path] = field(default=None, compare=False)


class Job(Section):
    """An ipu_kit job: a model, its data, and how to run them on IPUs."""

    format_version: Literal[1] = 1
    model: Model
    data: Data = Field(default_factory=lambda: Data.model_validate({}))
    loss: Optional[Loss] = None
    target: Optional[str] = Field(None, description="The array that holds the labels.")
    optimizer: Optional[Optimizer] = None
    schedule: Optional[Schedule] = None
    strategy: StrategyOptions = Field(default_factory=lambda: StrategyOptions.model_validate({}))
    eval_strategy: Optional[StrategyOptions] = Field(
        None, description="Changes to `strategy` for evaluation and inference."
    )
    train: Train = Field(default_factory=lambda: Train.model_validate({}))
    generate: Optional[Generate] = None

    _origin: _Origin = PrivateAttr(default_factory=_Origin)

    @property
    def file(self) -> Optional[Path]:
        """The file that `load_job` read."""
        return self._origin.file

    def note_file(self, file: Path) -> None:
        self._origin = _Origin(file)

    @property
    def output_dir(self) -> Path:
        return Path(self.train.output_dir or "runs")

    @property
    def has_rows(self) -> bool:
        return self.data.may_have("train") or self.data.may_have("eval")

    @property
    def seed(self) -> int:
        return self.strategy.random_seed or 0


def require_job(job: object) -> None:
    if not isinstance(job, Job):
        raise ConfigError(f"The job must be a Job, not {type(job).__name__}. Read its file with `load_job`.")
