"""Which kernel multiplies matrices depends on the processor, so each is held to eager PyTorch here."""

import pytest
import torch
from support.zoo import assert_same_gradients, assert_same_outputs
from torch import nn

from ipu_kit.emulator.engine import onednn


@pytest.mark.parametrize("uses_onednn", [False, True])
def test_large_linear_layers_match_torch(monkeypatch, uses_onednn):
    monkeypatch.setattr(onednn, "_outruns_mkl", lambda: uses_onednn)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 4))
    example, data = (torch.randn(2, 32, 256),), (torch.randn(2, 32, 256),)
    assert_same_outputs(model, example, data)
    assert_same_gradients(model, example, data)
