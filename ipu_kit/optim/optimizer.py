"""`Optimizer`: an optimizer given by name, for any kind of model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ipu_kit.errors import ConfigError, near_matches
from ipu_kit.optim.algorithms import ALGORITHMS, PRESETS
from ipu_kit.optim.hyperparameters import KERNEL_CHOICES, UNSUPPORTED, read_values
from ipu_kit.strategy.scope_patterns import check_pattern, matches, split_path

# What Paddle and PopART call torch's arguments; too far from them for a spelling match.
_OTHER_NAMES = {"learning_rate": "lr", "epsilon": "eps", "beta1": "betas", "beta2": "betas"}


class Optimizer:
    """An optimizer by name, with torch's arguments and defaults: `Optimizer("adamw", lr=1e-3)`.

    `groups` gives some parameters other values: `[{"params": ["**.bias"], "weight_decay": 0}]`.
    `param_groups` holds these groups in order, then one for all other parameters. As with a torch
    optimizer, its `lr`, `momentum`, `betas` and `weight_decay` may be changed between runs.
    `state` is filled by `session.sync()`, and a session built afterwards continues from it.
    """

    def __init__(
        self, name: str, *, groups: Sequence[Mapping[str, Any]] | None = None, **arguments: Any
    ) -> None:
        self.name, preset = _look_up(name)
        self.defaults = self._read({**preset, **arguments}, f"Optimizer {name!r}")
        if groups is not None and not isinstance(groups, (list, tuple)):
            raise ConfigError(f"The optimizer's groups must be a list, not {groups!r}.")
        self.param_groups = [self._read_group(index, group) for index, group in enumerate(groups or ())]
        self.param_groups.append({"params": [], **self.defaults})
        self.state: dict[str, dict[str, Any]] = {}

    def __repr__(self) -> str:
        *groups, rest = self.param_groups
        arguments = [f"{key}={value!r}" for key, value in rest.items() if key != "params"]
        if groups:
            arguments.append(f"groups={groups!r}")
        return f"Optimizer({self.name!r}, {', '.join(arguments)})"

    def assign(self, names: Sequence[str]) -> list[list[str]]:
        """The parameter names of each of `param_groups`, without the last if no name is left for it.

        Where groups overlap, the later one wins.
        """
        *groups, _ = self.param_groups
        homes = dict.fromkeys(names, len(groups))
        for index, group in enumerate(groups):
            for pattern in group["params"]:
                homes.update(dict.fromkeys(_select(pattern, names), index))
        members = [[name for name in names if homes[name] == index] for index in range(len(groups) + 1)]
        for index, group in enumerate(groups):
            if not members[index]:
                raise ConfigError(
                    f"Optimizer group {index} ({group['params']}) is left with no parameter, because later "
                    "groups take them all. Put the more specific group last."
                )
        return members if members[-1] else members[:-1]

    def _read_group(self, index: int, group: Mapping[str, Any]) -> dict[str, Any]:
        where = f"Optimizer group {index}"
        patterns = group.get("params") if isinstance(group, Mapping) else None
        if isinstance(patterns, str):
            patterns = [patterns]
        if not (
            isinstance(patterns, (list, tuple)) and patterns and all(isinstance(p, str) for p in patterns)
        ):
            raise ConfigError(
                f"{where} needs 'params', a list of patterns on parameter names, as in "
                "{'params': ['**.bias'], 'weight_decay': 0}."
            )
        for pattern in patterns:
            try:
                check_pattern(pattern)
            except ValueError as error:
                raise ConfigError(f"{where}, pattern {pattern!r}: {error}.") from None
        arguments = {key: value for key, value in group.items() if key != "params"}
        return {"params": list(patterns), **self._read({**self.defaults, **arguments}, where)}

    def _read(self, arguments: Mapping[str, Any], where: str) -> dict[str, Any]:
        known = ALGORITHMS[self.name].defaults
        for key in arguments:
            if key not in known and key not in UNSUPPORTED and key not in KERNEL_CHOICES:
                hint = near_matches(_OTHER_NAMES.get(key, key), known)
                raise ConfigError(f"{where} has no argument {key!r}.{hint} It takes {', '.join(known)}.")
        values = read_values(self.name, arguments, where)
        if values.get("nesterov") and not values["momentum"]:
            raise ConfigError(f"{where}: nesterov=True needs a momentum above 0.")
        return values


def _look_up(name: object) -> tuple[str, Mapping[str, Any]]:
    key = name.lower() if isinstance(name, str) else ""
    if key in ALGORITHMS:
        return key, {}
    if key in PRESETS:
        return PRESETS[key]
    known = [*ALGORITHMS, *PRESETS]
    raise ConfigError(f"Unknown optimizer {name!r}.{near_matches(key, known)} Known: {', '.join(known)}.")


def _select(pattern: str, names: Sequence[str]) -> list[str]:
    """The names that `pattern` matches, or that lie below something it matches."""
    paths = {name: split_path(name) for name in names}
    selected = [
        name
        for name, path in paths.items()
        if any(matches(pattern, path[:depth]) for depth in range(1, len(path) + 1))
    ]
    if not selected:
        deeper = f"**.{pattern}"
        is_deeper = any(matches(deeper, path) for path in paths.values())
        hint = f" Did you mean {deeper!r}?" if is_deeper else near_matches(pattern, names)
        raise ConfigError(f"The optimizer group pattern {pattern!r} matches no parameter.{hint}")
    return selected
