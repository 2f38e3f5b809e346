"""Variables that the graph itself updates, and the cases in which PopART would not do so reliably."""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

from torch import Tensor

from ipu_kit.emulator.engine.model import Node
from ipu_kit.emulator.exceptions import NotEmulatedError

# PopART's in-place pass may turn these into views of their inputs.
_ALIASING = frozenset(
    {"Concat", "Detach", "Expand", "Flatten", "Identity", "Reshape", "Reverse", "Slice", "Split", "Squeeze",
     "Transpose", "Unsqueeze"}
)  # fmt: skip


def check_updates(nodes: Sequence[Node], variables: Collection[str], with_gradient: Collection[str]) -> None:
    """PopART compiles all of these, and the result depends on its schedule."""
    updates = [node for node in nodes if node.op == "CopyVarUpdate"]
    targets = [node.inputs[0] for node in updates]
    behind = {name: {name} for name in targets}  # the updated variables whose memory a tensor may share
    for node in nodes if updates else ():
        if node.op in _ALIASING:
            shared = {variable for name in node.reads for variable in behind.get(name, ())}
            behind.update(dict.fromkeys(node.writes, shared))
    for update, name in zip(updates, targets):
        if name not in variables:
            raise NotEmulatedError(f"A CopyVarUpdate of '{name}', which is not a variable,")
        if targets.count(name) > 1 or name in with_gradient:
            raise NotEmulatedError(
                f"Updating '{name}' twice in one micro-batch, in an order that is not fixed,"
            )
        if behind.get(update.inputs[1], set()) - {name}:
            raise NotEmulatedError(f"Copying to '{name}' from another variable that is updated too")
        if any(name in node.reads and _place(node) != _place(update) for node in nodes):
            raise NotEmulatedError(f"Updating '{name}' on one IPU or stage, and reading it on another,")


def _place(node: Node) -> tuple[object, object]:
    return node.attributes.get("__ipu_number"), node.attributes.get("__pipeline_stage")


def store(variables: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """A value may be its variable, written in place already, or another view of it."""
    for name, value in values.items():
        variable = variables[name]
        if not value.is_set_to(variable):
            overlaps = value.untyped_storage().data_ptr() == variable.untyped_storage().data_ptr()
            variable.copy_(value.clone() if overlaps else value)
