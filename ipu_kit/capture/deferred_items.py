"""Deferred `.item()`: a number that a training loop only logs stays a tensor until the device has computed it.

It lives in `capture`, whose frames are never taken for the model's source lines.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ipu_kit.capture.sites import is_model_file, model_frames


class DeferredItems(TorchFunctionMode):
    """It applies in the methods of `owner`, and not in the layers that they call."""

    def __init__(self, owner: object) -> None:
        super().__init__()
        self._owner = owner
        self.items: list[Tensor] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.item and args[0].numel() == 1:
            caller = next(frame for frame in model_frames() if is_model_file(frame.f_code.co_filename))
            if any(value is self._owner for value in caller.f_locals.values()):
                self.items.append(args[0].detach().reshape(()))
                return self.items[-1]
        return function(*args, **(kwargs or {}))
