"""Copies between IPUs. A tensor that several IPUs read is passed from one to the next."""

from __future__ import annotations

from collections import defaultdict
from typing import Sequence

from ipu_kit.emulator.enums import RecomputeType
from ipu_kit.emulator.pipeline.operators import Kind, Operator


def insert_copies(operators: Sequence[Operator]) -> list[Operator]:
    """Point each reader at the copy on its own IPU, and return the operators that make the copies."""
    producers = {name: operator for operator in operators for name in operator.writes}
    readers: dict[str, dict[int, list[Operator]]] = defaultdict(dict)
    for operator in sorted(operators, key=lambda each: each.stage):
        for name in operator.reads:
            readers[name].setdefault(operator.ipu, []).append(operator)
    copies = []
    for name, by_ipu in readers.items():
        home = producers.get(name) or next(iter(by_ipu.values()))[0]
        source, sender = name, home
        for ipu, group in by_ipu.items():
            if ipu == home.ipu:
                continue
            copy = f"{name}_c{ipu}"
            place = sender.stage, sender.ipu
            copies.append(Operator("IpuCopy", [source], [copy], *place, Kind.COPY, RecomputeType.Checkpoint))
            for reader in group:
                reader.inputs = [copy if each == name else each for each in reader.inputs]
            source, sender = copy, group[0]
    return copies
