"""Replicas in other processes, reached through torch.distributed in place of PopDist."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch
import torch.distributed as dist

from ipu_kit.emulator.exceptions import popart_runtime_error, poplar_unrecoverable_runtime_error

_TAG = "popart"


def require_processes(count: int) -> None:
    found = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0
    if found != count:
        raise popart_runtime_error(
            f"globalReplicationFactor calls for {count} processes, but torch.distributed has {found}. "
            "Start them with torchrun, and call torch.distributed.init_process_group('gloo') in each."
        )


def meet(call: str) -> None:
    """PopART runs every program of an engine on all instances together, and hangs if one stays away."""
    calls: list[Any] = [None] * dist.get_world_size()
    _exchange(dist.all_gather_object, calls, (_TAG, call))
    for rank, other in enumerate(calls):
        if other != (_TAG, call):
            raise popart_runtime_error(
                f"Rank {dist.get_rank()} called {call} on the device without rank {rank}. On IPUs that hangs. "
                "Make every call on a session from all ranks, in the same order."
            )


def sum_in_place(tensors: Sequence[torch.Tensor]) -> None:
    """Sum over all processes, in one exchange."""
    if not tensors:
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    _exchange(dist.all_reduce, flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
        tensor.copy_(total.view_as(tensor))


def broadcast(array: np.ndarray, root: int) -> np.ndarray:
    result = np.array(array, order="C")
    _exchange(dist.broadcast, torch.from_numpy(result.reshape(-1).view(np.uint8)), root)
    return result


def _exchange(collective: Any, *args: Any) -> None:
    try:
        collective(*args)
    except RuntimeError as error:
        raise poplar_unrecoverable_runtime_error(f"Lost contact with another process: {error}") from error
