"""Notices edits to a torch model's parameters that its training session knows nothing of."""

from __future__ import annotations

import warnings
from operator import attrgetter

import torch

from ipu_kit.errors import IpuKitWarning

_writes_so_far = attrgetter("_version")


class ModelWatch:
    def __init__(self, module: torch.nn.Module | None) -> None:
        parameters = () if module is None else module.parameters()
        self._parameters = [parameter for parameter in parameters if not parameter.is_inference()]
        self.accept()

    def accept(self) -> None:
        """Take the model as it is now for what the session knows."""
        self._writes = sum(map(_writes_so_far, self._parameters))

    def warn_of_edits(self) -> None:
        known = self._writes
        self.accept()
        if self._writes != known:
            warnings.warn(
                "The torch model's weights were changed after the session took them. The session keeps its own, "
                "and `sync` writes those over the model's. To train on from the model's, call "
                "session.load_state_dict(model.state_dict()), and load_optimizer_state_dict after a torch step.",
                IpuKitWarning,
                stacklevel=3,
            )
