import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ipu_kit as ik
from ipu_kit.parallel import global_gather, global_scatter


@pytest.mark.parametrize("ranks", [2, 4])
def test_on_real_processes(ranks, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "support.exchange_worker", str(ranks), str(tmp_path)],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert all(f"rank {rank} passed" in result.stdout for rank in range(ranks))


@pytest.mark.parametrize("op", [global_scatter, global_gather])
def test_a_world_of_one_copies_its_rows(op):
    x = torch.arange(8.0).reshape(4, 2).requires_grad_()
    y = op(x, [3, 0, 1], torch.tensor([3, 0, 1]))
    y.square().sum().backward()
    assert torch.equal(y, x) and y.data_ptr() != x.data_ptr()
    assert torch.equal(x.grad, 2 * x)


@pytest.mark.parametrize(
    ("x", "local", "remote", "message"),
    [
        (torch.ones(4), [4], [4], r"shape \[rows, features\]"),
        (torch.ones(4, 2), [3], [3], "adds up to 3"),
        (torch.ones(4, 2), [5, -1], [5, -1], "none negative"),
        (torch.ones(4, 2), torch.tensor([4.0]), [4], "integers"),
        (torch.ones(4, 2), [[4]], [4], "flat list"),
        (torch.ones(0, 2), [], [], "one entry per expert"),
        (torch.ones(4, 2), [4], [2, 2], "same length"),
        (torch.ones(4, 2), [1, 3], [3, 1], "whose global_count expects 3"),
    ],
)
def test_bad_counts_are_explained(x, local, remote, message):
    with pytest.raises(ik.ConfigError, match=message):
        global_scatter(x, local, remote)
