"""PopART's exception classes, with its names and its three separate roots, and one of our own."""

from __future__ import annotations

from typing import Any


class popart_exception(Exception):
    pass


class popart_internal_exception(popart_exception):
    pass


class popart_runtime_error(popart_exception):
    pass


class OutOfMemoryException(popart_exception):
    """Here to be caught. The emulator has no memory limit, so it never raises this."""

    def __init__(self, e: Any) -> None:
        super().__init__(str(e))
        self.error = e

    def getSummaryReport(self) -> str:
        return self.error.getSummaryReport()

    def getProfilePath(self) -> str:
        return self.error.getProfilePath()


class poplibs_exception(Exception):
    pass


class poplar_exception(Exception):
    pass


class poplar_runtime_error(poplar_exception):
    pass


class poplar_application_runtime_error(poplar_runtime_error):
    pass


class poplar_system_runtime_error(poplar_runtime_error):
    pass


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    pass


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error):
    pass


class poplar_unknown_runtime_error(poplar_system_runtime_error):
    pass


class NotEmulatedError(NotImplementedError):
    """PopART has this, and the emulator does not. It is no `popart_exception`, as PopART would not refuse."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"{feature} is not emulated")
