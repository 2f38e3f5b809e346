"""The processes that `torchrun` or `poprun` started, and how they talk to each other."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import timedelta
from types import ModuleType
from typing import Any, Callable, TypeVar

from ipu_kit import sdk
from ipu_kit.errors import ConfigError, IpuKitError, MachineFault

T = TypeVar("T")
# Long enough for one rank to wait while another saves or evaluates. A rank that dies is noticed at once.
_PEER_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Launch:
    """A single process, and the interface of the launchers below."""

    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_replicas: int | None = None  # set if the launcher decides it

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order. All ranks must call this."""
        return [value]

    def on_first_rank(self, action: Callable[[], None]) -> None:
        """Run `action` on rank 0 while the others wait. If it fails, all fail."""
        failure = None
        try:
            if self.rank == 0:
                action()
        except IpuKitError as error:
            failure = error
        reported = self.all_gather(failure and (type(failure), str(failure)))[0]
        if reported:
            raise failure or reported[0](f"On rank 0: {reported[1]}")


class _Torchrun(Launch):
    def all_gather(self, value: T) -> list[T]:
        import torch.distributed

        values: list[Any] = [None] * self.world_size
        try:
            torch.distributed.all_gather_object(values, value)
        except RuntimeError as error:
            raise MachineFault(f"Rank {self.rank} lost touch with another process: {error}") from error
        return values


class _Poprun(Launch):
    def all_gather(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        try:
            from mpi4py import MPI
        except ImportError as error:
            raise ConfigError(
                "Several poprun instances talk through MPI. Run `pip install mpi4py`."
            ) from error
        return MPI.COMM_WORLD.allgather(value)


def current_launch() -> Launch:
    """Describe this process, joining the others on the first call."""
    popdist = sdk.find("popdist").module
    if popdist is not None and popdist.isPopdistEnvSet():
        return _join_poprun(popdist)
    if _under_torchrun():
        return _join_torchrun()
    return Launch()


def is_first_process() -> bool:
    """Known before the processes have met, and if they cannot. poprun starts its instances through Open MPI."""
    rank = os.environ["RANK"] if _under_torchrun() else os.environ.get("OMPI_COMM_WORLD_RANK", "0")
    return rank == "0"


def _under_torchrun() -> bool:
    return "RANK" in os.environ and "MASTER_ADDR" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _join_poprun(popdist: ModuleType) -> Launch:
    if not popdist.isBackendInitialized():
        popdist.init()
    return _Poprun(
        "poprun", popdist.getInstanceIndex(), popdist.getNumInstances(), popdist.getNumLocalReplicas()
    )


def _join_torchrun() -> Launch:
    import torch.distributed as dist

    if not dist.is_initialized():
        try:
            dist.init_process_group("gloo", timeout=_PEER_TIMEOUT)
        except (RuntimeError, ValueError) as error:
            raise MachineFault(f"The processes that torchrun started could not meet: {error}") from error
    return _Torchrun("torchrun", dist.get_rank(), dist.get_world_size())
