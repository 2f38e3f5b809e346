"""`Strategy`: Lightning's own loops, callbacks and checkpoints, with each step run by a session.

The host's parameters get no gradients, so its optimizer does nothing but carry the learning rate and the state.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from ipu_kit.capture.nesting import filled, flattened
from ipu_kit.errors import ConfigError, Problem, raise_problems, warn
from ipu_kit.lightning.replay import record
from ipu_kit.strategy import IpuStrategy
from ipu_kit.trainers.batch_size import for_inference, for_training
from ipu_kit.trainers.device_step import Batch, DeviceStep, Step
from ipu_kit.trainers.turns import Turns

_DEVICE_STATE = "ipu_device_state"
_EDITING_WEIGHTS = ("StochasticWeightAveraging", "WeightAveraging", "ModelPruning")


class Strategy(SingleDeviceStrategy):
    """Pass it as `lightning.Trainer(strategy=...)`."""

    strategy_name = "ipu_kit"

    def __init__(self, strategy: IpuStrategy | None = None) -> None:
        if not isinstance(strategy, (IpuStrategy, type(None))):
            raise ConfigError(f"Strategy takes an IpuStrategy, not {type(strategy).__name__}.")
        super().__init__("cpu", CPUAccelerator())
        self.strategy = strategy or IpuStrategy()
        self._turns = Turns()
        self._constants: dict[Any, str] = {}
        self._waiting: list[Batch] = []
        self._ends_update = False
        self._capacity = 1  # the batches in the update that was compiled

    def sync(self) -> None:
        """Copy the device's weights into the module, for a hook that reads them during training."""
        self._turns.sync()

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        raise_problems(
            [Problem("config", message, fix) for message, fix in _faults(trainer, self.optimizers)]
        )
        if self.optimizers:
            for hook in ("on_after_backward", "on_before_optimizer_step"):
                if is_overridden(hook, trainer.lightning_module):
                    warn(f"{hook} finds no gradients: they stay on the device.")
        if not any(isinstance(callback, _Bridge) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, _Bridge(self._turns))

    def teardown(self) -> None:
        try:
            self._turns.finish_training()
        finally:
            self._turns.close()
            self._constants, self._waiting = {}, []
            super().teardown()

    # Training.

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        self._ends_update = True  # Lightning runs the last batch of an update from in here.
        try:
            return super().optimizer_step(*args, **kwargs)
        finally:
            self._ends_update = False

    def backward(self, closure_loss: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return closure_loss

    def training_step(self, *args: Any) -> Any:
        """The last batch of an update runs them all. Until then, their losses are not known."""
        method_step, batch = self._read("training_step", args)
        self._waiting.append(batch)
        if not self._ends_update:
            return torch.tensor(float("nan"))
        batches, self._waiting = self._waiting, []
        step = self._turns.training(
            self.optimizers[0], partial(self._build_training, method_step, batches[0])
        )
        step.record.check_frozen_values()
        results, _ = step.update(batches, self._capacity)
        return [step.record.replay(own, batch.rows) for own, batch in zip(results, batches)][-1]

    def _build_training(self, method_step: Step, example: Batch) -> DeviceStep:
        module: Any = self.lightning_module
        trainer, self._capacity = module.trainer, module.trainer.accumulate_grad_batches
        rows = max(getattr(trainer.train_dataloader, "batch_size", None) or 1, example.rows)
        strategy = for_training(
            self._keeping_modes(), rows, self._capacity, trainer.gradient_clip_val or None
        )
        return DeviceStep(strategy, module, method_step, example, optimizer=self.optimizers[0])

    def _keeping_modes(self) -> IpuStrategy:
        return self.strategy.copy(keep_module_modes=True)  # Lightning and its hooks set them.

    # Evaluation.

    def validation_step(self, *args: Any) -> Any:
        return self._infer("validation_step", args)

    def test_step(self, *args: Any) -> Any:
        return self._infer("test_step", args)

    def predict_step(self, *args: Any) -> Any:
        return self._infer("predict_step", args)

    def _infer(self, method: str, args: tuple[Any, ...]) -> Any:
        module: Any = self.lightning_module
        method_step, batch = self._read(method, args)

        def build() -> DeviceStep:
            strategy = for_inference(
                self._keeping_modes(), batch.rows, module.trainer.accumulate_grad_batches
            )
            return DeviceStep(strategy, module, method_step, batch)

        step = self._turns.inference((method, *args[2:]), module, build)
        step.record.check_frozen_values()
        return step.record.replay(step.infer(batch), batch.rows)

    def _read(self, method: str, args: tuple[Any, ...]) -> tuple[Step, Batch]:
        """`args` are the batch, and the indices of the batch and of its loader if the method takes them."""
        module: Any = self.lightning_module
        trainer, key = module.trainer, (method, *args[2:])
        constants = repr(filled({"batch": args[0]}, dict.fromkeys(flattened({"batch": args[0]}))))
        if self._constants.setdefault(key, constants) not in (constants, ""):
            self._constants[key] = ""
            warn(f"{method} keeps the first batch's values of all that is not a tensor, such as file names.")
        numbers = {"current_epoch": trainer.current_epoch, "global_step": trainer.global_step}
        numbers["batch_idx"] = args[1] if len(args) > 1 else 0
        method_step = partial(record, module, method, len(args) > 1, args[2:])
        return method_step, Batch(args[0], numbers, 1 / trainer.accumulate_grad_batches)

    # Checkpoints.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._turns.sync()
        return super().lightning_module_state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint({**checkpoint, _DEVICE_STATE: self._turns.device_state()}, *args, **kwargs)

    def load_model_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._turns.finish_training()  # The learning-rate finder loads weights after it has trained.
        self._turns.release()
        super().load_model_state_dict(*args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._turns.resume_with(checkpoint.get(_DEVICE_STATE, {}))


class _Bridge(Callback):
    """The first callback, so that the others and the module's hooks find the trained weights."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns

    def on_validation_start(self, *_: Any) -> None:
        self._turns.sync()

    def on_train_end(self, *_: Any) -> None:
        self._turns.sync()


def _faults(trainer: Any, optimizers: list[Any]) -> list[tuple[str, str]]:
    module, clips_values = trainer.lightning_module, trainer.gradient_clip_algorithm == "value"
    rules = [
        (
            trainer.precision != "32-true",
            f"precision={trainer.precision!r} cannot be honoured on an IPU.",
            "Use IpuStrategy(enable_fp16=True), with a loss_scaling.",
        ),
        (
            trainer.num_devices * trainer.num_nodes > 1,
            "The trainer has several devices or nodes.",
            "Leave them out, and set the strategy's replicated_graph_count.",
        ),
    ]
    if optimizers:
        kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
        rules += [
            (
                not module.automatic_optimization or len(optimizers) > 1,
                "The device makes the backward pass and the update, so it cannot optimise manually.",
                "Return one loss from training_step, and one optimizer from configure_optimizers.",
            ),
            (clips_values, "PopART cannot clip gradients by value.", "Use gradient_clip_algorithm='norm'."),
            *(
                (is_overridden(hook, module), f"{hook} cannot run on the device.", "Remove it.")
                for hook in ("backward", "configure_gradient_clipping")
            ),
            *(
                (
                    name in kinds,
                    f"{name} needs the weights, which stay on the device.",
                    "Remove the callback.",
                )
                for name in _EDITING_WEIGHTS
            ),
        ]
    return [(message, fix) for is_broken, message, fix in rules if is_broken]
