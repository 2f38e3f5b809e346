"""Torch functions that stand in for users' C++ operators."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import numpy as np
import torch

from ipu_kit.emulator.engine.definition import DEFINITIONS, Call, Kernel
from ipu_kit.emulator.engine.model import TensorType
from ipu_kit.emulator.engine.storage_types import borrow, isolated
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.spec import ONNX_DOMAIN, operator


def register_custom_op(domain: str, op: str, function: Callable[..., Any]) -> None:
    """Run nodes of type `domain::op` as `function(*tensors, **attributes)`, which returns a tensor or several.

    Output types come from one call on zeros, and gradients from autograd. A later registration replaces this.
    """
    if operator(op, domain) is not None:
        raise popart_exception(f"PopART already has the operator {op}. Give the custom one its own domain.")
    DEFINITIONS[domain or ONNX_DOMAIN, op] = partial(_define, function)


def _define(function: Callable[..., Any], call: Call) -> Kernel:
    attributes = {name: value for name, value in call.node.attributes.items() if not name.startswith("__")}

    def run(*tensors: torch.Tensor | None) -> Any:
        results = function(*tensors, **attributes)
        # Copies, since results are rounded in place, and the function may keep what it returns.
        copies = [each.clone() for each in ([results] if torch.is_tensor(results) else results)]
        return copies[0] if len(copies) == 1 else copies

    try:
        with isolated():
            results = run(
                *(borrow(np.zeros(each.shape, each.dtype)) if each else None for each in call.types)
            )
            arrays = [each.numpy() for each in ([results] if torch.is_tensor(results) else results)]
    except Exception as error:
        raise popart_exception(f"{call.node}: its torch function failed on zeros: {error!r}") from error
    float_dtypes = {each.dtype.name for each in call.types if each and each.is_float}
    half = float_dtypes == {"float16"}
    types = [TensorType.of(array) for array in arrays]
    return Kernel(run, [each.with_dtype(np.float16) if half and each.is_float else each for each in types])
