"""A small CNN for 8 x 8 images."""

from collections import OrderedDict

from torch import nn


def block(channels_in: int, channels_out: int) -> nn.Module:
    convolution = nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out), nn.ReLU())


def build(width: int = 16, dropout: float = 0.2) -> nn.Module:
    """The names of these parts are the scopes that a job file places on IPUs."""
    return nn.Sequential(
        OrderedDict(
            stem=block(1, width),
            body=nn.Sequential(block(width, 2 * width), nn.MaxPool2d(2)),
            neck=nn.Sequential(block(2 * width, 4 * width), nn.MaxPool2d(2)),
            head=nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(16 * width, 10)),
        )
    )
