"""What `IpuStrategy.build_generator`, `check_generator`, `plan_generator` and `export_generator` do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Optional, Union

import torch
from pydantic import BaseModel, Field
from typing_extensions import Annotated

from ipu_kit.backends.base import open_backend
from ipu_kit.capture.bundle import Bundle, write_bundle
from ipu_kit.config.types import STRICT, Count, expecting, plain
from ipu_kit.config.validation import reported
from ipu_kit.errors import ConfigError, IpuKitError, ModelError, Problem, raise_problems, warn
from ipu_kit.generation import bundle
from ipu_kit.generation.generator import Generator, is_enough
from ipu_kit.generation.settings import Settings, read_settings
from ipu_kit.generation.step_graph import StepSizes, step_graph
from ipu_kit.generation.text import Tokenizer
from ipu_kit.generation.token_model import RECURRENT, TokenModel
from ipu_kit.graph.updates import updates
from ipu_kit.host.launch import current_launch
from ipu_kit.plan.report.wording import megabytes
from ipu_kit.prepare.advice import make_plan, memory_problems
from ipu_kit.prepare.frontend import Lowered
from ipu_kit.prepare.prepared import Prepared, prepare
from ipu_kit.prepare.request import Request
from ipu_kit.session.session import Session

if TYPE_CHECKING:
    from ipu_kit.plan import Plan
    from ipu_kit.strategy import IpuStrategy

_DEFAULT_CHUNK = 32
_DEFAULT_CANDIDATES = 64  # enough for transformers' default top_k of 50
_BATCHING = {"batches_per_step": 1, "accumulation_factor": 1, "enable_pipelining": False}
_TRAINING = ("micro_batch_size", "is_training", "enable_gradient_accumulation")


class Shapes(BaseModel):
    """The sizes that a generator is compiled for."""

    model_config = STRICT

    batch_size: Optional[Count] = None
    max_length: Optional[Annotated[int, Field(ge=2, le=2**24)]] = None
    max_source_length: Optional[Count] = None
    chunk_size: Optional[Annotated[int, Field(ge=0, le=2**24)]] = None
    candidates: Annotated[Union[Count, Literal["all"], None], expecting("a count or 'all'")] = None


@dataclass(frozen=True)
class Design:
    """All that a generator is compiled from."""

    strategy: IpuStrategy
    model: TokenModel
    sizes: StepSizes
    tokenizer: Tokenizer | None

    def lowered(self) -> Lowered:
        raise_problems(self.model.graph.problems)
        return Lowered(Request(None), step_graph(self.model, self.sizes), None, None)

    def prepared(self) -> Prepared:
        return prepare(self.strategy, self.lowered())

    def add_files(self, folder: Path) -> None:
        bundle.add_files(self.model, self.tokenizer, folder)

    def open(self, sizes: StepSizes) -> Session:
        prepared, launch = replace(self, sizes=sizes).prepared(), current_launch()
        raise_problems(prepared.graph.problems)
        return Session(prepared, open_backend(prepared, Request(None), launch), None, launch)


def design(
    strategy: IpuStrategy,
    model: Any,
    *,
    tokenizer: Any = None,
    source_example: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    **sizes: Any,
) -> Design:
    """`defaults` go on top of the model's generation_config."""
    with reported(Shapes):
        shapes = Shapes.model_validate(plain(sizes))
    rows, strategy = shapes.batch_size or strategy.micro_batch_size, _for_one_step(strategy)
    tokenizer = None if tokenizer is None else Tokenizer.of(tokenizer)
    if isinstance(model, Bundle):
        token_model, stored = bundle.read(model, shapes.max_length, shapes.max_source_length)
        tokenizer = tokenizer or stored
    else:
        token_model = _capture(strategy, model, shapes, source_example)
    config = {**token_model.facts.generation_config, **plain(defaults or {})}
    settings = read_settings(token_model.facts.generation_config, defaults or {})
    token_model = replace(token_model, facts=replace(token_model.facts, generation_config=config))
    chunk, candidates = (
        _chunk_size(token_model, shapes.chunk_size),
        _candidates(shapes, settings, token_model),
    )
    return Design(strategy, token_model, StepSizes(rows or settings.num_beams, chunk, candidates), tokenizer)


def _candidates(shapes: Shapes, defaults: Settings, model: TokenModel) -> int | None:
    if shapes.candidates is not None:
        return None if shapes.candidates == "all" else shapes.candidates
    # A penalty makes room for other tokens among the top_k.
    is_open = defaults.do_sample and defaults.repetition_penalty != 1
    fits = not is_open and is_enough(_DEFAULT_CANDIDATES, defaults, model.facts.vocab_size)
    return _DEFAULT_CANDIDATES if fits else None


def _capture(
    strategy: IpuStrategy, model: Any, shapes: Shapes, example: Mapping[str, Any] | None
) -> TokenModel:
    if not isinstance(model, torch.nn.Module) or not getattr(model, "can_generate", bool)():
        raise ModelError(
            f"A generator needs a transformers model that has `generate`, or a Bundle of one, and this is a "
            f"{type(model).__name__}. Load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM."
        )
    from ipu_kit.generation.hf_model import capture_token_model  # A bundle needs no transformers.

    return capture_token_model(strategy, model, shapes.max_length, shapes.max_source_length, example)


def _chunk_size(model: TokenModel, asked: int | None) -> int:
    if model.ports(RECURRENT):
        if asked:
            raise ConfigError(
                "This model has a recurrent state, and so reads token by token. Leave chunk_size out."
            )
        return 0
    return min(_DEFAULT_CHUNK if asked is None else asked, model.facts.max_length - 2)


def _for_one_step(strategy: IpuStrategy) -> IpuStrategy:
    """Each token needs the one before, so there is nothing to pipeline or to batch within a run."""
    if strategy.runtime != "popart":
        raise ConfigError("A generator needs runtime 'popart', which keeps the cache on the device.")
    if current_launch().world_size > 1:
        raise ConfigError("A generator runs in one process. Start it without a launcher.")
    if strategy.replicated_graph_count > 1:
        raise ConfigError(
            f"replicated_graph_count is {strategy.replicated_graph_count}, but a generator is one replica. Raise "
            "batch_size, or build several generators."
        )
    if unused := [name for name, neutral in _BATCHING.items() if getattr(strategy, name) != neutral]:
        warn(
            f"A generator takes one token at a time through all its IPUs, and leaves out {', '.join(unused)}."
        )
    options = {
        name: value for name, value in strategy.to_dict().items() if name not in (*_BATCHING, *_TRAINING)
    }
    return type(strategy)(**options)


def build_generator(strategy: IpuStrategy, model: Any, **options: Any) -> Generator:
    made = design(strategy, model, **options)
    return Generator(made.model, made.sizes, made.tokenizer, made.open)


def check_generator(strategy: IpuStrategy, model: Any, **options: Any) -> list[Problem]:
    try:
        prepared = design(strategy, model, **options).prepared()
    except IpuKitError as error:
        return error.problems or [
            Problem("config" if isinstance(error, ConfigError) else "capture", str(error))
        ]
    cache = megabytes(sum(prepared.graph.types[name].nbytes for name in updates(prepared.graph)))
    advice = f"The cache takes {cache}, in proportion to batch_size and max_length."
    too_large = [replace(problem, fix=f"{advice} {problem.fix}") for problem in memory_problems(prepared)]
    return [*prepared.graph.problems, *too_large]


def plan_generator(strategy: IpuStrategy, model: Any, **options: Any) -> Plan:
    made = design(strategy, model, **options)
    return make_plan(made.strategy, made.lowered())


def export_generator(strategy: IpuStrategy, model: Any, directory: Any, **options: Any) -> None:
    made = design(strategy, model, **options)
    raise_problems(made.prepared().graph.problems)
    write_bundle(Path(directory), [], made.add_files, generation=made.model.graph)
