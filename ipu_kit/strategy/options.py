"""Every option of a strategy, with its type, range and default. Cross-field rules are in `rules.py`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, ClassVar, Dict, List, Literal, Optional, Union

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, create_model, model_validator
from pydantic.json_schema import SkipJsonSchema, WithJsonSchema
from typing_extensions import Annotated, TypedDict

from ipu_kit.config.types import STRICT, Count, Index, IpuCount, Positive, Proportion, Text, expecting, plain
from ipu_kit.config.validation import shown
from ipu_kit.strategy.paddle_aliases import REFUSED_NAMES, alias_fields, flatten_groups
from ipu_kit.strategy.popart_patterns import check_patterns
from ipu_kit.strategy.popart_types import check_popart_options, enum_member
from ipu_kit.strategy.scope_patterns import check_pattern
from ipu_kit.strategy.scope_settings import Scopes

# The options that are dicts, empty by default, which users may edit in place.
MAPPING_OPTIONS = ("scopes", "layer_counts", "popart_options", "patterns", "custom_ops")

_STATE_TYPES = {"FLOAT": ("float", "fp32", "float32"), "FLOAT16": ("float16", "fp16", "half")}
# What PopTorch, optimum and Graphcore's examples call our options.
_SYNONYMS = {
    "accumulation_factor": "gradient_accumulation gradient_accumulation_steps",
    "available_memory_proportion": "matmul_proportion",
    "batches_per_step": "device_iterations",
    "cache_path": "executable_cache_dir",
    "enable_fp16": "fp16 half precision",
    "enable_half_partial": "enable_half_partials",
    "micro_batch_size": "batch_size",
    "random_seed": "seed",
    "replicated_graph_count": "replicas replication_factor",
    "replicated_tensor_sharding": "enable_rts",
}


def _state_type(value: Any) -> str | None:
    if value is None:
        return None
    for name, spellings in _STATE_TYPES.items():
        if str(value).lower().replace("torch.", "") in spellings:
            return name
    raise ValueError(f"expected 'FLOAT' (fp32) or 'FLOAT16' (fp16), got {shown(value)}")


def _recomputation(value: Any) -> str | None:
    return None if value is None else enum_member("RecomputationType", value)


def _one_for_all(proportions: Any) -> Any:
    return proportions[0] if isinstance(proportions, list) and len(proportions) == 1 else proportions


class CustomOp(TypedDict, total=False):
    __pydantic_config__ = STRICT  # type: ignore[misc]

    popart_op: Optional[Text]
    domain: Text
    version: Count
    library: Optional[Text]
    function: SkipJsonSchema[Optional[Callable[..., Any]]]


def _full_custom_ops(ops: dict[str, Any]) -> dict[str, Any]:
    defaults = {"popart_op": None, "domain": "custom.ops", "version": 1, "library": None, "function": None}
    return {name: {**defaults, **op, "popart_op": op.get("popart_op") or name} for name, op in ops.items()}


StateType = Annotated[
    Optional[str],
    BeforeValidator(_state_type),
    WithJsonSchema({"enum": [*_STATE_TYPES, *_STATE_TYPES["FLOAT"], *_STATE_TYPES["FLOAT16"], None]}),
]
Recomputation = Annotated[
    Optional[str], BeforeValidator(_recomputation), WithJsonSchema({"type": ["string", "integer", "null"]})
]
LossScaling = Annotated[Union[Positive, Literal["auto"]], expecting("a number above 0, or 'auto'")]
Proportions = Annotated[
    Union[Proportion, Annotated[List[Proportion], Field(min_length=1)], None],
    expecting("a number above 0 and at most 1, or a list of them with one for each IPU"),
    AfterValidator(_one_for_all),
]

if TYPE_CHECKING:
    _PaddleAliases = BaseModel
else:
    _PaddleAliases = create_model("_PaddleAliases", __config__=STRICT, **alias_fields())


def _option(default: Any, description: str) -> Any:
    return Field(default, description=description)


class StrategyOptions(_PaddleAliases):
    """How a model is batched, placed, compiled and run."""

    KEY_HINTS: ClassVar[Dict[str, str]] = {
        **REFUSED_NAMES,
        **{other: f"it is called {ours}" for ours, others in _SYNONYMS.items() for other in others.split()},
    }

    micro_batch_size: Optional[Count] = _option(None, "Rows in one micro-batch; by default the example's.")
    accumulation_factor: Count = _option(1, "Micro-batches whose gradients are averaged into one update.")
    replicated_graph_count: IpuCount = _option(1, "Data-parallel copies of the model.")
    batches_per_step: Count = _option(1, "Updates, or inference batches, in one call to the device.")
    loss_normalization: Literal["micro_batch", "update"] = _option(
        "micro_batch", "Average a loss over the targets of each micro-batch, or over those of a whole update."
    )
    gradient_reduction: Literal["mean", "sum"] = _option("mean", "How an update joins its micro-batches.")
    keep_module_modes: bool = _option(False, "Leave each module in its train or eval mode.")
    is_training: Optional[bool] = _option(None, "If set, the build must agree with it.")

    num_ipus: Optional[IpuCount] = _option(None, "IPUs over all replicas; by default what the model needs.")
    enable_pipelining: bool = _option(False, "Overlap the stages; without it the IPUs take turns.")
    enable_manual_shard: Optional[bool] = _option(None, "If set, the placement must agree with it.")
    scopes: Scopes = _option({}, "Glob patterns on scope paths, and the settings of what they match.")
    layer_counts: Dict[Annotated[str, AfterValidator(check_pattern)], Index] = _option(
        {},
        "Patterns of layer lists that `scopes` numbers as one list, and how many there must be, or 0 for any.",
    )
    auto_split: bool = _option(False, "Choose the cuts between IPUs automatically.")
    chunks_per_ipu: IpuCount = _option(1, "Interleaved chunks that auto_split gives each IPU.")
    mesh: Optional[Annotated[List[IpuCount], Field(min_length=1)]] = _option(
        None, "The shape of the IPU mesh over which tensors are sharded."
    )

    enable_fp16: bool = _option(False, "Hold weights and activations in fp16.")
    enable_half_partial: bool = _option(False, "Keep matmul and convolution partial sums in fp16.")
    enable_stochastic_rounding: bool = _option(False, "Round fp16 results at random, without bias.")
    enable_floating_point_checks: bool = _option(False, "Stop at the first NaN or infinity.")
    loss_scaling: LossScaling = _option(1.0, "A factor that keeps fp16 gradients in range, or 'auto'.")
    variable_loss_scaling: bool = _option(False, "Let session.loss_scaling be changed between runs.")
    value_guards: bool = _option(
        False,
        "Compile in the values that forward reads from the example's tensors, and check them in every run.",
    )
    random_seed: Optional[Annotated[int, Field(ge=0, lt=2**64)]] = _option(None, "Seeds the device.")

    available_memory_proportion: Proportions = _option(
        None, "The share of memory for matmul temporaries: one number, or one for each IPU."
    )
    auto_recomputation: Recomputation = _option(None, "Standard, NormOnly, Pipeline or RecomputeAll.")
    optimizer_state_offchip: bool = _option(False, "Keep optimizer state in streaming memory.")
    replicated_tensor_sharding: bool = _option(False, "Divide optimizer state among the replicas.")

    accum_type: StateType = _option(None, "The dtype of accumulated gradients.")
    accl1_type: StateType = _option(None, "The dtype of the optimizer's first state tensor.")
    accl2_type: StateType = _option(None, "The dtype of the optimizer's second state tensor.")
    accl3_type: StateType = _option(None, "The dtype of the optimizer's third state tensor.")
    max_weight_norm: Optional[Annotated[float, Field(ge=0)]] = _option(None, "LAMB's cap on a weight's norm.")
    use_no_bias_optimizer: bool = _option(False, "Leave out Adam's and LAMB's bias correction.")
    max_grad_norm: Optional[Positive] = _option(None, "Clip gradients to this global norm.")

    device: Literal["auto", "ipu", "ipu_model", "emulator", "offline"] = _option("auto", "Where to run.")
    target: Literal["gc200", "bow", "c600"] = _option("gc200", "The IPU to assume when none is visible.")
    runtime: Literal["popart", "poptorch"] = _option("popart", "The framework that runs the model.")
    attach_timeout: Annotated[float, Field(ge=0)] = _option(0.0, "Seconds to wait for busy IPUs.")
    compile_timeout: Optional[Positive] = _option(None, "Seconds after which a compile is stopped.")
    compile_stall_warning: Positive = _option(600.0, "Seconds without compile progress before a warning.")
    cache_path: Optional[Text] = _option(None, "The folder of the executable cache.")
    profile_dir: Optional[Text] = _option(None, "The folder for a PopVision profile.")
    dump_dir: Optional[Text] = _option(None, "The folder for a copy of what each compile gives PopART.")
    compilation_progress_logger: SkipJsonSchema[Optional[Callable[[int, int], Any]]] = _option(
        None, "Called as fn(progress, total) during a compile."
    )

    popart_options: Annotated[Dict[str, Any], AfterValidator(check_popart_options)] = _option(
        {}, "Any other attribute of PopART's SessionOptions, by its dotted path."
    )
    patterns: Annotated[Dict[str, bool], AfterValidator(check_patterns)] = _option(
        {}, "PopART's graph patterns to switch on or off."
    )
    custom_ops: Annotated[Dict[Text, CustomOp], AfterValidator(_full_custom_ops)] = _option(
        {}, "Custom operators, by their name in the model."
    )

    @model_validator(mode="before")
    @classmethod
    def _as_plain_data(cls, options: Any) -> Any:
        if not isinstance(options, Mapping):
            return options
        flat = flatten_groups(plain(options))
        return {key: {} if key in MAPPING_OPTIONS and value is None else value for key, value in flat.items()}

    def explicit(self) -> dict[str, Any]:
        """The options that were given, as keywords for `IpuStrategy`."""
        return {name: plain(value) for name, value in vars(self).items() if name in self.model_fields_set}


def with_paths_under(folder: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of checked `options` in which relative paths start from `folder`."""
    result = plain(options)
    holders = [(result, "cache_path"), (result, "profile_dir"), (result, "dump_dir")]
    holders += [(op, "library") for op in result.get("custom_ops", {}).values()]
    for holder, key in holders:
        if holder.get(key):
            holder[key] = str(folder / os.path.expanduser(holder[key]))
    return result
