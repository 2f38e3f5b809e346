"""Inputs that are nested or differ in their first axis, marked losses, and the modules' own modes."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass

import onnx.parser
import pytest
import torch
from support.small_models import Forward, assert_same_state, emulated, mlp, rows
from torch import nn

import ipu_kit as ik
from ipu_kit.testing import assert_matches_torch

NODES, EDGES, GRAPHS = 7, 9, 3


def graph_network():
    def forward(self, x, edges, graph_of_node, y):
        hidden = self.first(x)
        hidden = hidden.index_add(0, edges[1], hidden[edges[0]]).tanh()
        scores = self.last(torch.zeros(GRAPHS, 8).index_add(0, graph_of_node, hidden))
        return {"hidden": hidden, "logits": scores, "loss": nn.functional.cross_entropy(scores, y)}

    torch.manual_seed(0)
    return Forward(forward, first=nn.Linear(4, 8), last=nn.Linear(8, 2))


def graphs(seed):
    torch.manual_seed(seed)
    sizes = ((NODES, (2, EDGES)), (GRAPHS, (NODES,)), (2, (GRAPHS,)))
    return torch.randn(NODES, 4), *(torch.randint(*size) for size in sizes)


@pytest.mark.parametrize(("size", "whole_step"), [(None, False), (GRAPHS, False), (GRAPHS, True)])
def test_each_input_is_split_by_the_number_of_micro_batches(size, whole_step):
    model, reference, batches = graph_network(), graph_network(), [graphs(seed) for seed in range(4)]
    step = [torch.cat(parts) for parts in zip(*batches)]
    strategy = emulated(micro_batch_size=size, accumulation_factor=2, replicated_graph_count=2)
    arguments = {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "outputs": ["hidden", "logits"]}
    assert_matches_torch(model, batches[0], strategy, **arguments)
    with strategy.build(model, step if whole_step else batches[0], **arguments) as session:
        result, state = session.run(*step), session.state_dict()
        with pytest.raises(ik.ModelError, match="4 micro-batches of 2"):
            session.run(step[0], batches[0][1], *step[2:])
    expected = [reference(*batch) for batch in batches]
    for name in ("hidden", "logits"):
        torch.testing.assert_close(result[name], torch.cat([each[name] for each in expected]))
    torch.stack([each["loss"] for each in expected]).mean().backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    assert_same_state(state, reference.state_dict())


def test_unequal_first_axes_are_not_cut_to_a_micro_batch_size():
    (problem,) = emulated(micro_batch_size=5).check(graph_network(), graphs(0))
    assert "leave micro_batch_size out" in problem.message


@dataclass(frozen=True)
class Pair:
    left: torch.Tensor
    right: list


class Nested(nn.Module):
    def forward(self, batch, pair):
        return batch["x"] * batch["scale"] - batch["y"] + pair.left * pair.right[0] - pair.right[1]


def nested(count):
    a, b, c, d, e = torch.randn(5, count, 3)
    return {"x": a, "scale": 2, "y": b}, Pair(c, [d, e])


def test_nested_inputs_are_taken_by_position_by_name_or_flat():
    (batch, pair), strategy = nested(4), emulated(micro_batch_size=2, batches_per_step=2)
    expected = {"output": Nested()(batch, pair)}
    assert strategy.check(Nested(), nested(1), verify=True) == []
    with strategy.build(Nested(), nested(1)) as session:
        assert session.input_names == ["batch_x", "batch_y", "pair_left", "pair_right_0", "pair_right_1"]
        torch.testing.assert_close(session.run(dict(reversed(batch.items())), pair), expected)
        torch.testing.assert_close(session.predict(pair=pair, batch=batch), expected)
        torch.testing.assert_close(session.run(batch["x"], batch["y"], pair.left, *pair.right), expected)


def test_an_onnx_model_takes_nested_inputs():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        g (float[2] batch_x, float[2] batch_y_0) => (float[2] z) { z = Sub(batch_x, batch_y_0) }""")
    batch = {"x": torch.rand(2), "y": [torch.rand(2)]}
    for example in ({"batch": batch}, (batch,)):
        with emulated().build(model, example) as session:
            torch.testing.assert_close(session.run(batch)["z"], batch["x"] - batch["y"][0])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_marked_loss_need_not_be_returned(reduction):
    def forward(self, x, y):
        scores = self.model(x)
        inner = ik.identity_loss(nn.functional.cross_entropy(scores, y, reduction="none"), "none")
        self.keep(ik.identity_loss(inner + scores.square().sum(1), reduction))
        return scores

    losses, (x, y) = [], rows(4)
    model = Forward(forward, model=mlp(), keep=lambda loss: None)
    reference = Forward(forward, model=mlp(), keep=losses.append)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert emulated().check(model, (x, y), optimizer=optimizer, verify=True) == []
    with emulated().build(model, (x, y), optimizer=optimizer) as session:
        result, state = session.run(x, y), session.state_dict()
    reference(x, y)
    losses[0].sum().backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    torch.testing.assert_close(result["loss"][0], losses[0].sum())
    assert_same_state(state, reference.state_dict())


def test_two_independent_losses_are_refused():
    model = Forward(lambda self, x: [ik.identity_loss(part) for part in self.model(x).chunk(2)], model=mlp())
    (problem,) = emulated().check(model, rows(4)[:1], optimizer=ik.Optimizer("sgd"))
    assert "2 independent losses" in problem.message


def test_an_observed_module_is_read_before_a_later_layer_writes_to_it():
    model, x = nn.Sequential(nn.Linear(6, 4), nn.Identity(), nn.ReLU(inplace=True)), rows(5)[0]
    with emulated().build(model, (x,), observe=["1"]) as session:
        torch.testing.assert_close(session.run(x), {"output": model(x), "1": model[0](x)})


@pytest.mark.parametrize("trains", [True, False])
def test_modules_keep_their_modes_on_request(trains):
    model, (x, y) = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)).train(not trains), rows(8)
    reference = copy.deepcopy(model)
    arguments = {
        "loss": "cross_entropy",
        "outputs": ["output"],
        "optimizer": ik.Optimizer("sgd") if trains else None,
    }
    with nullcontext() if trains else pytest.warns(ik.IpuKitWarning, match="stay as they are"):
        session = emulated(keep_module_modes=True).build(model, (x, y), **arguments)
    torch.testing.assert_close(session.run(x, y)["output"], reference(x))
    torch.testing.assert_close(session.state_dict()["1.running_var"], torch.ones(3))


def test_dropout_in_train_mode_drops_in_inference_too():
    x = torch.ones(2000)
    with emulated(keep_module_modes=True).build(nn.Dropout(0.25), (x,)) as session:
        assert (session.run(x)["output"] == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
