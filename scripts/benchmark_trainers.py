#!/usr/bin/env python3
"""Time a training step through the Hugging Face and Lightning adapters, over a bare `Session.run`.

The model has MiniLM's shape and random weights. Times are CPU seconds of one thread, and each step of a trainer is
followed by a bare one, so that both meet the same load. It also counts the transfers of weights between the steps.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from typing import Any, Callable
from unittest import mock

import lightning
import torch
import transformers

import ipu_kit as ik
from ipu_kit import emulator
from ipu_kit.hf import Trainer
from ipu_kit.lightning import Strategy

ROWS, LENGTH, STEPS, TARGET = 8, 64, 12, 1.1
SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
STRATEGY = ik.IpuStrategy(device="emulator", compilation_progress_logger=lambda *_: None)


def minilm() -> torch.nn.Module:
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))


class Clock:
    """`tick` ends one step of a trainer."""

    def __init__(self, bare_step: Callable[[], Any], transfers: mock.Mock) -> None:
        self._bare_step, self._transfers = bare_step, transfers
        self._started = 0.0
        self.ratios: list[float] = []
        self.transfers: list[int] = []

    def tick(self, *_: Any, **__: Any) -> None:
        ended = time.process_time()
        self._bare_step()
        self.ratios.append((ended - self._started) / (time.process_time() - ended))
        self.transfers.append(self._transfers.call_count)
        self._started = time.process_time()


def with_hugging_face(rows: list[dict[str, Any]], clock: Clock, folder: str) -> None:
    callback = type("Ticking", (transformers.TrainerCallback,), {"on_step_end": staticmethod(clock.tick)})
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    args = transformers.TrainingArguments(folder, per_device_train_batch_size=ROWS, max_steps=STEPS, **quiet)
    Trainer(minilm(), args, train_dataset=rows, callbacks=[callback()], strategy=STRATEGY).train()


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = minilm()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-5)


def with_lightning(rows: list[dict[str, Any]], clock: Clock, folder: str) -> None:
    callback = type("Ticking", (lightning.Callback,), {"on_train_batch_end": staticmethod(clock.tick)})
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(
        strategy=Strategy(STRATEGY), max_steps=STEPS, gradient_clip_val=1.0, callbacks=[callback()], **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(rows, ROWS))


def main() -> int:
    torch.set_num_threads(1)
    ids = torch.randint(1000, (ROWS * STEPS, LENGTH))
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row[0] % 2} for row in ids]
    model, batch = minilm(), torch.utils.data.default_collate(rows[:ROWS])
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    session = STRATEGY.copy(max_grad_norm=1.0).build(model, batch, optimizer=optimizer)
    missed = False
    for name, train in (("Hugging Face", with_hugging_face), ("Lightning", with_lightning)):
        to_host = emulator.TrainingSession.weightsToHost
        with mock.patch.object(
            emulator.TrainingSession, "weightsToHost", autospec=True, side_effect=to_host
        ) as transfers, tempfile.TemporaryDirectory() as folder:
            clock = Clock(lambda: session.run(**batch), transfers)
            train(rows, clock, folder)
        ratio, crossed = statistics.median(clock.ratios[2:]), clock.transfers[-1] - clock.transfers[0]
        print(f"{name}: {ratio:.2f} times a bare step; {crossed} transfers of weights in {STEPS} steps")
        missed |= ratio > TARGET or crossed > 0
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
