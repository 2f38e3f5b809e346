"""The sessions of one trainer, which take turns on the same IPUs and pass the weights through the module."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from ipu_kit.errors import warn
from ipu_kit.trainers.device_step import DeviceStep

_TRAINING = "training"


class Turns:
    def __init__(self) -> None:
        self._steps: dict[Hashable, DeviceStep] = {}
        self._attached: DeviceStep | None = None
        self._is_ahead = False  # whether the device has trained since the module last got the weights
        self._resumed: dict[str, Any] = {}
        self._trained: list[int] = []  # the ids of the parameters that the training session updates

    def training(self, optimizer: Any, build: Callable[[], DeviceStep]) -> DeviceStep:
        trained = [id(x) for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
        if _TRAINING in self._steps and trained != self._trained:
            warn("Parameters were frozen or unfrozen, so the model is compiled again.")
            self._resumed = self.device_state()
            self.finish_training()
            self.close()
        self._trained = trained
        is_new = _TRAINING not in self._steps
        step = self._take(_TRAINING, build)
        if is_new and self._resumed:
            step.session.load_device_state_dict(self._resumed)
        self._is_ahead, self._resumed = True, {}
        return step

    def inference(
        self, key: Hashable, module: torch.nn.Module, build: Callable[[], DeviceStep]
    ) -> DeviceStep:
        """It takes the module's weights whenever its turn begins."""
        if key in self._steps and self._attached is self._steps[key]:
            return self._attached
        self.sync()
        is_new = key not in self._steps
        step = self._take(key, build)
        if not is_new:
            step.session.load_state_dict(module.state_dict())
        return step

    def _take(self, key: Hashable, build: Callable[[], DeviceStep]) -> DeviceStep:
        if key not in self._steps or self._attached is not self._steps[key]:
            self.release()
            if key not in self._steps:
                self._steps[key] = build()
            self._attached = self._steps[key]
        return self._steps[key]

    def release(self) -> None:
        """End the turn, and give the IPUs up."""
        if self._attached is not None:
            self._attached.session.detach()
        self._attached = None

    def sync(self) -> None:
        """Bring the module and the optimizer up to date."""
        if self._is_ahead:
            with torch.inference_mode(False):
                self._steps[_TRAINING].session.sync()
            self._is_ahead = False

    def device_state(self) -> dict[str, Any]:
        step = self._steps.get(_TRAINING)
        return step.session.device_state_dict() if step else self._resumed

    def resume_with(self, device_state: dict[str, Any]) -> None:
        self._resumed = device_state

    def finish_training(self) -> None:
        try:
            self.sync()
        finally:
            self._is_ahead = False
            self.close(_TRAINING)

    def close(self, *keys: Hashable) -> None:
        """These sessions, or all."""
        for key in keys or list(self._steps):
            step = self._steps.pop(key, None)
            if step is not None:
                step.session.close()
                self._attached = None if self._attached is step else self._attached
