"""The optimizer as the device has it. A session follows its optimizer by itself; PopTorch only `setOptimizer`."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch

from ipu_kit.errors import warn
from ipu_kit.optim.settings import StateSettings
from ipu_kit.poptorch import optim
from ipu_kit.poptorch.poptorch_core import Error, NotEmulatedError
from ipu_kit.session.session import Session
from ipu_kit.strategy import IpuStrategy

# In this order, since today's AdamW is an Adam.
_CLASSES: dict[type, Any] = {
    torch.optim.SGD: optim.SGD,
    torch.optim.AdamW: optim.AdamW,
    torch.optim.Adam: optim.Adam,
    torch.optim.RMSprop: optim.RMSprop,
    optim.LAMB: optim.LAMB,
}
_STREAMED = ("lr", "momentum", "betas", "weight_decay")
_COMPILED_IN = ("dampening", "nesterov", "eps", "alpha", "centered", "max_weight_norm", "velocity_scaling")
_FACTOR = "lossScaleUpdateFactor"


def poptorch_class(optimizer: Any) -> Any:
    kind = next((ours for theirs, ours in _CLASSES.items() if isinstance(optimizer, theirs)), None)
    if kind is None:
        names = ", ".join(ours.__name__ for ours in _CLASSES.values())
        raise AssertionError(f"PopTorch runs the optimizers {names}, and not {type(optimizer).__name__}.")
    if any(group.get("amsgrad") for group in optimizer.param_groups):
        raise ValueError("PopTorch cannot run amsgrad=True.")
    if getattr(optimizer, "use_tf_variant", False):
        raise NotEmulatedError("RMSprop's use_tf_variant")
    return kind


class DeviceOptimizer:
    """The values of `optimizer` at this moment."""

    def __init__(self, optimizer: Any, scales_automatically: bool) -> None:
        self._kind = kind = poptorch_class(optimizer)
        self._is_automatic = scales_automatically
        self._variable_attrs = copy.deepcopy(getattr(optimizer, "variable_attrs", None))
        self.loss_scaling = float(getattr(optimizer, "loss_scaling", 1.0))
        self._settings = {name: getattr(optimizer, name, default) for name, default in kind._OWN.items()}
        self._groups: list[dict[str, Any]] = [
            {key: float(value) if torch.is_tensor(value) else value for key, value in group.items()}
            for group in optimizer.param_groups
        ]
        self._compiled_groups = self._groups
        self._shadow: Any = None  # what the session reads

    @property
    def accumulates_in_half(self) -> bool:
        return self._settings["accum_type"] == torch.half and not self._settings.get("use_combined_accum")

    @property
    def has_weights(self) -> bool:
        return any(weight.requires_grad for group in self._groups for weight in group["params"])

    def for_session(self) -> torch.optim.Optimizer:
        self._compiled_groups = self._groups
        kept = ("params", *_STREAMED, *_COMPILED_IN)
        groups = [{key: group[key] for key in kept if key in group} for group in self._groups]
        for group in groups:
            if group.get("momentum") == 0 and self._is_variable("momentum", 0):
                group["momentum"] = 1e-30  # PopART keeps a velocity for a momentum that may rise.
        settings = {**self._settings, "max_grad_norm": None, "velocity_scaling": None}
        if self._kind is optim.AdamW:  # The device corrects its bias whatever the flag says.
            del settings["bias_correction"]
        self._shadow = self._kind(groups, lr=1.0, **{k: v for k, v in settings.items() if v is not None})
        return self._shadow

    def applied_to(self, strategy: IpuStrategy, has_half: bool) -> IpuStrategy:
        if self._is_automatic and not has_half:
            raise Error(
                "Automatic loss scaling needs a model with half tensors. Turn it off, or call half()."
            )
        limit = self._settings.get("max_grad_norm", math.inf)
        clips_scaled = self._kind is optim.SGD and not any(
            group["momentum"] for group in self._shadow.param_groups
        )
        if clips_scaled:  # A session corrects the limit for the scale of the gradient, and PopTorch does not.
            limit /= self.loss_scaling * StateSettings.from_strategy(strategy).summed_gradients
        is_variable = self._is_variable("loss_scaling", self.loss_scaling) and not self._is_automatic
        return strategy.copy(
            loss_scaling="auto" if self._is_automatic else self.loss_scaling,
            variable_loss_scaling=is_variable and not (clips_scaled and limit < math.inf),
            max_grad_norm=limit if limit < math.inf else None,
        )

    def start(self, session: Session) -> None:
        if self._is_automatic:
            session.load_device_state_dict({"loss_scale_factor": self.loss_scaling})

    def update(self, new: DeviceOptimizer, session: Session) -> None:
        """Take over the values of `new`, if PopART would."""
        if new.accumulates_in_half and not self.accumulates_in_half:
            raise ValueError(
                "accum_type=torch.half changes how gradients are averaged, which is compiled in."
            )
        same_weights = [list(map(id, group["params"])) for group in self._groups] == [
            list(map(id, group["params"])) for group in new._groups
        ]
        if (new._kind, new._settings) != (self._kind, self._settings) or not same_weights:
            raise Error(
                "After the compile an optimizer keeps its class, its settings and its groups of parameters."
            )
        for compiled, group in zip(self._compiled_groups, new._groups):
            for name in (
                name for name in (*_STREAMED, *_COMPILED_IN) if compiled.get(name) != group.get(name)
            ):
                self._check_change(name, compiled.get(name))
        if new.loss_scaling != self.loss_scaling:
            self._check_change("loss_scaling", self.loss_scaling)
            session.loss_scaling = self.loss_scaling = new.loss_scaling
        self._take(new._groups)

    def _take(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups
        for shadow, group in zip(self._shadow.param_groups, self._groups):
            shadow.update({name: group[name] for name in _STREAMED if name in group})

    def _check_change(self, name: str, compiled: Any) -> None:
        if not self._is_variable(name, compiled):
            raise Error(
                f"The optimizer's {name} was compiled in as the constant {compiled}. Use poptorch.optim, and "
                f"before the compile pass {name} to it or call variable_attrs.markAsVariable({name!r})."
            )
        if name in _COMPILED_IN or (name == "loss_scaling" and self._is_automatic):
            raise NotEmulatedError(f"A change of {name} after the compile")

    def _is_variable(self, name: str, value: Any) -> bool:
        if self._variable_attrs is not None:
            return not self._variable_attrs.isConstant(name)
        usual = {"weight_decay": 1e-2 if self._kind is optim.AdamW else 0, "eps": 1e-8, "loss_scaling": 1}
        return name == "lr" or (name not in ("betas", "alpha", "nesterov") and value != usual.get(name, 0))

    def read_state(self, session: Session, names: dict[int, str]) -> dict[str, Any]:
        """`ipu_state` and `ipu_param`. `names` are the parameters', by their ids."""
        state = session.optimizer_state_dict("poptorch")
        if self._is_automatic:
            factor = session.device_state_dict()["loss_scale_factor"] / self.loss_scaling
            state["ipu_state"][_FACTOR] = torch.tensor(factor)
        scalars = {"lossScaling_FLOAT": self.loss_scaling}
        for group in self._groups:
            for key, value in self._scalars(group).items():
                scalars.update(
                    {f"{key}___specific___{names[id(weight)]}": value for weight in group["params"]}
                )
        as_tensors = {name: torch.tensor(float(value)) for name, value in scalars.items()}
        return {"ipu_state": state["ipu_state"], "ipu_param": as_tensors}

    def _scalars(self, group: dict[str, Any]) -> dict[str, float]:
        rate, decay = group["lr"], group["weight_decay"]
        if self._kind is optim.SGD and not group["momentum"]:
            return {
                "scaledLearningRate0": rate / self.loss_scaling,
                "weightDecayScaleFactor0": 1 - rate * decay,
            }
        return {"learningRate": rate, "weightDecay": decay}

    def _with_scalars(
        self, group: dict[str, Any], saved: dict[str, Any], names: dict[int, str]
    ) -> dict[str, Any]:
        """The group with the rate and the decay that `ipu_param` has for it."""
        scalars = own = self._scalars(group)
        for key in own:
            keys = (f"{key}___specific___{names[id(weight)]}" for weight in group["params"])
            values = {float(saved[each]) for each in keys if each in saved}
            if len(values) > 1:
                raise NotEmulatedError(f"A state with several values of {key} within a parameter group")
            if values - {float(torch.tensor(own[key]))}:
                scalars = {**scalars, key: values.pop()}
        if scalars is own:
            return group
        rate, decay = scalars.values()
        if "scaledLearningRate0" in scalars:
            rate *= float(saved.get("lossScaling_FLOAT", self.loss_scaling))
            decay = (1 - decay) / rate if rate else group["weight_decay"]
        return {**group, "lr": rate, "weight_decay": decay}

    def write_state(self, session: Session, state: dict[str, Any], names: dict[int, str]) -> None:
        """What `state` leaves out stays as it is."""
        self._take([self._with_scalars(group, state["ipu_param"], names) for group in self._groups])
        tensors, current = dict(state["ipu_state"]), session.optimizer_state_dict("poptorch")
        if self._is_automatic and _FACTOR in tensors:
            session.load_device_state_dict({"loss_scale_factor": float(tensors[_FACTOR]) * self.loss_scaling})
        if unknown := tensors.keys() - {*current["ipu_state"], _FACTOR}:
            warn(
                f"The optimizer's state has {len(unknown)} tensors that this model lacks, such as {min(unknown)}."
            )
        merged = {name: tensors.get(name, own) for name, own in current["ipu_state"].items()}
        session.load_optimizer_state_dict(
            {**current, "ipu_state": merged, "ipu_param": state["ipu_param"]}, "poptorch"
        )
