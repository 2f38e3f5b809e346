"""The emulated PopTorch's executors, against eager PyTorch."""

import copy
import pickle
import warnings
from collections import namedtuple

import pytest
import torch
from support.small_models import Forward, assert_same_state, eager_update, mlp, rows
from torch import nn
from torch.nn import functional

import ipu_kit as ik
from ipu_kit import poptorch


class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, y=None):
        scores = self.net(x)
        return scores if y is None else (scores, functional.cross_entropy(scores, y))


def options(iterations=1, accumulation=1, replicas=1):
    made = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    made.Training.gradientAccumulation(accumulation)
    return made


def infer(function, *inputs, opts=None, **modules):
    return poptorch.inferenceModel(Forward(lambda _, *args: function(*args), **modules), opts)(*inputs)


def test_a_pipeline_with_replicas_trains_as_torch_and_inference_follows():
    model, reference = WithLoss(mlp()), mlp()
    poptorch.BeginBlock(model.net.blocks[1], ipu_id=1)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.01, loss_scaling=8.0)
    theirs = torch.optim.AdamW(reference.parameters(), lr=0.01)
    trainer = poptorch.trainingModel(model, options(1, 3, 2), optimizer)
    evaluator = poptorch.inferenceModel(model, options(2))
    for seed in range(3):
        x, y = rows(12, seed)
        before = reference(x[-4:])
        optimizer.param_groups[0]["lr"] = 0.02 + seed  # Only setOptimizer reaches the device.
        scores, loss = trainer(x, y)
        eager_update(reference, theirs, x, y)
        assert loss.shape == (2,)
        torch.testing.assert_close(scores, before)
        torch.testing.assert_close(evaluator(x), reference(x))
        optimizer.loss_scaling *= 2
        optimizer.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 0.005 / (seed + 1)
        trainer.setOptimizer(optimizer)
    assert trainer._session.device.num_ipus == 4
    assert_same_state(model.net.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    "read",
    [
        lambda model: model.state_dict(),
        lambda model: copy.deepcopy(model).state_dict(),
        lambda model: pickle.loads(pickle.dumps(model)).state_dict(),
    ],
)
def test_weights_come_to_the_host_when_they_are_read_and_not_before(read):
    model = WithLoss(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)))
    reference = copy.deepcopy(model.net)
    trainer = poptorch.trainingModel(model)
    for seed in range(2):
        trainer(*rows(4, seed))
        eager_update(reference, torch.optim.SGD(reference.parameters(), 0.01), *rows(4, seed))
    assert model.net[0].weight.shape == (3, 6) and trainer._copies_to_host == 0
    assert_same_state(read(model), WithLoss(reference).state_dict())
    assert trainer._copies_to_host == 1 and type(model.net[0].weight) is nn.Parameter


def test_training_resumes_from_a_saved_optimizer_state():
    def wrapped(model):
        optimizer = poptorch.optim.Adam(model.parameters(), lr=0.01)
        return poptorch.trainingModel(model, optimizer=optimizer), optimizer

    (first, optimizer), (second, other) = wrapped(WithLoss(mlp())), wrapped(WithLoss(mlp(seed=1)))
    second(*rows(4))
    optimizer.param_groups[0]["lr"] = 0.03
    first.setOptimizer(optimizer)
    first(*rows(4))
    second.load_state_dict(first.state_dict())
    other.load_state_dict(optimizer.state_dict())
    reference = mlp()
    theirs = torch.optim.Adam(reference.parameters(), lr=0.03)
    for seed in range(2):
        eager_update(reference, theirs, *rows(4, seed))
    second(*rows(4, 1))
    assert_same_state(second.model.net.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("mode", "period", "expected"),
    [
        ("All", None, [0, 1, 2, 3, 4, 5, 6, 7]),
        ("Final", None, [6, 7]),
        ("Sum", None, [12, 16]),
        ("EveryN", 2, [2, 3, 6, 7]),
    ],
)
def test_output_modes(mode, period, expected):
    opts = options(4, replicas=2).outputMode(poptorch.OutputMode[mode], period)
    total, same = infer(lambda x: (x.sum(), x + 0), torch.arange(8), opts=opts)
    assert total.tolist() == same.tolist() == expected and total.dtype == torch.int32


def test_an_inference_executor_can_be_put_into_eval_mode():
    executor = poptorch.inferenceModel(Forward(lambda self, x: x + self.training))
    executor.eval()
    assert executor(torch.zeros(1)) == 0


def test_structures_go_in_and_come_out():
    Pair = namedtuple("Pair", "left right")

    def forward(batch, scale):
        return {
            "pair": Pair(batch["a"] * scale, [batch["b"][1] + torch.ones(2, device="ipu")]),
            "scale": scale,
        }

    a, b = torch.randn(2, 2)
    result = infer(forward, {"a": a, "b": (None, b)}, 3)
    torch.testing.assert_close(result, {"pair": Pair(a * 3, [b + 1]), "scale": 3})


@pytest.mark.parametrize(
    ("given", "named"),
    [((torch.ones(3), 2), "shape"), ((torch.ones(2).double(), 2), "dtype"), ((torch.ones(2), 3), "value")],
)
def test_nothing_is_compiled_twice(given, named):
    executor = poptorch.inferenceModel(Forward(lambda _, x, scale: x * scale))
    executor(torch.ones(2), 2)
    with pytest.raises(poptorch.Error, match=named):
        executor(*given)
    executor.destroy()
    assert executor(*given).tolist() == (given[0] * given[1]).tolist()


def test_the_last_loss_is_trained_on_and_anchors_give_its_gradient():
    def forward(self, x):
        y = self.layer(x)
        loss = poptorch.identity_loss(functional.mse_loss(y, x) + functional.l1_loss(y, x), "none")
        return loss * 100

    x, model = torch.randn(4, 3), Forward(forward, layer=nn.Linear(3, 3))
    expected = torch.autograd.grad(model(x[2:]) / 100, model.layer.bias)[0]
    opts = options(accumulation=2)
    opts.anchorTensor("bias", "Gradient___layer.bias")
    trainer = poptorch.trainingModel(model, opts)
    trainer(x)
    torch.testing.assert_close(trainer.getAnchoredTensor("bias"), expected)
    assert "Gradient___layer.weight" in trainer.getTensorNames()


def _outside_a_block(self, x):
    with poptorch.Block(ipu_id=0):
        x = self.layer(x)
    return poptorch.identity_loss(x, "sum")


def _on_ipu(ipu):
    def forward(self, x):
        x = self.layer(x)
        poptorch.Block.start(ipu_id=ipu)
        return poptorch.identity_loss(x * x, "sum")

    return forward


def _with_popart(key, value):
    made = poptorch.Options()
    made._Popart.set(key, value)
    return made


@pytest.mark.parametrize(
    ("forward", "opts", "named"),
    [
        (lambda m, x: m.layer(x).sum(), None, "no loss"),
        (lambda m, x: (functional.l1_loss(m.layer(x), x), functional.l1_loss(x, -x)), None, "2 independent"),
        (_outside_a_block, None, "in none"),
        (_on_ipu(1), options(accumulation=2), "gradientAccumulation is 2"),
        (_on_ipu(2), options(accumulation=3), "autoRoundNumIPUs"),
        (_on_ipu(0), _with_popart("outlineTreshold", 1.0), "outlineThreshold"),
        (_on_ipu(0), _with_popart("outlineThreshold", 1), "double"),
        (lambda m, x: poptorch.for_loop(2, m.layer, [x]), None, "training"),
        (_on_ipu(0), options().setExecutionStrategy(poptorch.SerialPhasedExecution("0")), "not emulated"),
        (lambda m, x: poptorch.custom_op([x], "Cube", "custom.ops", 1, [x]), None, "not emulated"),
    ],
)
def test_what_poptorch_refuses_is_refused(forward, opts, named):
    with pytest.raises(poptorch.Error, match=named):
        poptorch.trainingModel(Forward(forward, layer=nn.Linear(3, 3)), opts)(torch.randn(6, 3))


def test_a_constant_of_the_optimizer_cannot_change():
    model = WithLoss(mlp())
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(*rows(4))
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(poptorch.Error, match="markAsVariable"):
        trainer.setOptimizer(optimizer)
    with pytest.raises(AttributeError, match="frozen"):
        trainer.options.deviceIterations(2)


def test_a_model_with_nothing_to_train_runs_and_says_so():
    model, (x, y) = WithLoss(mlp()).requires_grad_(False), rows(4)
    with pytest.warns(ik.IpuKitWarning, match="no weight"):
        torch.testing.assert_close(poptorch.trainingModel(model)(x, y), model(x, y))


def test_a_layer_may_detach_its_weights_in_its_state_dict():
    class Detaching(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, False)

    model = WithLoss(Detaching(6, 3))
    reference = copy.deepcopy(model.net)
    poptorch.trainingModel(model)(*rows(4))
    eager_update(reference, torch.optim.SGD(reference.parameters(), 0.01), *rows(4))
    assert_same_state(model.net.state_dict(), reference.state_dict())


def test_bincount_has_the_length_that_it_is_given():
    x, weights = torch.tensor([1, 1, 3]), torch.tensor([0.5, 1, 2])
    found = infer(lambda x, weights: [x.bincount(minlength=5), torch.bincount(x, weights, 5)], x, weights)
    torch.testing.assert_close(found, [x.bincount(minlength=5).int(), torch.bincount(x, weights, 5)])


@pytest.mark.parametrize(("given", "held"), [(torch.half, torch.float), (torch.float, torch.half)])
def test_a_layer_computes_in_the_type_of_its_input(given, held):
    layer, x = nn.Linear(3, 2).to(held), torch.randn(4, 3).to(given)
    executor = poptorch.inferenceModel(layer)
    expected = functional.linear(x.float(), layer.weight.float(), layer.bias.float()).to(given)
    torch.testing.assert_close(executor(x), expected, atol=2e-3 if given == torch.half else 1e-6, rtol=0)
    assert f"torch.{executor._session._prepared.graph.types['weight'].dtype}" == str(held)


def test_an_error_in_forward_keeps_its_class():
    with pytest.raises(KeyError, match="missing"):
        infer(lambda x: {}["missing"], torch.ones(2))


def test_what_only_we_can_run_draws_one_warning():
    x = torch.randn(2, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = infer(lambda x: x.tril().nan_to_num() + torch.eye(2), x)
    (message,) = [str(each.message) for each in caught if each.category is ik.IpuKitWarning]
    assert all(word in message for word in ("tril", "nan_to_num", "on the CPU", "ipu_kit's own runtime"))
    torch.testing.assert_close(result, x.tril() + torch.eye(2))


def test_control_flow_and_dynamic_slices():
    def forward(x, flag, start):
        (x,) = poptorch.for_loop(3, lambda x: x * 2, [x])
        (x,) = poptorch.cond(flag, lambda x: x.add_(1), [x], torch.neg, [x])
        return poptorch.dynamic_update(x, poptorch.dynamic_slice(x, 0, start, 2, 1), 0, start + 2, 2)

    executor, x = poptorch.inferenceModel(Forward(lambda _, *args: forward(*args))), torch.arange(6.0)
    assert executor(x, torch.tensor([True]), torch.tensor([0])).tolist() == [1, 9, 1, 9, 33, 41]
    assert executor(x, torch.tensor([False]), torch.tensor([1])).tolist() == [0, -8, -16, -8, -16, -40]
    with pytest.raises(poptorch.NotEmulatedError, match="branch"):
        infer(lambda x: poptorch.cond(x[0] > 0, lambda: x.add_(1), [], lambda: x, []), x)


def test_hints_change_the_graph_and_not_the_training():
    def forward(self, x):
        x = poptorch.serializedMatMul(x, self.a.weight.T, poptorch.MatMulSerializationMode.OutputChannels, 2)
        x = poptorch.set_available_memory(self.b(x.tanh()), 0.25)
        x = self.b(poptorch.recomputationCheckpoint(x.tanh())).tanh()
        return self.c(x)

    net = Forward(forward, a=nn.Linear(6, 4, bias=False), b=nn.Linear(4, 4), c=nn.Linear(4, 3))
    reference = copy.deepcopy(net)
    poptorch.BeginBlock(net.c, ipu_id=1)
    trainer = poptorch.trainingModel(WithLoss(net), options(accumulation=3))
    trainer(*rows(6))
    eager_update(reference, torch.optim.SGD(reference.parameters(), 0.01), *rows(6))
    assert_same_state(net.state_dict(), reference.state_dict())
    names = [
        attribute.name for node in trainer._session.onnx_model.graph.node for attribute in node.attribute
    ]
    marks = ("__serialize_matmul_factor", "__available_memory", "__recompute_output_in_backward_pass")
    assert [names.count(mark) for mark in marks] == [1, 1, 1]


def test_a_saved_executor_comes_back(tmp_path):
    model, (x, _) = WithLoss(nn.Linear(6, 3)), rows(4)
    poptorch.inferenceModel(model, poptorch.Options().useOfflineIpuTarget()).compileAndExport(
        tmp_path / "saved", x
    )
    loaded = poptorch.load(
        tmp_path / "saved", lambda opts: opts.connectionType(poptorch.ConnectionType.Always)
    )
    torch.testing.assert_close(loaded(x), model(x))


def test_lamb_steps_on_the_host_as_on_the_device():
    model, reference = WithLoss(mlp()), mlp()
    trainer = poptorch.trainingModel(model, optimizer=poptorch.optim.LAMB(model.parameters(), lr=0.01))
    theirs = poptorch.optim.LAMB(reference.parameters(), lr=0.01)
    for seed in range(2):
        trainer(*rows(4, seed))
        eager_update(reference, theirs, *rows(4, seed))
    assert_same_state(model.net.state_dict(), reference.state_dict())
