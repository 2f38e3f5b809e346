"""`StateSettings`: the options of a strategy that bear on the optimizer and its state."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ipu_kit.errors import ConfigError
from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.strategy.session_options import accumulates
from ipu_kit.strategy.step import StepShape

_STRATEGY_OPTIONS = (
    "loss_scaling",
    "variable_loss_scaling",
    "accum_type",
    "accl1_type",
    "accl2_type",
    "accl3_type",
    "max_grad_norm",
    "max_weight_norm",
    "use_no_bias_optimizer",
    "enable_fp16",
    "accumulation_factor",
)
_MEAN_STRATEGY = "meanAccumulationAndReplicationReductionStrategy"


@dataclass(frozen=True)
class StateSettings:
    loss_scaling: float | str = 1.0  # or "auto"
    variable_loss_scaling: bool = False
    accum_type: str | None = None  # "FLOAT" or "FLOAT16"; None is FLOAT
    accl1_type: str | None = None
    accl2_type: str | None = None
    accl3_type: str | None = None
    max_grad_norm: float | None = None
    max_weight_norm: float | None = None
    use_no_bias_optimizer: bool = False
    enable_fp16: bool = False
    accumulation_factor: int = 1
    accumulates_once: bool = False  # with a factor of 1
    # By how much the update divides the gradient that reaches it. 1 with a running mean, or with no mean.
    summed_gradients: int = 1
    # PopTorch's use_combined_accum. It changes only the "poptorch" format: sessions keep a separate velocity.
    combined_velocity: bool = False

    @classmethod
    def from_strategy(cls, strategy: Any, processes: int = 1) -> StateSettings:
        options = {name: getattr(strategy, name) for name in _STRATEGY_OPTIONS}
        is_running = str(strategy.popart_options.get(_MEAN_STRATEGY)).endswith("Running")
        is_divided = strategy.gradient_reduction == "mean" and not is_running
        summed = StepShape.of(strategy).micro_batches_per_update * processes if is_divided else 1
        options["accumulates_once"] = strategy.accumulation_factor == 1 and accumulates(strategy)
        return cls(summed_gradients=summed, **{k: v for k, v in options.items() if v is not None})

    @property
    def has_accumulators(self) -> bool:
        return self.accumulation_factor > 1 or self.accumulates_once

    @property
    def fixed_loss_scale(self) -> float:
        """The scale given to PopART. Automatic scaling multiplies it by a factor of its own."""
        return 1.0 if isinstance(self.loss_scaling, str) else float(self.loss_scaling)

    def merged_with(self, spec: OptimizerSpec) -> StateSettings:
        """These settings, with those that a poptorch.optim optimizer carries itself."""
        for name, theirs in spec.own_settings.items():
            ours = getattr(self, name)
            if ours not in (theirs, getattr(StateSettings, name)):
                raise ConfigError(
                    f"The strategy has {name}={ours!r} but the poptorch optimizer has {theirs!r}. "
                    "Set it in one place."
                )
        return replace(self, **spec.own_settings) if spec.own_settings else self
