"""A pipeline's stashes: the plan against PopART's compiler, and the defaults that avoid the wasteful ones."""

import json
from pathlib import Path

import pytest
import torch
from support.plans import assert_trains_like_torch, build_training, plan_training, popart_session
from support.small_models import Forward, attributes
from support.stash_cases import stash_case
from torch import nn

import ipu_kit as ik

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "popart-stashes.json").read_text())
RETURN = {"enable_pipelining": True, "accumulation_factor": 5, "micro_batch_size": 2}
RETURN["scopes"] = {"body": {"ipu": 1}, "head": {"ipu": 0}}
TABLE_BYTES = 64 * 8 * 4


@pytest.mark.parametrize(
    ("name", "mode"), [(name, mode) for name in RECORDED["5"] for mode in RECORDED["5"][name]]
)
def test_the_plan_has_the_compilers_stashes(name, mode):
    # Each major version of transformers builds its masks in its own way.
    recorded = RECORDED["4" if pytest.importorskip("transformers").__version__.startswith("4.") else "5"]
    if mode not in recorded.get(name, ()):
        pytest.skip("not recorded for this version of transformers")
    strategy, arguments = stash_case(name, mode)
    planned = {str(ipu.ipu): ipu.stashes for ipu in strategy.plan(**arguments).ipus if ipu.stashes}
    assert planned == pytest.approx(recorded[name][mode], rel=0.15)


def tied():
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(64, 8), "body": nn.Linear(8, 8), "head": nn.Linear(8, 64, bias=False)}
    layers["head"].weight = layers["embed"].weight
    return Forward(lambda m, ids: m.head(m.body(m.embed(ids))), **layers)


def ids(rows=2):
    return tuple(torch.randint(64, (2, rows), generator=torch.Generator().manual_seed(0)))


def test_a_tied_tables_gradient_is_not_stashed():
    assert plan_training(tied(), ids(), **RETURN).ipus[0].stashes == 5 * 2 * 4
    assert_trains_like_torch(tied, ids(10), **RETURN)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("adam", {}),
        ("rmsprop", {}),
        ("adamw", {"patterns": {"TiedGather": False}}),
        ("adamw", {"auto_recomputation": "NoRecompute"}),
    ],
)
def test_it_is_where_poparts_patterns_would_fail_or_are_unwanted(optimizer, options):
    assert plan_training(tied(), ids(), optimizer, **RETURN, **options).ipus[0].stashes > 3 * TABLE_BYTES


def test_a_lookup_that_the_patterns_would_fail_on_is_shielded_from_them():
    patterns = {"TiedGather": True, "TiedGatherAccumulate": True}
    with build_training(tied(), ids(), "adam", patterns=patterns, **RETURN) as session:
        (lookup,) = [node for node in session.onnx_model.graph.node if node.op_type == "Gather"]
    assert attributes(lookup)["__exclude_patterns"] == [b"TiedGather"]


@pytest.mark.parametrize(("accum_type", "reader"), [(None, "Cast"), ("fp16", "Gather")])
def test_a_half_table_is_looked_up_in_its_accumulators_type(accum_type, reader):
    with build_training(tied(), ids(), enable_fp16=True, accum_type=accum_type, **RETURN) as session:
        readers = {node.op_type for node in session.onnx_model.graph.node if "embed.weight" in node.input}
    assert readers == {reader, "Transpose"}


@pytest.mark.parametrize(
    ("product", "asked", "expected"),
    [
        (lambda m, x: m.body(x), None, "NoRecompute"),
        (lambda m, x: x @ m.body.weight, None, "Pipeline"),
        (lambda m, x: x @ m.body.weight.detach().T, None, "Pipeline"),
        (lambda m, x: x @ m.body.weight, "NoRecompute", "NoRecompute"),
    ],
)
def test_a_pipeline_recomputes_rather_than_stash_weights(product, asked, expected):
    layers = {name: nn.Linear(8, 8) for name in ("embed", "body", "head")}
    model = Forward(lambda m, x: m.head(product(m, m.embed(x))), **layers)
    options = {**RETURN, "scopes": {"head": {"ipu": 1}}, "auto_recomputation": asked}
    with build_training(model, (torch.zeros(2, 8), torch.zeros(2).long()), **options) as session:
        assert popart_session(session)._blueprint.options.autoRecomputation.name == expected


def test_dropout_in_a_stage_that_returns_keeps_its_mask():
    def build(mode):
        model = nn.Sequential(
            nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4000), nn.Dropout(0.25), nn.ReLU()
        )
        nn.init.zeros_(model[2].weight)
        nn.init.ones_(model[2].bias)
        scopes = {"1": {"ipu": 1}, "2": {"ipu": 0}, "4": {"ipu": 1}}
        strategy = ik.IpuStrategy(device="emulator", **{**RETURN, "accumulation_factor": 7, "scopes": scopes})
        return strategy.copy(auto_recomputation=mode).build(
            model, (torch.zeros(2, 8), torch.zeros(2, 4000)), loss="mse", optimizer=ik.Optimizer("sgd")
        )

    with build("Pipeline") as session:
        assert "Dropout" not in {node.op_type for node in session.onnx_model.graph.node}
        # Three quarters of the ones survive, as 4/3.
        loss = session.run(torch.zeros(14, 8), torch.zeros(14, 4000))["loss"].mean()
    assert float(loss) == pytest.approx(4 / 3, rel=0.02)
    with pytest.raises(ik.ConfigError, match="would draw others"):
        build("Standard")


def test_automatic_loss_scaling_recomputes_a_pipeline_that_returns():
    def build(mode):
        model = Forward(
            lambda m, x: m.head(m.body(m.a(x))), **{name: nn.Linear(8, 8) for name in ("a", "body", "head")}
        )
        options = {"enable_fp16": True, "loss_scaling": "auto", "auto_recomputation": mode, **RETURN}
        return build_training(model, (torch.zeros(2, 8), torch.zeros(2).long()), **options)

    with build(None) as session:
        assert popart_session(session)._blueprint.options.autoRecomputation.name == "Pipeline"
    with pytest.raises(ik.ConfigError, match="only with Pipeline recomputation"):
        build("NoRecompute")


@pytest.mark.parametrize("scope", ["embed", "head"])
def test_a_serialised_tied_table_stays_whole_for_the_patterns(scope):
    options = {**RETURN, "scopes": {**RETURN["scopes"], scope: {"ipu": 0, "serialize": 4}}}
    assert plan_training(tied(), ids(), **options).ipus[0].stashes == 5 * 2 * 4
    operators = [node.op_type for node in assert_trains_like_torch(tied, ids(10), **options).graph.node]
    assert (operators.count("Gather"), operators.count("MatMul")) == (1, 1 + 4)


def test_the_patterns_are_given_one_shard_of_a_table():
    options = {**RETURN, "accumulation_factor": 16, "scopes": {"embed": {"shard": {"weight": [0, -1]}}}}
    with build_training(tied(), ids(), mesh=[2], **options) as session:
        lookups = [attributes(node) for node in session.onnx_model.graph.node if node.op_type == "Gather"]
    assert ["__exclude_patterns" in each for each in lookups] == [False, True]
