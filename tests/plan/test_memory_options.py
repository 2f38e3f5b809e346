"""Each memory option reaches PopART and moves the plan, and the advice holds when it is followed."""

import pytest
import torch
from support import reference_models as models
from support.plans import build_training, chain, labelled, meta_chain, plan_training, popart_session, text
from support.small_models import attributes, emulated
from torch import nn

import ipu_kit as ik
from ipu_kit import emulator as popart

WIDTHS, ELEMENTS = (128, 128, 4), 128 * 128 + 128 * 4
BASE = {"accumulation_factor": 2, "replicated_graph_count": 2, "micro_batch_size": 8}


def options_of(session):
    return popart_session(session)._blueprint.options


def state_location(session):
    return options_of(session).optimizerStateTensorLocationSettings.location


def matmuls(session, attribute):
    return [
        attributes(node).get(attribute) for node in session.onnx_model.graph.node if node.op_type == "MatMul"
    ]


def allocated(session, part):
    return popart.allocated_bytes(popart_session(session))[0][part]


OPTIONS = {
    "off chip": (
        {"optimizer_state_offchip": True},
        lambda session: state_location(session).storage == popart.TensorStorage.OffChip,
        {"optimizer_state": 8, "off_chip": 8 * ELEMENTS},  # The step counts are too small to move.
    ),
    "sharded state": (
        {"replicated_tensor_sharding": True},
        lambda session: (
            state_location(session).replicatedTensorSharding == popart.ReplicatedTensorSharding.On
        ),
        {"optimizer_state": 8 * (128 * 64 + 128 * 4) + 8},  # So is the last layer to be sharded.
    ),
    "Paddle's location": (
        {"location_optimizer": {"on_chip": 0, "use_replicated_tensor_sharding": 1}},
        lambda session: state_location(session).storage == popart.TensorStorage.OffChip,
        {"optimizer_state": 8, "off_chip": 8 * (128 * 64 + 128 * 4)},
    ),
    "state type": (
        {"accl1_type": "fp16"},
        lambda session: allocated(session, "optimizer_state") == 6 * ELEMENTS + 8,
        {"optimizer_state": 6 * ELEMENTS + 8},
    ),
    "accumulator type": (
        {"accum_type": "fp16"},
        lambda session: allocated(session, "gradients") == 2 * ELEMENTS,
        {"gradients": 2 * ELEMENTS},
    ),
    "fp16": (
        {"enable_fp16": True},
        lambda session: allocated(session, "weights") == 2 * ELEMENTS,
        {"weights": 2 * ELEMENTS, "gradients": 4 * ELEMENTS},
    ),
    "proportion": (
        {"available_memory_proportion": 0.125},
        lambda session: matmuls(session, "__available_memory") == [0.125, 0.125],
        {},
    ),
    "serialised matmul": (
        {"scopes": {"0": {"serialize": 4}}},
        lambda session: matmuls(session, "__serialize_matmul_factor") == [4, None],
        {},
    ),
}


@pytest.fixture(scope="module")
def before():
    return plan_training(chain(*WIDTHS), labelled(8, 128), **BASE).ipus[0]


@pytest.mark.parametrize("name", OPTIONS)
def test_a_memory_option_reaches_popart_and_moves_the_plan(name, before):
    options, has_arrived, expected = OPTIONS[name]
    with build_training(chain(*WIDTHS), labelled(8, 128), **BASE, **options) as session:
        assert has_arrived(session)
    after = plan_training(chain(*WIDTHS), labelled(8, 128), **BASE, **options).ipus[0]
    assert after.high < before.high
    assert {part: getattr(after, part) for part in expected} == expected


def test_the_proportion_is_for_each_ipu():
    def highs(proportions):
        strategy = emulated(scopes={"1": {"ipu": 1}}, available_memory_proportion=proportions)
        return [ipu.high for ipu in strategy.plan(meta_chain(64, 64, 64), (torch.zeros(8, 64),)).ipus]

    assert highs([0.1, 0.5]) == [highs(0.1)[0], highs(0.5)[1]] != highs(0.1)


def test_a_serialised_embedding_is_cut_and_needs_less_scratch():
    model = models.language_model(1, hidden=16, heads=2, vocab=4000, length=6)
    scopes = {"embed.words": {"serialize": 4}, "head.scores": {"serialize": 4}}
    with build_training(model, text(2), scopes=scopes) as session:
        assert [list(each.dims) for each in session.onnx_model.graph.initializer].count([1000, 16]) == 4
    whole, cut = (plan_training(model, text(2), scopes=each).ipus[0] for each in ({}, scopes))
    assert cut.weights == whole.weights
    assert cut.temporaries < whole.temporaries / 2


def test_shards_and_quantised_weights_are_shown():
    x = (torch.zeros(2, 64),)
    sharded = emulated(mesh=[2], scopes={"0": {"shard": {"weight": [0, -1]}}}).plan(chain(64, 32), x)
    assert [ipu.weights for ipu in sharded.ipus] == [4 * 64 * 16] * 2
    plan = emulated(scopes={"0": {"quantize": "int8"}}).plan(chain(64, 32), x)
    assert plan.ipus[0].weights == plan.to_dict()["quantized"][0]["bytes_after"] == 64 * 32 + 4 * 32
    assert "0.weight" in str(plan) and "int8" in plan.to_html()


@pytest.mark.parametrize("trains", [True, False])
def test_each_change_saves_what_it_says(trains):
    def block():
        return nn.Sequential(nn.Linear(4096, 8192), nn.ReLU(), nn.Linear(8192, 4096))

    model = models.on_meta(lambda: nn.Sequential(*(block() for _ in range(4))))
    inputs = labelled(64, 4096)
    arguments = models.training(model, inputs) if trains else {"model": model, "inputs": inputs[:1]}
    strategy = emulated(accumulation_factor=2, replicated_graph_count=2)
    plan = strategy.plan(**arguments)
    assert plan.verdict == "too_large"
    assert [each.saves for each in plan.changes] == sorted(
        (each.saves for each in plan.changes), reverse=True
    )
    named = {option for change in plan.changes for option in change.options}
    assert named >= {"enable_fp16", "scopes", "micro_batch_size", *(["optimizer_state_offchip"] * trains)}
    for change in plan.changes:
        after = strategy.copy(**change.options).plan(**arguments)
        assert plan.ipus[0].low - max(ipu.low for ipu in after.ipus) == change.saves
        assert after.verdict == change.verdict


def test_what_is_already_done_is_not_advised():
    scopes = {"*": {"recompute": True}, "2": {"ipu": 1}}
    options = {"scopes": scopes, "enable_pipelining": True, "accumulation_factor": 4, "enable_fp16": True}
    plan = plan_training(meta_chain(*[8192] * 5), labelled(8, 8192), **options)
    assert plan.changes
    assert not any(word in each.description for each in plan.changes for word in ("recompute", "enable_fp16"))


def test_a_weight_that_outgrows_an_ipu_is_offered_shards():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(100_000, 1024), nn.Linear(1024, 4))
    inputs = (torch.zeros(2, 8, dtype=torch.long),) * 2
    arguments = {"loss": "cross_entropy", "optimizer": ik.Optimizer("adamw")}
    plan = emulated().plan(model, inputs, **arguments)
    change = plan.changes[0]
    assert (plan.verdict, change.options["mesh"], change.verdict) == ("too_large", [4], "likely_fits")
    assert emulated().copy(**change.options).plan(model, inputs, **arguments).verdict == "likely_fits"
