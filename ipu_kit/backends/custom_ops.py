"""Custom operators: the SDK loads a library for each, and the emulator runs a torch function in its place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipu_kit.errors import Problem, raise_problems

if TYPE_CHECKING:
    from ipu_kit.host.devices import Device
    from ipu_kit.prepare.prepared import Prepared


def load_custom_ops(prepared: Prepared, device: Device) -> list[str]:
    """Hand the emulator its torch functions, or else list the libraries for the SDK."""
    raise_problems(list(custom_op_problems(prepared, emulated=device.emulated)))
    ops = prepared.strategy.custom_ops.values()
    if not device.emulated:
        return list(dict.fromkeys(str(_library(op)) for op in ops if op["library"]))
    for op in ops:
        if op["function"] is not None:
            device.popart().register_custom_op(op["domain"], op["popart_op"], op["function"])
    return []


def custom_op_problems(prepared: Prepared, *, emulated: bool) -> Iterator[Problem]:
    users = {(node.domain, node.op): node for node in reversed(prepared.graph.nodes)}
    for name, op in prepared.strategy.custom_ops.items():
        is_missing = op["library"] and not _library(op).is_file()
        absence = (
            f"The library {_library(op)} of the custom operator {name!r} does not exist."
            if is_missing
            else ""
        )
        node = users.get((op["domain"], op["popart_op"]))
        if not emulated and absence:
            yield Problem("config", absence, "Build it first, or correct `library` in add_custom_op.")
        elif emulated and op["function"] is None and node is not None:
            yield node.problem(
                "operator",
                f"The emulator cannot run the compiled custom operator {name!r}. {absence}".rstrip(),
                f"Give it a torch function that computes the same: add_custom_op({name!r}, ..., function=...). "
                "To check the model for hardware alone, set device='ipu'.",
            )


def _library(op: Mapping[str, Any]) -> Path:
    return Path(op["library"]).expanduser().absolute()
