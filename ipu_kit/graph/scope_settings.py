"""Works out which settings hold in each scope, from the code's and the strategy's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from ipu_kit.errors import Problem, near_matches, warn
from ipu_kit.graph.ir import Graph, Scope
from ipu_kit.strategy.scope_patterns import matches

Settings = Mapping[str, Any]
PLACING_SETTINGS = ("ipu", "stage", "chunk_id", "ipu_offset")
LOSS_SCOPE = "loss"


class ScopeTable:
    """The settings that each scope is given itself, as opposed to those it inherits."""

    def __init__(self, patterns: Mapping[str, Settings]) -> None:
        self._patterns = patterns
        self._own: dict[Scope, Settings] = {}

    def own(self, scope: Scope) -> Settings:
        if scope not in self._own:
            configured = self._configured(scope)
            if not scope.name and scope.parent is not None:
                # A nameless link is as deep as its parent, whose config therefore beats its code.
                configured = {key: configured[key] for key in scope.settings if key in configured}
            self._own[scope] = {**scope.settings, **configured}
        return self._own[scope]

    def _configured(self, scope: Scope) -> dict[str, Any]:
        while not scope.name and scope.parent is not None:
            scope = scope.parent
        paths = {scope.path, *scope.module_paths} if self._patterns else ()
        settings: dict[str, Any] = {}
        for pattern, given in self._patterns.items():
            if any(matches(pattern, path) for path in paths):
                settings.update(given)
        return settings


def resolve_settings(graph: Graph, patterns: Mapping[str, Settings]) -> Graph:
    """Fill `settings` on every node.

    `shard` is keyed by full state names there, and `recompute_scope` is the scope that set `recompute`.
    """
    result = graph.copy()
    result.problems += _unmatched_patterns(graph, patterns)
    table = ScopeTable(patterns)
    state_names = {alias: name for name, entry in graph.state.items() for alias in (name, *entry.aliases)}
    in_force: dict[Scope | None, Settings] = {None: {}}

    def resolve(scope: Scope | None) -> Settings:
        if scope is not None and scope not in in_force:
            inherited = resolve(scope.parent)
            own = {key: value for key, value in table.own(scope).items() if key not in PLACING_SETTINGS}
            if "shard" in own:
                shards = _by_state_name(own["shard"], scope, state_names, result.problems)
                own["shard"] = {**inherited.get("shard", {}), **shards}
            if "recompute" in own:
                own["recompute_scope"] = scope
            in_force[scope] = {**inherited, **own} if own else inherited
        return in_force[scope]

    result.nodes = [replace(node, settings=resolve(node.scope)) for node in graph.nodes]
    return result


def _by_state_name(
    shards: Settings, scope: Scope, state_names: Mapping[str, str], problems: list[Problem]
) -> dict[str, Any]:
    prefixes = ["".join(f"{part}." for part in path) for path in (*scope.module_paths, scope.path)]
    resolved = {}
    for name, dims_mapping in shards.items():
        candidates = [prefix + name for prefix in (*prefixes, "")]
        found = next((state_names[candidate] for candidate in candidates if candidate in state_names), None)
        if found is None:
            inside = [known[len(prefixes[0]) :] for known in state_names if known.startswith(prefixes[0])]
            fix = f"Name one of its parameters: {', '.join(inside[:8]) or 'it has none'}."
            problems.append(Problem("config", f"`shard` names {name!r}, which is not here.", fix, str(scope)))
        else:
            resolved[found] = dims_mapping
    return resolved


def _unmatched_patterns(graph: Graph, patterns: Mapping[str, Settings]) -> list[Problem]:
    if not patterns:
        return []
    scopes = {
        link for scope in {*graph.scopes, *(node.scope for node in graph.nodes)} for link in scope.chain()
    }
    # One strategy serves training and inference, and only the first need have a loss.
    entered = {(LOSS_SCOPE,)} | {path for scope in scopes for path in (scope.path, *scope.module_paths)}
    problems = []
    for pattern in patterns:
        if any(matches(pattern, path) for path in entered):
            continue
        if any(matches(pattern, path) for path in graph.idle_paths):
            warn(f"scopes[{pattern!r}] has no effect: the modules that it matches are never called.")
            continue
        names = sorted(".".join(path) for path in entered if path)
        outermost = ", ".join([name for name in names if "." not in name][:12])
        fix = near_matches(pattern.replace("/", "."), names).strip() or f"The outermost are: {outermost}."
        problems.append(Problem("config", f"The pattern {pattern!r} in `scopes` matches no scope.", fix))
    return problems
