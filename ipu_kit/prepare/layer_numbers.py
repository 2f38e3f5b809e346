"""Layer numbering: resolves `layer_counts`, under which an encoder's and a decoder's layers count as one list."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Graph
from ipu_kit.strategy.scope_patterns import matches

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


def number_layers(strategy: IpuStrategy, graph: Graph) -> tuple[IpuStrategy, list[Problem]]:
    """The strategy with `LIST.N` and `LIST.*` in its scopes replaced by those layers' own paths."""
    scopes, problems = strategy.scopes, []
    for pattern, expected in strategy.layer_counts.items():
        layers = _layers(graph, pattern)
        if expected not in (0, len(layers)) and graph.nodes:
            lists = ", ".join(dict.fromkeys(layer.rpartition(".")[0] for layer in layers))
            found = f"{len(layers)}, in {lists}" if layers else f"no list of layers that matches {pattern!r}"
            fix = "Make layers_per_ipu add up to the model's layers, or name their list with from_optimum's `layers`."
            problems.append(
                Problem("config", f"The strategy places {expected} layers, but the model has {found}.", fix)
            )
        paths = {f"{pattern}.{number}": [layer] for number, layer in enumerate(layers)}
        paths[f"{pattern}.*"] = layers
        resolved: dict[str, Any] = {}
        for given, settings in scopes.items():
            for path in paths.get(given) or [given]:
                resolved[path] = {**resolved.pop(path, {}), **settings}
        scopes = resolved
    return strategy.copy(scopes=scopes, layer_counts={}) if strategy.layer_counts else strategy, problems


def _layers(graph: Graph, pattern: str) -> list[str]:
    """In the order in which they run. A list inside a layer, as each of T5's has, is part of that layer."""
    found: dict[tuple[str, ...], None] = {}
    for scope in graph.scopes:
        for path in (scope.path, *scope.module_paths):
            if path and path[-1].isdecimal() and matches(pattern, path[:-1]):
                found[path] = None
                break
    return [".".join(path) for path in found if not any(path[:depth] in found for depth in range(len(path)))]
