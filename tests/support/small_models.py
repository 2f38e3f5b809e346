"""Tiny models, and the eager PyTorch loop that sessions are compared with."""

import torch
from torch import nn

import ipu_kit as ik


def emulated(**options):
    return ik.IpuStrategy(**{"device": "emulator", "compilation_progress_logger": lambda *_: None, **options})


class Mlp(nn.Module):
    def __init__(self, width=8, depth=3):
        super().__init__()
        self.embed = nn.Linear(6, width)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
        )
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)))


class Forward(nn.Module):
    """A module made of a function `forward(self, *inputs)` and the members it uses."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(seed=0, **sizes):
    torch.manual_seed(seed)
    return Mlp(**sizes)


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 6, generator=generator), torch.randint(3, (count,), generator=generator)


def eager_update(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_same_state(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=0)


def attributes(node):
    from onnx import helper

    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def placements(session):
    """{scope: {(ipu, stage)}} as PopART was given them."""
    found = {}
    for node in session.onnx_model.graph.node:
        values = attributes(node)
        place = values.get("__ipu_number"), values.get("__pipeline_stage")
        found.setdefault(node.name.rpartition("/")[0], set()).add(place)
    return found
