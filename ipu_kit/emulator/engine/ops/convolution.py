"""Convolutions."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, onnx_op
from ipu_kit.emulator.engine.ops.matmul import check_planning_attributes
from ipu_kit.emulator.engine.ops.slicing import torch_pads
from ipu_kit.emulator.engine.ops.windows import AUTO_PADS, per_axis, read_window, spatial_rank

_CONVOLUTIONS = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED = {1: functional.conv_transpose1d, 2: functional.conv_transpose2d, 3: functional.conv_transpose3d}


def channels_last(x: Tensor) -> Tensor:
    """The layout in which a CPU convolves, normalizes and pools images fastest. Later operators keep it."""
    return x.to(memory_format=torch.channels_last) if x.dim() == 4 else x


def _plain(x: Tensor) -> Tensor:
    """Unlike `contiguous`, this also resets the strides of axes of size 1, from which torch guesses a layout."""
    return x.clone(memory_format=torch.contiguous_format)


def _groups(call: Call) -> int:
    x, weight, groups = call.float_input(0), call.input(1), call.attribute("group", 1)
    call.same_dtype(*(each for each in call.types if each))
    call.require(x.rank == weight.rank, f"the input {x} and the weight {weight} differ in rank")
    call.require(groups > 0, f"'group' must be positive, and is {groups}")
    call.require(weight.rank and weight.shape[0] % groups == 0, f"{groups} groups do not divide {weight}")
    check_planning_attributes(call)
    proportion = call.attribute("__available_memory", 1.0)
    call.require(
        0 < proportion <= 1, f"the available memory proportion must be in (0, 1], and is {proportion}"
    )
    return groups


def _check_bias(call: Call, channels: int) -> None:
    if call.has(2):
        call.require(
            call.input(2).shape == (channels,), f"the bias {call.input(2)} needs {channels} elements"
        )


@onnx_op("Conv")
def convolution(call: Call) -> Kernel:
    x, weight, groups = call.input(0), call.input(1), _groups(call)
    window = read_window(call, weight.shape[2:])
    call.require(
        x.shape[1] == weight.shape[1] * groups,
        f"the weight {weight} in {groups} group(s) does not fit the {x.shape[1]} channels of the input",
    )
    _check_bias(call, weight.shape[0])
    function, pads = _CONVOLUTIONS[x.rank - 2], None if window.symmetric else window.pads
    settings = (window.strides, window.before if window.symmetric else 0, window.dilations, groups)
    steps = tuple(slice(None, None, stride) for stride in (1, 1, *window.strides))

    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return function(channels_last(functional.pad(x, pads) if pads else x), weight, bias, *settings)

    def run_pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # oneDNN's gradient of a strided 1x1 convolution writes out of bounds in the channels-last layout.
        return function(channels_last(functional.pad(x, window.pads)[steps]), weight, bias, groups=groups)

    skips = set(weight.shape[2:]) == {1} and max(window.strides) > 1
    result = x.with_shape((x.shape[0], weight.shape[0], *window.output))
    return Kernel(run_pointwise if skips else run, [result], Stacking.ROWS)


def _transposed_pads(call: Call, full: list[int]) -> tuple[list[int], list[int]]:
    """What to cut from each end of the unpadded result. PopART reads `auto_pad` only beside `output_shape`."""
    count, wanted = len(full), call.attribute("output_shape", None)
    auto_pad = call.choice("auto_pad", AUTO_PADS, "NOTSET")
    if not wanted:
        pads = per_axis(call, "pads", 0, 2 * count)
        return pads[:count], pads[count:]
    call.require(auto_pad != "VALID", "'auto_pad' cannot be VALID beside 'output_shape'")
    totals = [size - target for size, target in zip(full, wanted[-count:])]
    before = [total - total // 2 if auto_pad == "SAME_UPPER" else int(total / 2) for total in totals]
    return before, [total - each for total, each in zip(totals, before)]


@onnx_op("ConvTranspose")
def transposed_convolution(call: Call) -> Kernel:
    x, weight, groups, count = call.input(0), call.input(1), _groups(call), spatial_rank(call)
    call.require(x.shape[1] == weight.shape[0], f"the weight {weight} does not fit the channels of {x}")
    call.require(set(per_axis(call, "dilations", 1, count)) == {1}, "PopART takes no dilations other than 1")
    channels = weight.shape[1] * groups
    _check_bias(call, channels)
    strides, extra = per_axis(call, "strides", 1, count), per_axis(call, "output_padding", 0, count)
    full = [strides[i] * (x.shape[2 + i] - 1) + weight.shape[2 + i] + extra[i] for i in range(count)]
    before, after = _transposed_pads(call, full)
    output = [full[i] - before[i] - after[i] for i in range(count)]
    call.require(min(output) > 0, "its padding leaves no output")
    pads = torch_pads([-each for each in before], [extra[i] - after[i] for i in range(count)])

    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # In the plain layout, which keeps clear of the fault that `run_pointwise` avoids.
        y = _TRANSPOSED[count](_plain(x), _plain(weight), None, strides, groups=groups)
        y = functional.pad(y, pads)
        return y if bias is None else y + bias.reshape(-1, *[1] * count)

    return Kernel(run, [x.with_shape((x.shape[0], channels, *output))], Stacking.ROWS)
