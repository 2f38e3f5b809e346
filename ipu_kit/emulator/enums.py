"""PopART's enums, made from its API table. Import them from here by name."""

from __future__ import annotations

import enum
from typing import Any

from ipu_kit import spec


class BoundEnum(enum.Enum):
    """Converts to an integer, as pybind11's enums do, without being one."""

    def __index__(self) -> int:
        return self.value


def _make(name: str, members: dict[str, int | None]) -> Any:
    numbered = [
        (key, index if value is None else value) for index, (key, value) in enumerate(members.items())
    ]
    factory: Any = BoundEnum
    return factory(name, numbered, module=__name__)


ENUMS: dict[str, Any] = {name: _make(name, members) for name, members in spec.popart_api()["enums"].items()}


# Unannotated, since within an import cycle mypy would hand out the annotation before it has resolved it.
def __getattr__(name):  # type: ignore[no-untyped-def]
    if name not in ENUMS:
        raise AttributeError(name)
    return ENUMS[name]
