"""Paddle's `global_scatter` and `global_gather`: rows to and from experts, over `torch.distributed`.

W ranks own E experts each. On rank r, `local_count[d * E + e]` rows are meant for expert e of rank d, and
`global_count[s * E + e]` rows come from rank s for r's expert e.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ipu_kit.errors import ConfigError


def global_scatter(x: torch.Tensor, local_count: Any, global_count: Any, group: Any = None) -> Any:
    """Send the rows of `x`, in `local_count` order, to their experts' ranks.

    Returns the `sum(global_count)` rows for this rank, ordered by expert, then by the rank that sent them.
    A process outside `group` gets None.
    """
    return _checked_exchange("global_scatter", x, local_count, global_count, group)


def global_gather(x: torch.Tensor, local_count: Any, global_count: Any, group: Any = None) -> Any:
    """Undo `global_scatter`, given the same counts. Returns `sum(local_count)` rows."""
    return _checked_exchange("global_gather", x, local_count, global_count, group)


def world_size(group: Any) -> int:
    """The number of ranks in `group`: 1 without `torch.distributed`, and -1 for a process outside it."""
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def share(value: Any, group: Any) -> list[Any]:
    """Every rank's `value`."""
    values = [value] * world_size(group)
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


@dataclass(frozen=True)
class _Call:
    """What one rank asks for. All ranks judge all calls, so they raise together and none waits."""

    fault: str = ""
    common: dict[str, object] = field(default_factory=dict)  # what must be equal on all ranks
    local_count: list[int] = field(default_factory=list)
    global_count: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class _Route:
    local_count: np.ndarray  # [ranks, experts]
    global_count: np.ndarray
    group: Any

    def scatter(self, rows: torch.Tensor) -> torch.Tensor:
        return self._all_to_all(rows, self.local_count, self.global_count)[self._expert_order()]

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        return self._all_to_all(rows[self._expert_order().argsort()], self.global_count, self.local_count)

    def _expert_order(self) -> torch.Tensor:
        """Sorts rows that are grouped by rank by their expert."""
        ranks, experts = self.global_count.shape
        expert_of_row = np.repeat(np.tile(np.arange(experts), ranks), self.global_count.ravel())
        return torch.from_numpy(np.argsort(expert_of_row, kind="stable"))

    def _all_to_all(self, rows: torch.Tensor, sent: np.ndarray, received: np.ndarray) -> torch.Tensor:
        if len(sent) == 1:
            return rows
        result = rows.new_empty((int(received.sum()), rows.shape[1]))
        row_bytes = rows.shape[1] * rows.element_size()
        # As bytes, since gloo lacks some dtypes.
        dist.all_to_all_single(
            _as_bytes(result),
            _as_bytes(rows.contiguous()),
            (received.sum(axis=1) * row_bytes).tolist(),
            (sent.sum(axis=1) * row_bytes).tolist(),
            self.group,
        )
        return result


def _as_bytes(rows: torch.Tensor) -> torch.Tensor:
    return rows.as_strided((rows.numel(),), (1,)).view(torch.uint8)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, route: _Route, scatter: bool) -> torch.Tensor:
        ctx.route, ctx.scatter = route, scatter
        return route.scatter(rows) if scatter else route.gather(rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Exchange.apply(gradient, ctx.route, not ctx.scatter), None, None


def _checked_exchange(op: str, x: torch.Tensor, local_count: Any, global_count: Any, group: Any) -> Any:
    if torch.jit.is_tracing():
        raise ConfigError(
            f"{op} cannot run in a session, because its number of rows depends on the data. "
            "Use ipu_kit.parallel.MixtureOfExperts, whose dispatch has static shapes."
        )
    ranks = world_size(group)
    if ranks < 0:
        return None
    try:
        call = _describe(op, x, local_count, global_count, ranks)
    except ConfigError as error:
        call = _Call(fault=str(error))
    _judge(op, share(call, group))
    counts = np.array([call.local_count, call.global_count]).reshape(2, ranks, -1)
    return _Exchange.apply(x, _Route(counts[0], counts[1], group), op == "global_scatter")


def _describe(op: str, x: object, local_count: Any, global_count: Any, ranks: int) -> _Call:
    if not isinstance(x, torch.Tensor) or x.dim() != 2:
        found = (
            f"has the shape {list(x.shape)}" if isinstance(x, torch.Tensor) else f"is a {type(x).__name__}"
        )
        raise ConfigError(f"x must be a tensor of shape [rows, features], but it {found}.")
    counts = {
        "local_count": _counts(local_count, "local_count", ranks),
        "global_count": _counts(global_count, "global_count", ranks),
    }
    if len(counts["local_count"]) != len(counts["global_count"]):
        raise ConfigError("local_count and global_count must have the same length.")
    name = "local_count" if op == "global_scatter" else "global_count"
    if sum(counts[name]) != len(x):
        raise ConfigError(f"{name} adds up to {sum(counts[name])}, but x has {len(x)} rows.")
    common = {
        "the operator": op,
        "the length of the counts": len(counts[name]),
        "the number of features": x.shape[1],
        "the dtype": str(x.dtype),
        # A rank that skipped the backward exchange would leave the others waiting in theirs.
        "whether x needs a gradient": x.requires_grad and torch.is_grad_enabled(),
    }
    return _Call("", common, counts["local_count"], counts["global_count"])


def _counts(given: Any, name: str, ranks: int) -> list[int]:
    counts = given.tolist() if isinstance(given, (torch.Tensor, np.ndarray)) else given
    if not isinstance(counts, (list, tuple)) or not all(
        isinstance(count, (int, np.integer)) and not isinstance(count, bool) and count >= 0
        for count in counts
    ):
        raise ConfigError(f"{name} must be a flat list or tensor of integers, none negative, not {given!r}.")
    if not counts or len(counts) % ranks:
        raise ConfigError(
            f"{name} needs one entry per expert on each of {ranks} ranks, but has {len(counts)}."
        )
    return [int(count) for count in counts]


def _judge(op: str, calls: list[_Call]) -> None:
    for rank, call in enumerate(calls):
        if call.fault:
            raise ConfigError(f"{op} on rank {rank}: {call.fault}")
    for subject in calls[0].common:
        values = [call.common[subject] for call in calls]
        if len(set(values)) > 1:
            raise ConfigError(f"{op}: the ranks must agree on {subject}, but have {values}.")
    shape = (len(calls), len(calls), -1)
    sent = np.array([call.local_count for call in calls]).reshape(shape)
    expected = np.array([call.global_count for call in calls]).reshape(shape).swapaxes(0, 1)
    mismatches = np.argwhere(sent != expected)
    if len(mismatches):
        source, target, expert = at = tuple(mismatches[0])
        raise ConfigError(
            f"{op}: local_count on rank {source} has {sent[at]} rows for expert {expert} of rank {target}, "
            f"whose global_count expects {expected[at]}. Make global_count an all-to-all of local_count."
        )
