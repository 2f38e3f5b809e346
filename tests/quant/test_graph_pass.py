"""Quantised sessions against eager PyTorch on weights that are rounded here, by the formula."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from support.sharded_models import SwiGLU, TiedModel, ipus_of, sgd, strategy
from torch import nn

import ipu_kit as ik


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rounded(weight, bits=8, group_size=-1):
    """`weight` is [outputs, inputs]."""
    groups = weight.detach().split(weight.shape[1] if group_size < 0 else group_size, dim=1)
    steps = [group.abs().amax(dim=1, keepdim=True) / (2 ** (bits - 1) - 1) for group in groups]
    return torch.cat([(group / step).round() * step for group, step in zip(groups, steps)], dim=1)


def with_rounded(model, names, **setting):
    model = copy.deepcopy(model)
    for name in names:
        model.get_parameter(name).data = rounded(model.get_parameter(name), **setting)
    return model


def mlp():
    return nn.Sequential(nn.Linear(128, 131), nn.Tanh(), nn.Linear(131, 7), nn.Linear(7, 3))


@pytest.mark.parametrize("shape", [(4, 128), (4, 2, 128)])
@pytest.mark.parametrize("group_size", [-1, 64, 128])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_session_runs_on_the_rounded_weights(bits, group_size, shape):
    model, x, setting = mlp(), torch.randn(shape), {"bits": bits, "group_size": group_size}
    expected = with_rounded(model, ["0.weight", "2.weight", "3.weight"], **setting)
    with strategy(scopes={"*": {"quantize": setting}}).build(model, (x,)) as session:
        torch.testing.assert_close(session.run(x)["output"], expected(x))
        torch.testing.assert_close(dict(session.state_dict()), dict(expected.state_dict()))
        stored = [numpy_helper.to_array(tensor) for tensor in session.onnx_model.graph.initializer]
        first = session.quantization[0]
    integers = [array.nbytes for array in stored if array.dtype.kind != "f"]
    assert sorted(integers) == ([21, 917, 16768] if bits == 8 else [12, 462, 8384])
    assert max(array.size for array in stored if array.dtype.kind == "f") <= 2 * 131
    scales = 4 * 131 * (2 if group_size == 64 else 1)
    assert (first.name, first.bits, first.group_size) == ("0.weight", bits, group_size)
    assert (first.bytes_before, first.bytes_after) == (128 * 131 * 4, max(integers) + scales)
    error = (expected[0].weight - model[0].weight).norm() / model[0].weight.norm()
    assert first.relative_error == pytest.approx(error.item(), rel=1e-3)


def test_loading_requantises():
    x, other = torch.randn(4, 128), mlp()
    scopes = {"*": {"quantize": "int4"}, "2": {"quantize": False}}
    with strategy(scopes=scopes).build(mlp(), (x,)) as session:
        session.load_state_dict(other.state_dict())
        expected = with_rounded(other, ["0.weight", "3.weight"], bits=4)
        torch.testing.assert_close(session.run(x)["output"], expected(x))


def test_fp16():
    model, x = mlp(), torch.randn(4, 128)
    with strategy(enable_fp16=True, scopes={"0": {"quantize": "int4"}}).build(model, (x,)) as session:
        expected = with_rounded(model, ["0.weight"], bits=4)(x)
        torch.testing.assert_close(session.run(x)["output"], expected, rtol=0, atol=2e-3)


def test_a_tied_embedding_reads_the_quantised_table():
    model, (ids, _) = TiedModel(), TiedModel.batch()
    with strategy(scopes={"head": {"quantize": "int8"}}).build(model, (ids,)) as session:
        torch.testing.assert_close(session.run(ids)["output"], with_rounded(model, ["head.weight"])(ids))


def test_shards_are_quantised_where_they_are():
    model, (x, _) = SwiGLU(), SwiGLU.batch()
    scopes = {"gate": {"shard": {"weight": [0, -1]}, "quantize": "int8", "serialize": 2}}
    with strategy(mesh=[2], scopes=scopes, enable_pipelining=True).build(model, (x,)) as session:
        expected = with_rounded(model, ["gate.weight"])
        torch.testing.assert_close(session.run(x)["output"], expected(x))
        torch.testing.assert_close(dict(session.state_dict()), dict(expected.state_dict()))
        assert ipus_of(session.onnx_model.graph, "Cast") == [0, 1]
        assert [(layer.name, layer.bytes_after) for layer in session.quantization] == [("gate.weight", 144)]


@pytest.mark.parametrize("op", ["MatMul", "Gemm"])
def test_an_onnx_model(op):
    weight, x = torch.randn(5, 70), np.random.default_rng(0).normal(size=(3, 70)).astype(np.float32)
    stored, attrs = (weight, {"transB": 1}) if op == "Gemm" else (weight.T, {})
    graph = helper.make_graph(
        [helper.make_node(op, ["x", "w"], ["y"], f"/fc/{op}", **attrs)],
        "linear",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [3, 70])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [3, 5])],
        [numpy_helper.from_array(stored.numpy(), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    setting = {"bits": 4, "group_size": 64}
    with strategy(scopes={"fc": {"quantize": setting}}).build(model) as session:
        np.testing.assert_allclose(session.run(x)["y"], x @ rounded(weight, **setting).T.numpy(), atol=1e-5)


def test_the_plan_counts_integers_without_any_values():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 4096, bias=False))
    plan = strategy(scopes={"0": {"quantize": "int4"}}).plan(model, (torch.zeros(1, 4096),)).to_dict()
    assert plan["ipus"][0]["weights"] == 4096 * 4096 // 2 + 4096 * 4


@pytest.mark.parametrize(
    ("scopes", "message"),
    [
        ({"norm": {"quantize": "int8"}, "head": {"quantize": "int8"}}, "norm: `quantize` has no effect"),
        ({"embed": {"quantize": False}, "head": {"quantize": "int8"}}, "'embed' shares it"),
    ],
)
def test_what_cannot_be_quantised_is_refused(scopes, message):
    with pytest.raises(ik.ConfigError, match=message):
        strategy(scopes=scopes).build(TiedModel(), TiedModel.batch()[:1])


def test_training_and_nan_are_refused():
    model, quantized = SwiGLU(), strategy(scopes={"up": {"quantize": "int8"}})
    with pytest.raises(ik.ConfigError, match="one that is trained cannot be quantised"):
        quantized.build(model, model.batch(), loss="mse", optimizer=sgd(model.parameters()))
    model.up.weight.data[0, 0] = float("nan")
    with pytest.raises(ik.ConfigError, match="holds NaN"):
        quantized.build(model, model.batch()[:1])


def test_a_weight_without_a_scale_is_refused_on_loading():
    model = mlp()
    with strategy(scopes={"0": {"quantize": "int8"}}).build(model, (torch.randn(4, 128),)) as session:
        state = {**model.state_dict(), "0.weight": torch.full((131, 128), torch.nan)}
        with pytest.raises(ik.CheckpointError, match=r"'0\.weight'.*NaN"):
            session.load_state_dict(state)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(64, 64).requires_grad_(False)
        self.down, self.up = nn.Linear(64, 2, bias=False), nn.Linear(2, 64, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("pipelined", [False, True])
def test_adapters_train_over_frozen_quantised_weights(bits, pipelined, tmp_path):
    torch.manual_seed(0)
    model, x, y = nn.Sequential(Adapted(), Adapted(), Adapted()), torch.randn(6, 64), torch.randn(6, 64)
    reference = copy.deepcopy(model)
    for layer in reference:
        integers, scale = ik.quant.weight_quantize(layer.base.weight.T.numpy(), f"int{bits}")
        layer.base.weight.copy_(torch.from_numpy(ik.quant.weight_dequantize(integers, scale, f"int{bits}")).T)
    scopes = {"*": {"quantize": f"int{bits}"}, **({"2": {"ipu": 1}} if pipelined else {})}
    options = {"micro_batch_size": 2, "accumulation_factor": 3, "enable_pipelining": pipelined}
    arguments = {"loss": "mse", "optimizer": torch.optim.SGD(model.parameters(), 1.0)}
    optimizer = torch.optim.SGD(reference.parameters(), 1.0)
    with strategy(scopes=scopes, **options).build(model, (x, y), **arguments) as session:
        assert [layer.name for layer in session.quantization] == [f"{n}.base.weight" for n in range(3)]
        for _ in range(2):
            session.run(x, y)
            optimizer.zero_grad()
            nn.functional.mse_loss(reference(x), y).backward()
            optimizer.step()
        state = session.state_dict()
        bases = {name: weight for name, weight in model.state_dict().items() if "base" in name}
        torch.testing.assert_close(state, {**reference.state_dict(), **bases})
        session.save(tmp_path / "saved")
        session.load(tmp_path / "saved")
        torch.testing.assert_close(session.state_dict(), state, rtol=0, atol=0)
