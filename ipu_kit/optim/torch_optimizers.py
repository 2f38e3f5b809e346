"""Recognises the optimizers of torch.optim and poptorch.optim, by name so that neither is imported."""

from __future__ import annotations

import inspect
import math
from typing import Any

from ipu_kit.errors import ConfigError, warn
from ipu_kit.optim.algorithms import ALGORITHMS

_BY_CLASS_NAME = {algorithm.class_name: name for name, algorithm in ALGORITHMS.items()}
_PACKAGES = ("torch.optim", "poptorch.optim", "ipu_kit.poptorch.optim")

# Attributes of poptorch.optim's classes -> the fields of StateSettings.
_POPTORCH_TYPES = {
    "accum_type": "accum_type",
    "velocity_accum_type": "accl1_type",
    "first_order_momentum_accum_type": "accl1_type",
    "second_order_momentum_accum_type": "accl2_type",
}


def identify(optimizer: Any) -> str:
    """The name of the algorithm that `optimizer.step()` would run."""
    kind = type(optimizer)
    base: Any = next((c for c in kind.__mro__ if c.__name__ in _BY_CLASS_NAME and _is_stock(c)), None)
    if base is None:
        given = f"the class {optimizer.__name__}" if isinstance(optimizer, type) else f"a {kind.__name__}"
        raise ConfigError(
            f"The optimizer is {given}, which PopART cannot run. Pass ik.Optimizer(name, ...) or an instance "
            f"of one of these from torch.optim or poptorch.optim: {', '.join(_BY_CLASS_NAME)}."
        )
    # torch wraps `step` for its profiler, on whichever subclass is instantiated first.
    if inspect.unwrap(kind.step) is not inspect.unwrap(base.step):
        raise ConfigError(
            f"{kind.__name__} has a step() of its own, which cannot run on the device. Use {base.__name__}."
        )
    if any(getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post")):
        raise ConfigError("The optimizer has step hooks, which cannot run on the device. Remove them.")
    name = _BY_CLASS_NAME[base.__name__]
    if not vars(optimizer).get("bias_correction", True) and not _is_lamb(optimizer):
        warn(
            f"{base.__name__}'s bias_correction=False is ignored, as it is by PopTorch on an IPU. "
            "The strategy's use_no_bias_optimizer leaves the correction out."
        )
    decoupled = {bool(group.get("decoupled_weight_decay")) for group in optimizer.param_groups}
    if name == "adam" and len(decoupled) > 1:
        raise ConfigError("PopART needs the same decoupled_weight_decay in every parameter group.")
    return "adamw" if name == "adam" and True in decoupled else name


def own_settings(optimizer: Any) -> dict[str, Any]:
    """What a poptorch.optim optimizer sets, other than to its default, as fields of StateSettings."""
    attributes = vars(optimizer)
    if "variable_attrs" not in attributes:
        return {}
    if attributes.get("use_tf_variant"):
        raise ConfigError("RMSprop with use_tf_variant=True is not supported. Use torch's rule, the default.")
    settings: dict[str, Any] = {
        field: "FLOAT16" for name, field in _POPTORCH_TYPES.items() if "float16" in str(attributes.get(name))
    }
    for name, default in (("loss_scaling", 1.0), ("max_grad_norm", math.inf)):
        if attributes.get(name, default) != default:
            settings[name] = float(attributes[name])
    if not attributes.get("bias_correction", True) and _is_lamb(optimizer):
        settings["use_no_bias_optimizer"] = True
    if attributes.get("use_combined_accum"):
        settings["combined_velocity"] = True
    return settings


def _is_lamb(optimizer: Any) -> bool:
    return any(kind.__name__ == "LAMB" for kind in type(optimizer).__mro__)


def _is_stock(kind: type) -> bool:
    return any(f"{kind.__module__}.".startswith(f"{package}.") for package in _PACKAGES)
