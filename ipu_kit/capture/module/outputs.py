"""Names for the tensors in whatever a model returns."""

from __future__ import annotations

from typing import Any

import torch

from ipu_kit.capture.nesting import flat_name, leaves


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """The model's own names, with nested ones joined by `_`; else `output`, or `output_0`, `output_1`..."""
    named: dict[str, torch.Tensor] = {}
    for path, tensor in leaves(result):
        if not isinstance(tensor, torch.Tensor):
            continue
        if not path or isinstance(path[0], int):
            path = ("output", *path)
        named[unused_name(flat_name(path), named)] = tensor
    return named


def unused_name(name: str, taken: Any) -> str:
    while name in taken:
        name += "_"
    return name
