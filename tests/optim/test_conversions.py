import copy
import warnings

import numpy as np
import pytest
import torch
from support.optimizer_cases import (
    PADDLE_CASES,
    TORCH_OPTIMIZERS,
    as_poptorch,
    assert_same_state,
    assert_same_weights,
    batches,
    bind,
    grouped_optimizer,
    mlp,
    paddle_model,
    paddle_optimizer,
    paddle_state,
    shapes_of,
    train_in_torch,
)
from torch import nn, optim

import ipu_kit as ik
from ipu_kit.optim.conversions import FORMATS, export_state, import_state, popart_slots
from ipu_kit.optim.settings import StateSettings

PADDLE_LAYOUT = {"names": {"weight": "linear_0.w_0", "bias": "linear_0.b_0"}, "transpose": ["weight"]}


class Converter:
    def __init__(self, optimizer, model, **settings):
        self.bound, self.model, self.settings = bind(optimizer, model), model, StateSettings(**settings)

    def export(self, format, state=None, **layout):
        state = self.bound.read_state() if state is None else state
        return export_state(
            format, state, self.bound.spec, self.settings, weights=self.model.state_dict, **layout
        )

    def load(self, format, data, **layout):
        model = {"shapes": shapes_of(self.model), "weights": self.model.state_dict}
        return import_state(format, data, self.bound.spec, self.settings, **model, **layout)


def trained(name, **settings):
    model = mlp()
    optimizer = grouped_optimizer(name, model)
    train_in_torch(model, optimizer, batches(3))
    return Converter(optimizer, model, **settings), optimizer


def from_paddle(name):
    case = PADDLE_CASES[name]
    return Converter(paddle_optimizer(case), paddle_model(case["after_step_3"])), paddle_state(case)


@pytest.mark.filterwarnings("ignore:Paddle's RMSProp")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_torch_continues_after_a_trip_through_each_format(name, format):
    source, original = trained(name, loss_scaling=64.0)
    model = copy.deepcopy(source.model)
    optimizer = grouped_optimizer(name, model)
    target = Converter(optimizer, model)
    layout = {"transpose": ["0.weight"]}
    target.bound.write_state(target.load(format, source.export(format, **layout), **layout))
    train_in_torch(source.model, original, batches(3))
    train_in_torch(model, optimizer, batches(3))
    assert_same_weights(model, source.model, 1e-6)


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_the_torch_format_is_torchs_state_dict(name):
    converter, optimizer = trained(name)
    theirs = optimizer.state_dict()
    ours = converter.export("torch", converter.load("torch", theirs))
    assert ours["param_groups"] == theirs["param_groups"]
    assert_same_state(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_torch_loads_the_state_of_a_named_optimizer(name):
    kind, arguments = TORCH_OPTIMIZERS[name]
    reference, model = mlp(), mlp()
    optimizer = kind(model.parameters(), lr=9.0)
    optimizer.load_state_dict(Converter(ik.Optimizer(kind.__name__, **arguments), model).export("torch"))
    train_in_torch(model, optimizer, batches(2))
    train_in_torch(reference, kind(reference.parameters(), **arguments), batches(2))
    assert_same_weights(model, reference, 0)


def test_an_empty_torch_state_is_a_fresh_one():
    model = mlp()
    converter = Converter(ik.Optimizer("adagrad", initial_accumulator_value=0.5), model)
    state = converter.load("torch", optim.Adam(model.parameters()).state_dict())
    assert state["2.bias"]["sum"].tolist() == [0.5] * 3
    assert state["2.bias"]["step"] == 0


@pytest.mark.parametrize("lists_frozen", [True, False])
def test_torch_state_with_a_frozen_parameter(lists_frozen):
    model = mlp()
    model[0].weight.requires_grad_(False)
    optimizer = optim.Adagrad([p for p in model.parameters() if lists_frozen or p.requires_grad])
    train_in_torch(model, optimizer, batches(1))
    state = Converter(ik.Optimizer("adagrad"), model).load("torch", optimizer.state_dict())
    assert list(state) == ["0.bias", "2.weight", "2.bias"]
    np.testing.assert_array_equal(state["2.weight"]["sum"], optimizer.state[model[2].weight]["sum"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d["state"].pop(1), "missing: '0.bias/step', '0.bias/exp_avg'"),
        (lambda d: d["state"][0].update(max_exp_avg_sq=torch.ones(3)), "unexpected: '2.bias/max_exp_avg_sq'"),
        (lambda d: d["state"][2].update(exp_avg=torch.ones(4, 5)), r"'0.weight/exp_avg' has shape \(4, 5\)"),
        (lambda d: d["state"][2].update(exp_avg="text"), "not an array of numbers"),
        (lambda d: d["state"][2].update(step=-1), "'0.weight/step' is -1"),
        (lambda d: d["state"][2].update(step=0.5), "whole number"),
        (lambda d: d["param_groups"].pop(), r"sizes \[2\], but this optimizer's are \[2, 2\]"),
        (lambda d: d.pop("param_groups"), "no usable 'param_groups'"),
        (lambda d: d.pop("state"), "not a torch optimizer's"),
        (lambda d: d.update(ipu_state={"a": 1}), "Load it as 'poptorch'"),
    ],
)
def test_faults_in_a_torch_state_are_named(damage, message):
    converter, optimizer = trained("adam")
    data = copy.deepcopy(optimizer.state_dict())
    damage(data)
    with pytest.raises(ik.CheckpointError, match=message):
        converter.load("torch", data)


@pytest.mark.parametrize("format", ["popart", "paddle"])
def test_missing_extra_and_misshapen_entries_are_named_together(format):
    converter, _ = trained("adam")
    data = converter.export(format)
    missing, misshapen = list(data)[:2]
    del data[missing]
    data.update({misshapen: np.zeros(7), "stray": np.zeros(1)})
    with pytest.raises(ik.CheckpointError) as raised:
        converter.load(format, data)
    for part in (f"missing: {missing!r}", "unexpected: 'stray'", f"{misshapen!r} has shape (7,)"):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("format", "layout", "message"),
    [
        ("padle", {}, "Did you mean 'paddle'"),
        ("paddle", {"names": {"0.wieght": "a"}}, "Did you mean '0.weight'"),
        ("paddle", {"names": {"0.bias": "a", "2.bias": "a"}}, "the one name 'a'"),
        ("paddle", {"names": ["a"]}, "names must map"),
        ("paddle", {"transpose": "0.weight"}, "must be a list"),
        ("paddle", {"transpose": ["0.bias"]}, r"shape is \(5,\)"),
        ("torch", {"names": {"0.bias": "a"}}, "no use"),
    ],
)
def test_bad_arguments(format, layout, message):
    with pytest.raises(ik.ConfigError, match=message):
        trained("adam")[0].export(format, **layout)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("sgd", {}, {}),
        ("adamax", {}, {"Accl1___": False, "Accl2___": False, "Step___": True}),
        ("adamw", {"use_no_bias_optimizer": True}, {"Accl1___": False, "Accl2___": False}),
        ("rmsprop_momentum", {}, {"Accl1___": False, "Accl3___": False}),
    ],
)
def test_popart_slots(name, settings, expected):
    assert popart_slots(trained(name)[0].bound.spec, "0.bias", StateSettings(**settings)) == expected


def test_half_state_is_exported_as_half_and_must_fit():
    converter, _ = trained("adam", accl1_type="FLOAT16")
    data = converter.export("popart")
    assert [data[f"{p}___0.bias"].dtype for p in ("Accl1", "Accl2", "Step")] == ["f2", "f4", "f4"]
    state = converter.bound.read_state()
    state["0.bias"]["exp_avg"][0] = 1e6
    with pytest.raises(ik.CheckpointError, match=r"'Accl1___0\.bias' reaches 1e\+06"):
        converter.export("popart", state)


def test_poptorch_scales_the_separate_velocity_by_the_loss_scale():
    converter, optimizer = trained("momentum", loss_scaling=128.0)
    data = converter.export("poptorch", transpose=["0.weight"])
    buffer = optimizer.state[converter.model[0].weight]["momentum_buffer"]
    torch.testing.assert_close(data["ipu_state"]["Accl1___0.weight"], 128 * buffer.T)
    assert data["ipu_state"]["Accl1___0.weight"].is_contiguous()
    np.testing.assert_array_equal(converter.export("popart")["Accl1___0.weight"], buffer)
    with pytest.raises(ik.CheckpointError, match="once the model is compiled"):
        converter.load("poptorch", {**data, "ipu_state": None})


def test_poptorch_combined_velocity_uses_the_saved_hyperparameters():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 2.0)
    theirs = as_poptorch(
        optim.SGD, model.parameters(), {"use_combined_accum": True}, lr=0.1, momentum=0.5, weight_decay=0.25
    )
    theirs.param_groups[0]["velocity_scaling"] = 8.0
    data = Converter(theirs, model).export("poptorch", {"weight": {"momentum_buffer": np.full((1, 1), 3.0)}})
    assert data["ipu_state"]["Accl___weight"].item() == 8 * (0.5 * 3 + 0.25 * 2)
    assert Converter(ik.Optimizer("momentum"), model).load("poptorch", data)["weight"]["momentum_buffer"] == 3


def paddle_power(beta, steps):
    """As Paddle computes it: one float32 product a step."""
    return np.cumprod(np.full(steps + 1, beta, np.float32), dtype=np.float32)[-1:]


def with_powers(data, **powers):
    return {key: powers.get(key.partition("_0_")[2][:5], value) for key, value in data.items()}


@pytest.mark.parametrize("steps", [0, 1, 800, 965, 1500, 20_000, 60_000])
def test_paddle_powers_and_step_counts(steps):
    converter, data = from_paddle("adam")
    data = with_powers(data, beta1=paddle_power(0.9, steps), beta2=paddle_power(0.999, steps))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        state = converter.load("paddle", data, **PADDLE_LAYOUT)
    assert state["weight"]["step"] == steps
    for key, value in converter.export("paddle", state, **PADDLE_LAYOUT).items():
        np.testing.assert_allclose(value, data[key], rtol=1e-4, atol=1e-42)
        assert "pow" not in key or value > 0


def test_an_underflowed_power_is_warned_of_and_ends_the_bias_correction():
    for power in (paddle_power(0.9, 5000), np.zeros(1)):
        converter, data = from_paddle("adamax")
        with pytest.warns(ik.IpuKitWarning, match="underflowed"):
            state = converter.load("paddle", with_powers(data, beta1=power), **PADDLE_LAYOUT)
        assert 0.9 ** float(state["bias"]["step"]) < 1e-40


def test_powers_of_other_betas_are_warned_of():
    converter, data = from_paddle("adam")
    with pytest.warns(ik.IpuKitWarning, match="other betas"):
        converter.load("paddle", with_powers(data, beta2=paddle_power(0.98, 3)), **PADDLE_LAYOUT)


def test_paddles_ipu_backend_stores_the_count_itself():
    converter, data = from_paddle("adam")
    data = with_powers(data, beta1=np.array([1234.0]), beta2=np.array([0.999]))
    assert converter.load("paddle", data, **PADDLE_LAYOUT)["bias"]["step"] == 1234


def test_paddle_counters_master_weights_and_scheduler():
    converter, data = from_paddle("adam")
    renamed = {key[:-1].replace("w_0_", "w_0_fp32_master_0_") + "1": v.tolist() for key, v in data.items()}
    state = converter.load("paddle", {**renamed, "LR_Scheduler": {}, "master_weights": {}}, **PADDLE_LAYOUT)
    np.testing.assert_array_equal(state["weight"]["exp_avg"].T, data["linear_0.w_0_moment1_0"])
    with pytest.raises(ik.CheckpointError, match="entries of one optimizer"):
        converter.load("paddle", {**data, **renamed}, **PADDLE_LAYOUT)
    with pytest.raises(ik.CheckpointError, match="Pass names="):
        converter.load("paddle", data)


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [("rmsprop", "rmsprop_centered", "centered=True"), ("adam", "adam_amsgrad", "unexpected: .*moment2_max")],
)
def test_paddle_state_of_another_variant_is_refused(ours, theirs, message):
    with pytest.raises(ik.CheckpointError, match=message):
        from_paddle(ours)[0].load("paddle", paddle_state(PADDLE_CASES[theirs]), **PADDLE_LAYOUT)


def test_paddles_lamb_without_decay_is_warned_of():
    with pytest.warns(ik.IpuKitWarning, match="always_adapt"):
        Converter(ik.Optimizer("lamb", weight_decay=0), mlp()).export("paddle")
