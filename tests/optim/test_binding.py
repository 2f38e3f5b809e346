import copy
import json
import warnings

import numpy as np
import pytest
import torch
from support.optimizer_cases import (
    TORCH_OPTIMIZERS,
    assert_same_weights,
    batches,
    bind,
    grouped_optimizer,
    mlp,
    train_in_torch,
)
from torch import nn, optim

import ipu_kit as ik
from ipu_kit.optim.binding import BoundOptimizer


class OwnStep(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


class OnlyDefaults(optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.5)


def hooked(parameters):
    optimizer = optim.Adam(parameters)
    optimizer.register_step_pre_hook(lambda *arguments: None)
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.NAdam, "a NAdam, which PopART cannot run"),
        (lambda _: optim.Adam, "the class Adam"),
        (lambda _: "adam", r"ik\.Optimizer"),
        (OwnStep, r"step\(\) of its own"),
        (hooked, "step hooks"),
        (lambda _: optim.Adam(mlp().parameters()), "4 tensors that are not parameters of this model"),
        (lambda p: optim.Adam(p, amsgrad=True), "amsgrad"),
        (lambda p: optim.SGD(p, lr=1, maximize=True), "maximize"),
        (lambda p: optim.Adagrad(p, lr_decay=0.1), "lr_decay"),
        (lambda p: optim.RMSprop([{"params": p[:2], "centered": True}, {"params": p[2:]}]), "centered"),
        (lambda p: optim.Adam([q.requires_grad_(False) for q in p]), "nothing to train"),
    ],
)
def test_refusals(make, message):
    model = mlp()
    with pytest.raises(ik.ConfigError, match=message):
        bind(make(list(model.parameters())), model)


def test_a_subclass_that_keeps_step_is_its_base():
    model = mlp()
    assert bind(OnlyDefaults(model.parameters()), model).spec.algorithm == "adamw"


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (ik.Optimizer("momentum", dampening=0.5), "very first update"),
        (ik.Optimizer("adamax", eps=1e-2), "Adamax adds eps"),
    ],
)
def test_rules_that_differ_from_torchs_are_warned_of(optimizer, message):
    with pytest.warns(ik.IpuKitWarning, match=message):
        bind(optimizer, mlp())


def test_trained_leaves_out_the_frozen_the_unlisted_and_the_unreached():
    model = mlp()
    model[0].bias.requires_grad_(False)
    bound = bind(optim.Adam([*model[0].parameters(), *model[2].parameters()][:3]), model)
    assert bound.trained == ("0.weight", "2.weight")
    bound.restrict(["2.weight", "2.bias"])
    assert bound.trained == ("2.weight",)
    assert list(bound.read_state()) == ["2.weight"]


def test_a_tied_parameter_goes_by_its_first_name():
    weight = nn.Parameter(torch.zeros(2))
    for optimizer in (optim.Adam([weight]), ik.Optimizer("adam")):
        assert BoundOptimizer(optimizer, {"a": weight, "b": weight}, {"a": (2,)}).trained == ("a",)


def test_refresh_sees_new_values_even_in_place():
    model = mlp()
    optimizer = optim.Adam(model.parameters())
    group = optimizer.param_groups[0]
    group.update(lr=torch.tensor(0.5), betas=[0.9, 0.99])
    bound = bind(optimizer, model)
    assert not bound.refresh()
    group["lr"].fill_(0.25)
    assert bound.refresh()
    group["betas"][0] = 0.5
    assert bound.refresh()
    group["initial_lr"] = 1.0
    assert not bound.refresh()
    saved = json.loads(json.dumps(bound.spec.to_dict()))["param_groups"][0]
    assert (saved["lr"], saved["betas"], saved["initial_lr"]) == (0.25, [0.5, 0.99], 1.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, m: o.param_groups[0].update(eps=0.1), "eps changed from 1e-08 to 0.1"),
        (lambda o, m: o.param_groups[0].update(maximize=True), "maximize"),
        (lambda o, m: o.param_groups[0].update(lr=float("inf")), "lr must be"),
        (lambda o, m: o.param_groups[0].update(momentum=0.9), "built with momentum 0"),
        (lambda o, m: o.param_groups[0]["params"].pop(), "parameters changed"),
        (lambda o, m: o.add_param_group({"params": m[2].parameters()}), "parameters changed"),
        (lambda o, m: m[0].requires_grad_(False), "requires_grad changed"),
    ],
)
def test_any_other_change_is_an_error_every_time(change, message):
    model = mlp()
    optimizer = optim.RMSprop(model[0].parameters())
    bound = bind(optimizer, model)
    change(optimizer, model)
    for _ in range(2):
        with pytest.raises(ik.ConfigError, match=message):
            bound.refresh()


def test_state_loaded_behind_the_sessions_back_is_warned_of():
    model = mlp()
    optimizer = optim.Adam(model.parameters())
    bound = bind(optimizer, model)
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.warns(ik.IpuKitWarning, match="load_optimizer_state_dict"):
        bound.refresh()


def test_schedulers_do_not_warn():
    model = mlp()
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    bound = bind(optimizer, model)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    bound.note_step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    assert bound.refresh()


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
@pytest.mark.parametrize("steps", [0, 3])
def test_torch_continues_exactly_from_written_state(name, steps):
    data, reference = batches(6), mlp()
    original = grouped_optimizer(name, reference)
    train_in_torch(reference, original, data[:steps])
    model = copy.deepcopy(reference)
    optimizer = grouped_optimizer(name, model)
    bind(optimizer, model).write_state(bind(original, reference).read_state())
    train_in_torch(reference, original, data[steps:])
    train_in_torch(model, optimizer, data[steps:])
    assert_same_weights(model, reference, 0)


def test_steps_are_counted_where_popart_counts_none():
    bound = BoundOptimizer(ik.Optimizer("adagrad"), {"w": None}, {"w": (2,)})
    bound.count_from({"w": {"step": np.float32(1200)}})
    bound.note_step(4)
    assert bound.with_steps({"w": {"sum": np.ones(2)}})["w"]["step"] == 1204


def test_restore_sets_what_may_change_and_warns_of_the_rest():
    model = mlp()
    saved = bind(ik.Optimizer("adam", lr=0.5, betas=(0.1, 0.2), eps=0.1), model).spec.to_dict()
    optimizer = optim.Adam(model.parameters())
    bound = bind(optimizer, model)
    with pytest.warns(ik.IpuKitWarning, match="saved with eps=0.1"):
        bound.restore(json.loads(json.dumps(saved)))
    assert bound.refresh()
    assert [optimizer.param_groups[0][key] for key in ("lr", "betas", "eps")] == [0.5, (0.1, 0.2), 1e-8]


def test_restore_changes_nothing_when_it_cannot_apply():
    model = mlp()
    bound = bind(grouped_optimizer("sgd", model), model)
    saved = bound.spec.to_dict()
    saved["param_groups"][0]["lr"] = 7
    saved["param_groups"][1]["momentum"] = 0.9
    with pytest.raises(ik.CheckpointError, match="built with momentum 0"):
        bound.restore(saved)
    with pytest.raises(ik.CheckpointError, match="saved optimizer is adam"):
        bound.restore({**saved, "algorithm": "adam"})
    with pytest.warns(ik.IpuKitWarning, match="other parameter groups"):
        bound.restore({**saved, "param_groups": saved["param_groups"][::-1]})
    assert not bound.refresh()
