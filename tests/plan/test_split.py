"""auto_split and interleaved chunks."""

import itertools
import random

import pytest
import torch
from support.plans import (
    assert_trains_like_torch,
    chain,
    meta_chain,
    plan_training,
    text,
    tiny_language_model,
)
from support.small_models import Forward, attributes, emulated, mlp, rows
from torch import nn

import ipu_kit as ik
from ipu_kit.parallel import MixtureOfExperts
from ipu_kit.prepare.frontend import capture, lower
from ipu_kit.prepare.prepared import prepare
from ipu_kit.prepare.request import Request

AUTO = {"auto_split": True, "enable_pipelining": True, "accumulation_factor": 16, "micro_batch_size": 1}


def placed(plan):
    return [(stage.ipu, list(stage.scopes)) for stage in plan.stages]


def infer(widths, **options):
    return emulated(**{**AUTO, **options}).plan(meta_chain(*widths), (torch.zeros(1, widths[0]),))


def every_split(count, stages):
    for cuts in itertools.combinations(range(1, count), stages - 1):
        yield [range(start, end) for start, end in zip([0, *cuts], [*cuts, count])]


@pytest.mark.parametrize("seed", range(12))
def test_the_split_of_a_random_chain_is_the_brute_force_optimum(seed):
    chance = random.Random(seed)
    widths = [chance.randint(2, 60) for _ in range(chance.randint(7, 11))]
    ipus, chunks = chance.choice([(2, 1), (3, 1), (4, 1), (2, 2), (2, 3)])
    costs = [2 * before * after for before, after in zip(widths, widths[1:])]
    splits = list(every_split(len(costs), ipus * chunks))
    scopes = {}
    if seed % 2 and chunks == 1:
        ipu, pinned = chance.choice(
            [(ipu, layer) for ipu, run in enumerate(chance.choice(splits)) for layer in run]
        )
        splits, scopes = [split for split in splits if pinned in split[ipu]], {str(pinned): {"ipu": ipu}}
    best = min(max(sum(costs[layer] for layer in run) for run in split) for split in splits)
    plan = infer(widths, num_ipus=ipus, chunks_per_ipu=chunks, scopes=scopes)
    assert max(stage.flops for stage in plan.stages) == best
    assert [stage.ipu for stage in plan.stages] == list(range(ipus)) * chunks


def test_where_one_layer_dominates_the_rest_is_still_shared():
    assert infer([200, 20, 20, 20, 20, 20, 20, 20, 20, 1, 1], num_ipus=3).stages[-1].flops > 1000


def test_memory_overrules_the_fastest_split():
    def forward(self, tokens):
        return self.layers(self.table(tokens))

    with torch.device("meta"):
        model = Forward(forward, table=nn.Embedding(24_000, 4096), layers=chain(*[4096] * 9))
    fastest, fitting = (
        emulated(**AUTO, num_ipus=2, enable_fp16=half).plan(model, (torch.zeros(1, 1, dtype=torch.long),))
        for half in (True, False)
    )
    assert fastest.split == {"layers.4": {"ipu": 1}}
    assert fitting.verdict == "likely_fits"
    assert fitting.split == {"layers.2": {"ipu": 1}}


@pytest.mark.parametrize(
    ("layers", "pipelined", "fewest", "used"), [(4, False, 1, 1), (4, True, 1, 2), (24, True, 4, 4)]
)
def test_without_num_ipus_it_takes_the_fewest_that_are_likely_to_do(layers, pipelined, fewest, used):
    plan = infer([4096] * (layers + 1), enable_pipelining=pipelined)
    assert (plan.verdict, plan.fewest_ipus, len(plan.ipus)) == ("likely_fits", fewest, used)


def test_a_model_that_cannot_fit_is_still_split_and_told_how_many_it_needs():
    plan = infer([4096] * 33, num_ipus=2)
    assert (plan.verdict, plan.split, plan.fewest_ipus) == ("too_large", {"16": {"ipu": 1}}, 4)
    assert any(
        change.options.get("num_ipus") == 4 and change.verdict == "likely_fits" for change in plan.changes
    )


def test_a_tied_head_returns_to_its_embedding():
    plan = plan_training(tiny_language_model(), text(1), **AUTO, num_ipus=4)
    assert [stage.ipu for stage in plan.stages] == [0, 1, 2, 3, 0]
    assert "embed" in plan.stages[0].scopes and "head.scores" in plan.stages[-1].scopes


def test_a_small_second_head_gets_no_stage_of_its_own():
    def forward(self, tokens):
        hidden = self.layers(self.embed(tokens))
        return self.head(hidden), self.extra(hidden)

    model = Forward(
        forward,
        embed=nn.Embedding(50, 32),
        layers=chain(*[32] * 5),
        head=nn.Linear(32, 50),
        extra=nn.Linear(32, 1),
    )
    model.head.weight = model.embed.weight
    assert placed(emulated(**AUTO, num_ipus=2).plan(model, text(1)[:1]))[2:] == [(0, ["head", "extra"])]


def test_a_pin_that_is_out_of_order_is_visited_out_of_turn():
    plan = infer([8] * 9, num_ipus=2, scopes={"7": {"ipu": 0}})
    assert placed(plan) == [(0, ["0", "1", "2"]), (1, ["3", "4", "5", "6"]), (0, ["7"])]


def test_a_pinned_scope_stays_whole_whether_pinned_in_code_or_in_scopes():
    def forward(self, x):
        with ik.NameScopeHelper("pinned", ipu=1):
            x = self.layers[2](self.layers[1](self.layers[0](x)))
        return self.last(x)

    model = Forward(
        lambda self, x: forward(self, self.first(x)),
        first=chain(6, 6),
        layers=chain(*[6] * 4),
        last=chain(6, 6, 6),
    )
    plan = emulated(**AUTO, num_ipus=4).plan(model, rows(1)[:1])
    assert placed(plan) == [(0, ["first"]), (1, ["pinned"]), (2, ["last.0"]), (3, ["last.1"])]
    assert placed(plan_training(mlp(), rows(1), **AUTO, num_ipus=2, scopes={"blocks": {"ipu": 0}})) == [
        (0, ["embed", "blocks"]),
        (1, ["head", "loss"]),
    ]


def test_a_module_that_is_called_twice_is_no_cut_and_stays_on_one_ipu():
    model = Forward(
        lambda self, x: self.c(self.twice(self.b(self.twice(self.a(x))))),
        **{name: nn.Linear(6, 6) for name in ("a", "twice", "b", "c")},
    )
    plan = plan_training(model, rows(1), **AUTO, num_ipus=2)
    assert "twice" not in plan.split
    assert [len(scope.ipus) for scope in plan.scopes if scope.scope == "twice"] == [1]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"num_ipus": 4}, "cannot fill 4 stages"),
        ({"num_ipus": 2, "scopes": {"1": {"ipu": 3}}}, "need 4"),
        ({"num_ipus": 2, "scopes": {"1": {"ipu": 1, "stage": 1}}}, "numbers the stages itself"),
        ({"num_ipus": 2, "scopes": {"missing": {"ipu": 1}}}, "matches no scope"),
        ({"num_ipus": 1}, "whole model is on one IPU"),
    ],
)
def test_what_cannot_be_split_is_explained(options, complaint):
    with pytest.raises(ik.ConfigError, match=complaint):
        infer([8] * 3, **options)


def test_experts_keep_their_own_ipus_in_each_part():
    def layer():
        return MixtureOfExperts(6, [nn.Linear(6, 6) for _ in range(2)], ipus=2)

    model = Forward(lambda self, x: self.b(self.a(x).output).output, a=layer(), b=layer()).eval()
    plan = emulated(auto_split=True, num_ipus=4).plan(model, rows(4)[:1])
    assert plan.split == {"b": {"ipu": 2}}
    assert all(ipu.weights for ipu in plan.ipus)


@pytest.mark.parametrize(
    "options",
    [{"num_ipus": 4}, {"num_ipus": 2, "chunks_per_ipu": 2}, {"num_ipus": 2, "enable_pipelining": False}],
)
def test_an_automatic_split_trains_like_one_device_and_its_block_pastes(options, tmp_path):
    options = {**AUTO, "scopes": {"layers.*": {"recompute": True}}, **options}
    automatic = assert_trains_like_torch(lambda: tiny_language_model(2), text(16), **options)
    block = plan_training(tiny_language_model(2), text(1), "sgd", **options).scopes_yaml()
    (tmp_path / "cuts.yaml").write_text(block)
    scopes = ik.IpuStrategy.from_yaml(tmp_path / "cuts.yaml").scopes
    options.update(auto_split=False, chunks_per_ipu=1, scopes=scopes)
    pasted = assert_trains_like_torch(lambda: tiny_language_model(2), text(16), **options)
    assert pasted.graph.node == automatic.graph.node
    assert {attributes(node)["__ipu_number"] for node in pasted.graph.node} == set(range(options["num_ipus"]))


CHUNKS = {
    "blocks.0": {"ipu": 1, "recompute": True},
    "blocks.1": {"ipu": 0, "chunk_id": 1, "precision": "fp32", "recompute": True},
    "blocks.2": {"ipu": 1, "recompute": True},
}


def test_chunks_given_by_hand_train_like_one_device():
    options = {**AUTO, "auto_split": False, "scopes": CHUNKS}
    model = assert_trains_like_torch(mlp, rows(16), **options)
    places = {
        (attributes(node)["__pipeline_stage"], attributes(node)["__ipu_number"]) for node in model.graph.node
    }
    assert places == {(0, 0), (1, 1), (2, 0), (3, 1)}
    assert [stage.chunk_id for stage in plan_training(mlp(), rows(1), **options).stages] == [0, 0, 1, 1]


def test_inserted_nodes_carry_the_chunk_of_the_node_that_they_serve():
    model = mlp()
    model.head.bias.requires_grad_(False)
    strategy = emulated(**{**AUTO, "auto_split": False}, enable_fp16=True, scopes=CHUNKS)
    request = Request(model, rows(1), "cross_entropy", optimizer=ik.Optimizer("sgd", lr=0.1))
    nodes = prepare(strategy, lower(strategy, capture(strategy, request))).graph.nodes
    assert {"Cast", "Detach", "Identity"} <= {node.op for node in nodes}
    for node in nodes:
        assert node.placement.chunk_id == (0 if str(node.scope).startswith(("embed", "blocks.0")) else 1)
