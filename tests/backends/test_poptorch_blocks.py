"""What scopes become under PopTorch, read from the stand-in's trace, and what is refused with no SDK at all."""

import pytest
import torch
from support.poptorch_stand_in import cases, installed, on_poptorch
from support.small_models import Forward, mlp, rows
from torch import nn

import ipu_kit as ik
from ipu_kit.testing import assert_matches_torch


@pytest.fixture
def traced():
    """Compare one step with eager PyTorch, and give the executor."""

    def run(model, inputs=None, **options):
        assert_matches_torch(model, inputs or rows(2), on_poptorch(**options), loss="cross_entropy")
        return poptorch._machine.executors[-1]

    with installed() as poptorch:
        yield run


def notes(executor, *kinds):
    return [note for note in executor._notes if note.what in kinds]


@pytest.mark.parametrize("name", cases.PLACEMENTS)
def test_cuts_become_blocks(traced, name):
    make, options, expected = cases.PLACEMENTS[name]
    executor = traced(make(), **options)
    assert [(note.stage, note.ipu) for note in notes(executor, "addmm", "identity_loss")] == expected


def test_an_automatic_split_becomes_blocks(traced):
    executor = traced(mlp(), auto_split=True, num_ipus=2, **cases.PIPELINED)
    assert {(note.stage, note.ipu) for note in notes(executor, "addmm")} == {(0, 0), (1, 1)}


def test_scope_paths_become_name_scopes(traced):
    executor = traced(nn.Sequential(cases.layered(cases.in_blocks), cases.with_a_list()))
    expected = ["0/a", "0/middle/b", "0/c", "0/d", "1/layers/0", "1/layers/2"]
    assert [note.scope for note in notes(executor, "addmm")] == expected


@pytest.mark.parametrize(
    ("options", "mode"),
    [({}, 4), ({**cases.PIPELINED, "scopes": {"head": {"ipu": 1}}}, 3)],
    ids=["one", "pipeline"],
)
def test_recompute_becomes_checkpoints(traced, options, mode):
    scopes = {**options.get("scopes", {}), "blocks.*": {"recompute": True}}
    executor = traced(mlp(), **{**options, "scopes": scopes})
    assert [note.scope for note in notes(executor, "checkpoint")] == ["blocks/0", "blocks/1", "blocks/2"]
    assert executor.options.toDict()["autoRecomputation"] == mode


def test_matmul_settings_reach_every_matmul_of_their_scope(traced):
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(12, 3))
    scopes = {
        "0": {"serialize": {"factor": 2, "mode": "reducing_dim"}},
        "2": {"available_memory_proportion": 0.1},
    }
    executor = traced(model, (torch.randn(2, 2, 6), rows(2)[1]), scopes=scopes)
    serialized = notes(executor, "serialized")
    assert [note.scope for note in serialized] == ["0/self_attn", "0/self_attn", "0/linear1", "0/linear2"]
    assert {note.detail for note in serialized} == {("reducing_dim", 2)}
    assert [(note.scope, note.detail) for note in notes(executor, "available_memory")] == [("2", 0.1)]


def test_products_with_a_weight_are_serialized_however_they_are_written(traced):
    def forward(self, x):
        x = torch.addmm(self.a.bias, x @ self.a.weight.T, self.b.weight, alpha=2)
        return (x @ x.T) @ x

    executor = traced(nn.Sequential(cases.layered(forward, "ab")), scopes={"0": {"serialize": 2}})
    assert len(notes(executor, "serialized")) == 2


def test_precision_ends_with_its_module(traced):
    executor = traced(mlp(), scopes={"blocks": {"precision": "fp16"}, "blocks.1": {"precision": "fp32"}})
    half, full = torch.float16, torch.float32
    assert [note.detail for note in notes(executor, "addmm")] == [full, half, full, half, full]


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
