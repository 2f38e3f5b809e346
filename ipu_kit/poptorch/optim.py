"""PopTorch's optimizers: torch's, with the IPU's settings, and with a state dict that reads the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ipu_kit.optim.algorithms import ALGORITHMS
from ipu_kit.poptorch.poptorch_core import require

_MOMENTS = ("accum_type", "first_order_momentum_accum_type", "second_order_momentum_accum_type")


class VariableAttributes:
    """The attributes that `setOptimizer` may change. At first they are those that the constructor was given."""

    def __init__(self, variable_attributes: list[str], allowed_attributes: list[str]) -> None:
        self._variable_attributes, self._allowed_attributes = variable_attributes, allowed_attributes

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable_attributes

    def markAsConstant(self, attr: str) -> None:
        require(attr in self._allowed_attributes, f"{attr!r} is none of {self._allowed_attributes}.")
        self._variable_attributes = [name for name in self._variable_attributes if name != attr]

    def markAsVariable(self, attr: str) -> None:
        self.markAsConstant(attr)
        self._variable_attributes.append(attr)


class Optimizer:
    _OWN: dict[str, Any]  # the arguments that torch's class lacks, with their defaults
    defaults: dict[str, Any]
    # Set by an executor: reads the device's state into this optimizer, if that is newer.
    _read_device: Callable[[], None] | None = None

    def _set_up(self, arguments: dict[str, Any], torchs_init: Callable[..., None]) -> None:
        """`arguments` are the constructor's, in which None means not given."""
        given = {name: value for name, value in arguments.items() if value is not None and name != "self"}
        own = {"loss_scaling": 1.0, **self._OWN}
        torchs_init(self, **{name: value for name, value in given.items() if name not in own})
        for name, default in own.items():
            value = given.get(name, default)
            is_valid = not name.endswith("_type") or value in (torch.half, torch.float)
            require(is_valid, f"{name} is torch.half or torch.float, not {value}.")
            setattr(self, name, value)
        self.variable_attrs = VariableAttributes(list(given), [*self.defaults, "loss_scaling"])
        self._state_dict: dict[str, Any] = {"ipu_state": None, "ipu_param": None}
        self.ipu_state_is_dirty = self.host_state_is_dirty = False

    def state_dict(self) -> dict[str, Any]:
        if self._read_device:
            self._read_device()
        return self.get_state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.load_state_dict(self, state)  # type: ignore[arg-type]
        self.set_state_dict(state)

    def get_state_dict(self) -> dict[str, Any]:
        return {**self._state_dict, **torch.optim.Optimizer.state_dict(self)}  # type: ignore[arg-type]

    def set_state_dict(self, state: dict[str, Any]) -> None:
        if not {"ipu_state", "ipu_param"} <= state.keys():
            raise RuntimeError(
                "This state has no 'ipu_state' and 'ipu_param', so it is not from poptorch.optim."
            )
        self._state_dict = state
        self.ipu_state_is_dirty, self.host_state_is_dirty = True, False

    def has_state(self) -> bool:
        return all(self._state_dict[key] is not None for key in ("ipu_state", "ipu_param"))

    def __getstate__(self) -> dict[str, Any]:
        kept = (
            "defaults",
            "state",
            "param_groups",
            "variable_attrs",
            "_state_dict",
            "loss_scaling",
            *self._OWN,
        )
        flags = {"ipu_state_is_dirty": self.has_state(), "host_state_is_dirty": False}
        return {**{name: getattr(self, name) for name in kept}, **flags}


class SGD(Optimizer, torch.optim.SGD):
    _OWN = {
        **dict.fromkeys(("accum_type", "velocity_accum_type"), torch.float),
        "velocity_scaling": 1.0,
        "use_combined_accum": False,
        "max_grad_norm": math.inf,
    }

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(locals(), torch.optim.SGD.__init__)
        if use_combined_accum:
            self.variable_attrs._allowed_attributes.append("velocity_scaling")
            for group in (self.defaults, *self.param_groups):
                group.setdefault("velocity_scaling", velocity_scaling or 1.0)


class Adam(Optimizer, torch.optim.Adam):
    _OWN = {**dict.fromkeys(_MOMENTS, torch.float), "max_grad_norm": math.inf}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(locals(), torch.optim.Adam.__init__)


class AdamW(Optimizer, torch.optim.AdamW):
    _OWN = {**Adam._OWN, "bias_correction": True}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(locals(), torch.optim.AdamW.__init__)


class RMSprop(Optimizer, torch.optim.RMSprop):
    _OWN = {**dict.fromkeys(_MOMENTS, torch.float), "use_tf_variant": False}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
    ) -> None:
        self._set_up(locals(), torch.optim.RMSprop.__init__)


class LAMB(Optimizer, torch.optim.Optimizer):
    """You et al., "Large Batch Optimization for Deep Learning" (2019). `step` runs it on the host."""

    _OWN = {**dict.fromkeys(_MOMENTS, torch.float), "bias_correction": True}
    bias_correction: bool

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        self._set_up(locals(), LAMB._with_defaults)

    def _with_defaults(self, params: Iterable[Any], **given: Any) -> None:
        torch.optim.Optimizer.__init__(self, params, {**ALGORITHMS["lamb"].defaults, **given})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                direction = self._adams_direction(weight, group) + group["weight_decay"] * weight
                size, length = min(float(weight.norm()), group["max_weight_norm"]), float(direction.norm())
                weight -= group["lr"] * (size / length if size and length else 1) * direction
        return loss

    def _adams_direction(self, weight: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
        state, moments = self.state[weight], []
        state["step"] = state.get("step", 0) + 1
        for power, (slot, beta) in enumerate(zip(("exp_avg", "exp_avg_sq"), group["betas"]), 1):
            state[slot] = beta * state.get(slot, 0) + (1 - beta) * weight.grad**power  # type: ignore[operator]
            moments.append(state[slot] / (1 - beta ** state["step"] if self.bias_correction else 1))
        return moments[0] / (moments[1].sqrt() + group["eps"])
