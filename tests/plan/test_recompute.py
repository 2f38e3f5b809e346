"""The `recompute` setting: its marks, PopART's rules for them, and what it saves."""

import numpy as np
import pytest
import torch
from support.plans import (
    assert_trains_like_torch,
    build_training,
    labelled,
    marks,
    plan_training,
    popart_session,
    text,
    tiny_language_model,
)
from support.small_models import Forward, emulated, mlp, rows
from torch import nn

import ipu_kit as ik
from ipu_kit import emulator as popart

CHECKPOINT, RECOMPUTE = int(popart.RecomputeType.Checkpoint), int(popart.RecomputeType.Recompute)
BLOCKS = {"blocks.*": {"recompute": True}}
PIPELINE = {"enable_pipelining": True, "accumulation_factor": 7, "micro_batch_size": 2}


def mode(session):
    return popart_session(session)._blueprint.options.autoRecomputation.name


def marked(session, mark):
    return {(scope, op) for scope, op, found in marks(session) if found == mark}


def test_without_pipelining_the_scopes_are_marked_and_their_outputs_kept():
    with build_training(mlp(depth=2), rows(2), scopes=BLOCKS) as session:
        assert mode(session) == "NoRecompute"
        assert {scope for scope, _ in marked(session, RECOMPUTE)} == {
            f"blocks/{i}/{j}" for i in "01" for j in "01"
        }
        assert marked(session, CHECKPOINT) == {("blocks/1/0", "Identity"), ("head", "Identity")}


def test_a_pipeline_gets_the_automatic_mode_and_checkpoints_only():
    with build_training(mlp(), rows(2), scopes={**BLOCKS, "blocks.2": {"ipu": 1}}, **PIPELINE) as session:
        assert mode(session) == "Pipeline"
        assert not marked(session, RECOMPUTE)
        kept = marked(session, CHECKPOINT)
    # PopART refuses a checkpoint that no recomputed node reads. The input of block 2 is its stage's, and so stashed.
    assert kept == {("blocks/1/0", "Identity"), ("head", "Identity")}


def test_inference_ignores_it():
    with emulated(scopes={**BLOCKS, "head": {"ipu": 1}}, **PIPELINE).build(mlp(), rows(2)[:1]) as session:
        assert mode(session) == "NoRecompute"
        assert {mark for *_, mark in marks(session)} == {None}


@pytest.mark.parametrize("pipeline", [{}, PIPELINE])
def test_it_does_not_mix_with_popart_choosing(pipeline):
    with pytest.raises(ik.ConfigError, match="auto_recomputation 'Standard'"):
        build_training(
            mlp(), rows(2), scopes={**BLOCKS, "head": {"ipu": 1}}, auto_recomputation="Standard", **pipeline
        )


def test_with_recompute_all_the_scopes_only_add_checkpoints():
    scopes = {**BLOCKS, "embed": {"recompute": False}}
    with build_training(mlp(), rows(2), scopes=scopes, auto_recomputation="RecomputeAll") as session:
        assert not marked(session, RECOMPUTE)
        assert {("embed", "MatMul"), ("blocks/1/0", "Identity")} <= marked(session, CHECKPOINT)


@pytest.mark.parametrize("how", [{"auto_recomputation": "Pipeline"}, {}])
def test_tensors_that_two_stages_of_one_ipu_recompute_from(how):
    def forward(self, x):
        early = self.a(x).tanh()
        return self.d(self.c(self.b(early * early)) * x * early)

    def make():
        torch.manual_seed(0)
        return Forward(forward, **{name: nn.Linear(6, 6) for name in "abcd"})

    scopes = {
        "b": {"ipu": 1},
        "c": {"ipu": 0},
        "d": {"ipu": 1},
        **({} if how else {"**": {"recompute": True}}),
    }
    assert_trains_like_torch(make, rows(14), scopes=scopes, **PIPELINE, **how)


@pytest.mark.parametrize("pipeline", [{"micro_batch_size": 14}, PIPELINE])
def test_it_changes_no_result(pipeline):
    scopes = {"layers.*": {"recompute": True}, "layers.1": {"ipu": 1}, "head": {"ipu": 0}}
    assert_trains_like_torch(lambda: tiny_language_model(2), text(14), scopes=scopes, **pipeline)


def test_a_builders_own_marks_are_carried_into_a_pipeline():
    builder = popart.Builder()
    value = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 6]), "x")
    for ipu in range(2):
        with builder.virtualGraph(ipu):
            weight = builder.addInitializedInputTensor(np.eye(6, dtype="f4"), f"w{ipu}")
            value = builder.aiOnnx.tanh([builder.aiOnnx.matmul([value, weight])])
            builder.recomputeOutputInBackwardPass(value)
    builder.addOutputTensor(value)
    with build_training(builder, rows(2), **PIPELINE) as session:
        assert mode(session) == "Pipeline"
        assert [mark for _, op, mark in marks(session) if op == "Tanh"] == [None, None]


def expanding_blocks(count):
    blocks = (nn.Sequential(nn.Linear(10, 100), nn.ReLU(), nn.Linear(100, 10)) for _ in range(count))
    return Forward(lambda self, x: self.blocks(x), blocks=nn.Sequential(*blocks))


@pytest.mark.parametrize("scopes", [BLOCKS, {"blocks.**": {"recompute": True}}])
def test_the_plan_keeps_each_blocks_input_and_one_blocks_inside(scopes):
    plain, saving = (
        plan_training(expanding_blocks(4), labelled(1, 10), scopes=each) for each in ({}, scopes)
    )
    assert plain.ipus[0].activations == 4 * (4 * 110 + 10 + 1)
    assert saving.ipus[0].activations == 4 * (4 * 10 + 100)
    assert (
        saving.stages[0].flops - plain.stages[0].flops == 4 * 2 * 10 * 100
    )  # No gradient reads a block's result.


def test_the_plan_of_a_pipeline_stashes_checkpoints_alone():
    def first_ipu(scopes, **options):
        scopes = {"blocks.2": {"ipu": 1}, **scopes}
        return plan_training(expanding_blocks(4), labelled(2, 10), scopes=scopes, **PIPELINE, **options).ipus[
            0
        ]

    # PopART stashes the ReLU's result, and again the next product's reshaped view of it.
    assert first_ipu({}).activations == 8 * 3 * 2 * 210
    assert first_ipu(BLOCKS).activations == 8 * (3 * 2 * 10 + 100)
    assert first_ipu({}, auto_recomputation="Pipeline").activations == 8 * (3 * 10 + 100 + 10 + 100)


def test_the_plan_follows_popart_s_standard_mode():
    plain, standard = (
        plan_training(expanding_blocks(16), labelled(1, 10), auto_recomputation=name).ipus[0].activations
        for name in (None, "Standard")
    )
    assert standard < plain / 2
