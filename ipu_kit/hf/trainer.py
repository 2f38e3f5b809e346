"""`Trainer`: transformers' own loop, callbacks and checkpoints, with each step run by a session.

The host's parameters get no gradients, so its optimizer does nothing but carry the learning rate and the state.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ipu_kit.capture.nesting import filled, flattened
from ipu_kit.capture.row_mask import RowMask
from ipu_kit.errors import ConfigError
from ipu_kit.graph.losses import IGNORED_LABEL
from ipu_kit.hf.arguments import check_arguments
from ipu_kit.hf.padding import Padding, Shapes, given_shapes, largest_shapes, row_shapes
from ipu_kit.strategy import IpuStrategy
from ipu_kit.trainers.batch_size import for_inference, for_training
from ipu_kit.trainers.device_step import SHARE, Batch, DeviceStep, Tensors
from ipu_kit.trainers.turns import Turns

DEVICE_STATE_FILE = "ipu_device_state.json"
_ITEMS = "num_items_in_batch"


class Trainer(transformers.Trainer):
    """Takes all that `transformers.Trainer` does, and a `strategy`.

    Batches are padded to the longest in the data, which takes one pass over it, or else to `max_length`.
    """

    def __init__(
        self,
        *args: Any,
        strategy: IpuStrategy | None = None,
        max_length: int | Mapping[str, int] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(strategy, (IpuStrategy, type(None))):
            raise ConfigError(f"`strategy` must be an IpuStrategy, not {type(strategy).__name__}.")
        if given := kwargs.get("args", args[1] if len(args) > 1 else None):
            check_arguments(given)  # before accelerate acts on them
        super().__init__(*args, **kwargs)
        self.strategy, self._max_length = strategy or IpuStrategy(), max_length
        self._turns = Turns()
        self._waiting: list[Batch] = []
        self._grad_norm: Tensor | None = None
        self._train_padding: Padding | None = None
        self._eval_paddings: dict[Any, Padding] = {}
        self._eval_shapes: Shapes = {}
        self.callback_handler.callbacks.insert(0, _SyncAtTheEnd(self._turns))

    def sync(self) -> None:
        """Copy the device's weights into `model`, for a callback that reads them during training."""
        self._turns.sync()

    # Training.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        check_arguments(self.args)
        self._turns.close()
        self._waiting, self._train_padding = [], None
        if shapes := self._scan(self.get_train_dataloader()):
            self._train_padding = self._padding(shapes)
        self.accelerator.clip_grad_norm_ = lambda *_, **__: self._grad_norm
        try:
            return super().train(*args, **kwargs)
        finally:
            self._turns.finish_training()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The last batch of an update runs them all, and returns the loss of all."""
        inputs = dict(self._prepare_inputs(inputs))
        self._train_padding = self._train_padding or self._padding(given_shapes(inputs, self._max_length))
        numbers = {} if num_items_in_batch is None else {_ITEMS: max(int(num_items_in_batch), 1)}
        self._waiting.append(_padded(self._train_padding, inputs, numbers))
        if not self.accelerator.sync_gradients:
            return torch.tensor(0.0)
        weight = 1.0 if self._loss_is_a_share(bool(numbers)) else 1 / len(self._waiting)
        batches, self._waiting = [replace(batch, weight=weight) for batch in self._waiting], []
        step = self._turns.training(self.optimizer, partial(self._build_training, batches[0]))
        _, returned = step.update(batches, self.args.gradient_accumulation_steps)
        self._grad_norm = returned.get("grad_norm", [None])[0]
        return returned["loss"].mean().float()

    def _loss_is_a_share(self, has_count: bool) -> bool:
        """Whether the loss is already divided by the targets of the whole update."""
        stated = getattr(self, "loss_is_scaled_for_ga", None)
        if stated is not None:
            return bool(stated)
        return (self.model_accepts_loss_kwargs and has_count) or self.compute_loss_func is not None

    def _build_training(self, example: Batch) -> DeviceStep:
        args, seed = self.args, self.strategy.random_seed
        strategy = for_training(
            self.strategy.copy(
                random_seed=args.seed if seed is None else seed, loss_normalization="micro_batch"
            ),
            self._rows(args.train_batch_size, example),
            args.gradient_accumulation_steps,
            args.max_grad_norm or None,
        )
        self.model.train()
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # out of accelerate's wrapper
        observe = ["grad_norm"] if strategy.runtime == "popart" else []
        return DeviceStep(strategy, self.model, self._loss, example, optimizer=optimizer, observe=observe)

    def _loss(self, inputs: dict[str, Any], numbers: Tensors, mask: Tensor) -> tuple[Tensors, Any]:
        counted = {_ITEMS: numbers[_ITEMS] * numbers[SHARE]} if _ITEMS in numbers else {}
        inputs, masking = self._without_padding_rows(inputs, mask)
        with masking:
            return {"loss": self.compute_loss(self.model, inputs, **counted)}, None

    def _without_padding_rows(self, inputs: dict[str, Any], mask: Tensor) -> tuple[dict[str, Any], Any]:
        labels = inputs.get("labels")
        if self.label_smoother is not None and labels is not None:  # It counts its targets by subtraction.
            is_padding = ~mask.reshape(-1, *[1] * (labels.dim() - 1))
            return {**inputs, "labels": labels.masked_fill(is_padding, IGNORED_LABEL)}, nullcontext()
        return dict(inputs), RowMask(mask, flattened(inputs).values())

    # Evaluation.

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._eval_shapes = self._scan(dataloader)
        self._turns.sync()
        self._turns.release()  # The model may have been loaded or changed since.
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._turns.release()

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        inputs = dict(self._prepare_inputs(inputs))
        key = (tuple(inputs), prediction_loss_only, None if ignore_keys is None else tuple(ignore_keys))
        own = row_shapes(inputs)
        shapes = (
            self._eval_shapes
            if self._eval_shapes.keys() == own.keys()
            else given_shapes(inputs, self._max_length)
        )
        if key not in self._eval_paddings or not self._eval_paddings[key].holds(shapes):
            self._turns.close(key)
            self._eval_paddings[key] = self._padding(shapes)
        padding = self._eval_paddings[key]
        batch = _padded(padding, inputs, {})
        predict = partial(
            super().prediction_step, prediction_loss_only=prediction_loss_only, ignore_keys=ignore_keys
        )
        step = self._turns.inference(key, self.model, partial(self._build_inference, predict, batch))
        first_row = filled(inputs, {name: x[:1] for name, x in flattened(inputs).items()})
        results = padding.trim(step.infer(batch), own, lambda: step.on_host(first_row, {}))
        loss, logits = filled(step.record, results).values()
        labels = tuple(inputs.get(name) for name in self.label_names)
        if prediction_loss_only or loss is None:
            return loss, logits, None
        return loss, logits, labels[0] if len(labels) == 1 else labels

    def _build_inference(self, predict: Callable[..., Any], example: Batch) -> DeviceStep:
        def step(inputs: dict[str, Any], _: Tensors, mask: Tensor) -> tuple[Tensors, Any]:
            inputs, masking = self._without_padding_rows(inputs, mask)
            with masking:
                loss, logits, _labels = predict(self.model, inputs)
            results = {"loss": loss, "logits": logits}
            return flattened(results), results

        rows = self._rows(self.args.eval_batch_size, example)
        strategy = for_inference(self.strategy, rows, self.args.gradient_accumulation_steps)
        return DeviceStep(strategy, self.model, step, example)

    # Shapes.

    @property
    def _flattens(self) -> bool:
        """Whether a batch is one row of texts, which the model tells apart only if it gets no mask."""
        return isinstance(self.data_collator, transformers.DataCollatorWithFlattening)

    def _rows(self, batch_size: int, example: Batch) -> int:
        return example.rows if self._flattens else max(batch_size, example.rows)

    def _scan(self, dataloader: Iterable[Any]) -> Shapes:
        """Empty if the lengths are given, or if the data is a stream, which may not end or come again."""
        is_stream = isinstance(getattr(dataloader, "dataset", None), torch.utils.data.IterableDataset)
        return {} if self._max_length is not None or is_stream else largest_shapes(dataloader)

    def _padding(self, shapes: Shapes) -> Padding:
        holders = (
            self.processing_class,
            getattr(self.data_collator, "tokenizer", None),
            getattr(self.model, "config", None),
        )
        tokens = (getattr(holder, "pad_token_id", None) for holder in holders)
        takes_mask = (
            not self._flattens and "attention_mask" in inspect.signature(self.model.forward).parameters
        )
        return Padding(shapes, next((token for token in tokens if token is not None), 0), takes_mask)

    # Checkpoints.

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self._turns.sync()
        super().save_model(*args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        Path(output_dir, DEVICE_STATE_FILE).write_text(
            json.dumps(self._turns.device_state()), encoding="utf-8"
        )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and Path(checkpoint, DEVICE_STATE_FILE).exists():
            self._turns.resume_with(json.loads(Path(checkpoint, DEVICE_STATE_FILE).read_bytes()))

    def _load_best_model(self) -> None:
        self._turns.finish_training()
        super()._load_best_model()


class _SyncAtTheEnd(transformers.TrainerCallback):
    """The first callback, so that the others find the trained weights."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._turns.sync()


def _padded(padding: Padding, inputs: dict[str, Any], numbers: dict[str, int]) -> Batch:
    return Batch(
        padding.pad(inputs), numbers, unpadded=inputs if row_shapes(inputs) != padding.shapes else None
    )
