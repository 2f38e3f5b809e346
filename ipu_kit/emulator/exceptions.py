"""PopART's exception classes, with its names and its three separate roots, and one of our own."""


class popart_exception(Exception):
    pass


class popart_internal_exception(popart_exception):
    pass


class popart_runtime_error(popart_exception):
    pass


class poplibs_exception(Exception):
    pass


class poplar_exception(Exception):
    pass


class NotEmulatedError(NotImplementedError):
    """PopART has this, and the emulator does not. It is no `popart_exception`, as PopART would not refuse."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"{feature} is not emulated")
