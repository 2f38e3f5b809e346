"""Times the plan and the automatic split of BERT-large over 4 IPUs, and how both grow with the layers.

Targets: under 30 s after imports and 2 GB; after capture, ten times the layers cost at most fifteen times as much.
Needs transformers.
"""

from __future__ import annotations

import resource
import sys
import time
from typing import Any

import torch
from transformers import BertConfig, BertForPreTraining, BertForSequenceClassification

import ipu_kit as ik
from ipu_kit.prepare.advice import make_plan
from ipu_kit.prepare.frontend import capture, lower
from ipu_kit.prepare.request import Request

MOST_SECONDS, MOST_GIGABYTES, MOST_GROWTH = 30, 2, 15
STRATEGY = ik.IpuStrategy(
    micro_batch_size=2,
    accumulation_factor=64,
    num_ipus=4,
    auto_split=True,
    enable_pipelining=True,
    enable_fp16=True,
    optimizer_state_offchip=True,
    scopes={"bert.encoder.layer.*": {"recompute": True}},
)


def bert(model_class: Any, layers: int, hidden: int, **labels: torch.Tensor) -> dict[str, Any]:
    config = BertConfig(
        num_hidden_layers=layers, hidden_size=hidden, intermediate_size=4 * hidden, num_attention_heads=16
    )
    with torch.device("meta"):
        model = model_class(config)
    tokens = torch.zeros(2, 128, dtype=torch.long)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **labels}
    return {"model": model, "inputs": inputs, "optimizer": ik.Optimizer("adamw", lr=1e-4)}


def seconds_after_capture(layers: int) -> float:
    arguments = bert(BertForSequenceClassification, layers, 64, labels=torch.zeros(2, dtype=torch.long))
    lowered = lower(STRATEGY, capture(STRATEGY, Request(**arguments)))
    times = []
    for _ in range(3):
        start = time.process_time()
        make_plan(STRATEGY, lowered)
        times.append(time.process_time() - start)
    return min(times)


def main() -> int:
    labels = torch.zeros(2, 128, dtype=torch.long)
    arguments = bert(BertForPreTraining, 24, 1024, labels=labels, next_sentence_label=labels[:, 0])
    start, start_cpu = time.perf_counter(), time.process_time()
    plan = STRATEGY.plan(**arguments)
    seconds, cpu = time.perf_counter() - start, time.process_time() - start_cpu
    gigabytes = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )
    print(plan, end="\n\n")
    print(f"BERT-large: {seconds:.1f} s ({cpu:.1f} s of CPU; target {MOST_SECONDS} s)")
    print(f"Peak memory, imports included: {gigabytes:.2f} GB (target {MOST_GIGABYTES} GB)")
    few, many = seconds_after_capture(12), seconds_after_capture(120)
    print(
        f"After capture: 12 layers {few:.2f} s, 120 layers {many:.2f} s, {many / few:.1f} times (target {MOST_GROWTH})"
    )
    return seconds > MOST_SECONDS or gigabytes > MOST_GIGABYTES or many / few > MOST_GROWTH


if __name__ == "__main__":
    sys.exit(main())
