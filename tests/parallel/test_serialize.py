import pytest
import torch
from support.sharded_models import (
    SwiGLU,
    TiedModel,
    assert_trains_like_eager,
    attribute,
    ipus_of,
    strategy,
    weight_shapes,
)

import ipu_kit as ik


def train(model, **options):
    torch.manual_seed(0)
    return assert_trains_like_eager(model, [model.batch() for _ in range(2)], **options)


def serialized(graph):
    marks = [
        [attribute(node, f"__serialize_matmul_{key}") for key in ("mode", "factor")] for node in graph.node
    ]
    return [mark for mark in marks if mark[0]]


@pytest.mark.parametrize(
    ("mode", "factor"), [("output_channels", 4), ("reducing_dim", 2), ("input_channels", 3)]
)
def test_matmuls_get_poparts_attributes(mode, factor):
    graph = train(SwiGLU(), scopes={"up": {"serialize": {"factor": factor, "mode": mode}}})
    assert serialized(graph) == [[mode, factor]]


@pytest.mark.parametrize("scopes", [{"embed": {"serialize": 3}}, {"*": {"serialize": 3}}])
def test_an_embedding_runs_in_blocks_with_its_tied_head(scopes):
    graph = train(TiedModel(padding_idx=9), scopes=scopes)
    assert weight_shapes(graph, "embed.weight") == [[7, 8], [8, 8], [8, 8]]
    assert len(ipus_of(graph, "Gather")) == 3
    assert not any(attribute(node, "__ipu_number") for node in graph.node)


def test_each_shard_is_serialised_on_its_own_ipu():
    scopes = {"embed": {"shard": {"weight": [0, -1]}, "serialize": 2}}
    graph = train(TiedModel(), mesh=[2], scopes=scopes)
    assert ipus_of(graph, "Gather") == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("model", "scopes", "message"),
    [
        (SwiGLU, {"up": {"serialize": 5}}, r"does not divide .* 12\. .* such as 2, 3, 4, 6"),
        (TiedModel, {"norm": {"serialize": 2}}, "norm: `serialize` has no effect"),
        (TiedModel, {"embed": {"serialize": 2}, "head": {"serialize": 3}}, "Use the factor 2 here too"),
    ],
)
def test_what_cannot_be_serialised_is_refused(model, scopes, message):
    with pytest.raises(ik.ConfigError, match=message):
        strategy(scopes=scopes).build(model(), model.batch()[:1])


@pytest.mark.parametrize("mode", ["output_channels", "reducing_dim"])
def test_the_weight_is_read_through_an_operator_that_keeps_its_update_whole(mode):
    graph = train(SwiGLU(), scopes={"up": {"serialize": {"factor": 2, "mode": mode}}})
    (matmul,) = [node for node in graph.node if attribute(node, "__serialize_matmul_mode")]
    assert [node.op_type for node in graph.node if matmul.input[1] in node.output] == ["Concat"]
    assert weight_shapes(graph, "up.weight") == [[12, 8]]


def test_an_input_with_more_axes_than_popart_serialises_is_flattened():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 6)), torch.randn(2, 3, 5, 4)
    with strategy(scopes={"0": {"serialize": 2}}, micro_batch_size=2).build(model, (x,)) as session:
        torch.testing.assert_close(session.run(x)["output"], model(x).detach())
        assert [node.op_type for node in session.onnx_model.graph.node].count("Reshape") == 2
