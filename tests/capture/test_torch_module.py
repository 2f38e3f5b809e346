"""The graph that capture hands to the passes, and what it leaves behind."""

import copy
import io
import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
import torch
from support.small_models import Forward, Mlp, emulated
from torch import nn

import ipu_kit as ik
from ipu_kit.capture.torch_module import capture_module


def capture(model, *inputs, training=False, trained=None, loss=None, target=None, **named):
    args = {f"x{index}": value for index, value in enumerate(inputs)}
    trained = dict(model.named_parameters()) if trained is None else trained
    return capture_module(model, args, named, loss=loss, target=target, training=training, trained=trained)


def scopes_of(graph, op):
    return [str(node.scope) for node in graph.nodes if node.op == op]


def test_every_tensor_gets_a_port_and_other_arguments_are_fixed():
    class Model(nn.Module):
        def forward(self, x, unused, *, scale, mask):
            return x * scale * mask

    x = torch.randn(2, 3)
    graph = capture(Model(), x, x.int(), scale=2, mask=x > 0, loss=nn.MSELoss(), target=("y", x))
    assert [(port.name, port.host_dtype) for port in graph.inputs] == [
        ("x0", "float32"),
        ("x1", "int32"),
        ("mask", "bool"),
        ("y", "float32"),
    ]
    assert [port.name for port in graph.outputs] == ["output", "loss"]
    assert str(graph.producers()[graph.loss].scope) == "loss"


@dataclass
class Result:
    logits: torch.Tensor
    extras: object = None


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda x: (x, None, [x, x]), ["output_0", "output_2_0", "output_2_1"]),
        (lambda x: {"a": x, "cache": object(), "b": {"c": x}}, ["a", "b_c"]),
        (lambda x: Result(x, (x, torch.ones(1))), ["logits", "extras_0", "extras_1"]),
        (lambda x: namedtuple("Pair", "left right")(x, x), ["left", "right"]),
    ],
)
def test_output_names(wrap, names):
    graph = capture(Forward(lambda m, x: wrap(x)), torch.ones(2))
    assert [port.name for port in graph.outputs] == names
    assert len({port.tensor for port in graph.outputs}) == len(names)


def test_state_follows_the_state_dict():
    model = Forward(
        lambda m, x: m.tied(m.norm(m.first(x)))[:, m.order] * m.scratch,
        first=nn.Linear(3, 3),
        norm=nn.BatchNorm1d(3),
        tied=nn.Linear(3, 3, bias=False),
        unused=nn.Linear(1, 1, bias=False),
    )
    model.tied.weight = model.first.weight
    model.register_buffer("order", torch.tensor([2, 0, 1]))
    model.register_buffer("scratch", torch.ones(3), persistent=False)
    graph = capture(model, torch.randn(4, 3), training=True, trained=["first.weight", "norm.bias"])

    assert list(graph.state) == [name for name in model.state_dict() if name != "tied.weight"]
    assert graph.state["first.weight"].aliases == ("tied.weight",)
    assert [name for name, entry in graph.state.items() if entry.baked] == ["order"]
    assert graph.state["norm.num_batches_tracked"].increment == 1
    assert [name for name, weight in graph.weights.items() if weight.trainable] == [
        "first.weight",
        "norm.bias",
    ]
    assert {"unused.weight", "scratch", "order"}.isdisjoint(graph.weights)
    assert np.shares_memory(graph.weights["first.weight"].value, model.first.weight.detach().numpy())
    assert graph.idle_paths == [("unused",)]


def test_scopes_follow_module_paths_and_named_blocks():
    def forward(m, x):
        for layer in m.layers:
            x = layer(x)
        with ik.NameScopeHelper("tail.end", ipu=1):
            return m.head(x)

    shared = nn.Linear(3, 3)
    graph = capture(
        Forward(forward, layers=nn.ModuleList([shared, shared]), head=nn.Linear(3, 1)), torch.ones(2, 3)
    )
    assert scopes_of(graph, "Gemm") == ["layers.0", "layers.1", "tail.end.head"]
    assert [str(scope) for scope in graph.scopes] == [
        *["", "layers", "layers.0", "layers.1"],
        *["tail", "tail.end", "tail.end.head"],
    ]
    assert graph.scopes[-2].settings == {"ipu": 1} and graph.scopes[-1].module_paths == (("head",),)
    assert graph.nodes[-1].source == f"{__file__}:{forward.__code__.co_firstlineno + 4}"


def test_eval_root_trains_as_after_train_and_inference_ignores_modes():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout()), torch.ones(2, 3)
    assert scopes_of(capture(model.eval(), x, training=True), "Dropout") == ["1"]
    assert scopes_of(capture(model.train(), x), "Dropout") == []
    model[1].eval()
    assert scopes_of(capture(model, x, training=True), "Dropout") == []


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_changed_or_printed(fails, capfd, monkeypatch):
    # Python's generator is rewound only in a lone thread, and earlier tests leave idle ones, such as tqdm's.
    monkeypatch.setattr("threading.active_count", lambda: 1)

    def forward(m, x):
        m.cache = m.body(x)
        m.log.append(random.random())
        return m.cache.view(7) if fails else torch.special.bessel_j0(m.cache)

    model = Forward(
        forward, body=nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()), log=[]
    ).eval()
    x, parameters, before = torch.randn(4, 3), list(model.parameters()), copy.deepcopy(model)
    generators = torch.get_rng_state(), random.getstate()
    try:
        capture(model, x, training=True, trained=[])
    except ik.ModelError:
        assert fails
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert all(now is then and now.requires_grad for now, then in zip(model.parameters(), parameters))
    assert not any(
        module.training or module._forward_hooks or module._forward_pre_hooks for module in model.modules()
    )
    assert not hasattr(model, "cache") and model.log == []
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert type(x) is torch.Tensor and torch.tensor([x.sum(), x.sum()]).shape == (2,)
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore")
def test_the_users_own_export_is_unaffected():
    model, x, file = Forward(lambda m, x: nn.functional.gelu(x)), torch.ones(2, 3), io.BytesIO()
    assert scopes_of(capture(model, x), "Gelu") == [""]
    torch.onnx.export(
        model, (x,), file, opset_version=13, **({"dynamo": False} if torch.__version__ >= "2.5" else {})
    )
    assert "Erf" in [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_autograd_mode_does_not_matter(context):
    model, x = Mlp(), torch.ones(2, 6)
    expected = [node.op for node in capture(model, x, training=True).nodes]
    with context():
        assert [node.op for node in capture(model, x + 1, training=True).nodes] == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types_run_in_fp32_and_keep_their_host_dtype(dtype):
    model = Forward(
        lambda m, x: m.mlp(x.to(dtype)) + m.offset, mlp=Mlp(), offset=torch.ones(3, dtype=dtype)
    ).to(dtype)
    x = torch.randn(2, 6).to(dtype)
    with emulated().build(model, (x,)) as session:
        output, state = session.run(x)["output"], session.state_dict()
    torch.testing.assert_close(state, dict(model.state_dict()))
    expected = copy.deepcopy(model.mlp).float()(x.float()) + 1
    torch.testing.assert_close(
        output, expected.to(dtype), **({"atol": 1e-6, "rtol": 0} if dtype == torch.float64 else {})
    )


def test_meta_model_gives_the_same_nodes_without_values():
    def build():
        layer = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
        return nn.Sequential(nn.Embedding(500, 128), layer, nn.Conv1d(64, 8, 3), nn.BatchNorm1d(8))

    with torch.device("meta"):
        hollow = build()
    x = torch.zeros(4, 64, dtype=torch.int64)
    graph, real = capture(hollow, x, training=True), capture(build(), x, training=True)
    assert not graph.problems and graph.types == real.types
    assert [node.outputs for node in graph.nodes] == [node.outputs for node in real.nodes]
    assert all(weight.value is None for weight in graph.weights.values())


def test_function_with_a_symbolic_becomes_a_custom_node():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            return x

        @staticmethod
        def symbolic(g, x, factor):
            return g.op("com.acme::Scale", x, factor_f=factor)

    graph = capture(Forward(lambda m, x: Scale.apply(x, 2.0) + x), torch.ones(2, 3))
    custom, add = graph.nodes
    assert (custom.domain, custom.op, custom.attrs) == ("com.acme", "Scale", {"factor": 2.0})
    assert graph.types[custom.outputs[0]].shape == (2, 3) and add.inputs == (custom.outputs[0], "x0")
