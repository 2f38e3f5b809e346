import copy
import fnmatch
import inspect
import json
import pickle
import random

import onnx
import pytest
import torch

from ipu_kit import ConfigError, NameScopeHelper, emulator, ipu_shard_guard, set_ipu_shard
from ipu_kit.strategy.scope_patterns import matches
from ipu_kit.strategy.scope_recorder import ACTIVE_RECORDER
from ipu_kit.strategy.scope_settings import validate_settings


class Recorder(list):
    def enter(self, name, settings):
        self.append((name, settings))

    def exit(self):
        self.append("exit")


@pytest.fixture
def recorded():
    recorder = Recorder()
    token = ACTIVE_RECORDER.set(recorder)
    yield recorder
    ACTIVE_RECORDER.reset(token)


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("a.b", "a b", True),
        ("/a/b/", "a b", True),
        ("a", "a b", False),
        ("b", "a b", False),
        ("a.*", "a b c", False),
        ("a.**", "a", True),
        ("**", "", True),
        ("**.c", "a b c", True),
        ("a.**.1", "a b 11", False),
        ("a[0]", "a0", False),
        ("**.{h,layer*}.3", "model layers 3", True),
        ("**.{h,layer*}.3", "model head 3", False),
        ("**." * 40 + "*a" * 40 + "b", " ".join(["a" * 80] * 60), False),
    ],
)
def test_patterns(pattern, path, expected):
    assert matches(pattern, tuple(path.split())) is expected


def test_a_star_matches_as_in_fnmatch():
    rng = random.Random(0)
    for _ in range(3000):
        glob, name = ("".join(rng.choices(letters, k=rng.randint(1, 5))) for letters in ("ab*", "ab"))
        assert matches(glob, (name,)) == fnmatch.fnmatchcase(name, glob)


@pytest.mark.parametrize(
    ("name", "given", "full"),
    [
        ("serialize", 4, {"factor": 4, "mode": "output_channels"}),
        ("serialize", {"factor": 2, "mode": "reducing_dim"}, {"factor": 2, "mode": "reducing_dim"}),
        ("quantize", "int8", {"bits": 8, "group_size": -1}),
        ("quantize", {"bits": 4, "group_size": 64}, {"bits": 4, "group_size": 64}),
        ("quantize", False, False),
        ("shard", {"weight": (0, -1)}, {"weight": [0, -1]}),
        ("ipu_offset", 1, 1),
    ],
)
def test_settings_in_full(name, given, full):
    assert validate_settings({name: given}) == validate_settings({name: full}) == {name: full}


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"ipu": True}, "whole number"),
        ({"stage": -2}, "at least 0"),
        ({"chunkid": 1}, "Did you mean 'chunk_id'"),
        ({"serialize": {"mode": "reducing_dim"}}, "factor"),
        ({"quantize": True}, "int8"),
        ({"quantize": {"bits": 4, "group_size": 32}}, "64"),
        ({"shard": {"weight": [0, 0]}}, "each axis once"),
    ],
)
def test_bad_settings_are_refused_without_a_capture(settings, text):
    with pytest.raises(ConfigError, match=text):
        NameScopeHelper("a", **settings)


def test_blocks_nest_by_component_and_close_on_an_error(recorded):
    with pytest.raises(KeyError), NameScopeHelper("/a/b/", ipu=1), ipu_shard_guard(stage=2):
        raise KeyError
    assert recorded == [("a", {}), ("b", {"ipu": 1}), ("", {"stage": 2}), "exit", "exit", "exit"]


def test_a_block_with_nothing_given_is_no_scope(recorded):
    with NameScopeHelper("/"), ipu_shard_guard(-1, None):
        assert recorded == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_placed_module_is_the_same_module(recorded, duplicate):
    layer = torch.nn.Linear(2, 2)
    assert set_ipu_shard(set_ipu_shard(layer, 3), 1) is layer
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert list(inspect.signature(layer.forward).parameters) == ["input"]
    twin = duplicate(layer)
    torch.nn.init.constant_(twin.bias, 7)
    assert twin(torch.zeros(2)).tolist() == [7, 7]
    assert recorded == [("", {"ipu": 1}), "exit"]


def test_placed_functions_and_methods(recorded):
    class Doubler:
        factor = 2
        apply = set_ipu_shard(lambda self, x: self.factor * x, 1, 0)

    assert Doubler().apply(set_ipu_shard(abs, 2)(-3)) == 6
    assert recorded == [("", {"ipu": 2}), "exit", ("", {"ipu": 1, "stage": 0}), "exit"]


@pytest.mark.parametrize("thing", [torch.nn.ModuleList(), torch.nn.Linear, 3])
def test_what_is_never_called_cannot_be_placed(thing):
    with pytest.raises(ConfigError, match="set_ipu_shard"):
        set_ipu_shard(thing, 1)


def test_a_builders_nodes_carry_the_settings_of_each_enclosing_scope():
    builder = emulator.Builder()
    x = builder.addInputTensor(emulator.TensorInfo("FLOAT", [2]))
    with NameScopeHelper("a", builder=builder, ipu=1), NameScopeHelper("b", builder=builder, recompute=True):
        y = builder.aiOnnx.relu([x])
    builder.aiOnnx.relu([y])
    inside, outside = onnx.load_from_string(builder.getModelProto()).graph.node
    (outline,) = inside.attribute
    stored = dict(zip(outline.strings[::2], map(json.loads, outline.strings[1::2])))
    assert inside.name == "a/b/Relu"
    assert stored == {b"ipu_kit:a": {"ipu": 1}, b"ipu_kit:a/b": {"recompute": True}}
    assert not outside.attribute
