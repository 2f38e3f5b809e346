"""PopART's free functions: reserved names, versions and the list of operators."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from ipu_kit import spec


class OperatorIdentifier(NamedTuple):
    domain: str
    type: str
    version: int


def _returning(value: str) -> Callable[[], str]:
    return lambda: value


RESERVED_NAMES: dict[str, Any] = {
    name: _returning(entry["returns"])
    for name, entry in spec.popart_api()["functions"].items()
    if "returns" in entry
}


def versionString() -> str:
    return f"{spec.popart_api()['popart_version']}.0 (emulated)"


def packageHash() -> str:
    return spec.popart_api()["commit"]


def getSupportedOperations(includeInternal: bool) -> list[OperatorIdentifier]:
    """The operators that PopART runs, whether or not the emulator does."""
    table = spec.popart_ops()
    internal = table["ai.graphcore_internal"] if includeInternal else []
    return [
        OperatorIdentifier(domain, op, version)
        for domain, operators in table["ops"].items()
        for op, entry in operators.items()
        for version in entry["versions"]
    ] + [OperatorIdentifier(spec.GRAPHCORE_DOMAIN, op, 1) for op in internal]
