"""Planned bytes and FLOPs, against the emulator, PyTorch's autograd and arithmetic by hand."""

import pytest
import torch
from support import reference_models as models
from support.plans import (
    build_training,
    labelled,
    meta_chain,
    plan_training,
    popart_session,
    text,
    tiny_language_model,
)
from support.small_models import Forward, emulated, mlp, rows
from torch import nn

import ipu_kit as ik
from ipu_kit.emulator import allocated_bytes

CAPACITY = 897 * 2**20


def cnn(pool=nn.Identity):
    def block(before, after, stride):
        return nn.Sequential(
            nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU(), pool(2)
        )

    blocks = nn.Sequential(block(3, 8, 1), block(8, 16, 2))
    head = nn.Linear(16, 3)
    return Forward(lambda self, x: self.head(self.blocks(x).mean((2, 3))), blocks=blocks, head=head)


def images(count):
    return torch.randn(count, 3, 16, 16), models.tokens(count)


CASES = {
    "mlp": (mlp, rows, "blocks.1"),
    "cnn": (cnn, images, "blocks.1"),
    "transformer": (lambda: tiny_language_model(2), text, "layers.1"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("sgd", {"enable_fp16": True}),
        (
            "adamw",
            {"enable_fp16": True, "accumulation_factor": 5, "enable_pipelining": True, "accl1_type": "fp16"},
        ),
        ("rmsprop", {"accumulation_factor": 2, "accum_type": "fp16"}),
    ],
)
def test_variables_equal_what_the_emulator_allocates(name, optimizer, options):
    make, data, cut = CASES[name]
    scopes = {cut: {"ipu": 1}, **({"head": {"ipu": 0}} if name == "transformer" else {})}
    options = {**options, "micro_batch_size": 2, "scopes": scopes}
    planned = plan_training(make(), data(2), optimizer, **options).to_dict()["ipus"]
    with build_training(make(), data(2), optimizer, **options) as session:
        allocated = allocated_bytes(popart_session(session))
    assert [{part: ipu[part] for part in allocated[0]} for ipu in planned] == allocated


def saved_by_autograd(model, x, y):
    own = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
    return sum(storage.nbytes() for address, storage in storages.items() if address not in own)


@pytest.mark.parametrize(
    ("make", "data"), [*(case[:2] for case in CASES.values()), (lambda: cnn(nn.MaxPool2d), images)]
)
def test_activations_are_within_a_fifth_of_what_autograd_saves(make, data):
    planned = plan_training(make(), data(8)).ipus[0].activations
    assert planned == pytest.approx(saved_by_autograd(make(), *data(8)), rel=0.2)


def test_frozen_layers_have_no_gradients_state_or_saved_inputs():
    model = meta_chain(100, 100, 100, 10)
    model[:2].requires_grad_(False)
    (ipu,) = plan_training(model, labelled(8, 100)).ipus
    assert (ipu.weights, ipu.gradients, ipu.optimizer_state) == (4 * 21_000, 4 * 1000, 2 * 4 * 1000 + 4)
    assert ipu.activations == 4 * 8 * (100 + 10 + 1)


def test_a_pipeline_stashes_the_micro_batches_in_flight():
    cuts = {"1": {"ipu": 1}, "2": {"ipu": 2}}
    options = {"scopes": cuts, "accumulation_factor": 5}
    plan = plan_training(meta_chain(10, 20, 30, 4), labelled(2, 10), enable_pipelining=True, **options)
    assert [stage.stash_depth for stage in plan.stages] == [5, 3, 1]
    assert [ipu.stashes for ipu in plan.ipus] == [5 * 80, 3 * 160, 0, 0]
    assert (plan.ipus[3].low, plan.ipus[3].high) == (0, 0)
    assert {(copy.source, copy.destination): copy.bytes for copy in plan.copies} == {
        (0, 1): 160, (1, 0): 160, (1, 2): 240, (2, 1): 240
    }  # fmt: skip
    sharded = plan_training(meta_chain(10, 20, 30, 4), labelled(2, 10), **options)
    assert [ipu.activations for ipu in sharded.ipus[:2]] == [80, 160]


def test_inference_holds_only_what_is_live():
    (ipu,) = emulated().plan(meta_chain(10, 50, 30, 20, 4), (torch.zeros(2, 10),)).ipus
    assert (ipu.gradients, ipu.optimizer_state, ipu.activations) == (0, 0, 2 * 4 * (50 + 30))


def test_flops_count_both_gradients_of_all_but_the_first_layer():
    plan = plan_training(meta_chain(10, 20, 4), labelled(3, 10), scopes={"1": {"ipu": 1}})
    assert [stage.flops for stage in plan.stages] == [2 * (2 * 3 * 10 * 20), 3 * (2 * 3 * 20 * 4)]
    convolution = nn.Conv2d(4, 6, 3, stride=2, groups=2)
    assert emulated().plan(convolution, (torch.zeros(1, 4, 9, 9),)).stages[0].flops == 2 * 6 * 4 * 4 * 2 * 9
    lstm = Forward(lambda self, x: self.cell(x)[0], cell=nn.LSTM(5, 7, batch_first=True))
    assert emulated().plan(lstm, (torch.zeros(2, 3, 5),)).stages[0].flops == 2 * 6 * 4 * 7 * (5 + 7)


@pytest.mark.parametrize(
    ("pipelined", "micro_batches", "busy"), [(True, 4, 4 / 7), (True, 997, 0.997), (False, 8, 0.25)]
)
def test_busy_share_of_four_equal_stages(pipelined, micro_batches, busy):
    scopes = {str(ipu): {"ipu": ipu} for ipu in range(4)}
    strategy = emulated(scopes=scopes, enable_pipelining=pipelined, batches_per_step=micro_batches)
    assert strategy.plan(meta_chain(*[8] * 5), (torch.zeros(2, 8),)).busy_share == pytest.approx(busy)


@pytest.mark.parametrize(("layers", "verdict"), [(4, "likely_fits"), (13, "tight"), (14, "too_large")])
def test_verdicts(layers, verdict):
    arguments = meta_chain(*[4096] * (layers + 1)), (torch.zeros(1, 4096),)
    plan = emulated().plan(*arguments)
    assert (plan.verdict, plan.target.capacity) == (verdict, CAPACITY)
    assert plan.ipus[0].weights == layers * 2**26 < plan.ipus[0].low < plan.ipus[0].high
    problems = emulated().check(*arguments)
    assert [problem.kind for problem in problems] == ["memory"] * (verdict == "too_large")
    assert all("Only the compiler decides" in each.message and "enable_fp16" in each.fix for each in problems)


def test_targets_differ_in_speed_alone():
    plans = [emulated(target=name).plan(mlp(), rows(2)[:1]) for name in ("gc200", "c600", "bow")]
    assert plans[0].ipus == plans[1].ipus == plans[2].ipus
    assert plans[0].schedule.seconds > plans[1].schedule.seconds > plans[2].schedule.seconds


def test_a_shallow_pipeline_is_planned_and_says_what_stops_the_build():
    plan = plan_training(mlp(), rows(2), enable_pipelining=True, scopes={"head": {"ipu": 1}})
    assert "at least 3" in plan.problems[0].message
    assert "A build would stop" in str(plan)


def test_real_problems_are_raised():
    with pytest.raises(ik.ConfigError, match="matches no scope"):
        plan_training(mlp(), rows(2), scopes={"blocs": {"ipu": 1}})
    with pytest.raises(ik.ModelError, match="tied weight"):
        plan_training(tiny_language_model(1), text(2), enable_pipelining=True, scopes={"head": {"ipu": 1}})
