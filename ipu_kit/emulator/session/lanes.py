"""Replicas that share all their variables form a lane, and the engine takes its micro-batches together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Sequence

import torch

from ipu_kit.emulator.session.blueprint import Blueprint


class WeightCopy(NamedTuple):
    name: str
    replicas: Sequence[int]  # that hold it
    takes_all_gradients: bool  # those of other replicas too


@dataclass(frozen=True)
class Lane:
    replicas: range
    feeds: dict[int, WeightCopy]  # the copies that its gradients go to, by their position among all copies

    def add_gradients(self, gradients: dict[str, torch.Tensor], sums: dict[int, torch.Tensor]) -> None:
        for position, copy in self.feeds.items():
            gradient = gradients[copy.name]
            if position in sums:
                sums[position].add_(gradient)
            else:
                sums[position] = gradient.clone() if copy.takes_all_gradients else gradient


def weight_copies(blueprint: Blueprint) -> list[WeightCopy]:
    """Each trained weight, once for each of its replica groups."""
    updater, copies = blueprint.updater, []
    for name in blueprint.graph.trained:
        groups = blueprint.variables.by_name[name].groups
        takes_all = len(groups) > 1 and updater is not None and updater.reduces_over_all_replicas(name)
        copies += [WeightCopy(name, group, takes_all) for group in groups]
    return copies


def make_lanes(blueprint: Blueprint, copies: list[WeightCopy]) -> list[Lane]:
    apart = any(each.drifts or len(each.groups) > 1 for each in blueprint.variables.by_name.values())
    width = 1 if apart else blueprint.replicas
    return [
        Lane(
            range(first, first + width),
            {
                at: copy
                for at, copy in enumerate(copies)
                if copy.takes_all_gradients or first in copy.replicas
            },
        )
        for first in range(0, blueprint.replicas, width)
    ]
