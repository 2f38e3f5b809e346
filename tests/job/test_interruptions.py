import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import kills
from support.cli import MODEL, read_log, run_cli, write_job


def test_a_killed_job_ends_bit_for_bit_like_an_uninterrupted_one(tmp_path):
    whole, killed, _ = kills.trial(tmp_path, kills=2, steps=90)
    assert len(whole) == 6
    assert killed == whole


def test_sigterm_to_all_processes_saves_and_exits_75(tmp_path):
    job = kills.write_noisy_job(tmp_path, steps=10**6, workers=1)
    with kills.start(job, "--json", "train.checkpoint_every=null", start_new_session=True) as process:
        try:
            kills.wait_until(lambda: kills.steps_logged(job) >= 3, process)
            os.killpg(process.pid, signal.SIGTERM)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    report = json.loads(out)
    assert (process.returncode, "Traceback" in err) == (75, False)
    assert report["steps"] == len(read_log(tmp_path / "run" / "metrics.jsonl"))
    resumed = run_cli("train", job, "--resume", "--json", f"train.steps={report['steps'] + 1}")
    assert resumed.json["resumed_from"] == report["steps"]


IMPATIENT = """
import signal

class Rows(torch.utils.data.Dataset):
    def __init__(self, presses):
        self.presses = presses

    def __len__(self):
        return 50

    def __getitem__(self, index):
        for _ in range(self.presses if index == 20 else 0):
            signal.raise_signal(signal.SIGINT)
        return torch.randn(6), 1
"""


@pytest.mark.parametrize(("presses", "saved"), [(1, ["step-3"]), (2, [])])
def test_one_ctrl_c_saves_and_a_second_does_not_wait(tmp_path, presses, saved):
    data = {"factory": "model.py:Rows", "args": {"presses": presses}, "shuffle": False}
    result = run_cli("train", write_job(tmp_path, MODEL + IMPATIENT, data=data))
    assert (result.code, "SIGINT" in result.err) == (75, True)
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == saved


@pytest.mark.parametrize(
    ("code", "state", "restarts", "requeued"),
    [
        (75, "RUNNING", 0, True),
        (75, "COMPLETING", 0, False),
        (75, "RUNNING", 20, False),
        (1, "RUNNING", 0, False),
    ],
)
def test_the_slurm_template_passes_the_signal_on_and_requeues_on_75(
    tmp_path, code, state, restarts, requeued
):
    programs = {
        "ipu-kit": f"printf '%s\\n' \"$@\" > words; trap 'sleep 0.1; exit {code}' TERM; sleep 0.1; kill $PPID\n"
        "for _ in $(seq 200); do sleep 0.05; done",
        "squeue": f"echo {state}",
        "scontrol": 'echo "$@" > requeued',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        "SLURM_JOB_ID": "7",
        "SLURM_RESTART_COUNT": str(restarts),
    }
    script = Path(__file__).parents[2] / "scripts" / "slurm_job.sh"
    done = subprocess.run(
        [script, "my job.yaml"], cwd=tmp_path, env=variables, timeout=60, capture_output=True
    )
    assert done.returncode == code
    assert (tmp_path / "words").read_text().splitlines() == ["train", "my job.yaml", "--resume"]
    assert (tmp_path / "requeued").exists() == requeued
