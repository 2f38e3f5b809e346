"""The rules that span several options, or options and the model. Each gives the numbers that would work."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ipu_kit.errors import ConfigError, Problem
from ipu_kit.strategy.popart_rules import popart_option_faults
from ipu_kit.strategy.step import StepShape

if TYPE_CHECKING:
    from ipu_kit.strategy.ipu_strategy import IpuStrategy


@dataclass(frozen=True)
class _Build:
    """What is known of the build so far; None is not yet known."""

    training: bool | None
    stages: int | None
    ipus_used: int | None
    has_fp16: bool | None


def config_problems(
    strategy: IpuStrategy,
    *,
    training: bool | None,
    stages: int | None = None,
    ipus_used: int | None = None,
    has_fp16: bool | None = None,
) -> list[Problem]:
    """Every broken rule. `stages` counts forward stages and `ipus_used` is the highest IPU in use, plus one.

    A rule that needs a fact that is None is skipped.
    """
    try:
        strategy = strategy.copy()  # checks what was edited in place
    except ConfigError as error:
        return error.problems
    build = _Build(training, stages, ipus_used, has_fp16)
    faults = [fault for rule in _RULES for fault in rule(strategy, build)]
    faults += popart_option_faults(strategy, training, _replica_size(strategy, build))
    return [Problem("config", message, fix) for message, fix in faults]


def ipus_per_replica(strategy: IpuStrategy, ipus_used: int) -> int:
    """The IPUs that one replica takes, which is a power of two."""
    return _power_of_two(max(ipus_used, _allowed_ipus(strategy) or 1))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _allowed_ipus(strategy: IpuStrategy) -> int | None:
    """What num_ipus leaves to one replica, if it is set and makes sense."""
    if strategy.num_ipus is None or strategy.num_ipus % strategy.replicated_graph_count:
        return None
    return strategy.num_ipus // strategy.replicated_graph_count


def _replica_size(strategy: IpuStrategy, build: _Build) -> int | None:
    if build.ipus_used is None and _allowed_ipus(strategy) is None:
        return None
    return ipus_per_replica(strategy, build.ipus_used or 1)


def _scopes_with(strategy: IpuStrategy, setting: str) -> dict[str, Any]:
    return {pattern: given[setting] for pattern, given in strategy.scopes.items() if setting in given}


def _ipu_counts(strategy: IpuStrategy, build: _Build) -> Iterator[tuple[str, str]]:
    replicas, total, allowed = strategy.replicated_graph_count, strategy.num_ipus, _allowed_ipus(strategy)
    named = max(_scopes_with(strategy, "ipu").values(), default=0) + 1
    needed = build.ipus_used or max(named, math.prod(strategy.mesh or [1]))
    fix = f"Set num_ipus to {_power_of_two(needed) * replicas}, or leave it out."
    if total is not None and allowed is None:
        yield f"num_ipus is {total}, which {replicas} replicas cannot share equally.", fix
    elif allowed is not None and needed > allowed:
        have = f"num_ipus is {total}, which leaves {allowed} for each of {replicas} replica(s)"
        yield f"{have}, but the model is placed on {needed} IPUs.", fix
    if strategy.device == "ipu" and replicas != _power_of_two(replicas):
        yield (
            f"replicated_graph_count is {replicas}, but IPUs can only be acquired in powers of two.",
            f"Set it to {_power_of_two(replicas) // 2} or {_power_of_two(replicas)}.",
        )


def _pipeline(strategy: IpuStrategy, build: _Build) -> Iterator[tuple[str, str]]:
    if not strategy.enable_pipelining:
        return
    if 1 in (build.ipus_used, build.stages, build.ipus_used or _allowed_ipus(strategy)):
        yield (
            "enable_pipelining is set, but the whole model is on one IPU.",
            "Cut it with scopes, such as {'blocks.2': {'ipu': 1}}, or with auto_split and a num_ipus of at "
            f"least {2 * strategy.replicated_graph_count}; or turn enable_pipelining off.",
        )
    elif build.stages is not None and build.training is not None:
        yield from (_training_depth if build.training else _inference_depth)(strategy, build.stages)


def _training_depth(strategy: IpuStrategy, stages: int) -> Iterator[tuple[str, str]]:
    depth = StepShape.least_accumulation(stages)
    if strategy.accumulation_factor < depth:
        yield (
            f"accumulation_factor is {strategy.accumulation_factor}, but training over {stages} pipeline "
            f"stages needs at least {depth} (2 x {stages} - 1) micro-batches to fill the pipeline.",
            f"Set accumulation_factor to {depth} or more, or turn enable_pipelining off.",
        )


def _inference_depth(strategy: IpuStrategy, stages: int) -> Iterator[tuple[str, str]]:
    accumulation, batches = strategy.accumulation_factor, strategy.batches_per_step
    length = StepShape.of(strategy).pipeline_length(training=False)
    if length < stages:
        yield (
            f"A call has {length} micro-batch(es) (batches_per_step {batches} x "
            f"accumulation_factor {accumulation}), but {stages} pipeline stages need at least {stages}.",
            f"Set batches_per_step to {-(-stages // accumulation)} or more, or turn enable_pipelining off.",
        )


def _explicit_flags(strategy: IpuStrategy, build: _Build) -> Iterator[tuple[str, str]]:
    if None not in (strategy.is_training, build.training) and strategy.is_training != build.training:
        actual = "has an optimizer, so it trains" if build.training else "has no optimizer, so it infers"
        yield f"is_training is {strategy.is_training}, but this build {actual}.", "Leave is_training out."
    if strategy.enable_manual_shard and _replica_size(strategy, build) == 1:
        yield (
            "enable_manual_shard is True, but a replica has only one IPU.",
            "Place part of the model on another IPU, or leave enable_manual_shard out.",
        )
    is_cut = (build.ipus_used or 1) > 1 or any(_scopes_with(strategy, "ipu").values())
    if strategy.enable_manual_shard is False and is_cut and not strategy.auto_split:
        yield (
            "enable_manual_shard is False, but the model is placed on several IPUs.",
            "Leave enable_manual_shard out.",
        )


def _chunks(strategy: IpuStrategy, build: _Build) -> Iterator[tuple[str, str]]:
    staged, chunked = _scopes_with(strategy, "stage"), _scopes_with(strategy, "chunk_id")
    if staged and (chunked or strategy.chunks_per_ipu > 1):
        other = f"{next(iter(chunked))!r} sets chunk_id" if chunked else "chunks_per_ipu is set"
        yield (
            f"Scope {next(iter(staged))!r} sets stage and {other}, but with chunks the stages follow from "
            "chunk_id and ipu.",
            "Remove the stage settings.",
        )
    if strategy.chunks_per_ipu > 1 and not strategy.auto_split:
        yield (
            f"chunks_per_ipu is {strategy.chunks_per_ipu}, but only auto_split reads it.",
            "Turn auto_split on, or leave chunks_per_ipu out and give scopes a chunk_id.",
        )


def _memory(strategy: IpuStrategy, build: _Build) -> Iterator[tuple[str, str]]:
    proportions, size = strategy.available_memory_proportion, _replica_size(strategy, build)
    fewest = build.ipus_used or 1
    if isinstance(proportions, list) and size is not None and not fewest <= len(proportions) <= size:
        count = build.ipus_used or _allowed_ipus(strategy)
        yield (
            f"available_memory_proportion has {len(proportions)} values, but a replica uses {count} IPU(s).",
            f"Give {count}, or one number for all.",
        )
    if strategy.auto_recomputation == "Pipeline" and not strategy.enable_pipelining and build.training:
        yield (
            "auto_recomputation is 'Pipeline', but enable_pipelining is off.",
            "Use 'Standard', or turn enable_pipelining on.",
        )


def _sharding(strategy: IpuStrategy, build: _Build) -> Iterator[tuple[str, str]]:
    mesh = strategy.mesh
    for pattern, shards in _scopes_with(strategy, "shard").items():
        axes = 1 + max((axis for mapping in shards.values() for axis in mapping), default=-1)
        if axes > len(mesh or []):
            yield (
                f"Scope {pattern!r} shards over mesh axis {axes - 1}, but mesh is {mesh or 'not set'}.",
                f"Give mesh {axes} size(s), such as {[2] * min(axes, 8)}; its axes count from 0.",
            )
    if mesh and math.prod(mesh) > 1 and build.ipus_used == 1 and not _scopes_with(strategy, "shard"):
        yield (
            f"mesh is {mesh}, but nothing is sharded over it.",
            "Shard a weight, as in scopes={'embed': {'shard': {'weight': [0, -1]}}}, or leave mesh out.",
        )


def _precision(strategy: IpuStrategy, build: _Build) -> Iterator[tuple[str, str]]:
    # The model may bring fp16 of its own, so the options alone cannot tell.
    if strategy.loss_scaling == "auto" and build.has_fp16 is False and build.training is not False:
        yield (
            "loss_scaling is 'auto', which watches fp16 gradients, but nothing is in fp16.",
            "Turn enable_fp16 on, or leave loss_scaling out.",
        )
    if strategy.loss_scaling == "auto" and strategy.variable_loss_scaling:
        yield (
            "variable_loss_scaling is set, but with loss_scaling 'auto' the device chooses the scale.",
            "Give loss_scaling a number, or leave variable_loss_scaling out.",
        )


def _objective(strategy: IpuStrategy, build: _Build) -> Iterator[tuple[str, str]]:
    if strategy.loss_normalization == "update" and strategy.gradient_reduction == "sum":
        yield (
            "loss_normalization is 'update', which takes a mean, but gradient_reduction is 'sum'.",
            "Leave one of them out.",
        )
    if strategy.runtime == "poptorch" and build.training:
        for name, is_set in (
            ("loss_normalization", strategy.loss_normalization == "update"),
            ("variable_loss_scaling", strategy.variable_loss_scaling),
        ):
            if is_set:
                yield f"{name} needs runtime 'popart', but runtime is 'poptorch'.", "Leave one of them out."


_RULES = (_ipu_counts, _pipeline, _explicit_flags, _chunks, _memory, _sharding, _precision, _objective)
