"""If, Loop and Scan, flattened: PopART's own loops have no gradient, and cannot be split across IPUs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from onnx import GraphProto

from ipu_kit.graph.dtypes import INT64, Unsupported
from ipu_kit.graph.lowering.rules import Site, number, rule
from ipu_kit.graph.lowering.value import Value, stack
from ipu_kit.graph.onnx_import import initializers, static_type, to_array

MOST_ITERATIONS = 4096


def _run(site: Site, body: GraphProto, inputs: Sequence[Any]) -> list[Any]:
    arguments = {name: site.constant(to_array(tensor)) for name, tensor in initializers(body)}
    for name, value in arguments.items():
        if site.training and value.is_float and value.size > 1:
            message = f"The weight {name!r} is stored inside its body, where it cannot be trained."
            raise Unsupported(message, "Move it to the main graph's initializers.", "gradient")
    arguments.update(zip((info.name for info in body.input), inputs))
    return site.walk.run_body(body.node, arguments, [info.name for info in body.output])


def _select(condition: Value, chosen: Any, other: Any) -> Value:
    if not (isinstance(chosen, Value) and isinstance(other, Value) and chosen.shape == other.shape):
        raise Unsupported("The shape of its result depends on the data.", "Give every path the same shapes.")
    return condition.reshape([]).where(chosen, other)


@rule("If", note="on a condition that depends on the data, both branches run and must agree in shape")
def if_(site: Site, condition: Value, *, then_branch: GraphProto, else_branch: GraphProto) -> tuple[Any, ...]:
    if condition.scalar is not None:
        return tuple(_run(site, then_branch if condition.scalar else else_branch, []))
    pairs = zip(_run(site, then_branch, []), _run(site, else_branch, []))
    return tuple(_select(condition, chosen, other) for chosen, other in pairs)


def _check_length(count: int) -> None:
    if count > MOST_ITERATIONS:
        raise Unsupported(
            f"It can run more than {MOST_ITERATIONS} times, too often to unroll.", "Shorten it."
        )


@rule("Loop", note=f"unrolled; a fixed trip count of at most {MOST_ITERATIONS}")
def loop(
    site: Site, limit: Value | None = None, condition: Value | None = None, *states: Any, body: GraphProto
) -> tuple[Any, ...]:
    count = number(limit, "trip count") if limit else None
    running, carried = condition or site.constant(True), list(states)
    rows: list[list[Value]] = []
    for iteration in itertools.count() if count is None else range(count):
        if running.scalar is not None and not running.scalar:
            break
        # Once the condition depends on the data, the remaining iterations run and their results are dropped.
        masked = running.scalar is None
        if masked and (count is None or len(body.output) > 1 + len(states)):
            raise Unsupported("Its number of iterations depends on the data.", "Give it a fixed trip count.")
        _check_length(count if masked and count else iteration + 1)
        again, *results = _run(site, body, [site.constant(iteration, INT64), running, *carried])
        carried = [_select(running, new, old) if masked else new for new, old in zip(results, carried)]
        rows.append(results[len(states) :])
        if condition:
            running = running & again.reshape(running.shape)
    scans = body.output[1 + len(states) :]
    return *carried, *(_stacked(site, [row[i] for row in rows], 0, info) for i, info in enumerate(scans))


def _stacked(site: Site, parts: list[Value], axis: int, declared: Any) -> Value:
    if parts:
        return stack(parts, axis)
    type_ = static_type(declared.type)
    if type_ is None:
        raise Unsupported(f"It never runs, and the shape of {declared.name!r} is not declared.")
    return site.constant(0, type_.dtype).expand([0, *type_.shape]).move_axis(0, axis)


@rule("Scan", note=f"unrolled; at most {MOST_ITERATIONS} steps; no `sequence_lens`")
def scan(site: Site, *inputs: Any, **attrs: Any) -> tuple[Value, ...]:
    if site.opset > 8:
        return _scan(site, inputs, **attrs)
    # At opset 8 every input has a batch axis in front.
    lengths, *batched = inputs
    if lengths:
        raise Unsupported("`sequence_lens` is not supported.", "Export with opset 9 or later.")
    directions = attrs.pop("directions", ())
    batch = [[x.pick(0, row) for x in batched] for row in range(batched[0].shape[0])]
    results = [_scan(site, row, scan_input_directions=directions, **attrs) for row in batch]
    return tuple(stack(parts, 0) for parts in zip(*results))


def _scan(
    site: Site,
    inputs: Sequence[Value],
    *,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    states, zeros = list(inputs[:-num_scan_inputs]), itertools.repeat(0)
    scanned = list(zip(inputs[-num_scan_inputs:], scan_input_axes or zeros, scan_input_directions or zeros))
    count = scanned[0][0].shape[scanned[0][1]]
    _check_length(count)
    rows = []
    for step in range(count):
        items = [x.pick(axis, count - 1 - step if backward else step) for x, axis, backward in scanned]
        results = _run(site, body, [*states, *items])
        states = results[: len(states)]
        rows.append(results[len(states) :])
    scans = zip(body.output[len(states) :], scan_output_axes or zeros, scan_output_directions or zeros)
    return *states, *(
        _stacked(site, [row[index] for row in (rows[::-1] if backward else rows)], axis, info)
        for index, (info, axis, backward) in enumerate(scans)
    )
