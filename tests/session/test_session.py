import numpy as np
import onnx.parser
import pytest
import torch
from support.small_models import Forward, assert_same_state, emulated, mlp, rows
from torch import nn

import ipu_kit as ik


def trainer(model=None, **options):
    strategy = emulated(**{"micro_batch_size": 2, "accumulation_factor": 2, "random_seed": 0, **options})
    return strategy.build(
        model or mlp(), rows(2), loss="cross_entropy", optimizer=ik.Optimizer("adamw", lr=0.01)
    )


def noisy_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))


def train(session, steps):
    return [session.run(*rows(session.samples_per_step, step))["loss"].tolist() for step in steps]


def test_inference_keeps_row_order_and_the_kind_of_array():
    model, x = mlp(), rows(24)[0]
    strategy = emulated(
        micro_batch_size=2, accumulation_factor=3, replicated_graph_count=2, batches_per_step=2
    )
    with strategy.build(model, (x,)) as session:
        assert session.samples_per_step == 24
        first, second = session.run(x.numpy())["output"], session.run(x=x)["output"]
    assert isinstance(first, np.ndarray)
    torch.testing.assert_close(second, model(x).detach())
    np.testing.assert_array_equal(first, second)
    assert not np.shares_memory(first, second.numpy())


def test_an_axis_that_only_has_the_batchs_size_is_not_taken_for_it():
    model = Forward(lambda m, x: {"rows": x * 2, "mean": x.mean(0), "turned": x.t(), "best": x.argmax(1)})
    x = torch.randn(8, 4)
    with emulated(micro_batch_size=4, batches_per_step=2).build(model, (x,)) as session:
        result = session.run(x)
        predicted = session.predict(x[:7])
    stacked = {"mean": x.reshape(2, 4, 4).mean(1), "turned": x.reshape(2, 4, 4).transpose(1, 2)}
    torch.testing.assert_close(result, {**model(x), **stacked})
    torch.testing.assert_close(predicted, model(x[:7]))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_predict_finds_the_rows_on_any_axis(size):
    def forward(m, x):
        sequence, (hidden, _) = m.lstm(x)
        return {"hidden": hidden, "tokens": sequence.flatten(0, 1), "score": sequence[:, -1, :1].squeeze()}

    model, x = Forward(forward, lstm=nn.LSTM(4, 3, num_layers=2, batch_first=True)), torch.randn(5, 3, 4)
    with emulated(micro_batch_size=size, batches_per_step=2).build(model, (x,)) as session, torch.no_grad():
        torch.testing.assert_close(session.predict(x), model(x))


def test_without_batching_options_shapes_are_taken_as_they_are():
    model, inputs = Forward(lambda m, a, b: (a @ b, a.sum())), (torch.randn(2, 5), torch.randn(5, 3))
    with emulated().build(model, inputs) as session:
        torch.testing.assert_close(tuple(session.run(*inputs).values()), model(*inputs))
    with pytest.raises(ik.ModelError, match="Axis 0 of every input"):
        emulated(batches_per_step=2).build(model, (inputs[0], torch.tensor(1.0)))


@pytest.mark.parametrize("count", [1, 5, 12, 17])
def test_predict_keeps_padding_out_of_results_and_the_loss(count):
    model, (x, y) = mlp(), rows(count)
    with emulated(micro_batch_size=3, batches_per_step=2).build(
        model, (x, y), loss="cross_entropy"
    ) as session:
        result = session.predict(x, y)
    expected = model(x).detach()
    torch.testing.assert_close(result, {"output": expected, "loss": nn.functional.cross_entropy(expected, y)})


def test_the_target_may_stand_anywhere_in_a_dict():
    model, (x, y) = mlp(), rows(4)
    with emulated().build(model, {"answer": y, "x": x}, loss=nn.CrossEntropyLoss()) as session:
        assert session.input_names == ["answer", "x"]
        assert session.run(y, x)["loss"] == pytest.approx(nn.functional.cross_entropy(model(x), y).item())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda x, y: (x[:3], y[:3]),
            r"3 rows, but a call takes 4 \(micro_batch_size 2 x accumulation_factor 2",
        ),
        (lambda x, y: (x[:, :5], y), r"shape \[4, 5\].*built for \[4, 6\]"),
        (lambda x, y: (x, y.float()), "must be int64"),
        (lambda x, y: (x.long(), y), "must be float32"),
        (lambda x, y: (x,), "takes the inputs x, target"),
        (lambda x, y: ([x, y],), r"run\(\*batch\)"),
        (lambda x, y: (x, y * 0 + 3), "holds 3, but the loss takes only 0 to 2"),
        (lambda x, y: (x, y + 2**40), "does not fit"),
        (lambda x, y: ("text", y), "real numbers"),
        (lambda x, y: (x, None), "real numbers"),
    ],
)
def test_wrong_inputs_are_named_and_change_nothing(change, message):
    with trainer() as session:
        with pytest.raises(ik.ModelError, match=message):
            session.run(*change(*rows(4)))
        assert session.step == 0
        assert_same_state(session.state_dict(), mlp().state_dict(), 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": None}, "needs an example"),
        ({"inputs": 3}, "tuple or a dict"),
        ({"loss": "crossentropy"}, "Did you mean 'cross_entropy'"),
        ({"loss": nn.CrossEntropyLoss}, "Pass an instance"),
        ({"loss": "mse"}, r"needs a target of shape \[2, 3\]"),
        ({"loss": None, "inputs": rows(2)[:1]}, "Training needs a loss"),
        ({"inputs": rows(2)[:1]}, "needs the target"),
        ({"outputs": ["outputs"]}, "Did you mean 'output'"),
        ({"optimizer": "adam"}, "optimizer"),
        ({"model": 42}, "int"),
    ],
)
def test_wrong_arguments_to_build_are_named(arguments, message):
    arguments = {
        "model": mlp(),
        "inputs": rows(2),
        "loss": "cross_entropy",
        "optimizer": ik.Optimizer("sgd"),
        **arguments,
    }
    with pytest.raises(ik.IpuKitError, match=message):
        emulated().build(**arguments)
    assert len(emulated().check(**arguments)) == 1


@pytest.mark.parametrize("options", [{}, {"mesh": [2], "scopes": {"table": {"shard": {"weight": [0, -1]}}}}])
def test_an_index_out_of_range_is_stopped_on_the_host(options):
    embedding = Forward(lambda m, ids: m.table(ids), table=nn.Embedding(6, 2))
    with emulated(**options).build(embedding, (torch.tensor([1, 2]),)) as session:
        for index in (6, -1):
            with pytest.raises(ik.ModelError, match=f"holds {index}, but 'table' takes only 0 to 5"):
                session.run(torch.tensor([1, index]))


def test_plain_indexing_may_count_from_the_end():
    model = Forward(lambda m, ids: m.table[ids], table=nn.Parameter(torch.arange(6.0)))
    with emulated().build(model, (torch.tensor([1, 2]),)) as session:
        assert session.run(torch.tensor([-6, -1]))["output"].tolist() == [0, 5]
        with pytest.raises(ik.ModelError, match="takes only -6 to 5"):
            session.run(torch.tensor([-7, 0]))


def test_the_model_is_unchanged_until_sync():
    model = noisy_model()
    with trainer(model) as session:
        train(session, range(2))
        assert_same_state(model.state_dict(), noisy_model().state_dict(), 0)
        session.sync()
        assert_same_state(model.state_dict(), session.state_dict(), 0)
    assert model[1].num_batches_tracked == 4
    with pytest.raises(ik.DeviceError, match="closed"):
        session.sync()


def test_sync_does_not_round_weights_that_were_not_trained():
    model = mlp()
    model.embed.requires_grad_(False)
    with trainer(model, enable_fp16=True) as session:
        train(session, range(1))
        session.sync()
    assert torch.equal(model.embed.weight, mlp().embed.weight)
    assert not torch.equal(model.head.weight, mlp().head.weight)


def test_loading_weights_keeps_the_optimizers_state():
    with trainer() as session, trainer() as untouched:
        train(session, range(2)), train(untouched, range(2))
        session.load_state_dict(session.state_dict())
        assert train(session, range(2, 4)) == train(untouched, range(2, 4))


def test_a_state_dict_that_does_not_fit_is_refused_whole():
    state = {**mlp(seed=1).state_dict(), "head.weight": torch.zeros(2), "head.bais": torch.zeros(3)}
    del state["head.bias"]
    with trainer() as session:
        with pytest.raises(
            ik.CheckpointError, match=r"lacks 'head.bias'.*'head.bais'.*'head.weight' has shape"
        ):
            session.load_state_dict(state)
        assert_same_state(session.state_dict(), mlp().state_dict(), 0)


def test_a_changed_constant_cannot_be_loaded():
    model = Forward(lambda m, x: x[:, m.order])
    model.register_buffer("order", torch.tensor([2, 0, 1]))
    with emulated().build(model, rows(2)[:1]) as session:
        session.load_state_dict(session.state_dict())
        with pytest.raises(ik.CheckpointError, match="'order' differs from the constant"):
            session.load_state_dict({"order": torch.tensor([0, 1, 2])})


def test_an_onnx_models_integers_are_in_its_state_dict_and_may_be_left_out():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[2] x) => (float[2] y) <int64[2] order = {1, 0}, float[2] w = {1, 2}> {
            picked = Gather(x, order)  y = Mul(picked, w) }""")
    with emulated().build(model) as session:
        assert session.state_dict()["order"].tolist() == [1, 0]
        session.load_state_dict({"w": torch.tensor([10.0, 20.0])})
        assert session.run(torch.tensor([3.0, 4.0]))["y"].tolist() == [40, 60]


@pytest.mark.parametrize(
    "options", [{}, {"enable_fp16": True, "enable_stochastic_rounding": True, "loss_scaling": "auto"}]
)
def test_saving_loading_and_detaching_do_not_disturb_a_run(tmp_path, options):
    with trainer(noisy_model(), **options) as plain:
        expected, weights = train(plain, range(6)), plain.state_dict()
    with trainer(noisy_model(), **options) as session:
        losses = train(session, range(2))
        session.detach()
        losses += train(session, range(2, 3))
        session.save(tmp_path / "run", extra={"rows": 12})
        assert losses + train(session, range(3, 6)) == expected
    with trainer(noisy_model(seed=1), **options, random_seed=1) as resumed:
        assert resumed.load(tmp_path / "run") == {"rows": 12}
        assert train(resumed, range(3, 6)) == expected[3:]
        assert resumed.step == 6
        assert_same_state(resumed.state_dict(), weights, 0)


def test_a_checkpoint_loads_under_another_placement_replica_count_and_precision(tmp_path):
    with trainer(accumulation_factor=6) as session:
        train(session, range(2))
        session.save(tmp_path)
        expected = np.mean(train(session, range(2, 4)), axis=1)
    other = {
        "accumulation_factor": 3,
        "replicated_graph_count": 2,
        "enable_pipelining": True,
        "scopes": {"head": {"ipu": 1}},
    }
    for options, tolerance in ((other, 1e-6), ({**other, "enable_fp16": True, "loss_scaling": 128}, 3e-3)):
        with trainer(mlp(seed=1), **options) as resumed:
            resumed.load(tmp_path)
            np.testing.assert_allclose(np.mean(train(resumed, range(2, 4)), axis=1), expected, atol=tolerance)


def test_a_stream_too_large_for_the_host_link_is_a_problem():
    model = Forward(lambda m, x: x.expand(-1, 2**16, 6) * 2)
    (problem,) = emulated(micro_batch_size=100).check(model, (torch.ones(1, 1, 6),))
    assert (problem.kind, "'output' takes 150 MiB" in problem.message) == ("stream", True)
