"""PopART's rules for pipelines and recomputation. A pipeline that drains before each update changes no result."""

from __future__ import annotations

import itertools
from collections import defaultdict

from ipu_kit.emulator.data_flow import DataFlow
from ipu_kit.emulator.engine import Graph, Node
from ipu_kit.emulator.enums import RecomputationType, RecomputeType, VirtualGraphMode
from ipu_kit.emulator.exceptions import popart_exception, popart_internal_exception
from ipu_kit.emulator.session.option_rules import is_implicit_pipeline, refuse_first
from ipu_kit.emulator.session.placement import marks_of
from ipu_kit.emulator.settings import SessionOptions

_RECOMPUTE = "__recompute_output_in_backward_pass"


def check_recomputation(graph: Graph, options: SessionOptions) -> None:
    marks = {node.attributes.get(_RECOMPUTE) for node in graph.nodes}
    automatic = options.autoRecomputation is not RecomputationType.NoRecompute
    if int(RecomputeType.Recompute) in marks:
        refuse_first(
            {
                "Operators marked for recomputation cannot be mixed with autoRecomputation.": (
                    automatic and options.executionPhaseSettings.phases < 2
                ),
                "Implicit pipelining takes no operators marked for recomputation.": (
                    is_implicit_pipeline(options) and not options.explicitRecomputation
                ),
            }
        )


def check_pipeline(
    graph: Graph, placement: dict[Node, int], options: SessionOptions, data_flow: DataFlow, ipus: int
) -> None:
    implicit = is_implicit_pipeline(options)
    refuse_first(
        {
            "Pipelining needs a virtualGraphMode other than Off.": options.virtualGraphMode
            is VirtualGraphMode.Off,
            "Implicit pipelining needs more than one IPU in each replica.": implicit and ipus == 1,
            "Explicit pipelining needs explicitRecomputation.": not implicit
            and not options.explicitRecomputation,
        }
    )
    given = marks_of(graph, "__pipeline_stage")
    stages = given or placement
    _check_order(graph, stages, popart_internal_exception if given else popart_exception)
    stages = _merge_neighbours(stages, placement)
    _check_weights(graph, placement)
    accumulating = options.enableGradientAccumulation
    depth = options.accumulationFactor if accumulating else data_flow.batchesPerStep()
    count = _stage_count(graph, stages)
    if depth < count:
        name = "accumulationFactor" if accumulating else "batchesPerStep"
        raise popart_exception(
            f"The pipeline has {count} stages, so {name} must be at least {count}, not {depth}."
        )
    if implicit and graph.training and options.autoRecomputation is RecomputationType.Pipeline:
        _check_restores(graph, stages, placement)


def _check_order(graph: Graph, stages: dict[Node, int], error: type[Exception]) -> None:
    produced = {name: stages[node] for node in graph.nodes for name in node.writes}
    for node in graph.nodes:
        for name in node.reads:
            if produced.get(name, stages[node]) > stages[node]:
                raise error(
                    f"{node} in stage {stages[node]} reads '{name}' from the later stage {produced[name]}."
                )


def _merge_neighbours(stages: dict[Node, int], placement: dict[Node, int]) -> dict[Node, int]:
    """Number the stages again, with neighbours on one IPU as one stage."""
    ipu_of: dict[int, int] = {}
    for node, stage in stages.items():
        if ipu_of.setdefault(stage, placement[node]) != placement[node]:
            raise popart_exception(
                f"Stage {stage} spans IPUs {ipu_of[stage]} and {placement[node]}, at {node}."
            )
    if sorted(ipu_of) != list(range(len(ipu_of))):
        raise popart_exception(f"Pipeline stages must count from 0 without gaps, unlike {sorted(ipu_of)}.")
    runs = itertools.groupby(sorted(ipu_of), ipu_of.__getitem__)
    merged = {stage: number for number, (_, run) in enumerate(runs) for stage in run}
    return {node: merged[stage] for node, stage in stages.items()}


def _check_weights(graph: Graph, placement: dict[Node, int]) -> None:
    homes: dict[str, int] = {}
    for node in graph.nodes:
        for name in graph.variables.keys() & node.reads:
            if homes.setdefault(name, placement[node]) != placement[node]:
                raise popart_exception(
                    f"The weight '{name}' is used on IPUs {homes[name]} and {placement[node]}. In a pipeline, "
                    "all its stages must be on one IPU."
                )


def _has_backward(graph: Graph, node: Node) -> bool:
    return not graph.differentiated.isdisjoint(node.writes) and not graph.differentiated.isdisjoint(
        node.reads
    )


def _stage_count(graph: Graph, stages: dict[Node, int]) -> int:
    """The backward pass starts in the last stage, and goes back as far as the first that has a gradient."""
    last = max(stages.values(), default=0)
    first = min((stage for node, stage in stages.items() if _has_backward(graph, node)), default=last)
    return last + 1 + (last - first)


def _check_restores(graph: Graph, stages: dict[Node, int], placement: dict[Node, int]) -> None:
    """Pipeline recomputation stashes only a stage's inputs, restores them in place, and recomputes once."""
    last, readers = max(stages.values(), default=0), defaultdict(list)
    for node in graph.nodes:
        for name in node.reads:
            readers[name].append(node)
    for name in set(graph.streams) & set(graph.anchors):
        if any(stages[node] < last and _has_backward(graph, node) for node in readers[name]):
            raise popart_exception(
                f"'{name}' is restored in place for recomputation, so it cannot be an anchor."
            )
    streamed = set(graph.streams)
    for node in graph.nodes:
        if streamed.isdisjoint(node.reads):
            continue
        streamed.update(node.writes)
        if node.attributes.get(_RECOMPUTE) == int(RecomputeType.Checkpoint):
            continue
        for name in node.writes:
            nearby = [reader for reader in readers[name] if placement[reader] == placement[node]]
            # Its own stage stands for that stage's backward pass.
            needs = {
                stages[each] for each in nearby if stages[each] != stages[node] or _has_backward(graph, each)
            }
            if len(needs) > 1:
                raise popart_exception(
                    f"RecomputationType.Pipeline would have to recompute '{name}' for stages {sorted(needs)} of "
                    "one IPU. Checkpoint it, or choose another recomputation type."
                )
