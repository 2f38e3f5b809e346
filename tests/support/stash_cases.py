"""Pipelines whose stashes, as PopART's compiler made them, are in tests/data/popart-stashes.json."""

import torch
from support import zoo
from support.small_models import Forward, emulated
from torch import nn

import ipu_kit as ik

MODES = {
    "default": {},
    "none": {"auto_recomputation": "NoRecompute"},
    "stages": {"auto_recomputation": "Pipeline"},
    "layers": {},
}
DEEP = {**zoo.TEXT, "num_hidden_layers": 4}


def _words():
    return {**zoo.tokens(2), "labels": torch.randint(50, (2, 8))}


def _pictures():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(2, (2,))}


def _rows():
    return (torch.randn(2, 16),)


def _linears(forward, frozen=""):
    def build():
        model = Forward(
            lambda m, x: forward(m, x).square().mean(), **{name: nn.Linear(16, 16) for name in "abcd"}
        )
        for name in frozen:
            getattr(model, name).requires_grad_(False)
        return model

    return build


def _returning(m, x):
    early = m.a(x).tanh()
    return m.d(m.c(m.b(early * early)) * x * early)


# name: (model, example, cuts, the pattern of its layers)
CASES = {
    "bert": (
        zoo.from_config("BertForMaskedLM", **DEEP),
        _words,
        {"bert.encoder.layer.2": 1, "cls": 0},
        "bert.encoder.layer.*",
    ),
    "gpt2": (
        zoo.from_config("GPT2LMHeadModel", **DEEP),
        _words,
        {"transformer.h.2": 1, "lm_head": 0},
        "transformer.h.*",
    ),
    "llama": (
        zoo.from_config("LlamaForCausalLM", **DEEP, num_key_value_heads=1),
        _words,
        {"model.layers.2": 1, "model.layers.3": 2},
        "model.layers.*",
    ),
    "resnet": (
        zoo.from_config(
            "ResNetForImageClassification", embedding_size=4, hidden_sizes=[8, 16], depths=[2, 2]
        ),
        _pictures,
        {"resnet.encoder.stages.1": 1, "classifier": 2},
        "resnet.encoder.stages.*.layers.*",
    ),
    "returning": (_linears(_returning), _rows, {"b": 1, "c": 0, "d": 1}, "{a,b,c,d}"),
    "frozen": (_linears(lambda m, x: m.d(m.c(m.b(m.a(x).tanh()))), "bc"), _rows, {"d": 1}, "{a,b,c,d}"),
}


def stash_case(name, mode, **options):
    """The strategy, and the arguments for its `plan` or `build`."""
    build, example, cuts, layers = CASES[name]
    scopes = {scope: {"ipu": ipu} for scope, ipu in cuts.items()}
    if mode == "layers":
        scopes[layers] = {"recompute": True}
    pipeline = {"enable_pipelining": True, "accumulation_factor": 8, "enable_fp16": True, "scopes": scopes}
    torch.manual_seed(0)
    arguments = {"model": build(), "inputs": example(), "optimizer": ik.Optimizer("adamw")}
    return emulated(**pipeline, **MODES[mode], **options), arguments
