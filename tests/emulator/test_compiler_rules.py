"""The emulator refuses, drops and names what PopART's graph compiler does."""

import re

import numpy as np
import pytest
import torch
from support.popart_models import (
    FEATURES,
    ROWS,
    assert_same,
    batches,
    initial_weights,
    read,
    run,
    torch_loss,
    torch_weights,
    training_session,
    two_layers,
)
from support.random_builds import random_build
from support.verdicts import emulated, recorded_cases
from torch.nn import functional as F

import ipu_kit as ik
import ipu_kit.emulator as popart

# The kinds of refusal in the record, and the emulator's words for each.
REFUSALS = {
    "restore without a reader": "where nothing reads it",
    "recomputation for two stages": "would have to recompute",
    "restore in place": "restored in place",
    "stage on two IPUs": "random seed is in stage 0|spans IPUs",
    "missing stage": "without gaps",
    "shallow pipeline": "must be at least",
    "copied axis": "needs the value of its axis",
    "cycle": "has a cycle",
    "tied lookups": "TiedGatherAccumulate",
    "half operand": "must be float32",
    "half loss": "float32 loss scale through|float16 sum of losses",
    "missing gradient": "gradient",
}
CASES = recorded_cases()


def test_the_record_covers_each_kind_of_verdict():
    assert {case.verdict.get("refusal") for case in CASES} == {None, *REFUSALS}
    assert sum(case.name.startswith("random") for case in CASES) >= 500


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_verdict_equals_the_compilers(case, tmp_path_factory):
    folder, verdict = tmp_path_factory.getbasetemp(), case.verdict
    if "refusal" in verdict:
        refusals = popart.popart_exception, popart.popart_internal_exception
        with pytest.raises(refusals, match=REFUSALS[verdict["refusal"]]):
            emulated(case, folder)
        return
    blueprint = emulated(case, folder)._blueprint
    variables = blueprint.variables.by_name.items()
    assert {name: [each.type.dtype.name, list(each.type.shape)] for name, each in variables} == verdict[
        "variables"
    ]
    assert {*blueprint.graph.trained, *blueprint.graph.statistics} == set(verdict["updated"])
    # The tensors that PopART adds have other names here, and are left out. Copies end in `_c` and their IPU.
    own = [name for name in blueprint.graph.types if not name.startswith("Gradient___")]
    named = [name for name in blueprint.stashed if re.sub(r"_c\d+$", "", name) in own]
    assert sorted(named) == verdict["stashed"]


@pytest.mark.parametrize("seed", range(1000, 1010))
def test_what_check_accepts_is_built(seed):
    build = random_build(seed)
    strategy = ik.IpuStrategy(device="emulator", **build.options)
    arguments = build.model, build.example
    problems = strategy.check(*arguments, optimizer=build.optimizer)
    if problems:
        with pytest.raises(ik.IpuKitError, match=re.escape(problems[0].message)):
            strategy.build(*arguments, optimizer=build.optimizer)
    else:
        strategy.build(*arguments, optimizer=build.optimizer).close()


def scores():
    builder = popart.Builder(opsets={"ai.onnx": 11, "ai.graphcore": 1})
    x = builder.addInputTensor("FLOAT", [ROWS, FEATURES], "x")
    w0 = builder.addInitializedInputTensor(initial_weights()["w0"], "w0")
    return builder, builder.aiOnnx.matmul([x, w0])


def test_topk_passes_no_gradient_if_its_indices_also_reach_the_loss():
    builder, y = scores()
    ops = builder.aiOnnx
    values, indices = ops.topk([y, ops.constant(np.array([1]))], axis=1)
    product = ops.mul([values, ops.cast([indices], "FLOAT")])
    loss = ops.add([ops.reducesum([product], keepdims=0), ops.reducesumsquare([y], keepdims=0)])
    session, x = training_session(popart.ConstSGD(1.0), (builder.getModelProto(), loss)), batches()
    run(session, x)
    w0 = torch_weights()["w0"]
    (torch.as_tensor(x) @ w0).square().sum().backward()
    assert_same(read(session, "w0"), {"w0": w0 - w0.grad})


def test_topks_that_differ_only_in_direction_are_merged():
    builder, y = scores()
    ops = builder.aiOnnx
    k = ops.constant(np.array([1]))
    largest, smallest = (ops.topk([y, k], axis=1, largest=flag)[0] for flag in (1, 0))
    loss = ops.reducesum([ops.sub([largest, smallest])], keepdims=0)
    session = training_session(popart.ConstSGD(1.0), (builder.getModelProto(), loss))
    assert run(session, batches())[loss] == 0


def test_a_serialised_matmuls_state_is_read_and_written_by_slice():
    proto, loss = two_layers()
    builder = popart.Builder(proto)
    builder.setSerializeMatMul({"MatMul:0"}, "output_channels", 2)
    optimizer = popart.SGD(
        {"defaultLearningRate": (0.1, True), "defaultMomentum": (0.5, True)},
        accumulatorAndMomentum=popart.SGDAccumulatorAndMomentum.Separate,
    )
    session, x = training_session(optimizer, (builder.getModelProto(), loss)), batches()
    left, right = sorted(name for name in session.getTensorIds() if "_Slice:0" in name)
    assert "Accl1___w0" not in session.getTensorIds()
    session.writeWeights(popart.PyWeightsIO({right: np.ones((FEATURES, 2), np.float32)}))
    session.weightsFromHost()
    run(session, x)

    weights = torch_weights()
    torch_loss(weights, x).backward()
    velocity = weights["w0"].grad + 0.5 * torch.tensor([0, 0, 1, 1])
    expected = {left: velocity[:, :2], right: velocity[:, 2:], "w0": weights["w0"] - 0.1 * velocity}
    assert_same(read(session, *expected), expected)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_two_weights_are_clipped_under_accumulation(optimizer):
    model, example = torch.nn.Linear(3, 2), (torch.ones(2, 3), torch.ones(2, 2) * 50)
    strategy = ik.IpuStrategy(device="emulator", accumulation_factor=2, max_grad_norm=1.0)
    with strategy.build(model, example, loss="mse", optimizer=ik.Optimizer(optimizer, lr=0.1)) as session:
        session.run(*(torch.cat([each, each]) for each in example))
        trained = session.state_dict()
    reference = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer](model.parameters(), lr=0.1)
    torch.nn.functional.mse_loss(model(example[0]), example[1]).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    reference.step()
    torch.testing.assert_close(dict(trained), dict(model.state_dict()))


LOSSES = {
    "weighted": lambda scores, y: 0.5 * F.cross_entropy(scores, y),
    "clamped": lambda scores, y: F.cross_entropy(scores, y).clamp(max=3),
    "three terms": lambda scores, y: F.cross_entropy(scores, y) + F.cross_entropy(-scores, y) + scores.mean(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("scaling", ["auto", 128])
def test_arithmetic_after_a_cross_entropy_trains_in_fp16(loss, scaling):
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(3, 4), torch.randn(2, 3), torch.tensor([0, 3])
    strategy = ik.IpuStrategy(device="emulator", enable_fp16=True, loss_scaling=scaling)
    with strategy.build(model, (x, y), loss=loss, optimizer=ik.Optimizer("sgd", lr=1.0)) as session:
        session.run(x, y)
        trained = session.state_dict()["weight"].float()
    loss(model(x), y).backward()
    torch.testing.assert_close(trained, model.weight.detach() - model.weight.grad, atol=5e-3, rtol=0)
