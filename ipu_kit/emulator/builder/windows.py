"""The Builder's checks of convolution and pooling windows, and of padding, made as the node is added."""

from __future__ import annotations

from typing import Any, Sequence

from ipu_kit.emulator.engine import TensorType
from ipu_kit.emulator.exceptions import popart_exception

_VALUES_PER_AXIS = {"strides": 1, "dilations": 1, "pads": 2}


def check_window(op: str, inputs: Sequence[TensorType | None], arguments: dict[str, Any]) -> None:
    if op not in ("Conv", "AveragePool", "MaxPool", "Pad") or inputs[0] is None or not inputs[0].shape:
        return
    if op == "Pad":
        if "pads" in arguments and len(arguments["pads"]) != 2 * inputs[0].rank:
            raise popart_exception(f"Pad needs two pads for each of its input's {inputs[0].rank} axes.")
        return
    sizes, kernel = inputs[0].shape[2:], list(arguments["kernel_shape"])
    if not sizes:
        raise popart_exception(f"{op} needs an input with spatial axes, not one of shape {inputs[0].shape}.")
    for name, count in _VALUES_PER_AXIS.items():
        if len(arguments.get(name, ())) not in (0, count * len(sizes)):
            raise popart_exception(f"{op} over {len(sizes)} spatial axes needs {count * len(sizes)} {name}.")
    if op == "Conv" and inputs[1] is not None:
        if kernel and kernel != list(inputs[1].shape[2:]):
            raise popart_exception(f"kernel_shape is {kernel}, but the weights have shape {inputs[1].shape}.")
        kernel = list(inputs[1].shape[2:])
    pads = list(arguments["pads"]) or [0] * 2 * len(sizes)
    strides, dilations = (
        list(arguments.get(name, ())) or [1] * len(sizes) for name in ("strides", "dilations")
    )
    for axis, (size, width) in enumerate(zip(sizes, kernel)):
        room = size + pads[axis] + pads[axis + len(sizes)] - dilations[axis] * (width - 1) - 1
        if room < -strides[axis]:
            raise popart_exception(
                f"The window {kernel} of {op} does not fit an input of size {list(sizes)}."
            )
