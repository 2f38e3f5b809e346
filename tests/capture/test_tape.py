"""The tape and its table of ATen operators, against eager PyTorch."""

import sys
import threading
import warnings

import pytest
import torch
from support.small_models import Forward, emulated
from support.zoo import assert_same_gradients, assert_same_outputs
from torch import nn
from torch.jit import is_tracing
from torch.nn import functional as F

_NN = torch._C._nn

# Each takes a [2, 4, 6, 4] tensor.
FUNCTIONS = {
    "division": lambda x: [
        torch.div(a, b, rounding_mode=mode)
        for a, b in [(x.detach(), 0.37), ((x * 9).long(), -4)]
        for mode in ("floor", "trunc")
    ],
    "remainders": lambda x: (x % 0.37, x.fmod(-0.37), (x * 9).long() % -4, 2 - x, 2**x, (x * 3).long() ** 3),
    "activations": lambda x: [
        f(x)
        for f in (
            F.selu,
            F.celu,
            F.mish,
            F.hardswish,
            F.hardsigmoid,
            F.softshrink,
            F.hardshrink,
            F.glu,
            F.rrelu,
        )
    ],
    "prelu": lambda x: F.prelu(x, x[0, :, 0, 0]),
    "extremes": lambda x: (x.max(), x.min(x[0]), *x.detach().aminmax(dim=1), x.argmin(), (x > -1).all(2)),
    "views": lambda x: (x[1, ::2, None, -3:], *x.unbind(1), *x.chunk(2, 2), x.as_strided((3, 2), (5, 1), 2)),
    "moves": lambda x: (
        x.flip(0, -1),
        x.roll((7, -1), (2, 0)),
        x.roll(5),
        x.tril(1),
        x.repeat(2, 1, 1, 2, 1),
    ),
    "pixels": lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.unfold(x, (2, 3), (2, 1), 1, 2)),
    "products": lambda x: (
        torch.tensordot(x, x, 0)[0, 0, 0],
        torch.addmm(x[0, 0], x[0, 1], x[1, 0, :4], alpha=2, beta=0.5),
        x[0, 0].mv(x[0, 0, 0]),
        torch.linalg.cross(x[..., :3], x[..., 1:]),
        x[:, :, :4].det(),
    ),
    "composites": lambda x: (torch.linalg.matrix_norm(x, 1), torch.special.expit(x), x.lerp(x[0], 0.7)),
    "below_functional": lambda x: (
        _NN.upsample_nearest2d(x, None, [2.0, 2.0]),
        _NN.upsample_bilinear2d(x, [5, 7], True),
        _NN.reflection_pad2d(x, [1, 1, 2, 0]),
        torch.linspace(0, 1, 3) * x.sum(),
    ),
    "quantized": lambda x: x + torch.quantize_per_tensor(x.detach(), 0.1, 100, torch.quint8).dequantize(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_operators_match_torch():
    def forward(m, x):
        return {name: function(x + m.offsets[name]) for name, function in FUNCTIONS.items()}

    torch.manual_seed(0)
    offsets = nn.ParameterDict({name: torch.zeros(2, 4, 6, 4) for name in FUNCTIONS})
    example, data = (torch.randn(2, 4, 6, 4),), (torch.randn(2, 4, 6, 4),)
    assert_same_outputs(Forward(forward, offsets=offsets), example, data)
    assert_same_gradients(Forward(forward, offsets=offsets), example, data)


def test_capture_needs_neither_the_tracer_nor_the_exporter(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("torch.onnx")] + ["torch.onnx"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delattr(torch._C, "_create_graph_by_tracing")
    assert emulated().check(nn.Sequential(nn.Linear(3, 3), nn.GELU()), (torch.ones(2, 3),)) == []


def test_is_tracing_in_the_capturing_thread_alone():
    seen = []

    def forward(m, x):
        thread = threading.Thread(target=lambda: seen.append(is_tracing()))
        thread.start()
        thread.join()
        seen.extend([is_tracing(), torch.jit.is_tracing()])
        return x + 1

    assert emulated().check(Forward(forward), (torch.ones(2),)) == []
    assert seen == [False, True, True] and not is_tracing()


def test_a_tracing_branch_may_take_a_size_for_a_tensor():
    def forward(m, x):
        half = torch.ceil(x.shape[1] / 2).long() if is_tracing() else 2
        return x[:, :half] * 2

    x = torch.randn(2, 3)
    with emulated().build(Forward(forward), (x,)) as session:
        torch.testing.assert_close(session.run(-x)["output"], -2 * x[:, :2])


class _Gate(nn.Module):
    def forward(self, x):
        y = torch.zeros_like(x).add_(x).unsqueeze_(1)
        return y.squeeze(1).masked_fill(x > 1, 0) * x.detach().sigmoid()


class _Branch(nn.Module):
    def forward(self, x):
        return x if bool(x.sum() > 0) else -x


def _calling(module):
    """The interceptor sees nothing of it, as of a C++ extension that calls ATen."""

    def forward(m, x):
        hidden = m.linear(x)
        with torch._C.DisableTorchFunction():
            result = module.forward(hidden)
        return result + 1

    return Forward(forward, linear=nn.Linear(3, 3))


def test_a_scripted_module_outside_the_model_is_refused_by_name():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(_Gate())
    (problem,) = emulated().check(Forward(lambda m, x: scripted(x)), (torch.ones(2, 3),))
    assert "forward() is compiled with TorchScript" in problem.message


def test_operators_of_compiled_code_are_captured():
    data = (torch.randn(4, 3),), (torch.randn(4, 3),)
    assert_same_outputs(_calling(_Gate()), *data)
    assert_same_gradients(_calling(_Gate()), *data)


def test_a_branch_in_compiled_code_is_a_problem():
    (problem,) = emulated().check(_calling(_Branch()), (torch.randn(4, 3),))
    assert "reads a value" in problem.message


class Hypot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, floor):
        return (x * x + floor).sqrt(), x.sum(1)

    @staticmethod
    def symbolic(g, x, floor):
        square = g.op("Mul", x, x).setType(x.type().with_sizes(x.type().sizes()))
        total = g.op("Add", square, g.op("Constant", value_t=torch.tensor(floor)))
        return g.op("Sqrt", total), g.op("ReduceSum", x, torch.tensor([1]), keepdims_i=0)


class Untyped(Hypot):
    @staticmethod
    def symbolic(g, x, floor):
        return g.op("LeakyRelu", x, alpha=floor)


def test_symbolic_of_several_nodes_and_results():
    assert_same_outputs(Forward(lambda m, x: Hypot.apply(x, 2.0)), (torch.randn(4, 3),), (torch.randn(4, 3),))


def test_faulty_symbolic_is_named():
    (problem,) = emulated().check(Forward(lambda m, x: Untyped.apply(x, 2.0)), (torch.randn(4, 3),))
    assert "Untyped.symbolic" in problem.message and "'alpha'" in problem.message
