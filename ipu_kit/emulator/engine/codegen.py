"""Turning a list of steps into one straight-line Python function.

The source holds only names that are made here, `v0` for a value and `f0` for a step, never a model's own.
"""

from __future__ import annotations

import traceback
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from typing import Any, Callable, Hashable, Optional, Sequence, Tuple

from ipu_kit.emulator.engine.model import Node
from ipu_kit.emulator.exceptions import popart_runtime_error

_FILENAME = "<emulated graph>"
_FIRST_STEP_LINE = 3

Guard = Optional[Tuple[Hashable, bool]]
"""A condition, and the value that it must have for a step to run."""


@dataclass
class Step:
    """`outputs = run(*inputs)`. The empty string stands for None, or for a result that is thrown away."""

    run: Callable[..., Any]
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    node: Node | None = None


class Function:
    """Calls the steps in order, and drops each value after its last use."""

    def __init__(
        self, steps: Sequence[Step], inputs: Sequence[Hashable], outputs: Sequence[Hashable]
    ) -> None:
        self._steps = steps
        namespace: dict[str, Any] = {f"f{index}": step.run for index, step in enumerate(steps)}
        exec(compile(_source(steps, inputs, outputs), _FILENAME, "exec"), namespace)
        self._run = namespace["run"]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            return self._run(inputs)
        except (IndexError, RuntimeError) as error:
            lines = [
                line
                for frame, line in traceback.walk_tb(error.__traceback__)
                if frame.f_code is self._run.__code__
            ]
            node = self._steps[lines[0] - _FIRST_STEP_LINE].node
            raise popart_runtime_error(f"{node} failed: {error}") from error


def _source(steps: Sequence[Step], inputs: Sequence[Hashable], outputs: Sequence[Hashable]) -> str:
    names: dict[Hashable, str] = defaultdict(map("v{}".format, count()).__next__)

    def listed(values: Sequence[Hashable], blank: str = "None") -> str:
        return ", ".join(names[value] if value != "" else blank for value in values)

    last_use = {value: index for index, step in enumerate(steps) for value in (*step.inputs, *step.outputs)}
    for value in ("", *inputs, *outputs):
        last_use.pop(value, None)
    dying = defaultdict(list)
    for value, index in last_use.items():
        dying[index].append(value)

    guards = _guards(steps, outputs)
    # A condition is read once, as a bool, which outlives its tensor.
    conditions = {guard[0]: f"c{number}" for number, guard in enumerate(filter(None, guards))}

    def read_conditions(values: Sequence[Hashable]) -> str:
        return "".join(f"; {conditions[each]} = bool({names[each]})" for each in values if each in conditions)

    lines = ["def run(inputs):", f"[{listed(inputs)}] = inputs{read_conditions(inputs)}"]
    for index, (step, guard) in enumerate(zip(steps, guards)):
        line = f"{listed(step.outputs, '_')} = f{index}({listed(step.inputs)})"
        if guard:
            skipped = ", ".join(["None"] * len(step.outputs))
            line += f" if {conditions[guard[0]]} == {guard[1]} else ({skipped})"
        line += read_conditions(step.outputs)
        lines.append(f"{line}; del {listed(dying[index])}" if dying[index] else line)
    lines.append(f"return [{listed(outputs)}]")
    return "\n    ".join(lines)


def _guards(steps: Sequence[Step], outputs: Sequence[Hashable]) -> list[Guard]:
    """For each step, the side of an If that alone needs it, if there is one."""
    made_at = {value: index for index, step in enumerate(steps) for value in step.outputs}
    wanted: dict[Hashable, set[Guard]] = defaultdict(set, {value: {None} for value in outputs})
    guards: list[Guard] = []
    for index, step in reversed(list(enumerate(steps))):
        sides = {side for value in step.outputs for side in wanted[value]}
        guard = sides.pop() if len(sides) == 1 else None
        if guard and made_at.get(guard[0], -1) >= index:
            guard = None
        guards.append(guard)
        needs = [guard] * len(step.inputs)
        if step.node and step.node.op == "Branch" and not guard:
            needs[1:3] = [(step.inputs[0], True), (step.inputs[0], False)]
        for value, need in zip(step.inputs, needs):
            if value != "":
                wanted[value].add(need)
    return guards[::-1]
