"""Warnings for the cases where PopART's update rule is not quite torch's or Paddle's."""

from __future__ import annotations

import numpy as np

from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.optim.state import State

# Up to here, where Adamax adds its eps is lost in float32 rounding for ordinary gradients.
_NEGLIGIBLE_EPS = 1e-7
# The relative change in an update from which Paddle's RMSProp counts as another rule.
_NOTICEABLE = 0.01


def warn_of_differences_from_torch(spec: OptimizerSpec) -> None:
    for group in spec.active_groups():
        if group.has_momentum and group.values.get("dampening"):
            spec.warn_once(
                "PopART applies SGD's dampening to the very first update too, which torch does not. "
                "Use dampening=0, or take the first step in torch, for the same weights."
            )
        _warn_of_adamax_eps(spec, group.values.get("eps", 0), "torch")


def warn_of_differences_from_paddle(spec: OptimizerSpec, state: State, has_scheduler: bool) -> None:
    for group in spec.active_groups():
        _warn_of_adamax_eps(spec, group.values.get("eps", 0), "Paddle")
        if spec.algorithm == "lamb" and not group.values["weight_decay"]:
            spec.warn_once(
                "With no weight decay, Paddle's Lamb skips the trust ratio and PopART applies it. "
                "They agree only if Paddle runs with always_adapt=True."
            )
        if spec.algorithm != "rmsprop":
            continue
        if any(_rmsprop_gap(state[name], group.values["eps"]) > _NOTICEABLE for name in group.names):
            spec.warn_once(
                f"Paddle's RMSProp adds eps={group.values['eps']:g} inside the square root, and PopART and "
                f"torch outside it. From this state, some updates differ by more than {_NOTICEABLE:.0%}."
            )
        if has_scheduler and group.has_momentum:
            spec.warn_once(
                "Paddle's RMSProp keeps the learning rate inside its momentum, and PopART and torch outside "
                "it. The two drift apart while the learning rate changes."
            )


def _warn_of_adamax_eps(spec: OptimizerSpec, eps: float, peer: str) -> None:
    if spec.algorithm == "adamax" and eps > _NEGLIGIBLE_EPS:
        spec.warn_once(
            f"PopART's Adamax adds eps after the running maximum, and {peer} inside it. With eps={eps:g} "
            "the weights will differ; with the default of 1e-8 they agree."
        )


def _rmsprop_gap(slots: dict[str, np.ndarray], eps: float) -> float:
    variance = np.maximum(slots["square_avg"] - np.square(slots.get("grad_avg", 0)), 0)
    return float(np.max(np.abs(np.sqrt(variance + eps) / (np.sqrt(variance) + eps) - 1), initial=0))
