import pytest
import torch
from torch.optim import lr_scheduler

from ipu_kit.job.schema import Schedule

TOTAL = 20


def factors(**keys):
    return [Schedule(**keys).factor(step, TOTAL) for step in range(TOTAL)]


@pytest.mark.parametrize(
    ("keys", "reference"),
    [
        ({"name": "linear", "final_factor": 0.1}, lambda o: lr_scheduler.LinearLR(o, 1.0, 0.1, TOTAL)),
        ({"name": "cosine", "final_factor": 0.2}, lambda o: lr_scheduler.CosineAnnealingLR(o, TOTAL, 0.2)),
        ({"name": "polynomial", "power": 3}, lambda o: lr_scheduler.PolynomialLR(o, TOTAL, 3)),
        ({"name": "exponential", "gamma": 0.9}, lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        ({"name": "step", "milestones": [5, 12]}, lambda o: lr_scheduler.MultiStepLR(o, [5, 12])),
        ({"warmup_steps": 4}, lambda o: lr_scheduler.LinearLR(o, 0.25, 1.0, 3)),
    ],
)
def test_schedules_equal_those_of_torch(keys, reference):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler, expected = reference(optimizer), []
    for _ in range(TOTAL):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert factors(**keys) == pytest.approx(expected)


def test_a_decay_starts_where_the_warm_up_ends():
    assert factors(name="linear", warmup_ratio=0.2)[2:6] == [0.75, 1.0, 1.0, 15 / 16]
    assert factors(name="inverse_sqrt", warmup_steps=4)[3::12] == [1.0, 0.5]
