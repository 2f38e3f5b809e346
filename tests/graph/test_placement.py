import numpy as np
import pytest
import torch
from support.small_models import Forward, attributes, emulated, mlp, placements, rows
from torch import nn

import ipu_kit as ik


def pipeline(scopes=None, **options):
    return emulated(
        micro_batch_size=2, accumulation_factor=9, enable_pipelining=True, scopes=scopes or {}, **options
    )


def placed(model, scopes=None, **options):
    """The one (ipu, stage) of each scope."""
    optimizer = ik.Optimizer("sgd")
    with pipeline(scopes, **options).build(
        model, rows(2), loss="cross_entropy", optimizer=optimizer
    ) as session:
        return {scope: place for scope, (place,) in placements(session).items()}


def problems(model, scopes, inputs=None):
    found = pipeline(scopes).check(
        model, inputs or rows(2), loss="cross_entropy", optimizer=ik.Optimizer("sgd")
    )
    return "\n".join(map(str, found))


def linears(place):
    return [place[scope] for scope in ("embed", "blocks/0/0", "blocks/1/0", "blocks/2/0", "head", "loss")]


@pytest.mark.parametrize(
    ("scopes", "expected"),
    [
        ({"blocks.1": {"ipu": 1}}, [(0, 0), (0, 0), (1, 1), (1, 1), (1, 1), (1, 1)]),
        ({"blocks/0": {"ipu": 1}, "head": {"ipu": 0}}, [(0, 0), (1, 1), (1, 1), (1, 1), (0, 2), (0, 2)]),
        # The deeper cut outlasts its scope.
        ({"blocks": {"ipu": 1}, "blocks.1": {"ipu": 2}}, [(0, 0), (1, 1), (2, 2), (2, 2), (2, 2), (2, 2)]),
        # At equal depth the later pattern wins.
        ({"blocks.*": {"ipu": 1}, "**.2": {"ipu": 2}}, [(0, 0), (1, 1), (1, 1), (2, 2), (2, 2), (2, 2)]),
        (
            {"blocks.1": {"ipu": 1, "stage": 1}, "loss": {"ipu": 0}},
            [(0, 0), (0, 0), (1, 1), (1, 1), (1, 1), (0, 2)],
        ),
        (
            {"blocks.0": {"ipu": 1}, "blocks.1": {"ipu": 0, "chunk_id": 2}, "head": {"ipu": 1}},
            [(0, 0), (1, 1), (0, 2), (0, 2), (1, 3), (1, 3)],
        ),
    ],
)
def test_cuts_last_until_the_next(scopes, expected):
    assert linears(placed(mlp(), scopes)) == expected


def blocks_in_code(m, x):
    with ik.NameScopeHelper("first"):
        x = m.a(x)
    with ik.NameScopeHelper("second", ipu=1), ik.NameScopeHelper("inner"):
        x = m.b(x)
    with ik.ipu_shard_guard(index=2, stage=2):
        return m.c(x)


def coded_model():
    return Forward(blocks_in_code, a=nn.Linear(6, 6), b=nn.Linear(6, 6), c=nn.Linear(6, 3))


def test_scopes_in_code_name_and_place():
    assert placed(coded_model()) == {"first/a": (0, 0), "second/inner/b": (1, 1), "c": (2, 2), "loss": (2, 2)}


def test_config_beats_code_at_equal_depth_and_finds_a_module_inside_a_block():
    assert placed(coded_model(), {"second": {"ipu": 3}})["second/inner/b"] == (3, 1)
    assert placed(coded_model(), {"b": {"ipu": 3}})["second/inner/b"] == (3, 1)


def test_config_beats_set_ipu_shard():
    model = mlp()
    ik.set_ipu_shard(model.head, index=1)
    assert placed(model)["head"] == (1, 1)
    assert placed(model, {"head": {"ipu": 2}})["head"] == (2, 1)


def test_a_cut_at_a_module_with_no_operator_still_cuts():
    model = nn.Sequential(nn.Linear(6, 6), nn.Identity(), nn.Linear(6, 3))
    assert placed(model, {"1": {"ipu": 1}}) == {"0": (0, 0), "2": (1, 1), "loss": (1, 1)}


def test_sharded_execution_has_ipus_and_no_stages():
    with emulated(scopes={"head": {"ipu": 2}}).build(mlp(), rows(2)[:1]) as session:
        assert (placements(session)["head"], session.device.num_ipus) == ({(2, None)}, 4)


def test_a_mistyped_pattern_gets_near_matches():
    assert "Did you mean 'blocks.1'" in problems(mlp(), {"block.1": {"ipu": 1}})


def test_a_pattern_on_a_module_that_never_runs_is_warned_of():
    model = mlp()
    model.spare = nn.Linear(1, 1)
    with pytest.warns(ik.IpuKitWarning, match="never called"):
        assert emulated(scopes={"spare": {"precision": "fp16"}}).check(model, rows(2)[:1]) == []


def test_too_little_accumulation_is_told_the_number():
    strategy = pipeline({"blocks.0": {"ipu": 1}, "head": {"ipu": 0}}).copy(accumulation_factor=4)
    with pytest.raises(ik.ConfigError, match="Set accumulation_factor to 5"):
        strategy.build(mlp(), rows(2), loss="cross_entropy", optimizer=ik.Optimizer("sgd"))


@pytest.mark.parametrize(
    ("scopes", "message"),
    [
        ({"embed": {"ipu": 1, "stage": 1}, "head": {"ipu": 0, "stage": 0}}, "only passes data forwards"),
        ({"embed": {"ipu": 1, "chunk_id": 0}, "head": {"ipu": 0}}, "only passes data forwards"),
        ({"head": {"ipu": 1, "stage": 0}}, "Stage 0 is on IPUs 0 and 1"),
    ],
)
def test_impossible_pipelines_are_problems(scopes, message):
    assert message in problems(mlp(), scopes)


@pytest.mark.parametrize("trained", [True, False])
def test_a_tied_weight_must_stay_on_one_ipu(trained):
    model = Forward(
        lambda m, ids: m.head(m.body(m.embed(ids))),
        embed=nn.Embedding(3, 4),
        body=nn.Linear(4, 4),
        head=nn.Linear(4, 3),
    )
    model.head.weight = model.embed.weight.requires_grad_(trained)
    inputs = torch.tensor([0, 1]), torch.tensor([1, 2])
    assert "'embed.weight' is used by 'embed' on IPU 0 and 'head' on IPU 1" in problems(
        model, {"body": {"ipu": 1}}, inputs
    )
    assert problems(model, {"body": {"ipu": 1}, "head": {"ipu": 0}}, inputs) == ""


def test_a_buffer_read_on_two_ipus_becomes_a_constant():
    model = Forward(lambda m, x: m.b(m.a(x * m.gain) * m.gain), a=nn.Linear(6, 6), b=nn.Linear(6, 3))
    model.register_buffer("gain", torch.linspace(1, 2, 6))
    x = rows(18)[0]
    with pipeline({"a": {"ipu": 1}}).build(model, (x,)) as session:
        torch.testing.assert_close(session.run(x)["output"], model(x).detach())
        assert torch.equal(session.state_dict()["gain"], model.gain)
        assert "gain" not in [tensor.name for tensor in session.onnx_model.graph.initializer]


def test_memory_proportions_reach_the_matmuls():
    scopes = {"blocks.1": {"ipu": 1}, "blocks.2": {"available_memory_proportion": 0.5}}
    with pipeline(scopes, available_memory_proportion=[0.125, 0.25]).build(mlp(), rows(2)[:1]) as session:
        matmuls = [node for node in session.onnx_model.graph.node if node.op_type in ("Gemm", "MatMul")]
    assert [attributes(node)["__available_memory"] for node in matmuls] == [0.125, 0.125, 0.25, 0.5, 0.25]


def test_a_builder_is_scoped_and_trained():
    builder = ik.emulator.Builder()
    x = builder.addInputTensor("FLOAT", [2, 6], "x")
    weights = [np.random.default_rng(0).normal(size=shape).astype("float32") for shape in ((6, 4), (4, 3))]
    for ipu, weight in enumerate(weights):
        with ik.NameScopeHelper(f"layer{ipu}", builder=builder, ipu=ipu):
            x = builder.aiOnnx.matmul([x, builder.addInitializedInputTensor(weight, "w")])
    builder.addOutputTensor(x)
    data, labels = rows(18)
    with pipeline().build(builder, loss="cross_entropy", optimizer=ik.Optimizer("sgd", lr=1.0)) as session:
        session.run(data, labels)
        assert placements(session) == {"layer0": {(0, 0)}, "layer1": {(1, 1)}, "loss": {(1, 1)}}
        first, second = (torch.tensor(weight, requires_grad=True) for weight in weights)
        nn.functional.cross_entropy(data @ first @ second, labels).backward()
        torch.testing.assert_close(session.state_dict()["layer0/w"], (first - first.grad).detach())
