import json
import warnings

import pytest
import torch
from support.optimizer_cases import TORCH_OPTIMIZERS, as_poptorch, bind, grouped_optimizer, mlp
from torch import optim

import ipu_kit as ik
from ipu_kit import emulator
from ipu_kit.optim.popart_optimizer import describe_for_popart, make_popart_optimizer
from ipu_kit.optim.settings import StateSettings

TENSORS = {"0.weight": ["w0"], "0.bias": ["b0"], "2.weight": ["w2/0", "w2/1"], "2.bias": ["b2"]}


def describe(optimizer, model=None, **settings):
    return describe_for_popart(bind(optimizer, model or mlp()).spec, TENSORS, StateSettings(**settings))


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_each_tensor_gets_its_groups_learning_rate_as_a_variable(name):
    model = mlp()
    optimizer = grouped_optimizer(name, model)
    description = json.loads(json.dumps(describe(optimizer, model, loss_scaling=8.0)))
    made = make_popart_optimizer(emulator, description)
    assert made.getLossScalingVal() == 8
    biases, weights = (group["lr"] for group in optimizer.param_groups)
    rate = made.learningRates().getDefault()
    assert (rate.val(), rate.isConst()) == (pytest.approx(biases), False)
    [specific] = description["specific"]
    assert (specific["tensors"], specific["values"]["learningRate"]) == (
        ["w0", "w2/0", "w2/1"],
        [weights, False],
    )


def test_plain_sgd_has_a_constant_momentum_and_so_no_state():
    defaults = describe(ik.Optimizer("sgd", dampening=0.5))["defaults"]
    assert (defaults["momentum"], defaults["dampening"]) == ([0, True], [0, True])


def test_without_accumulation_popart_is_left_to_widen_half_gradients():
    types = [describe(ik.Optimizer("adam"), accumulation_factor=factor)["types"] for factor in (1, 2)]
    assert [each["accum_type"] for each in types] == ["UNDEFINED", "FLOAT"]


def test_only_automatic_loss_scaling_is_variable():
    assert describe(ik.Optimizer("adam"), loss_scaling="auto")["loss_scaling"] == [1, False]
    assert describe(ik.Optimizer("adam"), loss_scaling=4)["loss_scaling"] == [4, True]


@pytest.mark.parametrize(
    ("optimizer", "settings", "message"),
    [
        (ik.Optimizer("lamb"), {}, r"lamb cannot train '2\.weight'"),
        (ik.Optimizer("rmsprop"), {"max_grad_norm": 1}, "cannot clip gradients under rmsprop"),
        (ik.Optimizer("sgd"), {"max_grad_norm": 1, "loss_scaling": "auto"}, "still scaled"),
        (ik.Optimizer("sgd", groups=[{"params": "0", "momentum": 0.9}]), {"max_grad_norm": 1}, "only some"),
    ],
)
def test_refusals(optimizer, settings, message):
    with pytest.raises(ik.ConfigError, match=message):
        describe(optimizer, **settings)


@pytest.mark.parametrize(
    ("optimizer", "settings", "message"),
    [
        (ik.Optimizer("momentum"), {"max_grad_norm": 1}, "clips the velocity"),
        (ik.Optimizer("adam", weight_decay=0.1), {"max_grad_norm": 1}, "after adding the weight decay"),
        (ik.Optimizer("sgd"), {"max_grad_norm": 1, "enable_fp16": True, "loss_scaling": 128}, "a norm of 2"),
        (ik.Optimizer("adamax"), {"use_no_bias_optimizer": True}, "no effect on adamax"),
        (ik.Optimizer("adam"), {"max_weight_norm": 5}, "no effect on adam"),
        (ik.Optimizer("adadelta"), {"accl2_type": "FLOAT16"}, "ignores accl2_type"),
        (ik.Optimizer("adamw"), {"accl2_type": "FLOAT16"}, "squared gradients in fp16"),
        (ik.Optimizer("rmsprop"), {"accl1_type": "FLOAT16"}, "squared gradients in fp16"),
    ],
)
def test_warnings_come_once_however_often_the_rate_changes(optimizer, settings, message):
    bound = bind(optimizer, mlp())
    with pytest.warns(ik.IpuKitWarning, match=message):
        describe_for_popart(bound.spec, TENSORS, StateSettings(**settings))
    optimizer.param_groups[0]["lr"] /= 2
    assert bound.refresh()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        describe_for_popart(bound.spec, TENSORS, StateSettings(**settings))


def test_a_poptorch_optimizers_own_settings_are_honoured():
    model = mlp()
    attributes = {
        "loss_scaling": 16.0,
        "max_grad_norm": 2.0,
        "bias_correction": False,
        "accum_type": torch.float32,
        "first_order_momentum_accum_type": torch.float16,
    }
    optimizer = as_poptorch(optim.AdamW, model.parameters(), attributes)
    with pytest.warns(ik.IpuKitWarning, match="bias_correction=False is ignored"):
        description = describe(optimizer, model, accumulation_factor=2)
    assert [description[key] for key in ("mode", "loss_scaling", "clip_norm")] == ["Adam", [16, True], 2]
    assert description["types"] == {"accum_type": "FLOAT", "accl1_type": "FLOAT16", "accl2_type": "FLOAT"}
    with pytest.raises(ik.ConfigError, match="Set it in one place"):
        describe(optimizer, model, loss_scaling=8.0)
    with pytest.raises(ik.ConfigError, match="use_tf_variant"):
        bind(as_poptorch(optim.RMSprop, model.parameters(), {"use_tf_variant": True}), model)
