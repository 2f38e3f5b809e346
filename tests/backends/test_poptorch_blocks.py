"""What scopes become under PopTorch, read from its emulation's graph, and what is refused with no SDK at all."""

import pytest
import torch
from support import poptorch_cases as cases
from support.poptorch_host import installed, on_poptorch
from support.small_models import Forward, mlp, rows
from torch import nn

import ipu_kit as ik
from ipu_kit.testing import assert_matches_torch


@pytest.fixture
def traced():
    """Compare one step with eager PyTorch, and give the executor."""

    def run(model, inputs=None, **options):
        assert_matches_torch(model, inputs or rows(2), on_poptorch(**options), loss="cross_entropy")
        return poptorch.machine.executors[-1]

    with installed() as poptorch:
        yield run


def products(executor):
    return [node for node in executor.prepared.graph.nodes if node.op in ("Gemm", "MatMul")]


def places(executor):
    """The stage and the IPU of each linear layer, and of the loss."""
    graph = executor.prepared.graph
    return [
        (node.placement.stage, node.placement.ipu)
        for node in [*products(executor), graph.producers()[graph.loss]]
    ]


def scopes_with(nodes, setting):
    return [(str(node.scope), node.settings[setting]) for node in nodes if setting in node.settings]


@pytest.mark.parametrize("name", cases.PLACEMENTS)
def test_cuts_become_blocks(traced, name):
    make, options, expected = cases.PLACEMENTS[name]
    executor = traced(make(), **options)
    assert places(executor) == expected


def test_an_automatic_split_becomes_blocks(traced):
    executor = traced(mlp(), auto_split=True, num_ipus=2, **cases.PIPELINED)
    assert set(places(executor)) == {(0, 0), (1, 1)}


def test_scope_paths_become_name_scopes(traced):
    executor = traced(nn.Sequential(cases.layered(cases.in_blocks), cases.with_a_list()))
    expected = ["0/a", "0/middle/b", "0/c", "0/d", "1/layers/0", "1/layers/2"]
    assert ["/".join(node.scope.path) for node in products(executor)] == expected


@pytest.mark.parametrize(
    ("options", "mode"),
    [({}, 4), ({**cases.PIPELINED, "scopes": {"head": {"ipu": 1}}}, 3)],
    ids=["one", "pipeline"],
)
def test_recompute_becomes_checkpoints(traced, options, mode):
    scopes = {**options.get("scopes", {}), "blocks.*": {"recompute": True}}
    executor = traced(mlp(), **{**options, "scopes": scopes})
    marked = dict(scopes_with(executor.prepared.graph.nodes, "recompute"))
    assert [name[: len("blocks.0")] for name in marked] == ["blocks.0", "blocks.1", "blocks.2"]
    assert executor.options.toDict()["autoRecomputation"] == mode


def test_matmul_settings_reach_every_matmul_of_their_scope(traced):
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(12, 3))
    scopes = {
        "0": {"serialize": {"factor": 2, "mode": "reducing_dim"}},
        "2": {"available_memory_proportion": 0.1},
    }
    executor = traced(model, (torch.randn(2, 2, 6), rows(2)[1]), scopes=scopes)
    expected = ["0.self_attn", "0.self_attn", "0.linear1", "0.linear2"]
    assert scopes_with(products(executor), "serialize") == [
        (name, scopes["0"]["serialize"]) for name in expected
    ]
    assert scopes_with(products(executor), "available_memory_proportion") == [("2", 0.1)]


def test_products_with_a_weight_are_serialized_however_they_are_written(traced):
    def forward(self, x):
        x = torch.addmm(self.a.bias, x @ self.a.weight.T, self.b.weight, alpha=2)
        return (x @ x.T) @ x

    executor = traced(nn.Sequential(cases.layered(forward, "ab")), scopes={"0": {"serialize": 2}})
    assert len(scopes_with(products(executor), "serialize")) == 2


def test_precision_ends_with_its_module(traced):
    executor = traced(mlp(), scopes={"blocks": {"precision": "fp16"}, "blocks.1": {"precision": "fp32"}})
    types = [executor.prepared.graph.types[node.outputs[0]].dtype.name for node in products(executor)]
    assert types == ["float32", "float16", "float32", "float16", "float32"]


def test_a_block_of_the_models_own_is_an_error(traced):
    def forward(self, x):
        import poptorch

        poptorch.Block.start("mine", 1)
        return self.a(x)

    with pytest.raises(ik.ModelError, match="'mine'"):
        traced(cases.layered(forward))


def test_a_model_that_runs_otherwise_under_poptorch_is_an_error(traced):
    def forward(self, x):
        return self.a(self.b(x) if torch.jit.is_tracing() else x)

    with pytest.raises(ik.ModelError, match="runs 'b' otherwise"):
        traced(cases.layered(forward))


def _named_block(**settings):
    def forward(self, x):
        with ik.NameScopeHelper("block", **settings):
            return self.a(x)

    return cases.layered(forward, "a")


@pytest.mark.parametrize(
    ("model", "options", "optimizer", "named"),
    [
        (mlp(), {"mesh": [2], "scopes": {"embed": {"shard": {"weight": [0, -1]}}}}, None, "embed: `shard`"),
        (mlp(), {"scopes": {"head": {"quantize": "int8"}}}, None, "head: `quantize`"),
        (_named_block(quantize="int8"), {}, None, "block: `quantize`"),
        (_named_block(precision="fp16"), {}, None, "block: `precision`"),
        (_named_block(recompute=True), {}, "sgd", "block: `recompute`"),
        (
            mlp(),
            {"scopes": {"blocks": {"recompute": True}, "blocks.1": {"recompute": False}}},
            "sgd",
            "is off",
        ),
        (
            Forward(lambda self, x: self.a(x.argmax(1)), a=nn.Embedding(6, 3)),
            {"scopes": {"a": {"serialize": 2}}},
            None,
            "embedding",
        ),
        (mlp(), {"num_ipus": 2}, None, "num_ipus"),
        (mlp(), {"compile_timeout": 9}, None, "compile_timeout"),
        (mlp(), {}, "adagrad", "no adagrad"),
        (mlp(), {"max_grad_norm": 1}, "lamb", "max_grad_norm"),
        (mlp(), {"use_no_bias_optimizer": True}, "adamw", "use_no_bias_optimizer"),
        (mlp(), {"accl3_type": "fp16"}, "rmsprop", "accl3_type"),
    ],
)
def test_check_lists_what_poptorch_cannot_do(model, options, optimizer, named):
    arguments = {"loss": "cross_entropy", "optimizer": optimizer and ik.Optimizer(optimizer)}
    problems = on_poptorch(**options).check(model, rows(2), **arguments)
    assert any(named in str(problem) and problem.kind == "config" for problem in problems), problems
    assert not ik.IpuStrategy(**options).check(model, rows(2), **arguments)
    with pytest.raises(ik.ConfigError, match=named):
        on_poptorch(**options).build(model, rows(2), **arguments)


def test_only_torch_modules_are_taken():
    with pytest.raises(ik.ConfigError, match="only torch modules"):
        on_poptorch().build("model.onnx")
