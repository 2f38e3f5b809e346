"""Runs `ipu-kit` in this process or in a new one, and writes small jobs for it."""

import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
from click.testing import CliRunner

from ipu_kit.cli import main
from ipu_kit.config.yaml import dump_yaml

COMMAND = [sys.executable, "-m", "ipu_kit"]

MODEL = """
import torch

def build(dropout=0.0):
    return torch.nn.Sequential(
        torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(12, 3)
    )
"""


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_cli(*words):
    try:
        runner = CliRunner(mix_stderr=False)
    except TypeError:  # From click 8.2 on, the streams are always kept apart.
        runner = CliRunner()
    result = runner.invoke(main, [str(word) for word in words], catch_exceptions=False)
    return Outcome(result.exit_code, result.stdout, result.stderr)


def run_process(*words, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=300, **options
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def rows(count, seed=0):
    x = np.random.RandomState(seed).randn(count, 6).astype(np.float32)
    return {"x": x, "y": x[:, :3].argmax(1)}


def write_job(folder, model_code=MODEL, **sections):
    """A classifier with 50 training rows and 21 for evaluation. A section that is None is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(model_code)
    np.savez(folder / "train.npz", **rows(50))
    np.savez(folder / "eval.npz", **rows(21, seed=1))
    job = {
        "model": {"factory": "model.py:build"},
        "data": {"train": "train.npz", "eval": "eval.npz"},
        "loss": "cross_entropy",
        "optimizer": {"name": "adamw", "lr": 0.02},
        "strategy": {"micro_batch_size": 4, "accumulation_factor": 2, "device": "emulator"},
        "train": {"epochs": 2, "output_dir": "run"},
        **sections,
    }
    path = folder / "job.yaml"
    path.write_text(dump_yaml({name: section for name, section in job.items() if section is not None}))
    return path


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
