import ast
import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ipu_kit import ConfigError, IpuStrategy
from ipu_kit.strategy.options import StrategyOptions
from ipu_kit.strategy.paddle_aliases import ALIASES


def test_defaults():
    strategy = IpuStrategy()
    assert (strategy.accumulation_factor, strategy.replicated_graph_count, strategy.batches_per_step) == (
        1,
        1,
        1,
    )
    assert (strategy.device, strategy.target, strategy.runtime) == ("auto", "gc200", "popart")
    assert (strategy.micro_batch_size, strategy.random_seed, strategy.loss_scaling) == (None, None, 1.0)
    assert strategy.scopes == strategy.to_dict() == {}


@pytest.mark.parametrize(
    ("name", "given", "kept"),
    [
        ("micro_batch_size", np.int64(4), 4),
        ("enable_fp16", np.bool_(True), True),
        ("loss_scaling", 128, 128.0),
        ("random_seed", 0, 0),
        ("mesh", (2, np.int32(2)), [2, 2]),
        ("available_memory_proportion", [0.25], 0.25),
        ("available_memory_proportion", np.array([0.25, 1.0]), [0.25, 1.0]),
        ("cache_path", Path("cache"), "cache"),
        ("accl1_type", "fp16", "FLOAT16"),
        ("accum_type", "float32", "FLOAT"),
        ("auto_recomputation", 3, "Pipeline"),
        ("auto_recomputation", "standard", "Standard"),
        ("scopes", {2: {"ipu": 1}}, {"2": {"ipu": 1}}),
    ],
)
def test_values_are_brought_into_one_spelling(name, given, kept):
    value = getattr(IpuStrategy(**{name: given}), name)
    assert (value, type(value)) == (kept, type(kept))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("micro_batch_size", 0),
        ("micro_batch_size", True),
        ("micro_batch_size", 2.0),
        ("accumulation_factor", "4"),
        ("accumulation_factor", None),
        ("enable_fp16", 1),
        ("enable_fp16", "false"),
        ("loss_scaling", 0),
        ("loss_scaling", float("inf")),
        ("available_memory_proportion", [0.5, 1.5]),
        ("available_memory_proportion", []),
        ("random_seed", -1),
        ("mesh", []),
        ("device", "gpu"),
        ("cache_path", ""),
        ("accl2_type", "bf16"),
        ("auto_recomputation", True),
        ("compilation_progress_logger", "print"),
        ("scopes", ["a"]),
        ("scopes", {"": {"ipu": 1}}),
        ("scopes", {"a": {"ipu_offset": 1}}),
        ("popart_options", {"numIOTiles": 1.5}),
    ],
)
def test_a_bad_value_is_refused_on_assignment(name, value):
    strategy = IpuStrategy()
    with pytest.raises(ConfigError, match=name):
        setattr(strategy, name, value)
    assert strategy.to_dict() == {}


def test_no_value_of_any_option_raises_a_foreign_error():
    loop = []
    loop.append(loop)
    oddities = [
        object(),
        b"x",
        -1,
        10**5000,
        "\ud800",
        loop,
        [[None]],
        {1: 2},
        {"a": {None: []}},
        np.ones((2, 2)),
    ]
    refused = 0
    for name in StrategyOptions.model_fields:
        for value in oddities:
            try:
                IpuStrategy(**{name: value})
            except ConfigError:
                refused += 1
    assert refused > 0.9 * len(oddities) * len(StrategyOptions.model_fields)


def test_all_errors_come_together_and_change_nothing():
    strategy = IpuStrategy(batches_per_step=2)
    with pytest.raises(ConfigError) as caught:
        strategy.set_options({"batches_per_step": 8, "micro_batchsize": 1, "replicas": 2, "num_ipus": 0})
    assert len(caught.value.problems) == 3
    assert "Did you mean 'micro_batch_size'" in str(caught.value)
    assert "it is called replicated_graph_count" in str(caught.value)
    assert strategy.to_dict() == {"batches_per_step": 2}


def test_an_unknown_attribute_gets_near_matches():
    assert not hasattr(IpuStrategy(), "enable_pipeline")
    with pytest.raises(ConfigError, match="enable_pipelining"):
        IpuStrategy().get_option("enable_pipeline")


def test_paddles_setters_keep_what_is_omitted():
    strategy = IpuStrategy()
    strategy.set_graph_config(2, True, 8, True)
    strategy.set_pipelining_config(True, 5, True, 3)
    strategy.set_precision_config(True)
    strategy.set_graph_config(micro_batch_size=4)
    strategy.set_pipelining_config()
    assert strategy.to_dict() == {
        "num_ipus": 2,
        "is_training": True,
        "micro_batch_size": 4,
        "enable_manual_shard": True,
        "enable_pipelining": True,
        "batches_per_step": 5,
        "enable_gradient_accumulation": True,
        "accumulation_factor": 3,
        "enable_fp16": True,
    }


def test_patterns_are_checked_against_poparts():
    strategy = IpuStrategy()
    strategy.enable_pattern("TiedGather")
    strategy.disable_pattern("InPlace")
    with pytest.raises(ConfigError, match="Did you mean 'TiedGather'"):
        strategy.enable_pattern("TiedGater")
    with pytest.raises(ConfigError, match="cannot be disabled"):
        strategy.disable_pattern("MatMulOp")
    assert strategy.patterns == {"TiedGather": True, "InPlace": False}


def test_custom_ops_take_paddles_defaults():
    strategy = IpuStrategy()
    strategy.add_custom_op("Cube", library=Path("cube.so"), function=abs)
    assert strategy.custom_ops == {
        "Cube": {
            "popart_op": "Cube",
            "domain": "custom.ops",
            "version": 1,
            "library": "cube.so",
            "function": abs,
        }
    }


@pytest.mark.parametrize(
    "duplicate",
    [
        IpuStrategy.copy,
        copy.copy,
        copy.deepcopy,
        lambda s: pickle.loads(pickle.dumps(s)),
        lambda s: eval(repr(s)),
    ],
)
def test_copies_are_equal_and_independent(duplicate):
    strategy = IpuStrategy(scopes={"a": {"ipu": 1}}, engine_options={"k": "v"}, random_seed=0)
    other = duplicate(strategy)
    assert other == strategy
    other.scopes["a"]["ipu"] = 2
    assert other != strategy
    assert strategy.scopes == {"a": {"ipu": 1}}


def test_equality_ignores_explicit_defaults_but_not_the_order_of_scopes():
    assert IpuStrategy(accumulation_factor=1) == IpuStrategy()
    first, second = {"a": {"ipu": 1}}, {"*": {"ipu": 0}}
    assert IpuStrategy(scopes={**first, **second}) != IpuStrategy(scopes={**second, **first})


def test_edits_in_place_are_kept_and_checked_by_the_next_copy():
    strategy = IpuStrategy()
    scopes = strategy.scopes
    strategy.micro_batch_size = 2
    scopes["a"] = {"serialize": 2}
    assert strategy.copy().scopes == {"a": {"serialize": {"factor": 2, "mode": "output_channels"}}}
    assert IpuStrategy().scopes == {}
    scopes["a"] = {"ipu": -1}
    with pytest.raises(ConfigError, match=r"scopes\.a\.ipu"):
        strategy.copy()


def test_the_json_schema_describes_every_option():
    properties = StrategyOptions.model_json_schema()["properties"]
    assert set(StrategyOptions.model_fields) - set(properties) == {"compilation_progress_logger"}
    assert all(entry["description"] for entry in properties.values())


def test_no_heavy_library_is_imported():
    code = "import sys, ipu_kit; ipu_kit.IpuStrategy(); print({'torch', 'onnx', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_docs_list_every_option():
    page = (Path(__file__).parents[2] / "docs" / "strategy.md").read_text(encoding="utf-8")
    assert [
        name for name in StrategyOptions.model_fields if f"`{name}`" not in page and name not in ALIASES
    ] == []


def test_type_checkers_know_every_option():
    declared = {
        node.target.id: node.annotation
        for node in ast.walk(ast.parse(inspect.getsource(IpuStrategy)))
        if isinstance(node, ast.AnnAssign) and node.target.id != "_given"
    }
    options = {name: field for name, field in StrategyOptions.model_fields.items() if name not in ALIASES}
    assert declared.keys() == options.keys()
    optional = {name for name, annotation in declared.items() if "value=None" in ast.dump(annotation)}
    assert optional == {name for name, field in options.items() if field.default is None}
