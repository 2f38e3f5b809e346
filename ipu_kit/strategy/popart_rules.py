"""The rules for options that go straight to PopART, whether by a Paddle alias or in `popart_options`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ipu_kit.strategy.session_options import (
    OUTER_SCHEDULE,
    STATE_SHARDING,
    STATE_STORAGE,
    accumulates,
    derived_values,
    requested_values,
    requests,
)

if TYPE_CHECKING:
    from ipu_kit.strategy.ipu_strategy import IpuStrategy

_FEWEST_IO_TILES, _TILES = 32, 1472
_SERIAL, _SHARDED = "AccumulateOuterFragmentSchedule.Serial", "ReplicatedTensorSharding.On"
_SCALING = "automaticLossScalingSettings"
# The option from which each PopART option follows.
_SOURCES = {
    "accumulationAndReplicationReductionType": "gradient_reduction",
    "accumulationFactor": "accumulation_factor",
    "autoRecomputation": "auto_recomputation",
    "automaticLossScalingSettings.enabled": "loss_scaling",
    "cachePath": "cache_path",
    "convolutionOptions": "enable_half_partial",
    "enableEngineCaching": "cache_path",
    "enableFloatingPointChecks": "enable_floating_point_checks",
    "enableGradientAccumulation": "accumulation_factor",
    "enableLoadAndOffloadRNGState": "enable_stochastic_rounding",
    "enablePipelining": "enable_pipelining",
    "enableReplicatedGraphs": "replicated_graph_count",
    "enableStochasticRounding": "enable_stochastic_rounding",
    "partialsTypeMatMuls": "enable_half_partial",
    "replicatedGraphCount": "replicated_graph_count",
    STATE_SHARDING: "replicated_tensor_sharding",
    STATE_STORAGE: "optimizer_state_offchip",
}
# Why the others are not the user's to set.
_REASONS = {
    "compileEngine": "a session needs its executable",
    "constantWeights": "weights stay loadable after a compile",
    "createImplicitPipeliningFwdOnlyProgram": "no session runs that program",
    "disableOptimizerStateTensorStreams": "checkpoints read the optimizer's state",
    "virtualGraphMode": "the placement decides it (see scopes and auto_split)",
}
# Switched on with a factor of 1, these change nothing.
_HARMLESS_WHEN_TRUE = ("enableGradientAccumulation", "enableReplicatedGraphs")


def popart_option_faults(
    strategy: IpuStrategy, training: bool | None, replica_size: int | None
) -> list[tuple[str, str]]:
    """(message, fix) for each broken rule."""
    return [
        *_against_derived(strategy, replica_size),
        *_set_twice(strategy),
        *_refused_by_popart(strategy, training),
        *_out_of_range(requested_values(strategy)),
        *_lacking_partner(strategy, training),
        *_batch_serialization(strategy, training),
        *(
            _loss_scale_settings(requested_values(strategy))
            if training and strategy.loss_scaling == "auto"
            else ()
        ),
    ]


def _fixed_values(strategy: IpuStrategy, replica_size: int | None) -> dict[str, Any]:
    # Judged as for training, since the same strategy also serves inference, where less is derived.
    fixed = {
        "autoRecomputation": "RecomputationType.NoRecompute",
        "automaticLossScalingSettings.enabled": False,
        "cachePath": strategy.cache_path,
        "compileEngine": True,
        "createImplicitPipeliningFwdOnlyProgram": False,
        "disableOptimizerStateTensorStreams": False,
        "enableEngineCaching": strategy.cache_path is not None,
        **derived_values(
            strategy, training=True, ipus_per_replica=replica_size or 1, pipelined=strategy.enable_pipelining
        ),
    }
    if replica_size is None:
        del fixed["virtualGraphMode"]
    return fixed


def _against_derived(strategy: IpuStrategy, replica_size: int | None) -> Iterator[tuple[str, str]]:
    fixed = _fixed_values(strategy, replica_size)
    for name, path, value in requests(strategy):
        if path not in fixed or not _clash(value, fixed[path]) or (value and path in _HARMLESS_WHEN_TRUE):
            continue
        if path in _REASONS:
            yield f"{name} asks for {value}, but must be {fixed[path]}: {_REASONS[path]}.", "Leave it out."
            continue
        source = _SOURCES[path]
        wanted = "loss_scaling to 'auto' or a number" if source == "loss_scaling" else source
        yield (
            f"{name} asks for {value}, which contradicts {source}={getattr(strategy, source)!r}.",
            f"Leave it out and set {wanted}, from which it follows.",
        )


def _set_twice(strategy: IpuStrategy) -> Iterator[tuple[str, str]]:
    seen: dict[str, tuple[str, Any]] = {}
    for name, path, value in requests(strategy):
        first_name, first_value = seen.setdefault(path, (name, value))
        if _clash(first_value, value):
            yield f"{first_name} and {name} give PopART's {path} different values.", "Keep one of them."


def _clash(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return any(other.get(key, item) != item for key, item in one.items())
    return one != other


def _refused_by_popart(strategy: IpuStrategy, training: bool | None) -> Iterator[tuple[str, str]]:
    values = requested_values(strategy)
    if training and values.get("enableVariablesCaching") is False:
        yield (
            "enableVariablesCaching is off, so the saved executable, from which hardware always starts, would lack "
            "the optimizer's values.",
            "Leave it out.",
        )
    replicas = strategy.replicated_graph_count
    spread = values.get("globalReplicationFactor", 1), values.get("globalReplicaOffset", 0)
    if values.get("enableDistributedReplicatedGraphs") and spread != (replicas, 0):
        yield (
            "enableDistributedReplicatedGraphs, globalReplicationFactor and globalReplicaOffset follow from the "
            "launcher.",
            "Leave them out, and start the processes with poprun or torchrun.",
        )
    if values.get("executionPhaseSettings.phases", 0) > 1:
        yield (
            "execution_phase_settings.phases is above 1, but scopes cannot assign execution phases.",
            "Leave it out, and pipeline the model or move its optimizer state off chip.",
        )
    if strategy.enable_pipelining:
        yield from _refused_in_a_pipeline(values, clips=bool(training and strategy.max_grad_norm))


def _out_of_range(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    tiles = values.get("numIOTiles", 0)
    if tiles and (tiles < _FEWEST_IO_TILES or tiles % 2):
        nearest = max(_FEWEST_IO_TILES, tiles + tiles % 2)
        yield f"num_io_tiles is {tiles}, but must be even and at least {_FEWEST_IO_TILES}.", f"Use {nearest}."
    elif tiles >= _TILES:
        yield f"num_io_tiles is {tiles}, but an IPU has {_TILES} tiles in all.", "Use 32 to 192."
    depths = {
        f"bufferingDepthMap[{name!r}]": depth for name, depth in values.get("bufferingDepthMap", {}).items()
    }
    for name, depth in {"defaultBufferingDepth": values.get("defaultBufferingDepth"), **depths}.items():
        if depth == 0:
            yield f"{name} is 0, but a stream needs a buffer.", "Use 1 or more."


def _users_names(strategy: IpuStrategy) -> dict[str, str]:
    return {path: name for name, path, _ in requests(strategy)}


def _lacking_partner(strategy: IpuStrategy, training: bool | None) -> Iterator[tuple[str, str]]:
    """Options that PopART takes only with, or only without, another."""
    values = requested_values(strategy)
    names = _users_names(strategy)
    is_implicit = strategy.enable_pipelining and not _is_explicit(values)
    # In an implicit pipeline no partner would help aliasZeroCopy, and another rule says so.
    partners = {
        "enableExplicitMainLoops": "useHostCopyOps",
        **({} if is_implicit else {"aliasZeroCopy": "explicitRecomputation"}),
    }
    for option, partner in partners.items():
        if values.get(option) and not values.get(partner):
            yield (
                f"{names[option]} needs PopART's {partner}.",
                f"Turn {partner} on in popart_options, or leave it out.",
            )
    merging = "replicatedCollectivesSettings.prepareScheduleForMergingCollectives"
    clips = training and strategy.enable_pipelining and strategy.max_grad_norm  # which changes the default
    if values.get(merging) and values.get(OUTER_SCHEDULE, "" if clips else _SERIAL) == _SERIAL:
        yield f"{names[merging]} excludes the Serial {OUTER_SCHEDULE}.", "Set that to OverlapMemoryOptimized."
    if not training or not accumulates(strategy):
        return
    sharding = STATE_SHARDING.replace("optimizerState", "accumulator")
    shards_state = strategy.replicated_tensor_sharding or values.get(STATE_SHARDING) == _SHARDED
    if values.get(sharding) == _SHARDED and strategy.replicated_graph_count > 1 and not shards_state:
        yield f"{names[sharding]} shards the accumulators alone, which PopART cannot.", "Leave it out."
    if _is_explicit(values) and strategy.loss_scaling == "auto":
        yield (
            f"PopART cannot combine {names['enableExplicitMainLoops']} with accumulation and loss_scaling='auto'.",
            "Leave it out, or set loss_scaling to a number.",
        )


def _batch_serialization(strategy: IpuStrategy, training: bool | None) -> Iterator[tuple[str, str]]:
    values, name = requested_values(strategy), "batchSerializationSettings"
    factor = values.get(f"{name}.factor", 0)
    loops = values.get(f"{name}.method") == "BatchSerializationMethod.Loop"
    is_late = values.get(f"{name}.transformContext", "").endswith(("Backward", "Bwd"))
    if training and (loops or factor > 1) and not is_late:
        culprit = f"{name}.{'method' if loops else 'factor'}"
        yield (
            f"{_users_names(strategy)[culprit]} splits the batch before the backward pass is made, "
            "and PopART then fails to make it.",
            "Leave it out, and trade micro_batch_size for accumulation_factor.",
        )


def _loss_scale_settings(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name in ("binEdgeLocation", "thresholdUpperCountProportion"):
        value = values.get(f"{_SCALING}.{name}", 0)
        if not 0 <= value <= 1:
            yield f"{_SCALING}.{name} is {value}.", "Use a number from 0 to 1."
    by_name = values.get(f"{_SCALING}.gradientTensorTrackingMethod", "").endswith("UserSpecifiedTensors")
    if by_name != bool(values.get(f"{_SCALING}.toTrackTensors")):
        yield (
            f"In {_SCALING}, toTrackTensors and the method GradientsOfUserSpecifiedTensors go together.",
            "Set both, or neither.",
        )


def _is_explicit(values: dict[str, Any]) -> bool:
    return bool(values.get("useHostCopyOps") and values.get("enableExplicitMainLoops"))


def _refused_in_a_pipeline(values: dict[str, Any], clips: bool) -> Iterator[tuple[str, str]]:
    is_explicit = _is_explicit(values)
    if is_explicit and not values.get("explicitRecomputation"):
        yield (
            "use_host_copy_ops with enable_explicit_main_loops makes the pipeline explicit, which PopART "
            "runs only with explicit_recomputation.",
            "Turn explicit_recomputation on.",
        )
    if not is_explicit and values.get("aliasZeroCopy"):
        yield "PopART cannot combine alias_zero_copy with enable_pipelining.", "Leave alias_zero_copy out."
    if clips and values.get(OUTER_SCHEDULE) == _SERIAL:
        yield (
            f"PopART cannot apply max_grad_norm in a pipeline while {OUTER_SCHEDULE} is Serial.",
            "Leave the schedule out.",
        )
