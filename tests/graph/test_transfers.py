"""What crosses between IPUs, in the forms that PopART's compiler needs."""

from collections import defaultdict

import pytest
import torch
from support.plans import assert_trains_like_torch
from support.small_models import Forward, attributes, emulated, placements, rows
from torch import nn

import ipu_kit as ik

PIPELINE = {"enable_pipelining": True, "accumulation_factor": 7, "micro_batch_size": 2}


def linears(forward):
    def make():
        torch.manual_seed(0)
        return Forward(forward, **{name: nn.Linear(6, 6) for name in "abcd"})

    return make


def places(model):
    """The (ipu, stage) pairs in which each tensor is made or read."""
    found = defaultdict(set)
    for node in model.graph.node:
        for name in (*node.input, *node.output):
            found[name].add((attributes(node)["__ipu_number"], attributes(node).get("__pipeline_stage")))
    return found


@pytest.mark.parametrize("options", [{"micro_batch_size": 14}, PIPELINE])
def test_each_ipu_has_its_own_constants(options):
    make = linears(lambda m, x: m.b(m.a(x).cumsum(1) + 2).cumsum(1) + 2)
    model = assert_trains_like_torch(make, rows(14), scopes={"b": {"ipu": 1}}, **options)
    constants = [node.output[0] for node in model.graph.node if node.op_type == "Constant"]
    assert constants
    assert all(len({ipu for ipu, _ in places(model)[name]}) == 1 for name in constants)


def test_under_recomputation_no_tensor_is_in_two_stages_of_one_ipu():
    def forward(m, x):
        mask = x.sigmoid()
        return m.d(m.c(m.b(m.a(x) * mask) * mask) * mask) * mask

    scopes = {"b": {"ipu": 1}, "c": {"ipu": 0}, "d": {"ipu": 1}}
    model = assert_trains_like_torch(
        linears(forward), rows(14), scopes=scopes, auto_recomputation="Pipeline", **PIPELINE
    )
    constants = {node.output[0] for node in model.graph.node if node.op_type == "Constant"}
    for name, found in places(model).items():
        assert name in constants or len({ipu for ipu, _ in found}) == len(found)


def test_a_gradient_is_relayed_through_a_stage_that_has_none():
    def forward(m, x):
        early = m.a(x)
        return m.c(m.b(x)) + early

    def make():
        model = linears(forward)()
        model.b.requires_grad_(False)
        return model

    model = assert_trains_like_torch(make, rows(14), scopes={"b": {"ipu": 1}, "c": {"ipu": 2}}, **PIPELINE)
    assert [attributes(node)["__ipu_number"] for node in model.graph.node if node.op_type == "Identity"] == [
        1
    ]


@pytest.mark.parametrize(
    ("ratio", "options", "first"),
    [(0.0, {}, 1), (0.1, {}, 0), (0.0, {"enable_fp16": True, "enable_stochastic_rounding": True}, 0)],
)
def test_a_pipeline_with_a_random_seed_starts_on_ipu_0(ratio, options, first):
    model = nn.Sequential(nn.Linear(6, 6), nn.Dropout(ratio), nn.Linear(6, 3))
    strategy = emulated(scopes={"0": {"ipu": 1}, "2": {"ipu": 0}}, **PIPELINE, **options)
    with strategy.build(model, rows(2), loss="cross_entropy", optimizer=ik.Optimizer("sgd")) as session:
        assert (placements(session)["0"], placements(session)["2"]) == ({(first, 0)}, {(1 - first, 1)})


@pytest.mark.parametrize("mode", ["Pipeline", "Standard"])
def test_under_recomputation_what_a_stage_reads_leaves_it_through_an_identity(mode):
    def forward(m, x):
        skip = m.a(x).relu()
        return m.c(m.b(skip)) + skip

    options = {"scopes": {"c": {"ipu": 1}}, "auto_recomputation": mode, **PIPELINE}
    model = assert_trains_like_torch(linears(forward), rows(14), **options)
    (skip,) = [node.output[0] for node in model.graph.node if node.op_type == "Relu"]
    assert places(model)[skip] == {(0, 0)}


def test_a_last_stage_tied_to_two_others_cannot_be_recomputed():
    model = linears(lambda m, x: m.e(m.f(m.d(m.c(m.b(m.a(x)))))))()
    model.e, model.f = nn.Linear(6, 6), nn.Linear(6, 6)
    model.e.weight, model.f.weight = model.a.weight, model.c.weight
    scopes = {"b": {"ipu": 1}, "c": {"ipu": 0}, "d": {"ipu": 1}, "f": {"ipu": 0}}
    strategy = emulated(**{**PIPELINE, "accumulation_factor": 9}, scopes=scopes)
    arguments = {"loss": "cross_entropy", "optimizer": ik.Optimizer("sgd")}
    assert strategy.check(model, rows(2), **arguments) == []
    (problem,) = strategy.copy(auto_recomputation="Pipeline").check(model, rows(2), **arguments)
    assert "with stages [0, 2] of its IPU" in problem.message


def only_an_add(m, x):
    return m.b(m.shift(m.a(x)))


def sent_and_multiplied(m, x):
    y = m.a(x).view(-1, 2, 3)
    product = m.b(x).view(-1, 2, 3)[..., :2].softmax(-1) @ y
    return (m.c(product.flatten(1)).view(-1, 2, 3) + y).flatten(1)


def skip_between_returns(m, x):
    y = m.c(m.b(m.a(x)))
    return m.e(m.add(y, m.d(y)))


@pytest.mark.parametrize(
    ("forward", "ipus", "mode"),
    [
        (only_an_add, {"shift": 1, "b": 2}, None),
        (sent_and_multiplied, {"c": 1}, "Pipeline"),
        (skip_between_returns, {"b": 1, "c": 0, "d": 1, "e": 0}, "Pipeline"),
    ],
)
def test_forms_that_popart_would_refuse_are_avoided(forward, ipus, mode):
    def make():
        model = linears(forward)()
        model.shift, model.add = Forward(lambda m, x: x + 1), Forward(lambda m, x, y: x + y)
        model.e = nn.Linear(6, 6)
        model.e.weight = model.a.weight
        return model

    options = {**PIPELINE, "accumulation_factor": 9, "auto_recomputation": mode}
    scopes = {name: {"ipu": ipu} for name, ipu in ipus.items()}
    assert_trains_like_torch(make, rows(18), scopes=scopes, **options)


def test_the_loss_scale_is_not_both_sent_and_stashed():
    make = linears(lambda m, x: m.last(m.b(m.a(x))))
    model = make()
    model.last = Forward(lambda m, x: x.tanh())
    scopes = {"b": {"ipu": 1}, "last": {"ipu": 0}}
    strategy = emulated(scopes=scopes, enable_fp16=True, loss_scaling="auto", **PIPELINE)
    with strategy.build(model, rows(2), loss="cross_entropy", optimizer=ik.Optimizer("adamw")) as session:
        assert session.run(*rows(14))["loss"].isfinite().all()
