"""A checkpoint written by version 0.1.0 has to stay readable. Never regenerate the fixture."""

from pathlib import Path

import pytest
import safetensors.torch
from support.optimizer_cases import assert_same_weights, batches, grouped_optimizer, mlp, train_in_torch
from torch import nn

import ipu_kit as ik

FIXTURE = Path(__file__).parents[1] / "data" / "checkpoint-format-1"


def trained_in_torch(steps):
    model = mlp()
    train_in_torch(model, grouped_optimizer("adamw", model), batches(6)[:steps])
    return model


def test_its_weights_load_into_the_plain_model():
    model = mlp()
    model.load_state_dict(safetensors.torch.load_file(FIXTURE / "weights.safetensors"))
    assert_same_weights(model, trained_in_torch(3))


@pytest.mark.filterwarnings("error::ipu_kit.IpuKitWarning")
def test_it_resumes():
    model, data = mlp(), batches(6)
    optimizer = grouped_optimizer("adamw", model)
    optimizer.param_groups[0]["lr"] = 9.0
    strategy = ik.IpuStrategy(device="emulator", micro_batch_size=4, accumulation_factor=2)
    with strategy.build(model, data[0], loss=nn.MSELoss(), optimizer=optimizer) as session:
        assert session.load(FIXTURE) == {"epoch": 1}
        assert session.step == 3
        for x, y in data[3:]:
            session.run(x, y)
        session.sync()
    assert_same_weights(model, trained_in_torch(6))
