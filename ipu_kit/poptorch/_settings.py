"""The base of the option groups: typed values by name, which freeze once an executor or a loader has them."""

from __future__ import annotations

import copy
from typing import Any

from typing_extensions import Self

from ipu_kit.errors import near_matches
from ipu_kit.poptorch.poptorch_core import require


class Freezable:
    _is_frozen = False

    def _freeze(self, frozen: bool = True) -> None:
        vars(self)["_is_frozen"] = frozen
        for part in vars(self).values():
            if isinstance(part, Freezable):
                part._freeze(frozen)

    def checkIsFrozen(self) -> None:
        if self._is_frozen:
            raise AttributeError(
                "These options are frozen, since a model or a loader has them. Change a clone()."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        thawed = memo[id(self)] = object.__new__(type(self))
        vars(thawed).update(copy.deepcopy(vars(self), memo), _is_frozen=False)
        return thawed


class OptionsDict(Freezable):
    """A value is read as an attribute, and keeps the type that it first had."""

    _values: dict[str, Any]

    def __init__(self, **default_values: Any) -> None:
        self._values = default_values

    def set(self, **kwargs: Any) -> None:
        self.checkIsFrozen()
        for name in kwargs:
            require(self.exists(name), f"There is no option {name!r}.{near_matches(name, self._values)}")
        self.createOrSet(**kwargs)

    def createOrSet(self, **kwargs: Any) -> None:
        self.checkIsFrozen()
        for name, value in kwargs.items():
            kind = type(self._values.get(name, value))
            require(isinstance(value, kind), f"{name} must be of type {kind.__name__}, not {value!r}.")
            self._values[name] = value

    def exists(self, option: str) -> bool:
        return option in self._values

    def deleteIfExists(self, option: str) -> None:
        self._values.pop(option, None)

    def toDict(self) -> dict[str, Any]:
        return dict(self._values)

    def _with(self, **values: Any) -> Self:
        self.createOrSet(**values)
        return self

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_values", {})
        if name not in values:
            known = [*values, *(each for each in dir(type(self)) if not each.startswith("__"))]
            raise AttributeError(f"{type(self).__name__} has no {name!r}.{near_matches(name, known)}")
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self.checkIsFrozen()
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self.set(**{name: value})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._shown().items())})"

    def _shown(self) -> dict[str, Any]:
        return self._values
