"""A model's own dtypes, tensor by tensor, against eager PyTorch."""

import onnx
import onnx.parser
import pytest
import torch
from onnx import TensorProto
from support.small_models import Forward, emulated, mlp, rows
from torch import nn

import ipu_kit as ik
from ipu_kit.capture.bundle import Bundle
from ipu_kit.prepare.export import export_bundle

HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT


def weight_types(session):
    return {tensor.name: tensor.data_type for tensor in session.onnx_model.graph.initializer}


def scaled(function, dtype=torch.float16):
    return Forward(lambda m, x: function(x * m.scale), scale=nn.Parameter(torch.ones(4, dtype=dtype)))


@pytest.mark.parametrize(
    "function",
    [
        lambda h: h.float().pow(2).sum(),
        lambda h: h.to(torch.float32) * 1000,
        lambda h: h.type(torch.FloatTensor) * 1000,
        lambda h: h.sum(1, dtype=torch.float32) * 1000,
        lambda h: (h + torch.ones(4)) * 1000,
        lambda h: (h + torch.tensor(1.0)) * 1000,
        lambda h: (h * 1000).float(),
        lambda h: (h.float() * 1000).half().float(),
        lambda h: (h.float() * 1000 / 999).type_as(h),
        lambda h: torch.cat([h, h.float() * 1000]),
        lambda h: h.new_ones(4) + torch.zeros_like(h) + h,
        lambda h: h.clone().add_(h.float()),
        lambda h: h + (1 if h.dtype == torch.float16 else 2),
        lambda h: h + h.element_size() + (h.type() == "torch.HalfTensor"),
        lambda h: h.float().clamp(max=torch.finfo(h.dtype).max / 1000),
        lambda h: h.to(torch.promote_types(h.dtype, h.dtype)).to(torch.result_type(h, 1.0)),
    ],
)
def test_a_half_model_has_torchs_types_and_overflows(function):
    model, x = scaled(function), torch.full((2, 4), 100.0).half()
    with emulated().build(model, (x,)) as session:
        torch.testing.assert_close(session.run(x)["output"], model(x).detach())
        assert weight_types(session) == {"scale": HALF}


def test_a_cast_to_half_rounds_in_an_fp32_model():
    model, x = scaled(lambda h: h.half().float() - h, torch.float32), torch.full((2, 4), 0.1)
    with emulated().build(model, (x,)) as session:
        assert torch.equal(session.run(x)["output"], model(x).detach())
        assert weight_types(session) == {"scale": FLOAT}
    assert emulated().check(scaled(lambda h: h.half() * 3, torch.float32), (x,), verify=True) == []


@pytest.mark.parametrize("options", [{}, {"enable_fp16": True}])
def test_a_mixed_model_keeps_each_layers_type(options):
    body, head = nn.Linear(4, 4, bias=False).half(), nn.Linear(4, 1)
    nn.init.constant_(body.weight, 200.0)
    model = Forward(
        lambda m, x: (m.body(x), m.head(m.body(x / 4).to(m.head.weight.dtype))), body=body, head=head
    )
    x = torch.full((2, 4), 200.0).half()
    with emulated(**options).build(model, (x,)) as session:
        hidden, result = session.run(x).values()
        assert weight_types(session) == {"body.weight": HALF, "head.weight": FLOAT, "head.bias": FLOAT}
    assert hidden.dtype == torch.float16 and hidden.isinf().all()
    torch.testing.assert_close(result, head(torch.full((2, 4), 40_000.0)).detach())


def test_a_half_model_trains_an_fp32_norm():
    model, x = nn.Sequential(nn.Linear(6, 4).half(), nn.BatchNorm1d(4), nn.Linear(4, 3).half()), rows(8)
    inputs = x[0].half(), x[1]
    with emulated().build(model, inputs, loss="cross_entropy", optimizer=ik.Optimizer("sgd")) as session:
        assert session.run(*inputs)["loss"].dtype == torch.float16
        assert {name for name, type_ in weight_types(session).items() if type_ == FLOAT} == {
            f"1.{name}" for name in ("weight", "bias", "running_mean", "running_var")
        }
        expected = 0.1 * (inputs[0].float() @ model[0].weight.float().T + model[0].bias).mean(0)
        torch.testing.assert_close(
            session.state_dict()["1.running_mean"], expected.detach(), atol=1e-3, rtol=0
        )


def test_a_named_loss_follows_a_result_in_fp32():
    model, x = scaled(lambda h: h.float() * 1000), torch.full((2, 4), 100.0).half()
    with emulated().build(model, (x, x.float()), loss="l1") as session:
        assert session.run(x, x.float())["loss"].item() == 99_900


def test_enable_fp16_false_puts_a_half_model_in_fp32():
    model, x = scaled(lambda h: h * 1000 / 1000), torch.full((2, 4), 100.0).half()
    with emulated(enable_fp16=False).build(model, (x,)) as session:
        assert torch.equal(session.run(x)["output"], x)
        assert weight_types(session) == {"scale": FLOAT}


def test_a_half_model_takes_an_fp32_example():
    model, x = nn.LSTM(6, 2).half(), rows(4)[0]
    with emulated().build(model, (x,)) as session:
        assert set(weight_types(session).values()) == {HALF}
        expected = model.float()(x)[0].detach()
        torch.testing.assert_close(session.run(x)["output_0"].float(), expected, atol=2e-3, rtol=0)


def back_to(h, dtype):
    return (h.to(torch.float32) * 1000 / 999).to(dtype)


@pytest.mark.parametrize(
    ("function", "stays"),
    [
        (lambda h: h.float() * 1000, True),
        (lambda h: h.to(torch.float32) * 1000, True),
        (lambda h: h.to(dtype=torch.float) * 1000, True),
        (lambda h: nn.functional.log_softmax(h, 1, dtype=torch.float32) * 6e4, True),
        (lambda h: h.float() @ h.float().T * 10, True),
        (lambda h: h.to(h.float().dtype) * 1000, True),
        (lambda h: h.to(h.dtype) * 1000, False),
        (lambda h: back_to(h, h.dtype) * 1000, False),
        (lambda h: h.float().type_as(h) * 1000, False),
        (lambda h: (h.float(), h * 1000)[1], False),
    ],
)
def test_under_enable_fp16_what_the_model_casts_to_fp32_stays_there(function, stays):
    model, x = scaled(function, torch.float32), torch.full((2, 4), 100.0)
    with emulated(enable_fp16=True).build(model, (x,)) as session:
        result = session.run(x)["output"]
    torch.testing.assert_close(result, model(x).detach() if stays else torch.full((2, 4), torch.inf))


def test_a_cast_of_the_input_does_not_take_the_whole_model_out_of_fp16():
    model = Forward(lambda m, x: m.inner(x.float()), inner=mlp())
    with emulated(enable_fp16=True).build(model, (rows(4)[0],)) as session:
        assert {name for name, type_ in weight_types(session).items() if type_ == FLOAT} == {
            "inner.embed.weight",
            "inner.embed.bias",
        }


def test_an_onnx_model_keeps_what_it_casts_to_fp32():
    model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 13]>
    g (float16[2] x) => (float[2] y) {
        wide = Cast<to = 1>(x)
        y = Add(wide, wide)
    }""")
    with emulated(enable_fp16=True).build(model) as session:
        assert session.run(torch.full((2,), 60_000.0).half())["y"].tolist() == [120_000] * 2


def test_a_half_t5_keeps_its_overflow_clamp():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=16, num_layers=2, num_heads=2)
    model, inputs = transformers.T5EncoderModel(config).eval(), {"input_ids": torch.randint(20, (1, 6))}
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data[0] = 30_000
    with emulated().build(model.half(), inputs) as session:
        result = session.run(**inputs)["last_hidden_state"].float()
    assert result.isfinite().all()
    if torch.__version__ >= "2.2":  # Earlier, torch has no fp16 matmul on the CPU.
        torch.testing.assert_close(
            result, model(**inputs).last_hidden_state.float().detach(), atol=0.1, rtol=0
        )


@pytest.mark.filterwarnings("ignore:An IPU has no float64")
def test_a_float64_input_is_promoted_as_in_torch_and_converted_for_a_layer():
    model = Forward(lambda m, x: (x * m.layer.bias, m.layer(x)), layer=nn.Linear(2, 2))
    with emulated().build(model, (x := torch.ones(1, 2).double(),)) as session:
        assert [each.dtype for each in session.run(x).values()] == [torch.float64, torch.float32]


def test_a_bundle_keeps_the_models_own_dtypes(tmp_path):
    model, x = scaled(lambda h: (h * 1000, h.float() * 1000)), torch.full((2, 4), 100.0).half()
    export_bundle(emulated(), model, (x,), tmp_path)
    with emulated().build(Bundle(tmp_path), (x,)) as session:
        torch.testing.assert_close(tuple(session.run(x).values()), model(x))


def clamped_if_infinite(h):
    if h.dtype == torch.float16 and (torch.isinf(h).any() or torch.isnan(h).any()):
        limit = torch.finfo(h.dtype).max - 1000
        h = torch.clamp(h, min=-limit, max=limit)
    return h


def clamped_unless_finite(h):
    if not torch.isfinite(h).all():
        h = h.clamp(max=torch.finfo(h.dtype).max - 1000)
    return h


@pytest.mark.parametrize("guard", [clamped_if_infinite, clamped_unless_finite])
def test_a_branch_that_clamps_an_overflow_is_taken_whatever_the_example(guard):
    with emulated().build(scaled(lambda h: guard(h * 1000)), (torch.ones(1, 4).half(),)) as session:
        assert session.run(torch.tensor([[1, 2, 3, 100]]).half())["output"].tolist() == [
            [1000, 2000, 3000, 64_512]
        ]
