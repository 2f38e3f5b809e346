"""Exports a model as a bundle, for a host that cannot run its code."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipu_kit.capture.bundle import write_bundle
from ipu_kit.errors import raise_problems
from ipu_kit.graph.ir import Graph
from ipu_kit.prepare.frontend import capture, lower
from ipu_kit.prepare.prepared import prepare
from ipu_kit.prepare.request import Request

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


def export_bundle(
    strategy: IpuStrategy,
    model: Any,
    inputs: Any,
    directory: str | os.PathLike[str],
    *,
    loss: Any = None,
    target: str | None = None,
    optimizer: Any = None,
    eval_strategy: IpuStrategy | None = None,
    eval_inputs: Any = None,
    add_files: Callable[[Path, list[str]], None] | None = None,
    generation: Graph | None = None,
) -> None:
    """Write the graph for inference, and with an optimizer the one for training, if both pass every check.

    A function given as `loss` becomes part of the graphs. A named loss does not: name it again at the build.
    `add_files` is given a folder to put more of the bundle's files in, and the names of the bundle's inputs.
    """
    request = Request(model, inputs, loss, target, optimizer)
    inference = replace(request, optimizer=None, inputs=inputs if eval_inputs is None else eval_inputs)
    builds = [(strategy, request)] if request.training else []
    graphs = []
    for own_strategy, own_request in [*builds, (eval_strategy or strategy, inference)]:
        lowered = lower(own_strategy, capture(own_strategy, own_request))
        raise_problems(prepare(own_strategy, lowered).graph.problems)
        graphs.append(lowered.graph)
    names = [port.name for port in graphs[0].inputs]
    write_bundle(
        Path(directory),
        graphs,
        (lambda folder: add_files(folder, names)) if add_files else None,
        generation=generation,
    )
