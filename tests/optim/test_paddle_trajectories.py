"""Sessions against trajectories recorded from Paddle."""

import numpy as np
import pytest
from support.optimizer_cases import (
    PADDLE_CASES,
    assert_same_weights,
    paddle_batches,
    paddle_model,
    paddle_optimizer,
    paddle_state,
)
from torch import nn

import ipu_kit as ik

WARNED = {"adamax_large_eps": "Adamax adds eps", "rmsprop_large_eps": "inside the square root"}
AGREEING = [name for name in PADDLE_CASES if name not in WARNED and name != "adam_amsgrad"]


def build(case, model):
    strategy = ik.IpuStrategy(device="emulator")
    return strategy.build(model, paddle_batches(case)[0], loss=nn.MSELoss(), optimizer=paddle_optimizer(case))


def layout(case):
    return {"names": case["parameter_names"], "transpose": ["weight"]}


def assert_is_paddles_state(exported, case):
    expected = paddle_state(case)
    assert set(exported) == set(expected)
    for key, value in expected.items():
        # With a coefficient of 0, Paddle's RMSProp leaves its last update there and never reads it.
        if "_momentum_" not in key or case["hyperparameters"]["momentum"]:
            np.testing.assert_allclose(exported[key], value, rtol=1e-4, atol=1e-6, err_msg=key)
        assert (exported[key].shape, exported[key].dtype) == (value.shape, value.dtype)


@pytest.mark.filterwarnings("error::ipu_kit.IpuKitWarning")
@pytest.mark.parametrize("name", AGREEING)
def test_state_from_step_3_exports_back_and_reaches_step_6(name):
    case = PADDLE_CASES[name]
    model = paddle_model(case["after_step_3"])
    with build(case, model) as session:
        session.load_optimizer_state_dict(paddle_state(case), "paddle", **layout(case))
        assert_is_paddles_state(session.optimizer_state_dict("paddle", **layout(case)), case)
        for x, y in paddle_batches(case)[3:]:
            session.run(x, y)
        session.sync()
    assert_same_weights(model, paddle_model(case["after_step_6"]), 1e-4)


@pytest.mark.parametrize("name", [name for name in AGREEING if "rmsprop" not in name])
def test_three_steps_from_the_start_give_paddles_state(name):
    case = PADDLE_CASES[name]
    with build(case, paddle_model(case["initial"])) as session:
        for x, y in paddle_batches(case)[:3]:
            session.run(x, y)
        assert_is_paddles_state(session.optimizer_state_dict("paddle", **layout(case)), case)


@pytest.mark.parametrize("name", WARNED)
def test_rules_that_differ_are_warned_of(name):
    case = PADDLE_CASES[name]
    with pytest.warns(ik.IpuKitWarning, match=WARNED[name]), build(case, nn.Linear(4, 3)) as session:
        session.load_optimizer_state_dict(paddle_state(case), "paddle", **layout(case))


def test_amsgrad_is_refused():
    with pytest.raises(ik.ConfigError, match="amsgrad"):
        paddle_optimizer(PADDLE_CASES["adam_amsgrad"])
