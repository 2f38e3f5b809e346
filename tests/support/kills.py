"""Kills a training job at random moments and resumes it. `python tests/support/kills.py 20` runs a full trial."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.cli import COMMAND, MODEL, run_cli, write_job

# Dropout, BatchNorm, shuffling, random augmentation, a schedule, evaluation and pruning.
_CODE = f"""{MODEL}
def normalised():
    return torch.nn.Sequential(torch.nn.BatchNorm1d(6), build(dropout=0.3))

class Jittered(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(50, 6)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(6), self.x[index, :3].argmax()
"""


def write_noisy_job(folder, steps, workers=0):
    return write_job(
        folder,
        _CODE,
        model={"factory": "model.py:normalised"},
        data={"factory": "model.py:Jittered", "eval": "eval.npz", "workers": workers},
        schedule={"name": "cosine", "warmup_steps": 5},
        train={"steps": steps, "checkpoint_every": 3, "keep_last": 2, "eval_every": 6, "output_dir": "run"},
    )


def outcome(job):
    """All that a run leaves which must not depend on interruptions."""
    run = job.parent / "run"
    files = [*run.glob("*.jsonl"), *run.glob("checkpoints/*/*.safetensors")]
    return {str(path.relative_to(run)): path.read_bytes() for path in files}


def steps_logged(job):
    log = job.parent / "run" / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def is_saving(job):
    return any(job.parent.glob("run/checkpoints/.ipu-kit-partial-*"))


def start(job, *words, **options):
    command = [*COMMAND, "train", str(job), "--resume", *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.0002)


def kill_repeatedly(job, kills, generator):
    """Every other kill aims at a save. Returns how many did land inside one."""
    inside_a_save = 0
    for attempt in range(kills):
        with start(job) as process:
            try:
                goal = steps_logged(job) + generator.randint(1, 8)
                wait_until(lambda: steps_logged(job) >= goal, process)  # noqa: B023
                if attempt % 2 == 0:
                    wait_until(lambda: is_saving(job), process)
                else:
                    time.sleep(generator.uniform(0, 0.02))
            finally:
                process.kill()
        inside_a_save += is_saving(job)
    return inside_a_save


def trial(folder, kills, steps):
    """The outcomes of an uninterrupted run and of a killed one, and the kills that landed inside a save."""
    whole, killed = (
        write_noisy_job(folder / "whole", steps),
        write_noisy_job(folder / "killed", steps, workers=1),
    )
    inside_a_save = kill_repeatedly(killed, kills, random.Random(0))
    assert steps_logged(killed) < steps
    for job in (whole, killed):
        result = run_cli("train", job, "--resume")
        assert result.code == 0, result.err
    return outcome(whole), outcome(killed), inside_a_save


if __name__ == "__main__":
    count = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        expected, found, during = trial(Path(scratch), count, steps=30 * count)
    print(f"{count} kills, {during} inside a save: {'identical' if found == expected else 'DIFFERENT'}")
    sys.exit(found != expected)
