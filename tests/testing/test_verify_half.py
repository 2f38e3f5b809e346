"""`check(verify=True)` on fp16 builds: what it reports, and that its fix works."""

import json
import re

import onnx.parser
import pytest
import torch
from support.small_models import Forward, emulated, mlp, rows
from torch import nn

import ipu_kit as ik
from ipu_kit.runtime.fp32_scopes import fewest, scopes_block

WIDE, NARROW = {"precision": "fp32"}, {"precision": "fp16"}


def advice(problem):
    """The options in a problem's fix."""
    return {name: json.loads(value) for name, value in re.findall(r"`(\w+): ([^`]+)`", problem.fix)}


def amplifier():
    up, down = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
    up.weight.data, down.weight.data = 6e4 * torch.ones(8, 8).tril(), 1e-4 * torch.eye(8)
    return nn.Sequential(up, down)


def test_a_sound_model_has_no_problem():
    strategy = emulated(enable_fp16=True, loss_scaling=128)
    assert (
        strategy.check(mlp(), rows(4), loss="cross_entropy", optimizer=ik.Optimizer("sgd"), verify=True) == []
    )


def test_an_overflow_is_named_and_the_block_mends_it():
    model, x = mlp(), 4 * rows(4)[0]
    model.blocks[1] = amplifier()
    (problem,) = emulated(enable_fp16=True).check(model, (x,), verify=True)
    assert (problem.kind, problem.scope) == ("verify", "blocks.1.0")
    assert re.search(r"overflows: it reaches \d\.\d+e\+05.*'output' is", problem.message)
    assert advice(problem) == {"scopes": {"blocks.1": WIDE}}
    with emulated(enable_fp16=True, **advice(problem)).build(model, (x,)) as session:
        torch.testing.assert_close(session.run(x)["output"], model(x).detach(), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("function", "word"),
    [(lambda m, h: (h + 3000) - 3000, "drifts"), (lambda m, h: h * 1e-4 * 1e-4 * 1e4 * 1e4, "underflows")],
)
def test_a_loss_of_accuracy_is_traced_to_its_scope(function, word):
    model = mlp()
    model.blocks[2][1] = Forward(function)
    (problem,) = emulated(enable_fp16=True).check(model, rows(4)[:1], verify=True)
    assert problem.scope == "blocks.2.1" and word in problem.message
    assert advice(problem) == {"scopes": {"blocks.2.1": WIDE}}


def test_a_fault_at_the_top_level_leaves_the_layers_in_fp16():
    model, x = Forward(lambda m, x: (m.inner(x) + 3000) - 3000, inner=mlp()), rows(4)[0]
    (problem,) = emulated(enable_fp16=True).check(model, (x,), verify=True)
    with emulated(enable_fp16=True, **advice(problem)).build(model, (x,)) as session:
        assert {tensor.data_type for tensor in session.onnx_model.graph.initializer} == {
            onnx.TensorProto.FLOAT16
        }
        torch.testing.assert_close(session.run(x)["output"], model(x).detach(), atol=5e-3, rtol=0)


@pytest.mark.parametrize(("factor", "scale", "word"), [(1e-7, 1, "underflows"), (1e3, 2**15, "overflows")])
def test_a_loss_scale_is_suggested_and_gives_torchs_gradients(factor, scale, word):
    def loss(scores, labels):
        return nn.functional.cross_entropy(scores, labels) * factor

    model, batch = mlp(), rows(4)
    arguments = {"loss": loss, "optimizer": ik.Optimizer("sgd", momentum=0.9)}
    problem = emulated(enable_fp16=True, loss_scaling=scale).check(model, batch, **arguments, verify=True)[0]
    assert word in problem.message and list(advice(problem)) == ["loss_scaling"]
    loss(model(batch[0]), batch[1]).backward()
    with emulated(enable_fp16=True, **advice(problem)).build(model, batch, **arguments) as session:
        session.run(*batch)
        gradient = session.optimizer_state_dict()["state"][0]["momentum_buffer"]
    assert (gradient - model.embed.weight.grad).norm() < 0.05 * gradient.norm()
    assert emulated(enable_fp16=True, loss_scaling="auto").check(model, batch, **arguments, verify=True) == []


def test_an_onnx_model_is_verified_on_its_example():
    model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 13]>
    g (float[2] x) => (float[2] y) {
        twice = Add(x, x)
        y = Sub(twice, x)
    }""")
    strategy = emulated(enable_fp16=True)
    assert strategy.check(model, (torch.ones(2),), verify=True) == []
    assert advice(strategy.check(model, (torch.full((2,), 6e4),), verify=True)[0]) == {"scopes": {"**": WIDE}}
    assert "Pass an example" in strategy.check(model, verify=True)[0].message


def test_the_search_finds_the_needed_scopes_in_few_trials():
    paths = [(str(index),) for index in range(200)]
    assert fewest(paths, lambda kept: {("17",), ("150",)} <= set(kept), 40) == [("17",), ("150",)]
    assert ("17",) in fewest(paths, lambda kept: ("17",) in kept, 3)


def test_a_block_joins_siblings_and_spares_inner_scopes():
    wide = [("layer", str(index), "out") for index in (1, 2)] + [("head",)]
    narrow = [("layer", "0", "out"), ("layer", "1", "in"), ("layer", "2", "in"), ("head", "dense")]
    assert scopes_block(wide, narrow) == {"head": WIDE, "head.dense": NARROW, "layer.{1,2}.out": WIDE}
