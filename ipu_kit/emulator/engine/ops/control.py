"""Operators that act on the program rather than on values: updating a variable, and choosing a branch."""

from __future__ import annotations

from ipu_kit.emulator.engine.definition import Call, Kernel, fused_op, graphcore_op
from ipu_kit.emulator.exceptions import NotEmulatedError


@graphcore_op("CopyVarUpdate")
def copy_var_update(call: Call) -> Kernel:
    """PopART schedules it after everything else, so the variable changes as the micro-batch ends."""
    variable, new = call.input(0), call.input(1)
    call.require(variable == new, f"it cannot copy {new} into {variable}")
    call.require(variable.dtype.itemsize > 1, f"it takes no {variable.dtype}")
    return Kernel(lambda _, value: value, [variable], exact=True, view=True, statistics={0: 0})


@fused_op("Branch")
def branch(call: Call) -> Kernel:
    """One output of an If, whose two graphs have been inlined."""
    condition, if_true, if_false = call.inputs()
    if call.training:
        raise NotEmulatedError("An If in a training session")
    call.require(condition.dtype == bool and condition.size == 1, f"an If cannot branch on {condition}")
    call.require(if_true == if_false, f"the branches of an If give {if_true} and {if_false}")
    return Kernel(lambda taken, first, second: first if taken else second, [if_true], exact=True, view=True)
