"""The processes that `torchrun` or `poprun` started, and how they talk to each other."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from types import ModuleType
from typing import Any, Callable, TypeVar

from ipu_kit import sdk
from ipu_kit.errors import ConfigError, DeviceError, IpuKitError, MachineFault

T = TypeVar("T")
R = TypeVar("R")
REQUEUE = 75  # the exit code after a fault of the machine or a stop signal
_TAG = "ipu_kit"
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

    @contextmanager
    def equal_calls(self, call: Callable[[T], R]) -> Iterator[Callable[[T], R]]:
        """For a collective `call` that each rank needs at least once, but not equally often.

        A rank that is done repeats its last call until all are.
        """
        last: list[T] = []

        def announced(argument: T) -> R:
            self.all_gather(True)
            last[:] = [argument]
            return call(argument)

        yield announced
        while any(self.all_gather(False)):
            call(*last)


class _Torchrun(Launch):
    def all_gather(self, value: T) -> list[T]:
        import torch.distributed

        values: list[Any] = [None] * self.world_size
        try:
            torch.distributed.all_gather_object(values, (_TAG, value))
        except RuntimeError as error:
            raise MachineFault(f"Rank {self.rank} lost touch with another process: {error}") from error
        for rank, (tag, other) in enumerate(values):
            if tag != _TAG:  # The emulator announces its device calls in the same way.
                raise DeviceError(
                    f"Rank {rank} called {other} on the device without rank {self.rank}. On IPUs that hangs. "
                    "Make every call on a session from all ranks, in the same order."
                )
        return [value for _, value in values]


class _Poprun(Launch):
    def all_gather(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        try:
            return _mpi_world().allgather(value)
        except RuntimeError as error:
            raise MachineFault(f"Rank {self.rank} lost touch with another process: {error}") from error


def _mpi_world() -> Any:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ConfigError("Several poprun instances talk through MPI. Run `pip install mpi4py`.") from error
    return MPI.COMM_WORLD


class _AbortingHook:
    """A `sys.excepthook` that ends all poprun instances once the earlier hook has shown the error."""

    def __init__(self, world: Any) -> None:
        self._earlier, self._world = sys.excepthook, world

    def __call__(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        self._earlier(kind, error, traceback)
        self.abort(REQUEUE if isinstance(error, (MachineFault, KeyboardInterrupt)) else 1)

    def abort(self, exit_code: int) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self._world.Abort(exit_code)


_aborter: _AbortingHook | None = None


def abort_instances(exit_code: int) -> None:
    """End all of several poprun instances, if this process has joined some.

    An instance that exits alone waits in MPI's finalisation for the others, while they wait for it in a step.
    """
    if _aborter is not None:
        _aborter.abort(exit_code)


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
    global _aborter
    if not popdist.isBackendInitialized():
        popdist.init()
    if _aborter is None and popdist.getNumInstances() > 1:
        sys.excepthook = _aborter = _AbortingHook(_mpi_world())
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
