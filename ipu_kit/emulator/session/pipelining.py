"""PopART's rules for pipelines and recomputation. A pipeline that drains before each update changes no result."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Sequence

from ipu_kit.emulator.data_flow import DataFlow
from ipu_kit.emulator.engine import Graph, Node
from ipu_kit.emulator.enums import RecomputationType, RecomputeType, VirtualGraphMode
from ipu_kit.emulator.exceptions import popart_exception, popart_internal_exception
from ipu_kit.emulator.pipeline.backward import backward_operators
from ipu_kit.emulator.pipeline.copies import insert_copies
from ipu_kit.emulator.pipeline.operators import RECOMPUTE_ATTRIBUTE, Kind, Operator, forward_operators
from ipu_kit.emulator.pipeline.stashes import stashed_tensors
from ipu_kit.emulator.session.option_rules import is_implicit_pipeline, refuse_first
from ipu_kit.emulator.session.placement import marks_of
from ipu_kit.emulator.session.tied_tables import tied_lookups
from ipu_kit.emulator.settings import SessionOptions
from ipu_kit.emulator.updates import ACCUMULATOR_PREFIX


def check_recomputation(graph: Graph, options: SessionOptions) -> None:
    marks = {node.attributes.get(RECOMPUTE_ATTRIBUTE) for node in graph.nodes}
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
    graph: Graph,
    placement: dict[Node, int],
    options: SessionOptions,
    data_flow: DataFlow,
    ipus: int,
    tracked: Sequence[str],
) -> set[str]:
    """Returns the tensors that an implicit pipeline stashes. `tracked` are those of automatic loss scaling."""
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
    _check_weights(graph, placement)
    operators = forward_operators(graph, stages, placement)
    tied = tied_lookups(graph) if options.enableGradientAccumulation else {}
    backward = backward_operators(graph, operators, tied, set(tracked)) if graph.training else []
    operators = [*sorted(operators, key=lambda operator: operator.added), *backward]
    _merge_neighbours(operators)
    _check_depth(sorted({operator.stage for operator in operators}), options, data_flow)
    if not implicit or not graph.nodes:
        return set()
    _merge_neighbours(operators)  # Closing a gap makes new neighbours, which PopART runs as one stage.
    mode = options.autoRecomputation
    if tracked and mode is not RecomputationType.Pipeline:
        _check_loss_scale_readers(graph, operators)
    operators = _without_unread_loss(graph, operators)
    return stashed_tensors(graph, [*operators, *insert_copies(operators)], mode)


def _without_unread_loss(graph: Graph, operators: list[Operator]) -> list[Operator]:
    """Unless it is anchored, PopART does not compute a loss whose gradient needs nothing of it."""
    pending = [graph.loss]
    while pending:
        name = pending.pop()
        needed = {*graph.anchors, *(each for operator in operators for each in operator.reads)}
        producer = next((each for each in operators if name in each.writes), None)
        if producer is not None and needed.isdisjoint(producer.writes):
            operators = [each for each in operators if each is not producer]
            pending += producer.reads
    return operators


def _check_order(graph: Graph, stages: dict[Node, int], error: type[Exception]) -> None:
    produced = {name: stages[node] for node in graph.nodes for name in node.writes}
    for node in graph.nodes:
        for name in node.reads:
            if produced.get(name, stages[node]) > stages[node]:
                raise error(
                    f"{node} in stage {stages[node]} reads '{name}' from the later stage {produced[name]}."
                )


def _merge_neighbours(operators: list[Operator]) -> None:
    """Move each stage down by one for every stage so far that shares an IPU with the one before."""
    ipus: dict[int, int] = {}
    for operator in operators:
        if ipus.setdefault(operator.stage, operator.ipu) != operator.ipu:
            if operators[0].kind is Kind.SEED and operator.stage == 0:
                raise popart_exception(f"The random seed is in stage 0 on IPU 0, but {operator.node} is not.")
            raise popart_exception(
                f"Stage {operator.stage} spans IPUs {ipus[operator.stage]} and {operator.ipu}, "
                f"at {operator.node or 'a gradient'}."
            )
    stages = sorted(ipus)
    repeats = (ipus[before] == ipus[stage] for before, stage in zip(stages, stages[1:]))
    shifts = dict(zip(stages, itertools.accumulate(repeats, initial=0)))
    for operator in operators:
        operator.stage -= shifts[operator.stage]


def _check_depth(stages: list[int], options: SessionOptions, data_flow: DataFlow) -> None:
    count = len(stages)
    if stages != list(range(count)):
        raise popart_exception(
            f"Pipeline stages must count from 0 without gaps, those of the backward pass included, unlike {stages}."
        )
    accumulating = options.enableGradientAccumulation
    depth = options.accumulationFactor if accumulating else data_flow.batchesPerStep()
    if depth < count:
        name = "accumulationFactor" if accumulating else "batchesPerStep"
        raise popart_exception(
            f"The pipeline has {count} stages, so {name} must be at least {count}, not {depth}."
        )


def _check_loss_scale_readers(graph: Graph, operators: list[Operator]) -> None:
    """The updates read a scale of their type from the loss's stage. PopART stashes it, and cannot order that."""
    loss = next(operator for operator in operators if graph.loss in operator.writes)
    stages: dict[object, set[int]] = defaultdict(set)
    for update in (operator for operator in operators if operator.op == "Accumulate"):
        dtype = graph.types[update.outputs[0][len(ACCUMULATOR_PREFIX) :]].dtype
        stages[dtype].add(update.stage if update.ipu == loss.ipu else loss.stage)
    for found in stages.values():
        if len(found) > 1:
            raise popart_exception(
                f"The schedule has a cycle: the automatic loss scale is needed in stages {sorted(found)} of IPU "
                f"{loss.ipu}. Use RecomputationType.Pipeline, or a fixed loss scale."
            )


def _check_weights(graph: Graph, placement: dict[Node, int]) -> None:
    homes: dict[str, int] = {}
    for node in graph.nodes:
        for name in graph.variables.keys() & node.reads:
            if homes.setdefault(name, placement[node]) != placement[node]:
                raise popart_exception(
                    f"The weight '{name}' is used on IPUs {homes[name]} and {placement[node]}. In a pipeline, "
                    "all its stages must be on one IPU."
                )
