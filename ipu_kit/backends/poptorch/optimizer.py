"""The `poptorch.optim` optimizer that does what the user's does, and its state under our names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ipu_kit.errors import DeviceError
from ipu_kit.optim.spec import Group
from ipu_kit.prepare.poptorch_rules import STATE_TYPES

if TYPE_CHECKING:
    from ipu_kit.prepare.prepared import Prepared


# PopTorch streams every argument that it is given, unless told that it is constant.
_CONSTANT = ("alpha", "dampening", "eps", "max_weight_norm", "nesterov")


class DeviceOptimizer:
    """`native` is for `trainingModel`. `parameters` are the ones that PopTorch is given, by the model's names."""

    def __init__(
        self, poptorch: ModuleType, prepared: Prepared, parameters: Mapping[str, torch.Tensor]
    ) -> None:
        assert prepared.optimizer is not None
        self._bound = prepared.optimizer
        spec = self._bound.spec
        self._settings = settings = prepared.state_settings.merged_with(spec)
        self._names = {prepared.graph.state[name].layout.tensors[0]: name for name in spec.group_of}
        # PopTorch keeps SGD's velocity multiplied by the loss scale.
        has_velocity = spec.algorithm == "sgd" and any(group.has_momentum for group in spec.active_groups())
        self._scale = np.float32(settings.fixed_loss_scale if has_velocity else 1)

        groups = [
            {**self._values(group), "params": [parameters[name] for name in group.names]}
            for group in spec.active_groups()
        ]
        all_half = all(parameters[name].dtype == torch.float16 for name in spec.group_of)
        self.native = getattr(poptorch.optim, spec.rule.class_name)(
            groups, **self._values(next(spec.active_groups())), **self._keywords(prepared, all_half)
        )
        constant = [
            *_CONSTANT,
            *["momentum"] * (not any(group.has_momentum for group in spec.active_groups())),
        ]
        for name in [*filter(self.native.defaults.__contains__, constant), "loss_scaling"]:
            self.native.variable_attrs.markAsConstant(name)

    def _values(self, group: Group) -> dict[str, Any]:
        values = dict(group.values)
        if self._bound.spec.algorithm == "sgd" and not group.has_momentum:
            values.update(dampening=0.0, nesterov=False)  # as torch, which ignores them without momentum
        if "max_weight_norm" in values and self._settings.max_weight_norm is not None:
            values["max_weight_norm"] = self._settings.max_weight_norm
        return values

    def _keywords(self, prepared: Prepared, all_half: bool) -> dict[str, Any]:
        algorithm, settings = self._bound.spec.algorithm, self._settings
        keywords: dict[str, Any] = {"loss_scaling": settings.fixed_loss_scale}
        for field, keyword in STATE_TYPES[algorithm].items():
            keywords[keyword] = torch.float16 if getattr(settings, field) == "FLOAT16" else torch.float32
        # Without accumulation the type has to be the gradient's own, or small gradients would vanish.
        if settings.accum_type == "FLOAT16" if settings.accumulation_factor > 1 else all_half:
            keywords["accum_type"] = torch.float16
            # PopTorch then takes a running mean, so the tensor that is clipped is no sum.
            prepared = replace(prepared, state_settings=replace(prepared.state_settings, summed_gradients=1))
        clip_norm = (prepared.describe_optimizer() or {})["clip_norm"]
        if clip_norm is not None:
            keywords["max_grad_norm"] = clip_norm * float(self._scale)
        if algorithm == "lamb":
            keywords["bias_correction"] = not settings.use_no_bias_optimizer
        return keywords

    def update(self, executor: Any) -> None:
        """Send the hyper-parameters as they are now. The executor must be attached."""
        for native, group in zip(self.native.param_groups, self._bound.spec.active_groups()):
            native.update(self._values(group))
        executor.setOptimizer(self.native)
        # The state dict that PopTorch has cached holds the old values, which an upload would bring back.
        self.native.host_state_is_dirty = True

    def read(self, names: list[str]) -> dict[str, np.ndarray]:
        held = self.native.state_dict()["ipu_state"]
        arrays = {name: held[self._key(name, held)].numpy() for name in names}
        return {name: np.array(array / self._scale, array.dtype) for name, array in arrays.items()}

    def write(self, executor: Any, arrays: Mapping[str, np.ndarray]) -> None:
        """An upload takes every tensor by its address, unchecked, so the ones that PopTorch made are filled."""
        state = self.native.state_dict()
        for name, array in arrays.items():
            tensor = state["ipu_state"][self._key(name, state["ipu_state"])]
            tensor.copy_(torch.as_tensor(array * self._scale).reshape(tensor.shape))
        self.native.set_state_dict(state)
        executor.setOptimizer(self.native)

    def _key(self, variable: str, held: Mapping[str, Any]) -> str:
        prefix, separator, tensor = variable.partition("___")
        key = prefix + separator + self._names[tensor]
        if key not in held:
            raise DeviceError(
                f"PopTorch keeps no optimizer state named {key!r}, so it may not be training that weight. "
                "Freeze the weight, or use runtime='popart'."
            )
        return key
