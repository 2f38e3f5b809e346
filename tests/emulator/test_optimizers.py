"""PopART's optimizers against torch.optim, or against their equations where torch has none."""

from functools import partial

import numpy as np
import pytest
import torch
from support.popart_models import (
    SHAPES,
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

import ipu_kit.emulator as popart

L2 = popart.WeightDecayMode.L2Regularization
SEPARATE = popart.SGDAccumulatorAndMomentum.Separate


def pairs(const=False, scale=8.0, **values):
    keys = {name: name if name == "nesterov" else f"default{name[0].upper()}{name[1:]}" for name in values}
    return {"lossScaling": (scale, const), **{keys[name]: (value, const) for name, value in values.items()}}


SHARED = {"learningRate": 0.01, "weightDecay": 0.1}
MOMENTUM = pairs(momentum=0.9, velocityScaling=4.0, **SHARED)
NESTEROV = pairs(momentum=0.9, nesterov=1.0, velocityScaling=4.0, **SHARED)
MOMENTS = pairs(eps=1e-3, **SHARED)
TWINS = {
    "sgd0": (popart.ConstSGD(0.01, 0.1, 8.0), torch.optim.SGD),
    "sgd1": (popart.SGD(MOMENTUM), partial(torch.optim.SGD, momentum=0.9)),
    "sgd2": (popart.SGD(MOMENTUM, [], SEPARATE), partial(torch.optim.SGD, momentum=0.9)),
    "nesterov1": (popart.SGD(NESTEROV), partial(torch.optim.SGD, momentum=0.9, nesterov=True)),
    "nesterov2": (popart.SGD(NESTEROV, [], SEPARATE), partial(torch.optim.SGD, momentum=0.9, nesterov=True)),
    "adamw": (popart.Adam(MOMENTS), partial(torch.optim.AdamW, eps=1e-3)),
    "adam": (popart.Adam(MOMENTS, weight_decay_mode=L2), partial(torch.optim.Adam, eps=1e-3)),
    "scaled state": (
        popart.Adam(MOMENTS, weight_decay_mode=L2, scaled_optimizer_state=True),
        partial(torch.optim.Adam, eps=1e-3),
    ),
    "adamax": (
        popart.Adam(pairs(eps=1e-9, **SHARED), popart.AdamMode.AdaMax, L2),
        partial(torch.optim.Adamax, eps=1e-9),
    ),
    "adagrad": (
        popart.Adaptive(MOMENTS, popart.AdaptiveMode.AdaGrad, L2),
        partial(torch.optim.Adagrad, eps=1e-3),
    ),
    "adadelta": (
        popart.Adaptive(MOMENTS, popart.AdaptiveMode.AdaDelta, L2),
        partial(torch.optim.Adadelta, eps=1e-3, rho=0.99),
    ),
    "rmsprop": (
        popart.Adaptive(pairs(eps=1e-3, momentum=0.5, **SHARED), popart.AdaptiveMode.CenteredRMSProp, L2),
        partial(torch.optim.RMSprop, eps=1e-3, momentum=0.5, centered=True),
    ),
}
REDUCTIONS = {
    "plain": {},
    "sum": {"accumulation": 3, "replicas": 2},
    "mean": {
        "accumulation": 3,
        "replicas": 2,
        "accumulationAndReplicationReductionType": popart.ReductionType.Mean,
    },
    "running mean": {
        "accumulation": 3,
        "accumulationAndReplicationReductionType": popart.ReductionType.Mean,
        "meanAccumulationAndReplicationReductionStrategy": popart.MeanReductionStrategy.Running,
    },
}


def gradients(x):
    weights = torch_weights()
    torch_loss(weights, x).backward()
    return {name: weight.grad.numpy() for name, weight in weights.items()}


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("name", TWINS)
def test_weights_follow_torch(name, reduction):
    (optimizer, twin), options = TWINS[name], REDUCTIONS[reduction]
    count = options.get("accumulation", 1) * options.get("replicas", 1)
    data, weights = batches(4, count), torch_weights()
    session = training_session(optimizer, flow=popart.DataFlow(2, []), **options)
    run(session, data[:2])
    run(session, data[2:])
    reference = twin(weights.values(), lr=0.01, weight_decay=0.1)
    for step in data:
        reference.zero_grad()
        (torch_loss(weights, step) / (count if "mean" in reduction else 1)).backward()
        reference.step()
    assert_same(read(session), weights)


@pytest.mark.parametrize(
    ("name", "prefixes"),
    [
        ("sgd0", ""),
        ("sgd1", "Accl"),
        ("sgd2", "Accl1"),
        ("adam", "Accl1 Accl2 Step"),
        ("rmsprop", "Accl1 Accl2 Accl3"),
    ],
)
def test_state_names(name, prefixes):
    session = training_session(TWINS[name][0], accumulation=2)
    found = {each[: -len("___w0")] for each in session.getTensorIds() if each.endswith("___w0")}
    assert found - {"Gradient"} == {*prefixes.split(), *(["Accum"] if name != "sgd1" else [])}


def test_combined_state_is_the_velocity_decayed_for_the_next_step():
    separate, combined = (training_session(TWINS[name][0]) for name in ("sgd2", "sgd1"))
    for session in (separate, combined):
        run(session, batches())
    state = read(separate, "Accl1___w0", "w0")
    np.testing.assert_allclose(
        read(combined, "Accl___w0")["Accl___w0"], 0.9 * state["Accl1___w0"] + 4 * 0.1 * state["w0"], 1e-5
    )


def test_lamb_steps_by_the_capped_weight_norm():
    session = training_session(popart.Adam(pairs(learningRate=0.01, maxWeightNorm=0.5), popart.AdamMode.Lamb))
    run(session, batches())
    for name, value in read(session).items():
        assert np.linalg.norm(value - initial_weights()[name]) == pytest.approx(0.01 * 0.5, rel=1e-3)


def test_adam_clips_the_unscaled_gradient():
    clip = [popart.ClipNormSettings.clipAllWeights(0.1)]
    session = training_session(
        popart.Adam(MOMENTS, clip_norm_settings=clip), flow=popart.DataFlow(1, ["GlobalNorm___0"])
    )
    norm, weights = run(session, batches())["GlobalNorm___0"], torch_weights()
    torch_loss(weights, batches()).backward()
    assert norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(weights.values(), 0.1)), rel=1e-5)
    torch.optim.AdamW(weights.values(), lr=0.01, weight_decay=0.1, eps=1e-3).step()
    assert_same(read(session), weights)


def test_plain_sgd_clips_the_gradient_with_its_loss_scale():
    session = training_session(popart.ConstSGD(1.0, 0.0, 8.0, [popart.ClipNormSettings(["w0"], 0.1)]))
    run(session, batches())
    changes = {name: initial_weights()[name] - value for name, value in read(session).items()}
    assert np.linalg.norm(changes["w0"]) == pytest.approx(0.1 / 8, rel=1e-3)
    np.testing.assert_allclose(changes["w1"], gradients(batches())["w1"], atol=1e-5)


def test_specific_values_can_be_replaced():
    def optimizer(rate):
        result = popart.SGD(pairs(learningRate=0.01))
        result.insertSpecific("w1", {"learningRate": (rate, False)})
        return result

    session = training_session(optimizer(0.0))
    session.updateOptimizerFromHost(optimizer(0.5))
    run(session, batches())
    rates, slopes = {"w0": 0.01, "w1": 0.5}, gradients(batches())
    assert_same(
        read(session), {name: initial_weights()[name] - rates[name] * slopes[name] for name in SHAPES}
    )


@pytest.mark.parametrize(
    "replacement",
    [
        popart.SGD(MOMENTUM),
        popart.Adam(MOMENTS, popart.AdamMode.Lamb),
        popart.Adam(MOMENTS, weight_decay_mode=L2),
        popart.Adam({**MOMENTS, "defaultBeta1": (0.8, True)}),
        popart.Adam({**MOMENTS, "defaultEps": (1e-3, True)}),
        popart.Adam({**MOMENTS, "lossScaling": (8.0, True)}),
        popart.Adam(MOMENTS, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(1.0)]),
    ],
)
def test_a_replacement_changes_only_what_is_not_constant(replacement):
    with pytest.raises(popart.popart_runtime_error, match="differs"):
        training_session(popart.Adam(MOMENTS)).updateOptimizerFromHost(replacement)


@pytest.mark.parametrize(
    "values",
    [
        {"defaultLearningRate": 0.1},
        {"learningRate": (0.1, True)},
        {"defaultLearningRate": (0.0, True)},
        {"defaultMomentum": (-0.1, False)},
        {"lossScaling": (0.0, False)},
        {"nesterov": (1.0, True), "defaultDampening": (0.1, True)},
    ],
)
def test_bad_values_are_refused(values):
    with pytest.raises(popart.popart_exception):
        popart.SGD(values)


@pytest.mark.parametrize("stochastic", [False, True])
def test_updates_below_half_an_ulp_need_stochastic_rounding(stochastic):
    builder = popart.Builder()
    loss = builder.aiOnnx.reducesum([builder.addInitializedInputTensor(np.full(1000, 1.5, np.float16), "w")])
    model = (builder.getModelProto(), loss)
    session = training_session(
        popart.ConstSGD(1e-4), model, popart.DataFlow(50, []), enableStochasticRounding=stochastic
    )
    session.setRandomSeed(0)
    session.run(popart.PyStepIO({}, {}))
    assert 1.5 - read(session, "w")["w"].mean(dtype=float) == pytest.approx(50e-4 * stochastic, rel=0.05)


def test_half_state_underflows():
    moments = {}
    for name in ("FLOAT", "FLOAT16"):
        optimizer = popart.Adam(pairs(scale=1.0, beta2=1 - 1e-12), accl2_type=getattr(popart.DataType, name))
        session = training_session(optimizer)
        run(session, batches())
        moments[name] = read(session, "Accl2___w0")["Accl2___w0"]
    assert moments["FLOAT"].all() and moments["FLOAT16"].dtype == np.float16 and not moments["FLOAT16"].any()


@pytest.mark.parametrize(
    ("scale", "period", "factors"),
    [(1, 1, [1, 2, 4, 8]), (1, 2, [1, 2, 2, 4]), (64, 1, [1, 0.5, 0.25, 0.125])],
)
def test_automatic_loss_scaling(scale, period, factors):
    settings = popart.AutomaticLossScalingSettings(
        True, None, 0.5 if scale == 1 else 1e-5, updatePeriod=period
    )
    session = training_session(
        popart.SGD(pairs(scale=scale, learningRate=1e-3)),
        two_layers(np.float16),
        popart.DataFlow(4, ["finalLossScale"]),
        automaticLossScalingSettings=settings,
    )
    assert list(run(session, batches(4, dtype=np.float16))["finalLossScale"] / scale) == factors
    plain = training_session(popart.ConstSGD(1e-3), flow=popart.DataFlow(4, []))
    run(plain, batches(4))
    assert_same(read(session), read(plain), 5e-3)
