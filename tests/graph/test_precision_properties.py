"""Random small models with values that are hard for fp16. Each is close to fp32, or `check` names a scope."""

import copy
import json
import random
import re

import pytest
import torch
from support.small_models import Forward, emulated
from torch import nn
from torch.nn import functional

import ipu_kit as ik

WIDTH = 8


def layers(draw):
    """Functions of the activations, a boolean mask, an additive one and some large integers."""
    epsilon, fill = draw.choice([1e-4, 1e-6, 1e-9, 1e-15]), draw.choice([-1e4, -65504, -1e6, -1e9, -3e38])
    gain = draw.choice([1, 4, 12, 300, 40_000])
    return [
        lambda m, h, keep, bias, n: m.linear(h),
        lambda m, h, keep, bias, n: m.linear(h * gain).tanh(),
        lambda m, h, keep, bias, n: m.linear(h).relu() * keep,
        lambda m, h, keep, bias, n: functional.normalize(h, eps=epsilon),
        lambda m, h, keep, bias, n: functional.layer_norm(h * gain, [WIDTH], eps=epsilon),
        lambda m, h, keep, bias, n: h * (h.square().mean(1, keepdim=True) + epsilon).rsqrt(),
        lambda m, h, keep, bias, n: (h * keep) / keep.sum(1, keepdim=True).clamp(min=epsilon),
        lambda m, h, keep, bias, n: (1 - (h * 3).sigmoid() + epsilon).log(),
        lambda m, h, keep, bias, n: (h * 4).tanh().clamp(-0.9999, 0.9999).atanh(),
        lambda m, h, keep, bias, n: ((h * gain).softmax(1) + epsilon).log(),
        lambda m, h, keep, bias, n: h.masked_fill(~keep, fill).softmax(1),
        lambda m, h, keep, bias, n: (h + bias).softmax(1),
        lambda m, h, keep, bias, n: (h + (1 - keep.long()) * fill).softmax(1),
        lambda m, h, keep, bias, n: h + (n - n[:, :1]).float(),
        lambda m, h, keep, bias, n: h * (n.float() / 7).sin(),
        lambda m, h, keep, bias, n: h * n / 100_000,
        lambda m, h, keep, bias, n: (h * gain * gain) / gain / gain,
    ]


class Chain(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH, bias=False)
        self.layers = nn.ModuleList(
            Forward(draw.choice(layers(draw)), linear=nn.Linear(WIDTH, WIDTH, bias=False)) for _ in range(3)
        )

    def forward(self, x, keep, bias, n, y):
        h = self.embed(x)
        for layer in self.layers:
            h = layer(h, keep, bias, n)
        return {"h": h, "loss": (h * y).mean()}


def example(draw):
    x, keep = torch.randn(6, WIDTH), torch.rand(6, WIDTH) < 0.7
    x[0], keep[1] = 0, False
    bias = torch.zeros(6, WIDTH).masked_fill(~keep, draw.choice([-1e4, -1e9, -3e38]))
    return x, keep, bias, draw.choice([3000, 100_000]) + torch.randint(4, (6, WIDTH)), torch.randn(6, WIDTH)


def arguments():
    return {"optimizer": ik.Optimizer("sgd", lr=1e-6, momentum=0.9), "outputs": ["h"]}


def is_close_to_torch(strategy, model, inputs):
    reference = copy.deepcopy(model)
    expected = reference(*inputs)
    expected["loss"].backward()
    with strategy.build(model, inputs, **arguments()) as session:
        result = session.run(*inputs)["h"]
        gradient = session.optimizer_state_dict()["state"][0]["momentum_buffer"]
    pairs = [(result, expected["h"]), (gradient, reference.embed.weight.grad)]
    return all((ours - true).norm() <= 0.06 * true.norm() + 1e-6 for ours, true in pairs)


def outcome(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model, inputs, strategy = Chain(draw), example(draw), emulated(enable_fp16=True, loss_scaling=64)
    if is_close_to_torch(strategy, model, inputs):
        return "close"
    problems = strategy.check(model, inputs, **arguments(), verify=True)
    assert any(problem.scope for problem in problems), problems
    advice = {name: json.loads(text) for name, text in re.findall(r"`(\w+): ([^`]+)`", problems[0].fix)}
    return "mended" if advice and is_close_to_torch(strategy.copy(**advice), model, inputs) else "named"


@pytest.mark.filterwarnings("ignore::ipu_kit.IpuKitWarning")
def test_a_random_model_is_close_to_fp32_or_a_scope_is_named():
    outcomes = [outcome(seed) for seed in range(24)]
    assert outcomes.count("close") >= 16
