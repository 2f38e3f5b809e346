"""Sharded sessions against the same model, whole, in eager PyTorch."""

import itertools
import random

import pytest
import torch
from support.sharded_models import (
    ROWS,
    Attention,
    SwiGLU,
    TiedModel,
    assert_trains_like_eager,
    attribute,
    ipus_of,
    sgd,
    strategy,
    train_eagerly,
    weight_shapes,
)
from torch import nn
from torch.nn import functional

import ipu_kit as ik

COLUMN_THEN_ROW = {"gate.weight": [0, -1], "up.weight": [0, -1], "down.weight": [-1, 0]}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def sharded(mappings):
    """Scopes from `{"module.parameter": dims_mapping}`."""
    return {name.rpartition(".")[0]: {"shard": {name.rpartition(".")[2]: m}} for name, m in mappings.items()}


def train(model, mesh, mappings, **options):
    batches = [model.batch() for _ in range(3)]
    return assert_trains_like_eager(model, batches, mesh=mesh, scopes=sharded(mappings), **options)


def sums_across_ipus(graph):
    homes = {name: attribute(node, "__ipu_number") for node in graph.node for name in node.output}
    sums = [node for node in graph.node if node.op_type in ("Sum", "Add")]
    return sum(len({homes[name] for name in node.input if name in homes}) > 1 for node in sums)


def stage_ipus(graph):
    places = {(attribute(node, "__pipeline_stage"), attribute(node, "__ipu_number")) for node in graph.node}
    return [ipu for _, ipu in sorted(place for place in places if place[0] is not None)]


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize(
    ("mesh", "mapping", "shapes", "ipus"),
    [
        ([2], [0, -1], [[11, 8], [12, 8]], [0, 1]),
        ([4], [0, -1], [[5, 8], [6, 8], [6, 8], [6, 8]], [0, 1, 2, 3]),
        ([2, 2], [0, 1], [[11, 4], [11, 4], [12, 4], [12, 4]], [0, 1, 2, 3]),
        ([2, 2], [0, -1], [[11, 8], [12, 8]], [0, 2]),
        ([2], [-1, 0], [[23, 4], [23, 4]], [0, 1]),
    ],
)
def test_embedding_with_a_tied_head(mesh, mapping, shapes, ipus, pipelined):
    model, options = TiedModel(padding_idx=13), {}
    if pipelined:
        model.batch = lambda: tuple(tensor.repeat_interleave(2, dim=0) for tensor in TiedModel.batch())
        options = {"enable_pipelining": True, "accumulation_factor": 2 * ROWS}
    graph = train(model, mesh, {"embed.weight": mapping}, **options)
    assert weight_shapes(graph, "embed.weight") == shapes
    assert ipus_of(graph, "Gather") == ipus


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize(("mesh", "ipus"), [([2], [0, 1]), ([4], [0, 1, 2, 3]), ([2, 2], [0, 2])])
def test_swiglu_has_one_sum_across_ipus(mesh, ipus, pipelined):
    graph = train(SwiGLU(), mesh, COLUMN_THEN_ROW, enable_pipelining=pipelined)
    assert sums_across_ipus(graph) == 1
    assert not ipus_of(graph, "Concat")
    assert weight_shapes(graph, "gate.bias") == [[12 // len(ipus)]] * len(ipus)
    assert weight_shapes(graph, "down.bias") == [[8]]
    if pipelined:
        assert stage_ipus(graph) == [*ipus, 0]


def test_swiglu_over_both_dims_of_a_mesh():
    graph = train(SwiGLU(), [2, 2], {"gate.weight": [0, 1], "up.weight": [0, 1], "down.weight": [1, 0]})
    assert weight_shapes(graph, "down.weight") == [[4, 6]] * 4


@pytest.mark.parametrize("name", COLUMN_THEN_ROW)
def test_one_weight_takes_the_others_along(name):
    graph = train(SwiGLU(), [2], {name: COLUMN_THEN_ROW[name]})
    assert [weight_shapes(graph, other) for other in COLUMN_THEN_ROW] == [[[6, 8]] * 2] * 2 + [[[8, 6]] * 2]
    assert sums_across_ipus(graph) == 1


def test_a_weight_pinned_whole_stops_the_propagation():
    graph = train(SwiGLU(), [2], {"gate.weight": [0, -1], "down.weight": [-1, -1]})
    assert weight_shapes(graph, "down.weight") == [[8, 12]]


@pytest.mark.parametrize("pipelined", [False, True])
def test_attention_is_split_by_heads(pipelined):
    model = Attention()
    graph = train(model, [2], {"query.weight": [0, -1], "out.weight": [-1, 0]}, enable_pipelining=pipelined)
    assert weight_shapes(graph, "gain") == [[2]]
    assert weight_shapes(graph, "value.weight") == [[4, 8]] * 2
    assert ipus_of(graph, "Softmax") == [0, 1]


class Mixed(nn.Module):
    """Operators with a rule and without, and a layer that is called twice."""

    def __init__(self):
        super().__init__()
        self.conv, self.first, self.twice = nn.Conv1d(4, 6, 3, padding=1), nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        x = self.first(self.conv(x).transpose(1, 2).tanh())
        x = self.twice(self.twice(x - x.mean(dim=2, keepdim=True)).sigmoid())
        return self.first(x.sum(dim=1) / 5).cumsum(dim=1).tanh() + x.mean(dim=(1, 2)).unsqueeze(1)

    @staticmethod
    def batch():
        return torch.randn(ROWS, 4, 5), torch.randn(ROWS, 6)


@pytest.mark.parametrize("case", range(10))
def test_any_sharding_trains_alike(case):
    rng = random.Random(case)
    mesh = rng.choice([[2], [4], [2, 2], [2, 3], [1, 2]])
    pairs = [list(pair) for pair in itertools.permutations(range(-1, len(mesh)), 2)]
    mappings = {
        "conv.weight": [*rng.choice(pairs), -1],
        "first.weight": rng.choice(pairs),
        "twice.weight": rng.choice(pairs),
    }
    train(Mixed(), mesh, dict(rng.sample(sorted(mappings.items()), rng.randint(1, 3))))


def test_a_frozen_weight_stays_as_it_was():
    model = SwiGLU()
    model.up.requires_grad_(False)
    train(model, [2], COLUMN_THEN_ROW)


def test_fp16():
    train(SwiGLU(), [2], COLUMN_THEN_ROW, enable_fp16=True, tolerance=3e-3)
    train(TiedModel(padding_idx=0), [4], {"embed.weight": [0, -1]}, enable_fp16=True, tolerance=5e-3)


def test_shards_start_at_the_enclosing_ipu_and_end_at_a_cut():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 8))
    scopes = {"1": {"ipu": 1, "shard": {"weight": [0, -1]}}, "3": {"ipu": 3}}
    graph = assert_trains_like_eager(model, [SwiGLU.batch()], mesh=[2], scopes=scopes, enable_pipelining=True)
    assert stage_ipus(graph) == [0, 1, 2, 3]
    assert ipus_of(graph, "Tanh") == [1, 2]


def test_an_onnx_model_with_a_sharded_output():
    model, x = nn.Sequential(nn.Linear(8, 6), nn.Tanh()), torch.randn(4, 8)
    with strategy().build(model, (x,)) as whole:
        onnx_model = whole.onnx_model
    scopes = {"0": {"shard": {"weight": [0, -1]}}}
    with strategy(mesh=[2], scopes=scopes).build(onnx_model, (x,)) as session:
        torch.testing.assert_close(*session.run(x).values(), model(x))
        assert ipus_of(session.onnx_model.graph, "Tanh") == [0, 1]


def test_checkpoints_and_adam_state_move_between_meshes(tmp_path):
    def adam(parameters):
        return torch.optim.AdamW(parameters, lr=1e-2)

    model, batches = TiedModel(), [TiedModel.batch() for _ in range(3)]
    expected, optimizer = train_eagerly(model, batches, adam)
    for step, (mesh, mapping) in enumerate([([4], [0, -1]), (None, None), ([2, 2], [1, 0])]):
        options = {"mesh": mesh, "scopes": sharded({"embed.weight": mapping})} if mesh else {}
        arguments = {"loss": functional.mse_loss, "optimizer": adam(model.parameters())}
        with strategy(**options).build(model, batches[0], **arguments) as session:
            if step:
                session.load(tmp_path / str(step - 1))
            session.run(*batches[step])
            session.save(tmp_path / str(step))
            weights, state = session.state_dict(), session.optimizer_state_dict("torch")
    torch.testing.assert_close(dict(weights), dict(expected.state_dict()), rtol=0, atol=1e-5)
    torch.testing.assert_close(state["state"], optimizer.state_dict()["state"], rtol=0, atol=1e-5)


def test_an_embedding_too_large_for_one_ipu_fits_on_four():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(250_000, 1024))
    ids = (torch.zeros(2, 8, dtype=torch.long),)
    assert strategy().plan(model, ids).to_dict()["verdict"] == "too_large"
    plan = strategy(mesh=[4], scopes=sharded({"0.weight": [0, -1]})).plan(model, ids).to_dict()
    assert plan["verdict"] == "likely_fits"
    assert [ipu["weights"] for ipu in plan["ipus"]] == [250_000 * 1024] * 4


def test_a_shard_that_cannot_save_memory_warns():
    with pytest.warns(ik.IpuKitWarning, match="'norm.weight' saves no memory"):
        train(TiedModel(), [2], {"norm.weight": [0]})


ROWS_OF_EMBED = {"shard": {"weight": [0, -1]}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scopes": sharded({"embed.weight": [0]})}, "one entry for each axis"),
        ({"scopes": sharded({"embed.weight": [-1, 0]}), "mesh": [16]}, "too short for 16 shards"),
        ({"scopes": sharded({"embed.weight": [0, -1], "head.weight": [-1, 0]})}, "tied weight one mapping"),
        ({"scopes": {"embed": {**ROWS_OF_EMBED, "stage": 0}}, "enable_pipelining": True}, "cannot span IPUs"),
        (
            {"scopes": {"embed": ROWS_OF_EMBED, "head": {"chunk_id": 1}}, "enable_pipelining": True},
            "chunk_id",
        ),
        ({"scopes": {"embed": ROWS_OF_EMBED, "norm": {"ipu": 2}}, "enable_pipelining": True}, "on one IPU"),
    ],
)
def test_what_cannot_be_sharded_is_refused(options, message):
    model = TiedModel()
    arguments = {"loss": functional.mse_loss, "optimizer": sgd(model.parameters())}
    with pytest.raises(ik.IpuKitError, match=message):
        strategy(**{"mesh": [2], **options}).build(model, model.batch(), **arguments)
