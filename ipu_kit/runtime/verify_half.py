"""`check --verify` for fp16: runs the example in both precisions, and finds the options that make them agree."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Callable

import numpy as np

from ipu_kit.capture.example import Example
from ipu_kit.capture.tensors import to_numpy
from ipu_kit.emulator.engine import register_custom_op
from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.precision.values import HALF, LARGEST_HALF
from ipu_kit.optim.settings import StateSettings
from ipu_kit.prepare.passes import default_precision, run_passes
from ipu_kit.prepare.prepared import Prepared
from ipu_kit.runtime import half_symptoms as symptoms
from ipu_kit.runtime.fp32_scopes import Block, Path, fewest, scopes_block
from ipu_kit.runtime.measurement import Measurement, measure
from ipu_kit.strategy import IpuStrategy

_HEADROOM = 16  # for batches with larger gradients than the example's
_USUAL_SCALES = (2.0**15, 2.0**10, 2.0**5, 1.0)
_MOST_PROBLEMS = 8
# A trial runs the whole model, so a large one gets fewer.
_FEWEST_TRIALS, _MOST_TRIALS, _TRIED_BYTES = 24, 200, 2**32

Compare = Callable[[Measurement, Measurement], "symptoms.Difference | None"]


def in_fp32(prepared: Prepared) -> Prepared:
    # A pattern of our own comes last, and so wins.
    strategy = _with(prepared.strategy, {"**.**": {"precision": "fp32"}}, 1.0)
    graph = run_passes(strategy, prepared.lowered, None)
    return replace(prepared, strategy=strategy, graph=graph, state_settings=StateSettings())


def half_problems(prepared: Prepared, wide: Graph, example: Example) -> list[Problem]:
    """`wide` is the same graph in fp32. The first problem's fix mends them all."""
    for op in prepared.strategy.custom_ops.values():
        if op["function"] is not None:
            register_custom_op(op["domain"], op["popart_op"], op["function"])
    tensors = example.tensors
    names = [port.name for port in wide.inputs] if example.positional else tensors
    inputs = {name: to_numpy(tensor, name) for name, tensor in zip(names, tensors.values())}
    with np.errstate(all="ignore"):
        return _Search(prepared, wide, inputs).problems()


def _with(strategy: IpuStrategy, block: Block, loss_scale: float) -> IpuStrategy:
    scopes = strategy.scopes
    added = {pattern: {**scopes.get(pattern, {}), **settings} for pattern, settings in block.items()}
    return strategy.copy(scopes={**scopes, **added}, loss_scaling=loss_scale)


class _Search:
    def __init__(self, prepared: Prepared, wide: Graph, inputs: Mapping[str, np.ndarray]) -> None:
        self._prepared, self._inputs, graph = prepared, inputs, prepared.graph
        self._wide = measure(wide, inputs, 1.0, inside=True)
        halves = {name for name, type_ in graph.types.items() if type_.dtype == HALF}
        nodes = (node for node in graph.nodes if not halves.isdisjoint([*node.inputs, *node.outputs]))
        self._paths = list(dict.fromkeys(node.scope.path for node in nodes))
        # Only then is it safe to set a scope back to fp16.
        self._is_all_half = default_precision(prepared.strategy, graph) == "fp16" and not any(
            "precision" in settings for settings in prepared.strategy.scopes.values()
        )
        size = sum(type_.nbytes for type_ in graph.types.values())
        self._trials = min(max(_TRIED_BYTES // size, _FEWEST_TRIALS), _MOST_TRIALS)
        peaks = [each.peak for name, each in self._wide.gradients.items() if name in halves]
        room = LARGEST_HALF / _HEADROOM / (max(peaks, default=0.0) or 1.0)
        largest = 2.0 ** min(math.floor(math.log2(room)), 40)
        self._scales = list(dict.fromkeys([min(largest, _USUAL_SCALES[0]), largest, *_USUAL_SCALES]))

    def problems(self) -> list[Problem]:
        given = self._prepared.strategy.loss_scaling
        # Automatic scaling settles at the largest scale that works.
        first = scale = self._scales[0] if given == "auto" else given
        run = self._run([], scale)
        forward, backward = (compare(run, self._wide) for compare in _COMPARISONS)
        if not (forward or backward):
            return []

        paths: list[Path] = []
        found: list[Problem] = []
        if forward:
            run = self._run([], scale, inside=True)
            guess = [node.scope.path for node in symptoms.overflowing(run, self._wide)]
            paths = self._mend([], guess, scale, _COMPARISONS[:1])
            found += symptoms.forward_symptoms(run, self._wide, paths)
        before = list(paths)
        if self._wide.weight_gradients and self._differs(paths, scale, _COMPARISONS):
            scale = self._best_scale(paths, scale)
            if self._differs(paths, scale, _COMPARISONS):
                paths = self._mend(paths, [], scale, _COMPARISONS)
                scale = scale if self._differs(paths, first, _COMPARISONS) else first
            run = self._run(before, first, inside=True)
            found += symptoms.backward_symptoms(run, self._wide, paths)
        if given == "auto" and not paths:
            return []
        effect = f"So {forward or backward}."
        return _report(found or [_vaguely(paths)], effect, self._fix(paths, scale, first, given == "auto"))

    def _block(self, paths: Sequence[Path]) -> Block:
        return scopes_block(paths, [path for path in self._paths if self._is_all_half and path not in paths])

    def _run(self, paths: Sequence[Path], scale: float, *, inside: bool = False) -> Measurement:
        strategy = _with(self._prepared.strategy, self._block(paths), scale)
        return measure(run_passes(strategy, self._prepared.lowered, None), self._inputs, scale, inside=inside)

    def _differs(self, paths: Sequence[Path], scale: float, comparisons: Sequence[Compare]) -> bool:
        run = self._run(paths, scale)
        return any(compare(run, self._wide) for compare in comparisons)

    def _mend(
        self, settled: list[Path], guess: Sequence[Path], scale: float, comparisons: Sequence[Compare]
    ) -> list[Path]:
        """`settled`, and the fewest other scopes that the search finds."""

        def is_enough(paths: Sequence[Path]) -> bool:
            return not self._differs([*settled, *paths], scale, comparisons)

        guess = list(dict.fromkeys(guess))
        start = guess if guess and is_enough(guess) else [path for path in self._paths if path not in settled]
        return [*settled, *fewest(start, is_enough, self._trials)]

    def _best_scale(self, paths: Sequence[Path], given: float) -> float:
        """The first that mends the gradients, or else the one that comes nearest."""
        errors = {}
        for scale in dict.fromkeys([*self._scales, given]):
            difference = symptoms.gradient_difference(self._run(paths, scale), self._wide)
            if difference is None:
                return scale
            errors[scale] = difference.share
        return min(errors, key=errors.__getitem__)

    def _fix(self, paths: Sequence[Path], scale: float, first: float, is_automatic: bool) -> str:
        if self._differs(paths, scale, _COMPARISONS):
            return "No `scopes` block was found that mends this. Run the model in fp32."
        changes = [f"set `loss_scaling: {np.format_float_positional(float(scale), trim='-')}`"]
        changes = [] if scale == first or is_automatic else changes
        if paths:
            changes.append(f"add `scopes: {json.dumps(self._block(paths))}`")
        text = " and ".join(changes)
        return f"{text[0].upper()}{text[1:]}. With that, the example was run again and agreed with fp32."


_COMPARISONS: tuple[Compare, ...] = (symptoms.output_difference, symptoms.gradient_difference)


def _vaguely(paths: Sequence[Path]) -> Problem:
    return Problem(
        "verify", "Rounding to fp16 adds up, and the results drift.", scope=".".join(next(iter(paths), ()))
    )


def _report(found: Sequence[Problem], effect: str, fix: str) -> list[Problem]:
    """One problem for each scope."""
    by_scope: dict[str, Problem] = {}
    for problem in found:
        by_scope.setdefault(problem.scope, problem)
    first, *others = by_scope.values()
    shown = [replace(problem, fix="The same as for the first.") for problem in others[: _MOST_PROBLEMS - 1]]
    if len(others) > len(shown):
        effect += f" {len(others) - len(shown)} more scopes like those below are not listed."
    return [replace(first, message=f"{first.message} {effect}", fix=fix), *shown]
