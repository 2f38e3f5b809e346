import json
import os
import signal
import socket
import subprocess
import sys

import safetensors.torch
import torch
from support import kills
from support.cli import MODEL, read_log, run_cli, write_job

# Rank 1 dies as it reads a row after the checkpoint of step 4, if the job's folder holds a file called `die`.
CODE = f"""{MODEL}
import os, pathlib

def normalized():
    return torch.nn.Sequential(torch.nn.BatchNorm1d(6), build())

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(50, 6)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        here = pathlib.Path(__file__).parent
        if os.environ.get("RANK") == "1" and (here / "die").exists() and (here / "run/checkpoints/step-4").exists():
            os.kill(os.getpid(), {signal.SIGKILL.value})
        return self.x[index] + 0.1 * torch.randn(6), self.x[index, :3].argmax()
"""


def torchrun(job):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}", "--monitor-interval=0.1"]
    command = [*launcher, *meeting, "-m", "ipu_kit", "train", str(job), "--resume", "--json"]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, capture_output=True, text=True, timeout=240, env=variables)


def test_two_processes_equal_two_replicas_across_the_death_of_a_rank(tmp_path):
    sections = {
        "model": {"factory": "model.py:normalized"},
        "data": {"factory": "model.py:Rows", "eval": "eval.npz"},
        "strategy": {"micro_batch_size": 3, "device": "emulator"},
        "schedule": "cosine",
        "train": {"epochs": 2, "global_batch_size": 12, "checkpoint_every": 2, "output_dir": "run"},
    }
    single = write_job(tmp_path / "single", CODE, **sections)
    expected = run_cli("train", single, "strategy.replicated_graph_count=2", "--json").json

    job = write_job(tmp_path / "pair", CODE, **sections)
    (job.parent / "die").touch()
    assert torchrun(job).returncode != 0
    assert kills.steps_logged(job) == 4
    (job.parent / "die").unlink()
    done = torchrun(job)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)

    assert (result["resumed_from"], result["steps"]) == (4, 8)
    torch.testing.assert_close(result["eval"], expected["eval"], atol=1e-5, rtol=0)
    logs = [read_log(path.parent / "run" / "metrics.jsonl") for path in (job, single)]
    torch.testing.assert_close(*logs, atol=1e-5, rtol=0)
    files = [f"{report['checkpoint']}/weights.safetensors" for report in (result, expected)]
    torch.testing.assert_close(*map(safetensors.torch.load_file, files), atol=1e-5, rtol=0)
