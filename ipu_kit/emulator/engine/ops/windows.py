"""The geometry of a sliding window, shared by convolution and pooling."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ipu_kit.emulator.engine.definition import Call
from ipu_kit.emulator.engine.ops.slicing import torch_pads
from ipu_kit.emulator.exceptions import NotEmulatedError

AUTO_PADS = ["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


@dataclass
class Window:
    """Each field has one entry per spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    output: list[int]

    @property
    def symmetric(self) -> bool:
        return self.before == self.after and min(self.before) >= 0

    @property
    def pads(self) -> list[int]:
        return torch_pads(self.before, self.after)


def spatial_rank(call: Call) -> int:
    x = call.input()
    call.require(x.rank > 2, f"the input must have rank 3 or more, and is {x}")
    if x.rank > 5:
        raise NotEmulatedError(f"{call.node.op} over more than 3 spatial axes")
    return x.rank - 2


def per_axis(call: Call, name: str, default: int, count: int) -> list[int]:
    values = call.attribute(name, None) or [default] * count
    call.require(len(values) == count, f"'{name}' needs {count} entries, and is {values}")
    call.require(default == 0 or min(values) > 0, f"'{name}' must be positive, and is {values}")
    return list(values)


def read_window(call: Call, kernel: Sequence[int]) -> Window:
    count = spatial_rank(call)
    call.require(len(kernel) == count, f"the kernel {list(kernel)} does not fit the rank of {call.input()}")
    strides, dilations = per_axis(call, "strides", 1, count), per_axis(call, "dilations", 1, count)
    pads, auto_pad = per_axis(call, "pads", 0, 2 * count), call.choice("auto_pad", AUTO_PADS, "NOTSET")
    window = Window(list(kernel), strides, dilations, pads[:count], pads[count:], [])
    for axis, size in enumerate(call.input().shape[2:]):
        stride, reach = strides[axis], dilations[axis] * (kernel[axis] - 1) + 1
        if auto_pad.startswith("SAME"):
            total = max((-(-size // stride) - 1) * stride + reach - size, 0)
            window.before[axis] = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            window.after[axis] = total - window.before[axis]
        room = size + window.before[axis] + window.after[axis] - reach
        call.require(room >= 0, f"the kernel {list(kernel)} is larger than the padded input, {call.input()}")
        if call.attribute("ceil_mode", 0):
            window.after[axis] += -room % stride
            room += -room % stride
        window.output.append(room // stride + 1)
    return window
