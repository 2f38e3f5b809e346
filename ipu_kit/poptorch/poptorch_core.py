"""PopTorch's errors, under the name of its native module, where programs look for them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ipu_kit.errors import IpuKitError


class Error(Exception):
    type = "poptorch_py_error"
    location = ""

    @property
    def message(self) -> str:
        return str(self)


class RecoverableError(Error):
    """A fault of the hardware, which the emulator never has."""

    recovery_action = ""


class UnrecoverableError(Error):
    """A fault of the hardware, which the emulator never has."""


class NotEmulatedError(Error):
    """Something that PopTorch does and this package does not."""

    def __init__(self, what: str, way_out: str = "") -> None:
        super().__init__(what, way_out)

    def __str__(self) -> str:
        return f"{self.args[0]} is not emulated. {self.args[1]}".strip()


def require(condition: object, message: str) -> None:
    """Where PopTorch asserts, programs expect an AssertionError."""
    if not condition:
        raise AssertionError(message)


def require_type(value: object, kind: type, name: str) -> None:
    require(isinstance(value, kind), f"{name} takes a {kind.__name__}, not {value!r}.")


@contextmanager
def as_poptorch_errors() -> Iterator[None]:
    try:
        yield
    except IpuKitError as error:
        raise Error(str(error)) from error


def isCompilingWithDispatcher() -> bool:
    from ipu_kit.poptorch._impl import isRunningOnIpu

    return isRunningOnIpu()
