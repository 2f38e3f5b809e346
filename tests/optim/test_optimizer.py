import subprocess
import sys

import pytest
import torch

import ipu_kit as ik
from ipu_kit.optim.algorithms import ALGORITHMS

NAMES = ["embed.weight", "blocks.0.fc.weight", "blocks.0.fc.bias", "blocks.10.fc.weight", "head.bias"]


def test_import_loads_neither_torch_nor_onnx():
    code = "import sys, ipu_kit; ipu_kit.Optimizer('adam'); print({'torch', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("name", sorted(set(ALGORITHMS) - {"lamb"}))
def test_defaults_are_torchs(name):
    required = {"lr": 1e-3} if name == "sgd" else {}  # torch 2.0 has no default for it
    theirs = getattr(torch.optim, ALGORITHMS[name].class_name)([torch.zeros(1)], **required).defaults
    ours = ik.Optimizer(name).defaults
    assert ours == {key: theirs[key] for key in ours}


def test_presets_any_case_and_numbers_as_yaml_gives_them():
    optimizer = ik.Optimizer("Nesterov", lr="1e-2")
    assert optimizer.name == "sgd"
    assert [optimizer.param_groups[0][key] for key in ("lr", "momentum", "nesterov")] == [0.01, 0.9, True]
    assert ik.Optimizer("adam", betas=[0.5, 0.6], amsgrad=False).defaults["betas"] == (0.5, 0.6)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("adamm", {}, "Did you mean 'adam'"),
        (None, {}, "Unknown optimizer None"),
        ("adam", {"weight_dekay": 1}, "Did you mean 'weight_decay'"),
        ("adam", {"learning_rate": 1}, "Did you mean 'lr'"),
        ("adam", {"momentum": 0.9}, "no argument 'momentum'"),
        ("adam", {"lr": -1}, "lr must be a finite number, 0 or more"),
        ("adam", {"lr": float("nan")}, "lr must be"),
        ("adam", {"lr": True}, "lr must be"),
        ("adam", {"lr": None}, "lr must be"),
        ("adam", {"eps": 0}, "above 0"),
        ("adam", {"betas": 0.9}, "two numbers"),
        ("adam", {"betas": (0.9, 1.0)}, "below 1"),
        ("adam", {"amsgrad": True}, "cannot do amsgrad"),
        ("sgd", {"maximize": True}, "Negate the loss"),
        ("adagrad", {"lr_decay": 0.1}, "schedule"),
        ("sgd", {"nesterov": True}, "needs a momentum"),
        ("nesterov", {"dampening": 0.1}, "needs dampening=0"),
        ("rmsprop", {"centered": "yes"}, "True or False"),
        ("sgd", {"groups": {"params": ["a"]}}, "must be a list"),
        ("sgd", {"groups": [{"lr": 1}]}, "group 0 needs 'params'"),
        ("sgd", {"groups": [{"params": [torch.zeros(1)]}]}, "patterns on parameter names"),
        ("sgd", {"groups": [{"params": ["a**"]}]}, "whole component"),
        ("sgd", {"groups": [{"params": ["a"], "lrr": 1}]}, "group 0 has no argument 'lrr'"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises(ik.ConfigError, match=message):
        ik.Optimizer(name, **arguments)


def test_patterns_cover_descendants_and_the_later_group_wins():
    groups = [{"params": "blocks", "lr": 0.5}, {"params": ["**.bias"], "weight_decay": 0}]
    optimizer = ik.Optimizer("adamw", lr=0.1, groups=groups)
    assert optimizer.assign(NAMES) == [
        ["blocks.0.fc.weight", "blocks.10.fc.weight"],
        ["blocks.0.fc.bias", "head.bias"],
        ["embed.weight"],
    ]
    assert [(g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [
        (0.5, 0.01),
        (0.1, 0),
        (0.1, 0.01),
    ]


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["bias"], r"Did you mean '\*\*\.bias'"),
        (["embed.wieght"], "Did you mean 'embed.weight'"),
        (["blocks.1"], "matches no parameter"),
        (["head", "**.bias"], "group 0 .* is left with no parameter"),
    ],
)
def test_a_group_that_gets_nothing_is_an_error(patterns, message):
    optimizer = ik.Optimizer("sgd", groups=[{"params": [pattern]} for pattern in patterns])
    with pytest.raises(ik.ConfigError, match=message):
        optimizer.assign(NAMES)
