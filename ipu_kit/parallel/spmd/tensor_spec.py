"""How one tensor is laid out over a mesh."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ipu_kit.errors import ConfigError

WHOLE = -1


class ShardingError(ConfigError):
    """A sharding that an operator cannot take. `reason` names the kind of fault, such as "axis_conflict"."""

    def __init__(self, message: str, reason: str = "argument") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(init=False)
class TensorSpec:
    """A tensor's global shape and, for each axis, the mesh dim that cuts it, or -1 if it is whole.

    Along each mesh dim in `partial`, the true value is the sum of the devices' values.
    """

    shape: list[int]
    dims_mapping: list[int]
    partial: list[int]

    def __init__(
        self, shape: Iterable[int], dims_mapping: Iterable[int], partial: Iterable[int] = ()
    ) -> None:
        self.shape = integers(shape, "shape")
        self.dims_mapping = integers(dims_mapping, "dims_mapping")
        self.partial = sorted(integers(partial, "partial"))
        if len(self.dims_mapping) != len(self.shape):
            raise ShardingError(
                f"dims_mapping {self.dims_mapping} needs one entry for each axis of the shape {self.shape}.",
                "rank",
            )
        if min(self.shape + self.partial, default=0) < 0 or min(self.dims_mapping, default=0) < WHOLE:
            raise ShardingError(f"The only negative number allowed is -1, in dims_mapping, but got {self}.")
        if len(set(self.mesh_dims)) != len(self.mesh_dims):
            raise ShardingError(
                f"A tensor can use each mesh dim once, but dims_mapping is {self.dims_mapping}"
                + (f" and partial is {self.partial}." if self.partial else "."),
                "mesh_dim_conflict",
            )

    @property
    def mesh_dims(self) -> list[int]:
        """The mesh dims along which devices hold different values."""
        return sorted([dim for dim in self.dims_mapping if dim != WHOLE] + self.partial)

    def check_fits(self, mesh: Sequence[int]) -> None:
        for dim in self.mesh_dims:
            if dim >= len(mesh):
                raise ShardingError(
                    f"The mesh {list(mesh)} has no dim {dim}: its dims are 0 to {len(mesh) - 1}.", "mesh"
                )


def integers(values: Iterable[int], name: str) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise ShardingError(f"{name} must be a list of integers, not {values!r}.") from None
