"""torch's state: what `optimizer.state_dict()` gives and `load_state_dict` takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ipu_kit.errors import CheckpointError
from ipu_kit.optim.formats.exchange import Exchange
from ipu_kit.optim.spec import Group, OptimizerSpec
from ipu_kit.optim.state import STEP, Entries, State, fresh_slots, step_of


def write(state: State, exchange: Exchange) -> dict[str, Any]:
    import torch

    spec, numbered = exchange.spec, {}
    for number, name in enumerate(name for group in spec.groups for name in group.members):
        if name not in spec.group_of:
            continue
        slots = {STEP: torch.tensor(float(step_of(state[name])))} if spec.rule.counts_steps else {}
        for slot in spec.slots(name):
            slots[slot.torch] = torch.tensor(exchange.give(state[name][slot.torch], name))
        if slots:
            numbered[number] = slots
    return {"state": numbered, "param_groups": param_groups(spec)}


def param_groups(spec: OptimizerSpec) -> list[dict[str, Any]]:
    groups, first = [], 0
    for group in spec.groups:
        numbers = list(range(first, first + len(group.members)))
        groups.append({**group.values, **group.extras, "params": numbers})
        first += len(numbers)
    return groups


def read(data: Mapping[str, Any], exchange: Exchange) -> State:
    spec = exchange.spec
    held = _held_slots(data)
    if not held:
        return {name: fresh_slots(spec, name, exchange.shapes[name]) for name in spec.group_of}
    names = _names_by_number(data.get("param_groups"), exchange)
    entries = Entries(
        {
            f"{names.get(number, number)}/{slot}": value
            for number, slots in held.items()
            for slot, value in slots.items()
            # torch keeps the state of a parameter that has since been frozen, and never uses it.
            if number not in names or names[number] in spec.group_of
        }
    )
    state: State = {}
    for name in spec.group_of:
        state[name] = {STEP: entries.take_count(f"{name}/{STEP}")} if spec.rule.counts_steps else {}
        for slot in spec.slots(name):
            state[name][slot.torch] = exchange.take(entries, f"{name}/{slot.torch}", name)
    entries.finish(spec)
    return state


def _held_slots(data: Mapping[str, Any]) -> dict[Any, dict[str, Any]]:
    """The parameters' state, without the None that torch 2.0 keeps for SGD with no momentum."""
    if data.get("ipu_state"):
        raise CheckpointError("This state comes from PopTorch: it has 'ipu_state'. Load it as 'poptorch'.")
    state = data.get("state") if data else {}
    if not isinstance(state, Mapping) or not all(isinstance(slots, Mapping) for slots in state.values()):
        raise CheckpointError(
            "This is not a torch optimizer's state_dict(), which has the keys 'state' and 'param_groups'."
        )
    held = {number: {k: v for k, v in slots.items() if v is not None} for number, slots in state.items()}
    return {number: slots for number, slots in held.items() if slots}


def _names_by_number(saved: Any, exchange: Exchange) -> dict[Any, str]:
    if not isinstance(saved, (list, tuple)) or not all(_is_group(group) for group in saved):
        raise CheckpointError(
            "The torch state has no usable 'param_groups', which says whose state is whose."
        )
    ours = [group for group in exchange.spec.groups if group.members]
    theirs = [group for group in saved if group["params"]]
    by_name = {exchange.their_name(name): name for group in ours for name in group.members}
    labels = {n: label for group in theirs for n, label in zip(group["params"], group.get("param_names", ()))}
    if labels and all(label in by_name for label in labels.values()):
        return {number: by_name[label] for number, label in labels.items()}
    if exchange.names:
        raise CheckpointError(
            "names cannot be applied: this torch state numbers its parameters, and its 'param_names' are "
            "absent or not those given."
        )
    orders = [_order(group, len(other["params"])) for group, other in zip(ours, theirs)]
    if len(ours) != len(theirs) or not all(orders):
        raise CheckpointError(
            f"The torch state has groups of sizes {[len(group['params']) for group in theirs]}, but "
            f"this optimizer's are {[len(group.members) for group in ours]}. Build with the same groups."
        )
    return {n: name for other, order in zip(theirs, orders) for n, name in zip(other["params"], order)}


def _is_group(group: Any) -> bool:
    numbers = group.get("params") if isinstance(group, Mapping) else None
    return isinstance(numbers, (list, tuple)) and all(isinstance(number, (int, str)) for number in numbers)


def _order(group: Group, count: int) -> Sequence[str]:
    """The names that a saved group of `count` parameters stands for: it may have left out the frozen."""
    return next((names for names in (group.members, group.names) if len(names) == count), ())
