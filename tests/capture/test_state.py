"""State and objects that a trace could lose, freeze or change."""

import collections
import importlib.util
import textwrap
import types
import warnings

import pytest
import torch
from support.small_models import Forward, emulated
from torch import nn
from torch.nn import functional as F

import ipu_kit as ik

X = torch.randn(4, 3)


def _installed(tmp_path, body):
    """A model whose forward is `body`, in a file that looks installed."""
    file = tmp_path / "site-packages" / "library.py"
    file.parent.mkdir()
    helpers = (
        "import logging, warnings\nlogger = logging.getLogger('library')\n"
        "def _check(x):\n    return 10 if x.max() > 10 else 1\n"
        "def require(x):\n    if x.max() > 10:\n        raise ValueError\n"
    )
    file.write_text(f"{helpers}def forward(m, x):\n{textwrap.indent(body, '    ')}\n    return x * 2\n")
    spec = importlib.util.spec_from_file_location("library", file)
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    return Forward(library.forward)


@pytest.mark.parametrize(
    "body",
    [
        "mode = 'as is'\nif x.max() > 10:\n    mode = 'scale down'\nx = x / len(mode)",
        "if x.max() > 10:\n    m.mode = 'scale down'",
        "if x.max() > 10:\n    if m.training is False:\n        return x\n    raise ValueError",
        "if (top := x.max().item()) > 10:\n    raise ValueError\nx = x / top",
        "try:\n    require(x)\nexcept ValueError:\n    x = x / 10",
        "x = x / _check(x)",
        "if x.max() > 10:\n    m.error(x)",
    ],
)
def test_a_branch_in_an_installed_package_is_a_problem(tmp_path, body):
    (problem,) = emulated().check(_installed(tmp_path, body), (X,))
    assert "reads a value" in problem.message and "library.py" in problem.source


@pytest.mark.parametrize(
    "body",
    [
        "require(x)\nassert x.isfinite().all()",
        "if x.max() > 10:\n    text = 'It is large.'\n    text += f' {x.shape}'\n    logger.warning(text)",
        "text = ''\nif x.max() > 10:\n    text = 'It is large.'\nif text:\n    warnings.warn(text)",
    ],
)
def test_an_installed_package_may_validate(tmp_path, body):
    assert emulated().check(_installed(tmp_path, body), (X,)) == []


class Cache:
    __slots__ = ("layers", "steps")

    def __init__(self, *tensors):
        self.layers, self.steps = [types.SimpleNamespace(keys=tensor) for tensor in tensors], 0


def _append(m, x, cache):
    cache.layers.append(types.SimpleNamespace(keys=x))
    return sum(layer.keys for layer in cache.layers)


def _count(m, x, cache):
    cache.steps += 1
    return x * cache.steps


@pytest.mark.parametrize(("forward", "held"), [(_append, [X]), (_append, []), (_count, [])])
def test_an_object_that_holds_state_is_a_problem_and_stays_as_it_was(forward, held):
    cache = Cache(*held)
    (problem,) = emulated().check(Forward(forward), (X, cache))
    assert "Cache" in problem.message and problem.fix
    assert (len(cache.layers), cache.steps) == (len(held), 0)


def test_an_object_of_settings_is_fixed_and_stays_as_it_was():
    def forward(m, x, settings):
        settings.seen = True
        return x * settings.scale

    settings = types.SimpleNamespace(scale=3)
    assert emulated().check(Forward(forward), (X, settings), verify=True) == []
    assert vars(settings) == {"scale": 3}


def test_a_transformers_cache_is_a_problem_and_keeps_its_length():
    transformers = pytest.importorskip("transformers", minversion="5")  # older ones return tuples
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 4, 5]])
    cache = model(ids[:, :2], use_cache=True).past_key_values
    (problem,) = emulated().check(model, {"input_ids": ids[:, 2:], "past_key_values": cache})
    assert "past_key_values" in problem.message and cache.get_seq_length() == 2


def _total(m, x):
    m.seen = m.seen + x.sum()


def _best(m, x):
    m.seen = torch.maximum(m.seen, x.max())


def _meter(m, x):
    m.seen.total += x.sum()


@pytest.mark.parametrize(
    ("update", "first"),
    [
        (_total, torch.zeros(())),
        (_total, 0.0),
        (_best, torch.zeros(())),
        (_meter, types.SimpleNamespace(total=0)),
    ],
)
def test_a_metrics_state_is_not_lost_quietly(update, first):
    model = Forward(lambda m, x: (update(m, x), x * 2)[1], seen=first)
    (problem,) = emulated().check(model, (X,))
    assert "accumulates state in 'seen'" in problem.message
    assert model.seen is first and getattr(first, "total", 0) == 0


def test_a_list_that_runs_will_not_extend_draws_a_warning():
    model = Forward(lambda m, x: (m.seen.append(x), x * 2)[1], seen=collections.deque())
    with pytest.warns(ik.IpuKitWarning, match="adds tensors to 'seen'"):
        assert emulated().check(model, (X,)) == []
    assert not model.seen


def test_a_float64_input_makes_what_it_meets_float64():
    model, y = Forward(lambda m, x, y: (x.to(y), x + y, x * 2)), X.double()
    with pytest.warns(ik.IpuKitWarning, match="float64"), emulated().build(model, (X, y)) as session:
        torch.testing.assert_close(tuple(session.run(X, y).values()), model(X, y), atol=1e-6, rtol=0)


def test_moving_a_module_to_the_dtype_that_it_has():
    model = Forward(lambda m, x: m.linear.to(torch.float32).float().cpu()(x), linear=nn.Linear(3, 2))
    assert emulated().check(model, (X,), verify=True) == []


def _start_block(*_):
    with ik.ipu_shard_guard(index=1):
        pass


def _cut(inside):
    def forward(m, x):
        x = m.first(x)
        with ik.ipu_shard_guard(index=1):
            x = inside(x)
        return x @ m.weight

    return Forward(forward, first=nn.Linear(3, 3), weight=nn.Parameter(torch.eye(3)))


@pytest.mark.parametrize("inside", [lambda x: x, torch.Tensor.contiguous, lambda x: x * 1])
def test_a_cut_holds_though_its_block_has_no_operator(inside):
    with emulated().build(_cut(inside), (X,)) as session:
        assert session.device.num_ipus == 2


def test_a_cut_in_a_hook_or_on_an_empty_module_holds():
    hooked = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    hooked[1].register_forward_pre_hook(_start_block)
    marked = Forward(lambda m, x: m.mark(x.exp()).sin(), mark=nn.Identity())
    for model, scopes in [(hooked, {}), (marked, {"mark": {"ipu": 1}})]:
        with emulated(scopes=scopes).build(model, (X,)) as session:
            assert session.device.num_ipus == 2


@pytest.mark.parametrize(
    ("results", "warns"),
    [
        (lambda out, x, y: (F.mse_loss(out, y, reduction="none"), out.mean()), True),
        (lambda out, x, y: (F.l1_loss(out, x, reduction="none"), out.mean()), True),
        (lambda out, x, y: {"losses": out.exp(), "size": out.mean()}, True),
        (lambda out, x, y: (out.softmax(1), F.mse_loss(out, y)), False),
        (lambda out, x, y: [(each, each.mean()) for each in [(out - y) ** 2]], False),
    ],
)
def test_the_only_scalar_as_the_loss_warns_if_another_output_looks_like_one(results, warns):
    model = Forward(lambda m, x, y: results(m.linear(x), x, y), linear=nn.Linear(3, 3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert emulated().check(model, (X, X + 1), optimizer=torch.optim.SGD(model.parameters(), 0.1)) == []
    assert any("looks like a loss" in str(warning.message) for warning in caught) == warns
