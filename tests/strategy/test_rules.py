import pytest

from ipu_kit import IpuStrategy
from ipu_kit.strategy.rules import config_problems, ipus_per_replica

PIPELINE = {"enable_pipelining": True, "accumulation_factor": 3}
TRAIN_ON_ONE = {"training": True, "stages": 1, "ipus_used": 1}
TRAIN_ON_TWO = {"training": True, "stages": 2, "ipus_used": 2}
INFER_ON_FOUR = {"training": False, "stages": 4, "ipus_used": 4}
UNKNOWN = {"training": None}


@pytest.mark.parametrize(
    ("options", "facts", "text"),
    [
        (PIPELINE, {**TRAIN_ON_TWO, "stages": 3}, "accumulation_factor to 5"),
        (PIPELINE, INFER_ON_FOUR, "batches_per_step to 2"),
        (PIPELINE, TRAIN_ON_ONE, "on one IPU"),
        ({**PIPELINE, "num_ipus": 2, "replicated_graph_count": 2}, UNKNOWN, "at least 4"),
        ({"num_ipus": 3, "replicated_graph_count": 2}, TRAIN_ON_TWO, "num_ipus to 4"),
        ({"num_ipus": 2}, INFER_ON_FOUR, "num_ipus to 4"),
        ({"num_ipus": 2, "scopes": {"a": {"ipu": 2}}}, UNKNOWN, "num_ipus to 4"),
        ({"replicated_graph_count": 3, "device": "ipu"}, UNKNOWN, "2 or 4"),
        ({"is_training": False}, TRAIN_ON_ONE, "has an optimizer"),
        ({"enable_manual_shard": True}, TRAIN_ON_ONE, "only one IPU"),
        ({"enable_manual_shard": False}, TRAIN_ON_TWO, "several IPUs"),
        ({"accumulation_factor": 2, "enable_gradient_accumulation": False}, UNKNOWN, "accumulation_factor=2"),
        (
            {"replicated_graph_count": 2, "enable_replicated_graphs": False},
            UNKNOWN,
            "replicated_graph_count=2",
        ),
        ({"constant_weights": True}, UNKNOWN, "constant_weights"),
        ({"accumulation_and_replication_reduction_type": 0}, UNKNOWN, "gradient_reduction"),
        ({"virtual_graph_mode": "Off"}, TRAIN_ON_TWO, "placement"),
        ({"enable_engine_caching": True}, UNKNOWN, "set cache_path"),
        ({"available_memory_proportion": [0.1, 0.2, 0.3]}, TRAIN_ON_TWO, "Give 2"),
        ({"scopes": {"a": {"stage": 1}, "b": {"chunk_id": 1}}}, UNKNOWN, "Remove the stage"),
        ({"chunks_per_ipu": 2}, UNKNOWN, "auto_split"),
        ({"scopes": {"a": {"shard": {"weight": [0, -1]}}}}, UNKNOWN, "mesh is not set"),
        ({"mesh": [2], "scopes": {"a": {"shard": {"weight": [1]}}}}, UNKNOWN, "axis 1"),
        ({"mesh": [2]}, TRAIN_ON_ONE, "nothing is sharded"),
        ({"mesh": [2, 2], "num_ipus": 2}, UNKNOWN, "num_ipus to 4"),
        ({"loss_scaling": "auto"}, {**TRAIN_ON_ONE, "has_fp16": False}, "enable_fp16"),
        ({"auto_recomputation": "Pipeline"}, TRAIN_ON_ONE, "'Standard'"),
        ({"popart_options": {"accumulationFactor": 8}}, UNKNOWN, "set accumulation_factor"),
        (
            {
                "enable_half_partial": True,
                "popart_options": {"_convolutionOptions": {"partialsType": "float"}},
            },
            UNKNOWN,
            "enable_half_partial=True",
        ),
        ({"optimizer_state_offchip": True, "location_optimizer": {"on_chip": 1}}, UNKNOWN, "offchip=True"),
        ({"outline_threshold": 2, "popart_options": {"outlineThreshold": 3}}, UNKNOWN, "different values"),
        ({"num_io_tiles": 33}, UNKNOWN, "Use 34"),
        ({**PIPELINE, "alias_zero_copy": True}, UNKNOWN, "alias_zero_copy"),
        ({**PIPELINE, "max_grad_norm": 1, "accumulate_outer_fragment": {1: []}}, TRAIN_ON_TWO, "Serial"),
    ],
)
def test_a_broken_rule_gives_what_would_work(options, facts, text):
    (problem,) = config_problems(IpuStrategy(**options), **facts)
    assert problem.kind == "config"
    assert text in str(problem)


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        (PIPELINE, TRAIN_ON_TWO),
        ({**PIPELINE, "batches_per_step": 2, "enable_gradient_accumulation": True}, INFER_ON_FOUR),
        ({"enable_pipelining": True, "is_training": True, "enable_manual_shard": True}, UNKNOWN),
        ({"num_ipus": 4, "available_memory_proportion": [0.1] * 4}, {"training": True, "ipus_used": 3}),
        ({"replicated_graph_count": 3}, TRAIN_ON_ONE),
        ({"mesh": [2], "scopes": {"a": {"shard": {"weight": [0]}}}}, TRAIN_ON_ONE),
        ({"loss_scaling": "auto"}, {**TRAIN_ON_ONE, "has_fp16": True}),
        ({"loss_scaling": "auto"}, UNKNOWN),
        ({"enable_engine_caching": True, "cache_path": "cache"}, UNKNOWN),
        ({"location_optimizer": {"on_chip": 0}, "partials_type_matmuls": "half"}, TRAIN_ON_ONE),
    ],
)
def test_consistent_options_pass(options, facts):
    assert config_problems(IpuStrategy(**options), **facts) == []


def test_problems_come_together():
    strategy = IpuStrategy(enable_pipelining=True, loss_scaling="auto", constant_weights=True)
    assert len(config_problems(strategy, **TRAIN_ON_TWO, has_fp16=False)) == 3


def test_a_bad_edit_in_place_is_a_problem_and_not_an_error():
    strategy = IpuStrategy()
    strategy.scopes["a"] = {"ipus": 1}
    (problem,) = config_problems(strategy, training=None)
    assert "Did you mean 'ipu'" in problem.message


@pytest.mark.parametrize(
    ("options", "used", "expected"),
    [({}, 1, 1), ({}, 3, 4), ({"num_ipus": 3}, 3, 4), ({"num_ipus": 8, "replicated_graph_count": 2}, 2, 4)],
)
def test_ipus_per_replica(options, used, expected):
    assert ipus_per_replica(IpuStrategy(**options), used) == expected
