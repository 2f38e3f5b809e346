#!/usr/bin/env python3
"""Measure `strategy.check` on BERT: its time, its extra memory, and how the work after capture grows.

Each measurement has a process of its own, so that its peak memory is its own. Needs transformers and Linux, and
downloads nothing: the models are built from their configurations. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import multiprocessing
import re
import sys
import time
from pathlib import Path
from typing import Any, Callable
from unittest import mock

import torch
from transformers import BertConfig, BertForSequenceClassification

import ipu_kit as ik
from ipu_kit.prepare import frontend

ROWS, LENGTH = 8, 128
LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
NARROW = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 100}
GIB = 2**30


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(found.group(1)) * 1024 if found else 0


def measure(device: str, sizes: dict[str, int]) -> dict[str, float]:
    """One `check` of a pipelined training build. Times are CPU seconds of one thread."""
    torch.set_num_threads(1)
    with torch.device(device):
        model = BertForSequenceClassification(BertConfig(**sizes))
    ones = torch.ones(ROWS, LENGTH, dtype=torch.int64)
    inputs = {"input_ids": ones, "attention_mask": ones, "labels": ones[:, 0]}
    cut = f"bert.encoder.layer.{model.config.num_hidden_layers // 2}"
    strategy = ik.IpuStrategy(accumulation_factor=4, enable_pipelining=True, scopes={cut: {"ipu": 1}})
    optimizer = torch.optim.AdamW(model.parameters())
    figures = {"weights": sum(parameter.nbytes for parameter in model.parameters())}

    def timed_capture(
        *args: Any, capture: Callable[..., Any] = frontend.capture_module, **kwargs: Any
    ) -> Any:
        began = time.process_time()
        graph = capture(*args, **kwargs)
        figures.update(capture=time.process_time() - began, nodes=len(graph.nodes))
        return graph

    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, start = memory("VmRSS"), time.process_time()
    with mock.patch.object(frontend, "capture_module", timed_capture):
        problems = strategy.check(model, inputs, optimizer=optimizer)
    figures.update(total=time.process_time() - start, peak=memory("VmHWM"), extra=memory("VmHWM") - before)
    # BERT does not fit two IPUs in fp32, and saying so is part of the work.
    unexpected = [str(problem) for problem in problems if problem.kind != "memory"]
    if unexpected:
        raise RuntimeError("\n".join(unexpected))
    return figures


def isolated(device: str, **sizes: int) -> dict[str, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, (device, sizes))


def main() -> int:
    base, large = isolated("cpu"), isolated("meta", **LARGE)
    few, many = (isolated("cpu", num_hidden_layers=layers, **NARROW) for layers in (12, 120))
    growth = (many["total"] - many["capture"]) / (few["total"] - few["capture"])
    rows = [
        ("BERT-base: check, seconds", base["total"], 20),
        ("BERT-base: extra memory over its weights' size", base["extra"] / base["weights"], 2),
        ("BERT-large on meta: capture, seconds", large["capture"], 10),
        ("BERT-large on meta: peak memory of the process, GiB", large["peak"] / GIB, 2),
        (f"{many['nodes'] / few['nodes']:.1f} times the nodes: growth of the work after capture", growth, 15),
        ("The same: growth of capture", many["capture"] / few["capture"], None),
    ]
    print("| Measure | Result | Target |\n|---|---|---|")
    for name, value, limit in rows:
        print(f"| {name} | {value:.2f} | {f'under {limit}' if limit else ''} |")
    return int(any(limit and value >= limit for _, value, limit in rows))


if __name__ == "__main__":
    sys.exit(main())
