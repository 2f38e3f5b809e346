"""What a build must not ask of PopTorch. It needs no SDK, so the emulator is as strict when it stands in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Graph, Scope
from ipu_kit.graph.relayout import weight_behind
from ipu_kit.graph.scope_settings import LOSS_SCOPE, ScopeTable
from ipu_kit.graph.stages import ipus_used
from ipu_kit.optim.binding import BoundOptimizer
from ipu_kit.optim.settings import StateSettings
from ipu_kit.runtime.passes import default_precision, place
from ipu_kit.runtime.poptorch.native import USE_POPART, option_problems
from ipu_kit.runtime.poptorch.optimizer import optimizer_problems
from ipu_kit.strategy.rules import ipus_per_replica

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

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
