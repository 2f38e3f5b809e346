"""Running a kernel on several micro-batches at once, stacked on a leading axis.

Tensors that are the same for every micro-batch, such as weights, do not get that axis.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking

Run = Callable[..., Any]


def stacked_run(call: Call, kernel: Kernel, single: Kernel) -> Run:
    """`kernel` was defined for `call`, and `single` for a single micro-batch."""
    stacking = kernel.stacking
    only_first = call.stacked == {0}
    if stacking is Stacking.OWN or (stacking is Stacking.FIRST and only_first):
        return kernel.run
    if stacking is Stacking.BROADCAST:
        return _with_equal_ranks(call, kernel.run)
    if stacking is Stacking.ALL:
        return _with_all_stacked(call, kernel)
    if stacking is Stacking.ROWS and only_first:
        return _with_merged_rows(call, kernel)
    return _looped(call, single)


def _with_equal_ranks(call: Call, run: Run) -> Run:
    rank = max(each.rank for each in call.types if each)
    shapes = {
        index: (*call.lead, *[1] * (rank - each.rank), *each.shape)
        for index, each in enumerate(call.types)
        if each and index in call.stacked and each.rank < rank
    }
    if not shapes:
        return run
    return lambda *inputs: run(*(x.reshape(shapes[i]) if i in shapes else x for i, x in enumerate(inputs)))


def _with_all_stacked(call: Call, kernel: Kernel) -> Run:
    shapes = {
        index + kernel.random: (*call.lead, *each.shape)
        for index, each in enumerate(call.types)
        if each and index not in call.stacked
    }
    run = kernel.run
    if not shapes:
        return run
    return lambda *inputs: run(*(x.expand(shapes[i]) if i in shapes else x for i, x in enumerate(inputs)))


def _with_merged_rows(call: Call, kernel: Kernel) -> Run:
    run = kernel.run
    shapes = [(*call.lead, *each.shape) for each in kernel.types]
    if len(shapes) == 1:
        return lambda x, *others: run(x.flatten(0, 1), *others).reshape(shapes[0])
    return lambda x, *others: [y.reshape(shape) for y, shape in zip(run(x.flatten(0, 1), *others), shapes)]


def _looped(call: Call, kernel: Kernel) -> Run:
    several = len(kernel.types) > 1
    carried = kernel.statistics if call.training else {}

    def run(*inputs: Any) -> Any:
        columns = {index: inputs[index].unbind() for index in call.stacked}
        arguments, results = list(inputs), []
        for micro_batch in range(call.lead[0]):
            for index, column in columns.items():
                arguments[index] = column[micro_batch]
            results.append(kernel.run(*arguments))
            for source, target in carried.items():
                arguments[source] = results[-1][target]
        return [torch.stack(each) for each in zip(*results)] if several else torch.stack(results)

    return run
