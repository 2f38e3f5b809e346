import pytest
import torch
from support import zoo
from support.small_models import Forward
from torch import nn


@pytest.mark.parametrize("name", zoo.PLAIN)
def test_plain_torch_model_matches_eager(name):
    zoo.PLAIN[name].check()


@pytest.mark.parametrize("name", zoo.TRANSFORMERS)
def test_transformers_model_matches_eager(name):
    zoo.TRANSFORMERS[name].check()


PRETRAINED = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", {"encoder.layer.3": 1}),
    "distilbert/distilbert-base-uncased": ("AutoModel", {"transformer.layer.3": 1}),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", {"transformer.h.3": 1, "lm_head": 0}),
}


@pytest.mark.pretrained
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_model_matches_eager(name):
    loader, cuts = PRETRAINED[name]
    load = getattr(pytest.importorskip("transformers"), loader).from_pretrained
    zoo.Case(lambda: load(name), lambda rows: zoo.tokens(rows, vocabulary=20000), cuts).check(in_fp64=True)


def test_a_transposed_gelu_has_the_right_gradient():
    def build():
        return Forward(lambda m, x: nn.functional.gelu(m.linear(x)).transpose(1, 2), linear=nn.Linear(4, 8))

    zoo.Case(build, lambda rows: (torch.randn(rows, 16, 4),)).check()
