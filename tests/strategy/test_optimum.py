import json
from collections import OrderedDict

import pytest
import torch
from torch import nn

from ipu_kit import ConfigError, IpuKitWarning, IpuStrategy
from ipu_kit.strategy.rules import config_problems
from ipu_kit.strategy.scope_patterns import matches

pytestmark = pytest.mark.filterwarnings("error::ipu_kit.IpuKitWarning")

CONFIG = {
    "layers_per_ipu": [0, 2, 1, 3],
    "inference_layers_per_ipu": [3, 3],
    "replication_factor": {"pod4": 1, "pod16": 4, "default": 2},
    "gradient_accumulation_steps": 16,
    "device_iterations": 2,
    "inference_device_iterations": 5,
    "matmul_proportion": [0.1, 0.2, 0.3, 0.4],
    "optimizer_state_offchip": True,
    "executable_cache_dir": "disabled",
    "seed": 0,
    "embedding_serialization_factor": None,
    "optimum_version": "1.6.1",
}


def cuts(strategy):
    return {pattern: settings["ipu"] for pattern, settings in strategy.scopes.items() if "ipu" in settings}


def test_training(tmp_path):
    (tmp_path / "ipu_config.json").write_text(json.dumps(CONFIG, indent="\t"), encoding="utf-8-sig")
    strategy = IpuStrategy.from_optimum(tmp_path, pod_type="pod16", layers="net")
    assert strategy == IpuStrategy(
        num_ipus=16,
        replicated_graph_count=4,
        accumulation_factor=16,
        batches_per_step=2,
        enable_pipelining=True,
        scopes={"net.0": {"ipu": 1}, "net.2": {"ipu": 2}, "net.3": {"ipu": 3}},
        available_memory_proportion=[0.1, 0.2, 0.3, 0.4],
        enable_half_partial=True,
        enable_stochastic_rounding=True,
        optimizer_state_offchip=True,
        random_seed=0,
    )
    assert config_problems(strategy, training=True, stages=4, ipus_used=4) == []


def test_inference_has_its_own_keys_and_is_sharded():
    assert IpuStrategy.from_optimum(CONFIG, training=False, layers="net") == IpuStrategy(
        num_ipus=2,
        batches_per_step=5,
        scopes={"net.3": {"ipu": 1}},
        available_memory_proportion=0.2,
        enable_half_partial=True,
        random_seed=0,
    )


@pytest.mark.parametrize("path", ["bert.encoder.layer", "transformer.h", "model.layers", "blocks"])
def test_the_default_layers_suit_hugging_face_models(path):
    (pattern,) = cuts(IpuStrategy.from_optimum({"layers_per_ipu": [1, 1]}))
    assert matches(pattern, (*path.split("."), "1"))
    assert not matches(pattern, (*path.split("."), "0", "mlp", "1"))


@pytest.mark.parametrize(
    ("config", "num_layers", "expected"),
    [
        ({"layers_per_ipu": [-1, -1]}, 9, {"n.4": 1}),
        ({"ipus_per_replica": 4}, 10, {"n.2": 1, "n.4": 2, "n.6": 3}),
        ({"layers_per_ipu": [0, -1, -1, 1]}, 6, {"n.0": 1, "n.2": 2, "n.5": 3}),
        ({"layers_per_ipu": [2, 0, 2, 0]}, None, {"n.2": 2}),
        ({"layers_per_ipu": [2, -1]}, None, {"n.2": 1}),
        ({"layers_per_ipu": [2, 2], "ipus_per_replica": 1}, None, {}),
    ],
)
def test_zeros_and_wildcards(config, num_layers, expected):
    assert cuts(IpuStrategy.from_optimum(config, layers="n", num_layers=num_layers)) == expected


def test_wildcards_without_a_layer_count_fall_back_to_auto_split():
    with pytest.warns(IpuKitWarning, match="layers_per_ipu.*num_layers"):
        strategy = IpuStrategy.from_optimum({"ipus_per_replica": 4})
    assert (strategy.auto_split, strategy.num_ipus, strategy.scopes) == (True, 4, {})


def test_scope_keys_and_options_on_top():
    config = {
        "layers_per_ipu": [1, 1],
        "recompute_checkpoint_every_layer": True,
        "embedding_serialization_factor": 2,
    }
    strategy = IpuStrategy.from_optimum(
        config, layers="n", embedding="e", enable_fp16=True, scopes={"head": {"ipu": 0}}
    )
    assert strategy.enable_fp16
    assert strategy.scopes == {
        "n.1": {"ipu": 1},
        "e": {"serialize": {"factor": 2, "mode": "output_channels"}},
        "n.*": {"recompute": True},
        "head": {"ipu": 0},
    }


def test_each_key_that_is_not_honoured_is_named():
    config = {
        "output_mode": "final",
        "parallelize_kwargs": {"a": 1},
        "serialized_embedding_splits_per_ipu": [2],
    }
    with pytest.warns(IpuKitWarning) as caught:
        IpuStrategy.from_optimum(config)
    assert all(key in str(caught[0].message) for key in config)


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        ('{\n"layer_per_ipu": [1]}', {}, r"json:2.*Did you mean 'layers_per_ipu'"),
        ('{"layers_per_ipu": [1, -2]}', {}, "at least -1"),
        ('{"layers_per_ipu": [1, 1], "ipus_per_replica": 4}', {}, "2 entries"),
        ('{"layers_per_ipu": [1, 1]}', {"num_layers": 3}, "places 2 layers"),
        ('{"device_iterations": {"pod4": 1}}', {}, "pod_type, one of pod4"),
        ('{"device_iterations": {"pod4": 1, "default": 2}}', {"pod_type": "pdo4"}, "Did you mean 'pod4'"),
        ('{"seed": 1, "seed": 2}', {}, "repeated"),
        ('{"seed": 1,}', {}, "not valid JSON"),
        ("{}", {"layers": 12}, "scope path"),
        ("[]", {}, "JSON object"),
    ],
)
def test_mistakes_are_named(tmp_path, text, keywords, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        IpuStrategy.from_optimum(tmp_path / "c.json", **keywords)


def test_num_ipus_picks_the_pod():
    assert IpuStrategy.from_optimum(CONFIG, num_ipus=16).replicated_graph_count == 4
    assert IpuStrategy.from_optimum(CONFIG, num_ipus=8).replicated_graph_count == 2


def test_files_of_earlier_releases():
    old = {"training_layers_per_ipu": [1, 1], "layers_per_ipu": [-1], "random_seed": 3, "mode": "training"}
    old.update(embedding_serialization_factor=0, projection_serialization_factor=0, synthetic_data=False)
    assert IpuStrategy.from_optimum(old) == IpuStrategy.from_optimum({"layers_per_ipu": [1, 1], "seed": 3})


def stack(count):
    """Each layer has a list inside it, as in T5."""

    def holding(name, modules):
        return nn.Sequential(OrderedDict({name: nn.Sequential(*modules)}))

    return holding("block", [holding("layer", [nn.Linear(4, 4), nn.Tanh()]) for _ in range(count)])


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([0, 3, 0, 2], [1, 1, 1, 3, 3]), ([2, 2, 1, 0], [0, 0, 1, 1, 2]), ([1, -1], [0, 1, 1, 1, 1])],
)
def test_layers_count_across_an_encoder_and_a_decoder(tmp_path, counts, expected):
    model = nn.Sequential(OrderedDict(first=nn.Linear(4, 4), encoder=stack(3), decoder=stack(2)))
    IpuStrategy.from_optimum({"layers_per_ipu": counts}, training=False, device="emulator").to_yaml(
        tmp_path / "s.yaml"
    )
    with IpuStrategy.from_yaml(tmp_path / "s.yaml").build(model, torch.randn(1, 4)) as session:
        nodes = [node for node in session.onnx_model.graph.node if node.op_type == "Tanh"]
    assert [field.i for node in nodes for field in node.attribute if field.name == "__ipu_number"] == expected


@pytest.mark.parametrize("layers", [None, "block"])
@pytest.mark.parametrize("counts", [[2, 2], [2, 6]])
def test_a_wrong_total_is_a_problem(counts, layers):
    strategy = IpuStrategy.from_optimum({"layers_per_ipu": counts}, training=False, layers=layers)
    (problem,) = strategy.check(stack(7), torch.randn(1, 4))
    assert f"places {sum(counts)} layers, but the model has 7, in block" in problem.message
