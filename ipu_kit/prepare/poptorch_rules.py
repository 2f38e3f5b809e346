"""What a build must not ask of PopTorch. It needs no SDK, so the emulator is as strict when it stands in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Graph, Scope
from ipu_kit.graph.relayout import weight_behind
from ipu_kit.graph.scope_settings import LOSS_SCOPE, ScopeTable
from ipu_kit.graph.stages import ipus_used
from ipu_kit.optim.binding import BoundOptimizer
from ipu_kit.optim.settings import StateSettings
from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.prepare.passes import default_precision, place
from ipu_kit.strategy import popart_types
from ipu_kit.strategy.paddle_aliases import as_paddle_value
from ipu_kit.strategy.rules import ipus_per_replica
from ipu_kit.strategy.session_options import requests, shards_over_replicas

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


USE_POPART = "Leave it out, or use runtime='popart'."
LOCATIONS = {
    "activationTensorLocationSettings": "setActivationLocation",
    "weightTensorLocationSettings": "setWeightLocation",
    "optimizerStateTensorLocationSettings": "setOptimizerLocation",
    "accumulatorTensorLocationSettings": "setAccumulatorLocation",
}
_MOST_IO_TILES = 192
# The beginnings of the paths for which PopTorch 3.4 has no setter (popart_compiler/source/SessionOptions.cpp).
_UNREACHABLE = (
    "_enableRngStateManagement",
    "automaticLossScalingSettings.toTrackTensors",
    "bufferingDepthMap",
    "createImplicitPipeliningFwdOnlyProgram",
    "enableConstantFoldingOfMultipleConsumers",
    "enableEfficientOverlapIOTopoCons",
    "enableVariablesCaching",
    "executionPhaseSettings.accumulatorIOSchedule",
    "executionPhaseSettings.activationIOSchedule",
    "executionPhaseSettings.optimizerStateIOSchedule",
    "executionPhaseSettings.schedule",
    "executionPhaseSettings.weightIOSchedule",
    "experimentalSettings.",
    "replicatedCollectivesSettings.mergeAllGatherCollectives",
    "replicatedCollectivesSettings.mergeReduceScatterCollectives",
    "stashAllTensorsInferencePipeline",
    "tensorLocationSettingsOverride",
    "throwIfLog2ScaleTensorNotInRange",
    "useLoopCandidateCreator",
    "virtualGraphSplitRatios",
    *(f"{location}.location.shardingDomain." for location in LOCATIONS),
)


def native_value(path: str, value: Any) -> Any:
    """The parser picks its setter by the Python type: an enum is an int, and a list holds text."""
    if popart_types.leaves()[path]["type"] in popart_types.TEXT_TYPES:
        return value
    value = as_paddle_value(value)
    return [str(item) for item in value] if isinstance(value, list) else value


def obstacle(path: str, value: Any) -> str:
    """Why PopTorch cannot be given this value, if it cannot."""
    if path.startswith(_UNREACHABLE):
        return f"PopTorch cannot set PopART's {path}"
    if type(value) is int and value < 0:
        return "PopTorch cannot pass a negative number to PopART"
    if path == "numIOTiles" and value > _MOST_IO_TILES:
        return f"PopTorch allows at most {_MOST_IO_TILES} IO tiles"
    return ""


def option_problems(strategy: IpuStrategy, *, training: bool) -> list[Problem]:
    """The options that PopTorch cannot honour, whatever the model."""
    return [Problem("config", message, fix) for message, fix in _option_faults(strategy, training)]


def _option_faults(strategy: IpuStrategy, training: bool) -> Iterator[tuple[str, str]]:
    for name, path, value in requests(strategy):
        reason = obstacle(path, value)
        # PopART's default holds without being passed on.
        if reason and value != popart_types.default_of(path):
            yield f"{name} is {value!r}, but {reason}.", USE_POPART
        if path == "enableLoadAndOffloadRNGState" and not value:
            yield f"{name} is off, but PopTorch reads the random state whenever it detaches.", USE_POPART
    if strategy.mesh and max(strategy.mesh) > 1:
        yield "mesh is set, but PopTorch cannot shard a tensor over IPUs.", USE_POPART
    if strategy.custom_ops:
        yield "custom_ops is set, but PopTorch would trace the operator's Python placeholder.", USE_POPART
    if strategy.value_guards:
        yield "value_guards is set, but under PopTorch a model cannot read a tensor's value.", USE_POPART
    if strategy.compile_timeout is not None:
        yield "compile_timeout is set, but a compile by PopTorch cannot be stopped.", USE_POPART
    if strategy.patterns and not training:
        yield (
            "patterns is set, but PopTorch ignores patterns in inference.",
            "Infer with strategy.copy(patterns={}), or use runtime='popart'.",
        )


_IMPOSSIBLE = {"shard": "shard a tensor over IPUs", "quantize": "run quantised weights"}
_ON_A_MODULE = "Set it on a module instead, or use runtime='popart'."


def poptorch_problems(strategy: IpuStrategy, graph: Graph, optimizer: BoundOptimizer | None) -> list[Problem]:
    """`graph` is lowered, and has been through no other pass."""
    table, placed = ScopeTable(strategy.scopes), place(strategy, graph)
    recomputes = graph.training and (
        strategy.auto_recomputation not in (None, "NoRecompute")
        or any(table.own(scope).get("recompute") for scope in graph.scopes)
    )
    precision = default_precision(strategy, graph) or "fp32"
    problems = option_problems(strategy, training=graph.training)
    if optimizer is not None:
        problems += optimizer_problems(optimizer.spec, StateSettings.from_strategy(strategy))
    if graph.training and strategy.accumulation_factor == 1 and shards_over_replicas(strategy):
        message = "Tensors are sharded over the replicas, which under PopTorch needs gradient accumulation."
        problems.append(
            Problem("config", message, "Set accumulation_factor to 2 or more, or use runtime='popart'.")
        )
    for scope in graph.scopes:
        faults = _scope_faults(scope, table, precision, recomputes)
        problems += [Problem("config", message, fix, str(scope)) for message, fix in faults]
    return [*problems, *_serialized_tables(placed), *_spare_ipus(strategy, placed)]


def _scope_faults(
    scope: Scope, table: ScopeTable, precision: str, recomputes: bool
) -> Iterator[tuple[str, str]]:
    own = table.own(scope)
    inherited = {key: value for link in scope.chain()[:-1] for key, value in table.own(link).items()}
    in_force = {"precision": precision, **inherited}
    new = {key: value for key, value in own.items() if value != in_force.get(key)}
    for setting, action in _IMPOSSIBLE.items():
        if new.get(setting):
            yield f"`{setting}` is set here, but PopTorch cannot {action}.", USE_POPART
    if recomputes and new.get("recompute") is False:
        yield "`recompute` is off here, but PopTorch recomputes everything between checkpoints.", USE_POPART
    # Casts and checkpoints go on a scope's arguments and results, which a `with` block does not have.
    if scope.module_paths:
        return
    if "precision" in new and scope.path != (LOSS_SCOPE,):
        yield "`precision` is set on a named block, whose inputs cannot be cast for PopTorch.", _ON_A_MODULE
    if recomputes and new.get("recompute"):
        yield (
            "`recompute` is set on a named block, whose results cannot be marked for PopTorch.",
            _ON_A_MODULE,
        )


def _serialized_tables(graph: Graph) -> Iterator[Problem]:
    producers = graph.producers()
    for node in graph.nodes:
        factor = node.settings.get("serialize", {}).get("factor", 1)
        if factor > 1 and node.op == "Gather" and weight_behind(graph, producers, node.inputs[0]):
            fix = "Set it on linear layers only, or use runtime='popart'."
            yield node.problem(
                "config", "`serialize` is set here, but PopTorch cannot split an embedding.", fix
            )


def _spare_ipus(strategy: IpuStrategy, graph: Graph) -> Iterator[Problem]:
    used = max(ipus_used(graph), 1 + strategy.scopes.get(LOSS_SCOPE, {}).get("ipu", 0))
    needed = ipus_per_replica(strategy.copy(num_ipus=None), used)
    if not strategy.auto_split and not strategy.mesh and ipus_per_replica(strategy, used) > needed:
        message = (
            f"num_ipus is {strategy.num_ipus}, but PopTorch takes only the IPUs that the model is placed on."
        )
        yield Problem(
            "config", message, f"Set it to {needed * strategy.replicated_graph_count}, or leave it out."
        )


_MOMENTS = {"accl1_type": "first_order_momentum_accum_type", "accl2_type": "second_order_momentum_accum_type"}


# The algorithms that PopTorch has, each with its keywords for the types of the state.
STATE_TYPES = {
    "sgd": {"accl1_type": "velocity_accum_type"},
    **dict.fromkeys(("adam", "adamw", "lamb", "rmsprop"), _MOMENTS),
}


def optimizer_problems(spec: OptimizerSpec, settings: StateSettings) -> list[Problem]:
    return [
        Problem("config", message, fix)
        for message, fix in _optimizer_faults(spec, settings.merged_with(spec))
    ]


def _optimizer_faults(spec: OptimizerSpec, settings: StateSettings) -> Iterator[tuple[str, str]]:
    name = spec.algorithm
    if name not in STATE_TYPES:
        yield (
            f"PopTorch has no {name} optimizer.",
            f"Use one of {', '.join(STATE_TYPES)}, or runtime='popart'.",
        )
    if name == "lamb" and settings.max_grad_norm is not None:
        yield "max_grad_norm is set, but PopTorch cannot clip gradients under lamb.", USE_POPART
    # Its AdamW takes bias_correction=False, but the compiler corrects the bias all the same.
    if name in ("adam", "adamw") and settings.use_no_bias_optimizer:
        yield f"use_no_bias_optimizer is set, but PopTorch always corrects {name}'s bias.", USE_POPART
    if name == "rmsprop" and settings.accl3_type == "FLOAT16":
        yield "accl3_type is FLOAT16, but PopTorch keeps rmsprop's momentum in FLOAT.", USE_POPART
