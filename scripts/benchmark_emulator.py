#!/usr/bin/env python3
"""Time the emulator, through Session.run, beside eager PyTorch and onnxruntime, and measure its memory.

The contenders take turns, on the same threads, and each one's fastest call counts. Needs transformers and
onnxruntime, and downloads nothing: MiniLM is built from its configuration, with random weights.
"""

from __future__ import annotations

import argparse
import io
import math
import multiprocessing
import os
import resource
import sys
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Iterator
from unittest import mock

import numpy as np
import torch
from torch import nn

import ipu_kit as ik
from ipu_kit import emulator

ACCUMULATION = 8
TURN_SECONDS = 0.15
HALF = {"enable_fp16": True, "loss_scaling": 128.0}


class MiniLM(nn.Module):
    """The shape of all-MiniLM-L6-v2, with a two-class head."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        config = BertConfig(
            hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
        )
        self.bert = BertForSequenceClassification(config)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.bert(input_ids=tokens, attention_mask=mask).logits


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


def blocks() -> nn.Module:
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(384, 384), nn.LayerNorm(384), nn.GELU()) for _ in range(4))
    )


def cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 128), nn.Flatten(), nn.Linear(2048, 10))


def sentences(rows: int) -> list[torch.Tensor]:
    return [
        torch.randint(1000, 30000, (rows, 64)),
        (torch.arange(64) < torch.randint(32, 65, (rows, 1))).long(),
    ]


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    make_inputs: Callable[[int], list[torch.Tensor]]
    rows: int  # in a micro-batch

    def setup(self, micro_batches: int = 1) -> tuple[nn.Module, list[torch.Tensor], torch.Tensor]:
        torch.manual_seed(0)
        rows = self.rows * micro_batches
        return self.make_model(), self.make_inputs(rows), torch.randint(2, (rows,))


WORKLOADS = {
    "MLP": Workload(mlp, lambda rows: [torch.randn(rows, 784)], 64),
    "Blocks": Workload(blocks, lambda rows: [torch.randn(rows, 384)], 16),
    "CNN": Workload(cnn, lambda rows: [torch.randn(rows, 3, 32, 32)], 32),
    "MiniLM": Workload(MiniLM, sentences, 8),
}

Call = Callable[[], Any]


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    # So small a rate keeps the gradients alive. Those of a memorised batch become denormal, and slow.
    return torch.optim.AdamW(model.parameters(), lr=1e-6)


def eager_training(workload: Workload, micro_batches: int = 1) -> Call:
    model, inputs, labels = workload.setup(micro_batches)
    model.train()
    optimizer = adamw(model)

    def step() -> None:
        optimizer.zero_grad()
        for *batch, targets in zip(*(each.chunk(micro_batches) for each in (*inputs, labels))):
            (nn.functional.cross_entropy(model(*batch), targets) / micro_batches).backward()
        optimizer.step()

    return step


def emulated_training(stack: ExitStack, workload: Workload, micro_batches: int = 1, **options: Any) -> Call:
    model, inputs, labels = workload.setup(micro_batches)
    strategy = ik.IpuStrategy(
        device="emulator",
        micro_batch_size=workload.rows,
        accumulation_factor=micro_batches,
        compilation_progress_logger=lambda *_: None,
        **options,
    )
    example = tuple(each[: workload.rows] for each in (*inputs, labels))
    session = stack.enter_context(
        strategy.build(model, example, loss="cross_entropy", optimizer=adamw(model))
    )
    return lambda: session.run(*inputs, labels)


def inference(stack: ExitStack, workload: Workload) -> dict[str, Call]:
    import onnxruntime

    model, inputs, _ = workload.setup()
    model.eval()
    strategy = ik.IpuStrategy(device="emulator", compilation_progress_logger=lambda *_: None)
    session = stack.enter_context(strategy.build(model, tuple(inputs)))

    file, names = io.BytesIO(), [f"input{index}" for index in range(len(inputs))]
    legacy = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(model, tuple(inputs), file, input_names=names, opset_version=17, **legacy)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it runs on in the others' turns
    reference = onnxruntime.InferenceSession(file.getvalue(), options)
    feed = {name: each.numpy() for name, each in zip(names, inputs)}
    torch.testing.assert_close(session.run(*inputs)["output"], model(*inputs), atol=1e-4, rtol=1e-4)
    return {
        "eager": torch.inference_mode()(lambda: model(*inputs)),
        "onnxruntime": lambda: reference.run(None, feed),
        "emulator": lambda: session.run(*inputs),
    }


def fastest(calls: dict[str, Call], args: argparse.Namespace) -> dict[str, float]:
    clock = time.process_time if args.cpu_time else time.perf_counter
    best = dict.fromkeys(calls, math.inf)
    for _ in range(args.rounds):
        for name, call in calls.items():
            end = clock() + TURN_SECONDS
            while (start := clock()) < end:
                call()
                best[name] = min(best[name], clock() - start)
    return best


@dataclass(frozen=True)
class Row:
    measure: str
    model: str
    value: float
    detail: str

    def __str__(self) -> str:
        return f"| {self.measure} | {self.model} | {self.value:.2f} | {self.detail} |"


def ratio(measure: str, model: str, ours: float, theirs: float) -> Row:
    return Row(measure, model, ours / theirs, f"{ours * 1e3:.2f} / {theirs * 1e3:.2f} ms")


def training_rows(name: str, args: argparse.Namespace, micro_batches: int = 1) -> Iterator[Row]:
    workload = WORKLOADS[name]
    with ExitStack() as stack:
        emulated = partial(emulated_training, stack, workload, micro_batches)
        calls = {
            "eager": eager_training(workload, micro_batches),
            "fp32": emulated(),
            "fp16": emulated(**HALF),
            "stochastic": emulated(**HALF, enable_stochastic_rounding=True),
        }
        best = fastest(calls, args)
    step = "training step" if micro_batches == 1 else f"{micro_batches} micro-batches"
    yield ratio(f"{step} over eager", name, best["fp32"], best["eager"])
    yield ratio(f"{step}, fp16 over fp32", name, best["fp16"], best["fp32"])
    yield ratio(f"{step}, stochastic rounding over fp32", name, best["stochastic"], best["fp32"])


def accumulation_rows(name: str, args: argparse.Namespace) -> Iterator[Row]:
    if name != "CNN":
        yield from training_rows(name, args, ACCUMULATION)


def inference_rows(name: str, args: argparse.Namespace) -> Iterator[Row]:
    with ExitStack() as stack:
        best = fastest(inference(stack, WORKLOADS[name]), args)
    yield ratio("inference over eager", name, best["emulator"], best["eager"])
    yield ratio("inference over onnxruntime", name, best["emulator"], best["onnxruntime"])


def overhead_rows(name: str, args: argparse.Namespace) -> Iterator[Row]:
    """Session.run with PopART's own `run` made to return at once."""
    if name != "MLP":
        return
    with ExitStack() as stack:
        step = emulated_training(stack, WORKLOADS[name])
        with mock.patch.object(emulator.TrainingSession, "run", lambda *_: None):
            seconds = fastest({"runtime": step}, args)["runtime"]
        yield Row("runtime's own cost per run, in µs", name, seconds * 1e6, "")

        model, (x,), _ = WORKLOADS[name].setup()
        strategy = ik.IpuStrategy(device="emulator", compilation_progress_logger=lambda *_: None)
        session = stack.enter_context(strategy.build(model, (x,)))
        with mock.patch.object(emulator, "PyStepIO", wraps=emulator.PyStepIO) as step_io:
            session.run(x)
        copies = sum(not np.shares_memory(each, x.numpy()) for each in step_io.call_args.args[0].values())
        yield Row("inputs copied by the runtime", name, copies, "")


def peak_megabytes(name: str, emulated: bool, micro_batches: int, steps: list[int]) -> list[float]:
    """This process's peak resident memory after each number of steps, imports and building included."""
    warnings.simplefilter("ignore")
    with ExitStack() as stack:
        workload, peaks = WORKLOADS[name], []
        step = (
            emulated_training(stack, workload, micro_batches)
            if emulated
            else eager_training(workload, micro_batches)
        )
        for done in range(1, steps[-1] + 1):
            step()
            if done in steps:
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                peaks.append(peak / (2**20 if sys.platform == "darwin" else 2**10))
        return peaks


def in_new_process(*arguments: Any) -> list[float]:
    # A child of this process would start with this one's peak. A child of the fork server does not.
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(peak_megabytes, arguments)


def memory_rows(name: str, args: argparse.Namespace) -> Iterator[Row]:
    if name == "MLP":
        early, late = in_new_process(name, True, 1, [100, 1000])
        yield Row("peak memory, step 1000 over step 100", name, late / early, f"{late:.0f} / {early:.0f} MB")
    if name == "MiniLM":
        for count, measure in [
            (1, "peak memory over eager"),
            (ACCUMULATION, "peak memory over eager, accumulating"),
        ]:
            (ours,), (eager,) = (in_new_process(name, emulated, count, [2]) for emulated in (True, False))
            yield Row(measure, name, ours / eager, f"{ours:.0f} / {eager:.0f} MB")


PARTS = {
    "training": training_rows,
    "accumulation": accumulation_rows,
    "inference": inference_rows,
    "overhead": overhead_rows,
    "memory": memory_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=WORKLOADS, help="only this model; repeatable")
    parser.add_argument("--part", action="append", choices=PARTS, help="only this part; repeatable")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender (default: 7)")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="default: torch's")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use with --threads 1")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    warnings.simplefilter("ignore")  # the ONNX exporter's

    print(f"torch {torch.__version__}, {args.threads} thread(s), {os.cpu_count()} CPU core(s)\n")
    print("| measure | model | result | figures |\n|---|---|--:|--:|")
    for part in args.part or PARTS:
        for name in args.model or WORKLOADS:
            for row in PARTS[part](name, args):
                print(row, flush=True)


if __name__ == "__main__":
    main()
