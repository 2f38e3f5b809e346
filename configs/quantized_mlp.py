"""A digit classifier made of linear layers."""

from collections import OrderedDict

from torch import nn


def build(width=128):
    hidden = nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
    return nn.Sequential(OrderedDict(hidden=hidden, head=nn.Linear(width, 10)))
