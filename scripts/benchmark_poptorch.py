#!/usr/bin/env python3
"""Measure what a call of an emulated PopTorch executor costs beyond `Session.run`, and count its weight copies.

Both drive the same session in turns, and each figure is the least CPU time of the rounds. Exits with 1 if a target
is missed.
"""

from __future__ import annotations

import sys
import time
from typing import Any, Callable

import torch
from torch import nn

from ipu_kit import poptorch

ROUNDS, CALLS = 30, 20
MOST_MICROSECONDS = 200


class Classifier(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores = self.layers(x)
        return scores, nn.functional.cross_entropy(scores, y)


def microseconds(call: Callable[..., Any], *inputs: torch.Tensor) -> float:
    start = time.process_time()
    for _ in range(CALLS):
        call(*inputs)
    return (time.process_time() - start) / CALLS * 1e6


def measure(wrap: Callable[..., Any], layers: int) -> bool:
    model, inputs = Classifier(layers), (torch.randn(4, 8), torch.randint(8, (4,)))
    executor = wrap(model)
    executor(*inputs)
    rounds = []
    for _ in range(ROUNDS):
        with torch._C.DisableTorchFunctionSubclass():  # The watch on the parameters is the executor's cost.
            bare = microseconds(executor._session.run, *inputs)
        rounds.append((bare, microseconds(executor, *inputs)))
    bare, whole = map(min, zip(*rounds))
    before = executor._copies_to_host
    sum(weight.sum() for weight in model.parameters())
    print(
        f"| {wrap.__name__} | {layers} | {bare:.0f} | {whole - bare:.0f} | {before} | {executor._copies_to_host} |"
    )
    return whole - bare <= MOST_MICROSECONDS and not before


def main() -> int:
    torch.set_num_threads(1)
    print(
        "| executor | layers | Session.run, µs | more, µs | copies in the calls | after reading all weights |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    met = [
        measure(wrap, layers)
        for wrap in (poptorch.inferenceModel, poptorch.trainingModel)
        for layers in (1, 50)
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
