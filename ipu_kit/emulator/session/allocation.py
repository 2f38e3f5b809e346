"""How many bytes a session keeps on each IPU. PopART has no such call."""

from __future__ import annotations

from ipu_kit.emulator.session.api import Session


def allocated_bytes(session: Session) -> list[dict[str, int]]:
    """The bytes of `weights`, `gradients` and `optimizer_state` on each IPU of one replica, in device types.

    A weight counts on the IPU of its first reader. Its gradient counts as its accumulator, if it has one.
    """
    blueprint = session._blueprint
    graph, updater = blueprint.graph, blueprint.updater
    homes = {name: blueprint.placement[node] for node in reversed(graph.nodes) for name in node.reads}
    totals = [{"weights": 0, "gradients": 0, "optimizer_state": 0} for _ in range(blueprint.ipus)]
    for name in graph.variables:
        total, tensor = totals[homes.get(name, 0)], graph.types[name]
        size = tensor.size * tensor.dtype.itemsize
        total["weights"] += size
        if updater is not None and name in updater.state:
            total["gradients"] += (
                updater.accumulators[name].initial.nbytes if name in updater.accumulators else size
            )
            total["optimizer_state"] += sum(each.initial.nbytes for each in updater.state[name].values())
    return totals
