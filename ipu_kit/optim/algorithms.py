"""The table of optimizers: each one's arguments, and its names in torch, PopART and Paddle."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Slot:
    """One state tensor of a parameter's shape, under its three names."""

    torch: str
    popart: str
    paddle: str
    needs: str = ""  # kept only with "momentum", or only when "centered"
    starts_at: str = ""  # the hyper-parameter that fills it before the first update, if not zero


@dataclass(frozen=True)
class Algorithm:
    class_name: str  # in torch.optim or poptorch.optim
    defaults: Mapping[str, Any]
    slots: tuple[Slot, ...]
    popart_class: str
    popart_values: Mapping[str, str]  # hyper-parameter -> key of PopART's insertSpecific
    popart_mode: str = ""
    popart_modes: Mapping[str, str] = field(default_factory=dict)  # "centered" or "no_bias" -> mode
    decoupled_decay: bool = False
    counts_steps: bool = True
    paddle_powers: int = 0  # how many betas Paddle keeps a running power of, in place of a step count


_COMMON = {"lr": "learningRate", "weight_decay": "weightDecay"}

_ADAM = Algorithm(
    class_name="Adam",
    defaults={"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0},
    slots=(Slot("exp_avg", "Accl1___", "moment1"), Slot("exp_avg_sq", "Accl2___", "moment2")),
    popart_class="Adam",
    popart_values={**_COMMON, "beta1": "beta1", "beta2": "beta2", "eps": "eps"},
    popart_mode="Adam",
    popart_modes={"no_bias": "AdamNoBias"},
    paddle_powers=2,
)

ALGORITHMS: Mapping[str, Algorithm] = {
    "sgd": Algorithm(
        class_name="SGD",
        defaults={"lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0, "nesterov": False},
        slots=(Slot("momentum_buffer", "Accl1___", "velocity", needs="momentum"),),
        popart_class="SGD",
        popart_values={**_COMMON, "momentum": "momentum", "dampening": "dampening", "nesterov": "nesterov"},
        counts_steps=False,
    ),
    "adam": _ADAM,
    "adamw": replace(
        _ADAM, class_name="AdamW", defaults={**_ADAM.defaults, "weight_decay": 1e-2}, decoupled_decay=True
    ),
    "adamax": replace(
        _ADAM,
        class_name="Adamax",
        defaults={**_ADAM.defaults, "lr": 2e-3},
        slots=(Slot("exp_avg", "Accl1___", "moment"), Slot("exp_inf", "Accl2___", "inf_norm")),
        popart_mode="AdaMax",
        popart_modes={},
        paddle_powers=1,
    ),
    # torch has no LAMB, so the defaults are PopTorch's.
    "lamb": replace(
        _ADAM,
        class_name="LAMB",
        defaults={**_ADAM.defaults, "weight_decay": 1e-2, "max_weight_norm": 65500.0},
        popart_values={**_ADAM.popart_values, "max_weight_norm": "maxWeightNorm"},
        popart_mode="Lamb",
        popart_modes={"no_bias": "LambNoBias"},
        decoupled_decay=True,
    ),
    "adagrad": Algorithm(
        class_name="Adagrad",
        defaults={
            "lr": 1e-2,
            "lr_decay": 0.0,
            "eps": 1e-10,
            "weight_decay": 0.0,
            "initial_accumulator_value": 0.0,
        },
        slots=(Slot("sum", "Accl1___", "moment", starts_at="initial_accumulator_value"),),
        popart_class="Adaptive",
        popart_values={**_COMMON, "eps": "eps"},
        popart_mode="AdaGrad",
    ),
    "adadelta": Algorithm(
        class_name="Adadelta",
        defaults={"lr": 1.0, "rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
        slots=(
            Slot("square_avg", "Accl1___", "_avg_squared_grad"),
            Slot("acc_delta", "Accl2___", "_avg_squared_update"),
        ),
        popart_class="Adaptive",
        popart_values={**_COMMON, "rho": "alpha", "eps": "eps"},
        popart_mode="AdaDelta",
    ),
    "rmsprop": Algorithm(
        class_name="RMSprop",
        defaults={
            "lr": 1e-2,
            "alpha": 0.99,
            "eps": 1e-8,
            "weight_decay": 0.0,
            "momentum": 0.0,
            "centered": False,
        },
        slots=(
            Slot("square_avg", "Accl1___", "mean_square"),
            Slot("grad_avg", "Accl2___", "mean_grad", needs="centered"),
            Slot("momentum_buffer", "Accl3___", "momentum", needs="momentum"),
        ),
        popart_class="Adaptive",
        popart_values={**_COMMON, "alpha": "alpha", "eps": "eps", "momentum": "momentum"},
        popart_mode="RMSProp",
        popart_modes={"centered": "CenteredRMSProp"},
    ),
}

# Further names that `Optimizer` takes: an algorithm with other defaults.
PRESETS: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "momentum": ("sgd", {"momentum": 0.9}),
    "nesterov": ("sgd", {"momentum": 0.9, "nesterov": True}),
}
