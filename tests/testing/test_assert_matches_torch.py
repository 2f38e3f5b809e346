import itertools
import subprocess
import sys

import pytest
import torch
from support.small_models import Forward, assert_same_state, emulated, mlp, rows
from torch import nn

import ipu_kit as ik
from ipu_kit.testing import assert_matches_torch


class Drifting(nn.Module):
    """Gives another answer each time, so that no trace can be right."""

    def __init__(self):
        super().__init__()
        self.calls = itertools.count(2)

    def forward(self, x):
        return x * next(self.calls)


def noisy():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.5, batch_first=True)
    body = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 3))
    return Forward(
        lambda m, x: m.body(m.encoder(torch.stack([x, -x], 1)).sum(1) + x), encoder=encoder, body=body
    )


@pytest.mark.parametrize("loss", [None, "cross_entropy", nn.CrossEntropyLoss()])
def test_a_faithful_model_passes_and_is_left_alone(loss):
    model = noisy()
    strategy = emulated(
        micro_batch_size=4, accumulation_factor=3, enable_pipelining=True, scopes={"body": {"ipu": 1}}
    )
    assert_matches_torch(model, rows(10) if loss else rows(10)[:1], strategy, loss=loss)
    assert_same_state(model.state_dict(), noisy().state_dict(), 0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_tolerance_follows_the_precision():
    assert_matches_torch(mlp(), rows(4), emulated(enable_fp16=True), loss="cross_entropy")
    with pytest.raises(AssertionError, match=r"embed: .*`precision: fp32`"):
        assert_matches_torch(mlp(), rows(4), emulated(enable_fp16=True), loss="cross_entropy", rtol=1e-6)


def test_verify_names_the_first_scope_whose_result_differs():
    model = mlp()
    model.blocks[1].append(Drifting())
    assert emulated().check(model, rows(4)[:1]) == []
    (problem,) = emulated().check(model, rows(4)[:1], verify=True)
    assert (problem.kind, problem.scope) == ("verify", "blocks.1.2")


def test_verify_names_the_first_gradient_that_differs():
    model = mlp(width=64)
    strategy = emulated(scopes={"blocks.0": {"precision": "fp16"}, "embed": {"precision": "fp16"}})
    arguments = {
        "loss": lambda out, y: nn.functional.cross_entropy(out, y) * 1e-9,
        "optimizer": ik.Optimizer("adam"),
    }
    (problem,) = strategy.check(model, rows(4), **arguments, verify=True)
    assert (problem.scope, "gradient" in problem.message) == ("blocks.0.0", True)
    assert strategy.copy(loss_scaling=1e9).check(model, rows(4), **arguments, verify=True) == []


def test_the_fixture_follows_the_command_line(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "def test_device(ipu_strategy, pytestconfig):\n"
        "    changed = ipu_strategy(micro_batch_size=2)\n"
        "    print('DEVICE', changed.device, changed.micro_batch_size, ipu_strategy.micro_batch_size)\n"
    )
    for options, expected in (([], "emulator"), (["--ipu-device", "ipu"], "ipu")):
        command = [sys.executable, "-m", "pytest", "-s", "test_user.py", *options]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert f"DEVICE {expected} 2 None" in result.stdout


def test_verify_notices_a_weight_that_gets_no_gradient_at_all():
    def forward(m, x):
        hidden = m.first(x)
        return m.second(hidden.detach() if torch.jit.is_tracing() else hidden)

    model = Forward(forward, first=nn.Linear(6, 6), second=nn.Linear(6, 3))
    with pytest.raises(AssertionError, match=r"The gradient of 'first\."):
        assert_matches_torch(model, rows(4), loss="cross_entropy")


def test_swapped_arguments_are_named():
    with pytest.raises(ik.ConfigError, match="must be an IpuStrategy, not tuple"):
        assert_matches_torch(mlp(), emulated(), rows(4))
