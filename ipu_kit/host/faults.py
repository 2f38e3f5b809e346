"""Sorts what PopART and PopTorch raise into faults of the machine, of the model's size, and of all else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ipu_kit.errors import DeviceError, IpuKitError, MachineFault, ModelError
from ipu_kit.host.machine import host_report

_MEMORY_LEVERS = (
    "`ipu-kit plan` shows where the memory goes. The levers are: a smaller micro_batch_size, more IPUs (scopes or "
    "auto_split), enable_fp16 and enable_half_partial, `recompute`, optimizer_state_offchip, "
    "replicated_tensor_sharding, a lower available_memory_proportion, and `serialize` on large layers. "
    "Set profile_dir to see the compiler's own figures in PopVision."
)
_LOST_MACHINE = ("failed to attach", "connection closed by peer", "connection reset by peer", "broken pipe")


def translate(popart: ModuleType, error: Exception, doing: str) -> IpuKitError:
    """The ipu_kit error for one that came out of `popart`."""
    return sorted_error(
        error,
        doing,
        memory=isinstance(error, popart.OutOfMemoryException),
        machine=isinstance(error, popart.poplar_system_runtime_error),
        model=isinstance(error, (popart.popart_exception, popart.poplar_application_runtime_error)),
    )


def sorted_error(
    error: Exception, doing: str, *, machine: bool, model: bool, memory: bool = False
) -> IpuKitError:
    """The flags say what the error's type blames, and its text can add to them. The text is kept."""
    text = str(error).strip() or type(error).__name__
    if memory or "out of memory" in text.lower():
        return out_of_memory(text)
    if machine or any(sign in text.lower() for sign in _LOST_MACHINE):
        return MachineFault(f"{doing} failed on a fault of the machine: {text}{host_report()}")
    message = f"{doing} failed: {text}"
    return ModelError(message) if model else DeviceError(message + host_report())


def out_of_memory(text: str) -> DeviceError:
    return DeviceError(f"The model does not fit in the IPUs' memory: {text}\n{_MEMORY_LEVERS}")


@contextmanager
def translated_errors(popart: ModuleType, doing: str) -> Iterator[None]:
    try:
        yield
    except IpuKitError:
        raise
    except Exception as error:  # PopART's exceptions have three roots, and pybind11 adds built-in ones.
        raise translate(popart, error, doing) from error


# Values of `poptorch.Error.type`.
_MODEL_FAULTS = (
    "popart_exception",
    "poplar_application_runtime_error",
    "poptorch_cpp_error",
    "poptorch_py_error",
)


@contextmanager
def poptorch_errors(poptorch: ModuleType, doing: str) -> Iterator[None]:
    try:
        yield
    except IpuKitError:
        raise
    except Exception as error:  # The model's own code runs inside PopTorch's calls too.
        is_runtime_fault = isinstance(error, (poptorch.RecoverableError, poptorch.UnrecoverableError))
        raise sorted_error(
            error,
            doing,
            machine=is_runtime_fault or "failed to acquire" in str(error).lower(),
            model=not isinstance(error, poptorch.Error) or getattr(error, "type", "") in _MODEL_FAULTS,
        ) from error
