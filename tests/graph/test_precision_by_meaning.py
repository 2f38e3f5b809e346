"""What stays out of fp16 because of what it means: integers, coordinates, guards and masks."""

import copy

import numpy as np
import onnx.parser
import pytest
import torch
from onnx import TensorProto
from support.small_models import Forward, emulated
from torch import nn
from torch.nn import functional

import ipu_kit as ik


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_close_in_half(function, *inputs, tolerance=3e-3, **members):
    model = Forward(function, **members)
    with emulated(enable_fp16=True).build(model, inputs) as session:
        result, expected = session.run(*inputs)["output"], model(*inputs).detach()
    torch.testing.assert_close(result, expected, atol=tolerance * expected.abs().max().item(), rtol=0)


def assert_trains_in_half(model, *inputs, loss_scaling=256):
    reference = copy.deepcopy(model)
    loss = reference(*inputs)
    loss.backward()
    strategy = emulated(enable_fp16=True, loss_scaling=loss_scaling)
    with strategy.build(model, inputs, optimizer=ik.Optimizer("sgd", lr=1e-3, momentum=0.9)) as session:
        assert session.run(*inputs)["loss"].item() == pytest.approx(loss.item(), rel=1e-2, abs=1e-3)
        state = session.optimizer_state_dict()["state"]
    for index, weight in enumerate(reference.parameters()):
        tolerance = 2e-2 * weight.grad.abs().max().item()
        torch.testing.assert_close(state[index]["momentum_buffer"], weight.grad, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, n, x: (n.float() - n[:, :1].float()) * x,
        lambda m, n, x: n / 100_000 + x,
        lambda m, n, x: n.float().remainder(7) + x,
        lambda m, n, x: (n.float() * 0.5).floor().long() - n // 2 + x,
        lambda m, n, x: x / n.sum(1, keepdim=True),
        lambda m, n, x: (n > 0).float().repeat(1, 1111).cumsum(1)[:, -4:] - 4440 + x,
        lambda m, n, x: m.linear(n.float()),
        lambda m, n, x: n.float().masked_fill(x > 1, -1e9).softmax(-1),
    ],
)
def test_large_integers_keep_their_value(function):
    n = torch.tensor([[70_001, 70_002, 70_004, 70_003], [4097, 4099, 4098, 4101]])
    assert_close_in_half(function, n, torch.randn(2, 4), linear=nn.Linear(4, 3))


def test_a_float_input_that_is_an_index_is_not_rounded():
    position = torch.tensor([2049.0, 4097.0])
    assert_close_in_half(lambda m, at: m.table(at.long()), position, table=nn.Embedding(5000, 2))


def test_integer_sums_are_scaled_before_they_meet_fp16():
    model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 13]>
    g (float[1, 4] x) => (float[1, 1] y) <int8[4, 1] w = {127, 127, 127, 127}, float w_scale = {0.01}> {
        q, x_scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)
        wide = Cast<to = 1>(sums)
        scale = Mul(x_scale, w_scale)
        y = Mul(wide, scale)
    }""")
    with emulated(enable_fp16=True).build(model) as session:
        assert session.run(np.ones((1, 4), np.float32))["y"].item() == pytest.approx(4 * 1.27, rel=2e-3)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_sampling_positions_are_exact(mode):
    image, grid = torch.randn(1, 1, 256, 256), 2 * torch.rand(1, 8, 8, 2) - 1
    assert_close_in_half(
        lambda m, *pair: functional.grid_sample(*pair, mode, align_corners=False), image, grid
    )


def test_an_affine_grid_is_exact():
    def warp(m, image, theta):
        grid = functional.affine_grid(theta, [1, 1, 8, 8], align_corners=False)
        return functional.grid_sample(image, grid, align_corners=False)

    assert_close_in_half(warp, torch.randn(1, 1, 256, 256), torch.rand(1, 2, 3) - 0.5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z: -(1 - z.sigmoid() + 1e-15).log(),
        lambda z: -(1 - z.sigmoid() + 1e-4).log(),
        lambda z: -(1 - z.sigmoid().clamp(1e-7, 1 - 1e-7)).log(),
        lambda z: -(-z.sigmoid() * (1 - 1e-6)).log1p(),
        lambda z: -(3 * z).softmax(-1).clamp(min=1e-20).log(),
        lambda z: (z / 2).tanh().clamp(-0.9999, 0.9999).atanh(),
        lambda z: (z / 2).tanh().clamp(max=1 - 1e-5).acos(),
        lambda z: (1 + (2 * z).exp()).log(),
        lambda z: functional.binary_cross_entropy(z.sigmoid(), torch.zeros_like(z), reduction="none"),
    ],
)
def test_a_guard_holds_where_a_function_saturates(loss):
    model = Forward(lambda m, x: loss(x * m.weight).mean(), weight=nn.Parameter(torch.tensor([9.0, -2.0])))
    assert_trains_in_half(model, torch.ones(2, 2))


@pytest.mark.parametrize(
    "guarded",
    [
        functional.normalize,
        lambda h: functional.normalize(h, p=1),
        lambda h: h / (h.norm(dim=1, keepdim=True) + 1e-6),
        lambda h: h / torch.where(h.norm(dim=1, keepdim=True) > 1e-8, h.norm(dim=1, keepdim=True), 1e-8),
        lambda h: h * torch.rsqrt(h.pow(2).mean(1, keepdim=True) + 1e-12),
        lambda h: functional.cosine_similarity(h, h.roll(1, 1) + 1).unsqueeze(1),
        lambda h: functional.layer_norm(h, [8], eps=1e-12),
        lambda h: functional.layer_norm(functional.layer_norm(h, [8]) * h.new_tensor(range(8)), [8]),
        lambda h: 100 * h * torch.rsqrt(h.pow(2).mean(1, keepdim=True) + 1e-6),
        lambda h: torch.atan2(h, h.roll(1, 1).abs() + 1e-7),
        lambda h: (h.abs() + 1e-10).log() * (h != 0),
        lambda h: (h.relu().sum(1, keepdim=True) + 1e-12).sqrt(),
    ],
)
def test_a_row_of_zeros_leaves_the_gradients_finite(guarded):
    model = Forward(lambda m, x, y: (guarded(m.project(x)) * y).mean(), project=nn.Linear(8, 8, bias=False))
    x = torch.randn(4, 8)
    x[1] = 0
    assert_trains_in_half(model, x, torch.randn(4, 8))


def test_an_epsilon_in_a_buffer_guards():
    model = Forward(lambda m, x: x / (x.sum(1, keepdim=True) + m.epsilon))
    model.register_buffer("epsilon", torch.tensor(1e-10))
    with emulated(enable_fp16=True).build(model, (torch.ones(1, 2),)) as session:
        assert session.run(torch.zeros(1, 2))["output"].tolist() == [[0, 0]]


def attend(m, x, mask):
    for _ in range(2):
        x = (x @ x.transpose(1, 2) + mask).softmax(-1) @ x
    return x[:, 1:]


def left_padded(fill):
    visible = torch.ones(1, 4, 4).tril().bool()
    visible[..., 0] = False
    return torch.zeros(1, 4, 4).masked_fill(~visible, fill)


@pytest.mark.parametrize("fill", [-1e4, -65504, -1e5, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("source", ["input", "buffer", "constant"])
def test_a_mask_of_any_size_masks(source, fill):
    x, mask = torch.randn(1, 4, 3), left_padded(fill)
    x[0, 0] *= -20
    model = Forward(lambda m, x, *given: attend(m, x, given[0] if given else m.mask))
    model.register_buffer("mask", mask, persistent=source == "buffer")
    inputs = (x, mask) if source == "input" else (x,)
    with emulated(enable_fp16=True).build(model, inputs) as session:
        torch.testing.assert_close(session.run(*inputs)["output"], model(*inputs), atol=2e-2, rtol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, keep: torch.where(keep, x.abs() * 2e4, 1e10).amin(1),
        lambda m, x, keep: x.masked_fill(~keep, -1e9),
        lambda m, x, keep: (x.masked_fill(~keep, -1e9) < -1e8).float(),
        lambda m, x, keep: functional.pad(x, (1, 0), value=-1e30).softmax(-1),
    ],
)
def test_a_large_constant_keeps_its_value_unless_only_a_softmax_sees_it(function):
    assert_close_in_half(function, torch.tensor([[2.0, 1.0], [3.0, 2.5]]), torch.tensor([[True, False]] * 2))


@pytest.mark.parametrize(
    "bias",
    [
        lambda keep: (1 - keep.float()) * torch.finfo(torch.float32).min,
        lambda keep: (1 - keep.float()) * -10_000,
        lambda keep: (1 - keep.float()).masked_fill(keep == 0, -1e9),
    ],
)
def test_a_mask_from_integers_leaves_attention_in_fp16(bias):
    model = Forward(lambda m, x, keep: (x @ x.T + bias(keep)).softmax(-1))
    with emulated(enable_fp16=True).build(model, (torch.randn(4, 8), torch.ones(4, 4).long())) as session:
        assert session.onnx_model.graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT16


def large_variance():
    model = nn.Sequential(nn.BatchNorm1d(2)).eval()
    model[0].running_var.fill_(1e6)
    return model


def test_a_weight_beyond_fp16_is_named_with_a_fix_that_works():
    model, x = large_variance(), torch.tensor([[1000.0, 2000.0]] * 2)
    (problem,) = emulated(enable_fp16=True).check(model, (x,))
    assert (problem.kind, problem.scope) == ("dtype", "0")
    assert "'0.running_var' reaches 1e+06" in problem.message
    assert '{"0": {"precision": "fp32"}}' in problem.fix
    with pytest.raises(ik.ModelError, match="running_var"):
        emulated(enable_fp16=True).build(model, (x,))
    with emulated(enable_fp16=True, scopes={"0": {"precision": "fp32"}}).build(model, (x,)) as session:
        torch.testing.assert_close(session.run(x)["output"], model(x))


def test_a_weight_beyond_fp16_is_not_loaded():
    model = nn.Sequential(nn.BatchNorm1d(2)).eval()
    with emulated(enable_fp16=True).build(model, (torch.ones(2, 2),)) as session:
        with pytest.raises(ik.CheckpointError, match=r"Nothing was loaded.*running_var"):
            session.load_state_dict(large_variance().state_dict())
        assert session.state_dict()["0.running_var"].tolist() == [1, 1]


def test_an_input_beyond_fp16_is_named():
    model, x, strategy = nn.Linear(2, 2), torch.tensor([[1.0, -7e4]]), emulated(enable_fp16=True)
    assert "'input' reaches 7e+04" in strategy.check(model, (x,))[0].message
    with strategy.build(model, (torch.ones(1, 2),)) as session:
        for call in (session.run, session.predict):
            with pytest.raises(ik.ModelError, match=r"'input' reaches 7e\+04"):
                call(x)
        with pytest.warns(ik.IpuKitWarning, match="'input' is too small"):
            session.run(x * 1e-14)
        assert session.run(torch.tensor([[torch.inf, 1.0]]))["output"].isinf().all()


def test_an_input_that_is_clamped_may_be_of_any_size():
    assert_close_in_half(lambda m, x: x.clamp(-5, 5) * 2, torch.tensor([1.0, -1e7]))


@pytest.mark.parametrize("bits", [8, 4])
def test_scales_of_tiny_quantised_weights_do_not_underflow(bits):
    model, x = nn.Linear(64, 8, bias=False), 1000 * torch.randn(4, 64)
    model.weight.data[:4] *= 1e-4
    strategy = emulated(scopes={"**": {"quantize": {"bits": bits}}})
    with strategy.build(model, (x,)) as wide, strategy.copy(enable_fp16=True).build(model, (x,)) as half:
        expected, result = (session.run(x)["output"][:, :4] for session in (wide, half))
        error = (half.state_dict()["weight"] - model.weight)[:4].norm() / model.weight[:4].norm()
    assert (result - expected).norm() < 1e-2 * expected.norm()
    assert error < 2 / 2**bits
