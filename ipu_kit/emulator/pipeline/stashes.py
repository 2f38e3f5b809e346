"""Stashing and recomputation: which tensors PopART keeps for a later stage of their IPU, and when it cannot."""

from __future__ import annotations

from collections import defaultdict
from typing import Collection, Sequence

from ipu_kit.emulator.engine import Graph
from ipu_kit.emulator.enums import RecomputationType, RecomputeType
from ipu_kit.emulator.exceptions import popart_exception, popart_internal_exception
from ipu_kit.emulator.pipeline.operators import SEED, STREAMED_SEED, Kind, Operator


def stashed_tensors(graph: Graph, operators: Sequence[Operator], mode: RecomputationType) -> set[str]:
    """Raises where PopART does. `operators` are in the order of PopART's numbering, and their marks are changed."""
    return _Stashing(graph, operators, mode).run()


class _Stashing:
    def __init__(self, graph: Graph, operators: Sequence[Operator], mode: RecomputationType) -> None:
        self.graph, self.operators = graph, operators
        self.recomputes = mode is not RecomputationType.NoRecompute
        # Then only a stage's inputs and the checkpoints are stashed, and the stage runs again from those.
        self.whole_stages = graph.training and mode is RecomputationType.Pipeline
        self.producers = {name: operator for operator in operators for name in operator.writes}
        self.readers: dict[str, list[Operator]] = defaultdict(list)
        for operator in operators:
            for name in operator.reads:
                self.readers[name].append(operator)
        self.last = max(
            (operator.stage for operator in operators if operator.kind is Kind.FORWARD), default=0
        )
        copied = [name for operator in operators if operator.kind is Kind.COPY for name in operator.writes]
        self.arriving = {*graph.streams, STREAMED_SEED, *copied}

    def run(self) -> set[str]:
        candidates = {name for name in list(self.readers) if self._is_candidate(name)}
        if STREAMED_SEED in candidates:
            candidates = candidates - {STREAMED_SEED} | {SEED}
        if not self.recomputes:
            return candidates
        self._mark(candidates)
        kept = [name for name in sorted(candidates) if not self._is_recomputed(self.producers.get(name))]
        restores = {name: self._restoring_stages(name) for name in kept}
        checkpoints = {name for name in kept if restores[name] or len(self._stages(name)) == 1}
        if checkpoints != candidates:
            self._mark(checkpoints)
        for name in filter(restores.__getitem__, kept):
            self._check_restores(name, restores[name])
        if self.whole_stages:
            self._check_sent_results()
        return set(filter(restores.__getitem__, kept))

    def _stages(self, name: str) -> set[int]:
        made_here = [] if name in self.arriving or name not in self.producers else [self.producers[name]]
        return {operator.stage for operator in (*made_here, *self.readers[name])}

    def _is_candidate(self, name: str) -> bool:
        producer = self.producers.get(name)
        is_kept = producer is not None and (
            not self.whole_stages or producer.mark is RecomputeType.Checkpoint
        )
        if not (is_kept or name in self.arriving):
            return False
        if len(self._stages(name)) > 1:
            return True
        readers = self.readers[name]
        only_passes = all(reader.kind is Kind.COPY for reader in readers)
        return self.whole_stages and not only_passes and any(map(self._is_before_loss, readers))

    def _is_before_loss(self, operator: Operator) -> bool:
        if operator.kind is Kind.COPY:
            return operator.stage < self.last
        return operator.kind is not Kind.BACKWARD and self.graph.loss not in operator.writes

    @staticmethod
    def _is_recomputed(operator: Operator | None) -> bool:
        return operator is not None and operator.mark is RecomputeType.Recompute

    def _mark(self, stashed: Collection[str]) -> None:
        for operator in self.operators:
            if operator.kind in (Kind.COPY, Kind.SEED):
                continue
            if not self.whole_stages:
                sends = any(each.kind is Kind.COPY for name in operator.writes for each in self.readers[name])
                operator.mark = RecomputeType.Checkpoint if sends else RecomputeType.Recompute
            elif operator.mark is RecomputeType.Undefined and not any(
                name in stashed for name in operator.writes
            ):
                operator.mark = RecomputeType.Recompute
        # What follows from an input that is not stashed cannot be computed again.
        pending = [name for name in self.arriving if name not in stashed]
        seen = set(pending)
        while pending:
            for reader in self.readers[pending.pop()]:
                reader.mark = RecomputeType.Checkpoint
                fresh = [] if reader.kind is Kind.COPY else reader.writes
                fresh = [name for name in fresh if name not in stashed and name not in seen]
                seen.update(fresh)
                pending += fresh

    def _restoring_stages(self, name: str) -> set[int]:
        first = min(self._stages(name))
        if not self.whole_stages:
            return self._stages(name) - {first}
        # Depth first, as in PopART: it matters which operator of a stage is met first. The search runs through
        # checkpoints too, and so can find stages that need nothing of this tensor.
        pending = list(self.readers[name])
        found: dict[int, Operator] = {}
        seen = set(pending)
        while pending:
            operator = pending.pop()
            if operator.kind is Kind.COPY:
                continue
            if operator.stage > first:
                found.setdefault(operator.stage, operator)
                continue
            for reader in (each for output in operator.writes for each in self.readers[output]):
                if reader not in seen:
                    seen.add(reader)
                    pending.append(reader)
        indirect = sorted(stage for stage, operator in found.items() if name not in operator.reads)
        if len(indirect) > 1:
            raise popart_exception(
                f"RecomputationType.Pipeline would have to recompute from '{name}' for stages {indirect} of one "
                "IPU. Pass the later stage its inputs through another IPU, or choose another recomputation type."
            )
        return set(found)

    def _check_restores(self, name: str, stages: set[int]) -> None:
        readers = self.readers[name]
        recomputed = list(filter(self._is_recomputed, readers))
        is_sent = not self.whole_stages and any(reader.kind is Kind.COPY for reader in readers)
        if recomputed and (is_sent or name in self.graph.anchors):
            raise popart_exception(
                f"'{name}' is restored in place for recomputation, so it cannot "
                f"{'also go to another IPU' if is_sent else 'be an anchor'}."
            )
        for stage in sorted(stages - {reader.stage for reader in readers}):
            if not any(reader.stage < stage for reader in recomputed):
                raise popart_internal_exception(
                    f"'{name}' would be restored in stage {stage}, where nothing reads it. Under "
                    "RecomputationType.Pipeline, a recomputed operator or a gradient must read each checkpoint "
                    "and each input of a stage."
                )

    def _check_sent_results(self) -> None:
        """A recomputed result is sent by way of an Identity, which PopART merges with any other on that tensor."""
        for name in (name for name, producer in self.producers.items() if self._is_recomputed(producer)):
            readers, stage = self.readers[name], self.producers[name].stage
            first = next(
                (each for each in readers if each.op == "Identity" and not self._is_recomputed(each)), None
            )
            if first and first.stage > stage and any(each.kind is Kind.COPY for each in readers):
                raise popart_exception(
                    f"The schedule has a cycle: '{name}' is recomputed, goes to another IPU, and is an operand of a "
                    "batched matmul. Send an Identity of it."
                )
