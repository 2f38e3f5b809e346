"""`auto_split`: gives every unit an IPU, and writes the result as `scopes`."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ipu_kit.plan.groups import Groups
from ipu_kit.plan.result import TOO_LARGE
from ipu_kit.plan.setup import Setup
from ipu_kit.plan.split.chain import best_cuts, is_possible
from ipu_kit.plan.split.stage_chain import Layout, Shape, StageChain
from ipu_kit.plan.split.units import Unit

_LIGHT = 0.05


class Splitter:
    """Splits one model over one number of IPUs."""

    def __init__(self, units: Sequence[Unit], shape: Shape, setup: Setup) -> None:
        self._units, self._shape, self._setup = units, shape, setup
        self._hosts = _hosts(units)
        self._pins: dict[int, tuple[int, int | None]] = {}
        for index, unit in enumerate(units):
            if "ipu" in unit.pin:
                host = self._hosts.get(index, index)
                chunk = unit.pin.get("chunk_id") if host == index else None
                self._pins.setdefault(host, (unit.pin["ipu"] // shape.width, chunk))
        self._layout = self._arranged()

    def split(
        self, scopes: Mapping[str, Mapping[str, Any]], aim: str, room: float = 1.0
    ) -> dict[str, dict[str, Any]] | None:
        """`scopes` with the best cuts whose verdict is expected to be no worse than `aim`, if there are any."""
        chain = StageChain(self._units, self._layout, self._shape, self._setup, aim, room)
        starts = best_cuts(chain, self._shape.stages)
        if starts is None:
            return None
        result = {pattern: dict(settings) for pattern, settings in scopes.items()}
        for pattern, cut in self._cuts(starts):
            result[pattern] = {**result.get(pattern, {}), **cut}
        return result

    def _arranged(self) -> Layout:
        """A pinned unit keeps its place in the line if it can. If not, the pipeline visits its IPU out of turn."""
        if not self._pins or self._is_possible(self._with_strays(set())):
            return self._with_strays(set())
        strays = set(self._pins)
        for index in sorted(self._pins):
            if self._is_possible(self._with_strays(strays - {index})):
                strays.remove(index)
        return self._with_strays(strays)

    def _is_possible(self, layout: Layout) -> bool:
        return is_possible(
            StageChain(self._units, layout, self._shape, self._setup, TOO_LARGE), self._shape.stages
        )

    def _with_strays(self, strays: set[int]) -> Layout:
        hosts = {index: self._hosts.get(index, index) for index in range(len(self._units))}
        return Layout(
            line=[index for index, host in hosts.items() if host == index and host not in strays],
            pins={index: pin for index, pin in self._pins.items() if index not in strays},
            guests={index: host for index, host in self._hosts.items() if host not in strays},
            strays={index: self._pins[host][0] for index, host in hosts.items() if host in strays},
        )

    def _cuts(self, starts: list[int]) -> Iterator[tuple[str, dict[str, int]]]:
        layout, shape = self._layout, self._shape
        ipus = {
            index: (bisect.bisect_right(starts, position) - 1) % shape.ipus
            for position, index in enumerate(layout.line)
        }
        ipus.update({index: ipus[host] for index, host in layout.guests.items()})
        ipus.update(layout.strays)
        has_chunks = shape.chunks > 1 or any("chunk_id" in unit.pin for unit in self._units)
        current, chunk = 0, 0
        for index, unit in enumerate(self._units):
            ipu = unit.pin.get("ipu", ipus[index] * shape.width)
            next_chunk = unit.pin.get("chunk_id", chunk + (ipu < current)) if has_chunks else 0
            moves = next_chunk != chunk or (ipu != current and not unit.is_cut_already)
            if moves and unit.pattern is not None:
                yield unit.pattern, {"ipu": ipu, **({"chunk_id": next_chunk} if has_chunks else {})}
            current, chunk = ipu, next_chunk


def _hosts(units: Sequence[Unit]) -> dict[int, int]:
    """For each unit that shares weights with an earlier one, however indirectly, the earliest of them."""
    groups: Groups[int] = Groups()
    for index, unit in enumerate(units):
        for other in unit.tied_to:
            groups.join(index, other)
    earliest: dict[int, int] = {}
    hosts = {index: earliest.setdefault(groups.find(index), index) for index in range(len(units))}
    guests = {index: host for index, host in hosts.items() if host != index}
    return {**guests, **_light_tail(units, guests)}


def _light_tail(units: Sequence[Unit], guests: Mapping[int, int]) -> dict[int, int]:
    """What little follows a tied head stays with it: one more stage would deepen every stash."""
    if not guests:
        return {}
    last = max(guests)
    tail = range(last + 1, len(units))
    is_light = sum(units[index].load.cost for index in tail) <= _LIGHT * units[last].load.cost
    return (
        dict.fromkeys(tail, guests[last]) if is_light and not any(units[index].pin for index in tail) else {}
    )
