"""Value guards: the graph reports whether a run went the way that was compiled in, and here that is enforced."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ipu_kit.errors import Problem, raise_problems
from ipu_kit.graph.updates import updates
from ipu_kit.host.launch import Launch
from ipu_kit.prepare.prepared import Prepared


class GuardCheck:
    """For one call of a session, which is given the inputs named `given`."""

    def __init__(self, prepared: Prepared, launch: Launch, given: Collection[str]) -> None:
        self._prepared, self._launch, self._given = prepared, launch, given
        self._ports = [port for port in prepared.graph.outputs if port.name in prepared.graph.guards]
        self._failure: Problem | None = None
        self._steps = 0

    def note(self, results: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Keep the first guard that fails, since those after it see wrong values. Returns `results`."""
        count = self._prepared.step.micro_batches
        for port in self._ports:
            if self._failure is None and results[port.tensor].any() and not self._lacks_inputs(port.name):
                number = self._steps * count + np.flatnonzero(results[port.tensor])[0]
                where = f"Micro-batch {number} of this run" if number or count > 1 else "This run"
                problem = self._prepared.graph.guards[port.name]
                self._failure = replace(problem, message=f"{problem.message} {where} goes another way.")
        self._steps += 1
        return results

    def enforce(self) -> None:
        """Raise on every rank, if a guard has failed on any."""
        for rank, problem in enumerate(self._launch.all_gather(self._failure) if self._ports else ()):
            if problem:
                on_rank = f"On rank {rank}: " if self._launch.world_size > 1 else ""
                raise_problems([replace(problem, message=f"{on_rank}{problem.message} {self._damage()}")])

    def _lacks_inputs(self, name: str) -> bool:
        """Zeros stand in for labels that are left out, and the outputs that need them are not returned."""
        graph = self._prepared.lowered
        missing = [
            port.tensor for port in graph.inputs if not port.is_internal and port.name not in self._given
        ]
        return next(port.tensor for port in graph.outputs if port.name == name) in graph.downstream(missing)

    def _damage(self) -> str:
        if self._prepared.optimizer:
            return "The weights were updated with its wrong gradients: load a checkpoint to undo that."
        if updates(self._prepared.graph):
            return "No weights were updated, but the buffers that forward writes were."
        return "No weights were updated."
