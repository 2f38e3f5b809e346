"""A session's variables: the checks that PopART has those that we expect, and fills what we read.

PopART passes over an unknown name in silence, on reading and on writing.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from ipu_kit.errors import DeviceError, ModelError
from ipu_kit.graph.ir import TensorType

if TYPE_CHECKING:
    from ipu_kit.backends.executable import Program

_STATE_PREFIXES = ("Accl___", "Accl1___", "Accl2___", "Accl3___", "Step___")
_SHOWN_DIFFERENCES = 8
_MARKED_BYTES = 16
_REPORT = "Please report it, with the folder that dump_dir writes."


def check_variables(session: Any, program: Program) -> None:
    """Raise unless the compiled `session` holds the variables that `program` expects."""
    names = session.getAllTensorIds() if program.optimizer is None else session.getTensorIds()
    differences = list(_differences(session, set(names), program.variables))
    if differences:
        more = len(differences) - _SHOWN_DIFFERENCES
        listed = "; ".join(differences[:_SHOWN_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")
        raise ModelError(
            f"PopART's variables are not the ones expected, so training or checkpoints would be wrong: {listed}. "
            f"Leave out any popart_options and patterns. If it persists, it is a fault of ipu_kit. {_REPORT}"
        )


def _differences(session: Any, names: set[str], expected: Mapping[str, list[Any]]) -> Iterator[str]:
    for name, (dtype, shape) in expected.items():
        if name not in names:
            yield f"{name!r} is missing"
            continue
        info = session.getInfo(name)
        found = f"{np.dtype(info.data_type_lcase())}{list(info.shape())}"
        if found != f"{dtype}{shape}":
            yield f"{name!r} is {found}, not {dtype}{shape}"
        # PopART's list has every tensor, so state is known by its name. Unknown state would never be saved.
        for state in (prefix + name for prefix in _STATE_PREFIXES):
            if state in names and state not in expected:
                yield f"{state!r} is unexpected"


def read_variables(
    popart: ModuleType, session: Any, types: Mapping[str, TensorType]
) -> dict[str, np.ndarray]:
    """Fresh arrays from the last `weightsToHost`, each of which PopART is seen to have written to."""
    arrays = {name: np.empty(type_.shape, type_.dtype) for name, type_ in types.items()}
    unfilled = {name: array for name, array in arrays.items() if array.size}
    for mark in (0xA5, 0x5A):  # A true value may equal one mark, but not both.
        for array in unfilled.values():
            _first_bytes(array)[:] = mark
        session.readWeights(popart.PyWeightsIO(unfilled))
        unfilled = {name: array for name, array in unfilled.items() if (_first_bytes(array) == mark).all()}
        if not unfilled:
            return arrays
    raise DeviceError(f"PopART gave no value for the variable {next(iter(unfilled))!r}. {_REPORT}")


def _first_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)[:_MARKED_BYTES]
