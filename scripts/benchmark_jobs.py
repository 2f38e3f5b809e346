"""Measures what fine-tuning jobs take: memory as a table grows, padding, and the size of a LoRA checkpoint.

    python scripts/benchmark_jobs.py [ROWS]

It needs the `hf` extra, and downloads distilgpt2. Each training run has a process of its own.
"""

from __future__ import annotations

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

CONFIGS = Path(__file__).parents[1] / "configs"
# Small, so that the model's memory does not hide the data's.
MODEL = """
import transformers

def build():
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, n_positions=128, pad_token_id=50256)
    return transformers.GPT2ForSequenceClassification(config)
"""
JOB = """
model: {factory: "model.py:build"}
data: {train: train.csv, text: text, tokenizer: distilbert/distilgpt2, max_length: 128}
optimizer: adamw
strategy: {device: emulator}
train: {steps: 2}
"""


def train(job: Path, *overrides: str) -> tuple[dict[str, Any], float]:
    """The report, and the peak of resident memory in MB."""
    command = [sys.executable, "-m", "ipu_kit", "train", str(job), *overrides, "--overwrite", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        report = json.load(process.stdout)
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1e3
    if not report["ok"]:
        sys.exit(report["error"]["message"])
    return report, peak


def write_table(path: Path, rows: int) -> None:
    """Texts of log-normal length, with a median of 20 words."""
    chance, words = random.Random(0), (CONFIGS / "reviews_train.csv").read_text().replace(",", " ").split()
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for _ in range(rows):
            length = 1 + int(chance.lognormvariate(3, 0.7))
            writer.writerow([" ".join(chance.choices(words, k=length)), chance.choice(["no", "yes"])])


def main(rows: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.py").write_text(MODEL)
        (folder / "job.yaml").write_text(JOB)
        for pack in ("false", "true"):
            peaks = []
            for count in (rows, 10 * rows):
                write_table(folder / "train.csv", count)
                report, peak = train(folder / "job.yaml", f"data.pack={pack}")
                peaks.append(peak)
            print(
                f"pack {pack}: {peaks[0]:.0f} MB for {rows:,} rows and {peaks[1]:.0f} MB for {10 * rows:,}, "
                f"{peaks[1] / peaks[0]:.2f} times; {report['data']['train']['padding']:.1%} padding",
                flush=True,
            )
        report, _ = train(
            CONFIGS / "distilgpt2_lora.yaml", "train.steps=1", f"train.output_dir={folder / 'lora'}"
        )
        for label, path in (
            ("checkpoint", Path(report["checkpoint"])),
            ("frozen weights", folder / "lora" / "frozen"),
        ):
            print(
                f"distilgpt2 with LoRA, {label}: {sum(file.stat().st_size for file in path.iterdir()) / 1e6:.1f} MB"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20_000)
