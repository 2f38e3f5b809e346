"""What `build` would refuse, `check` lists."""

import onnx.parser
import pytest
import torch
from support.option_variants import SETUPS, option_variants, trial, two_layers
from support.popart_models import training_session
from support.small_models import assert_same_state, eager_update, emulated

import ipu_kit as ik
from ipu_kit import emulator


@pytest.mark.filterwarnings("ignore::ipu_kit.IpuKitWarning")
@pytest.mark.parametrize("setup", SETUPS)
def test_check_lists_each_option_that_the_emulator_refuses(setup):
    refused = []
    for variant in option_variants():
        strategy, arguments = trial(setup, variant)
        try:
            strategy.build(**arguments).close()
        except ik.IpuKitError as error:
            assert error.problems, f"{variant} got as far as the emulator: {error}"
            assert strategy.check(**arguments) == error.problems
            refused.append(variant)
    assert {"popart_options": {"aliasZeroCopy": True}} in refused
    assert {"popart_options": {"enableOutlining": False}} not in refused


@pytest.mark.parametrize(("name", "value"), [("mergeVarUpdate", "All"), ("enableVariablesCaching", False)])
def test_options_that_lose_the_optimizers_state(name, value):
    for setup, count in (("inference", 0), ("momentum", 1), ("pipeline", 1)):
        strategy, arguments = trial(setup, {"popart_options": {name: value}})
        assert [name in problem.message for problem in strategy.check(**arguments)] == [True] * count


@pytest.mark.parametrize(("clip", "observe"), [(1.0, []), (None, ["grad_norm"])])
def test_an_overlapping_schedule_with_a_norm_draws_a_warning(clip, observe):
    options = {"accumulateOuterFragmentSettings": {"schedule": "OverlapCycleOptimized"}}
    strategy, arguments = trial("pipeline", {"popart_options": options})
    arguments.update(optimizer=ik.Optimizer("adamw"), observe=observe)
    with pytest.warns(ik.IpuKitWarning, match="OverlapCycleOptimized.*cycle"):
        assert strategy.copy(max_grad_norm=clip).check(**arguments) == []


def test_the_emulator_refuses_them_too(tmp_path):
    def adam(**options):
        return training_session(emulator.Adam({"defaultLearningRate": (0.1, False)}), **options)

    with pytest.raises(emulator.popart_exception, match="only the updates of SGD"):
        adam(mergeVarUpdate=emulator.MergeVarUpdateType.All)
    cached = {"enableEngineCaching": True, "cachePath": str(tmp_path), "enableVariablesCaching": False}
    adam(**cached)
    with pytest.raises(emulator.popart_exception, match="enableVariablesCaching is off"):
        adam(**cached)


@pytest.mark.parametrize(
    "options",
    [
        {"batchSerializationSettings.factor": 2},
        {"replicatedCollectivesSettings.prepareScheduleForMergingCollectives": True},
        {"accumulatorTensorLocationSettings.location.replicatedTensorSharding": "On"},
        {"weightTensorLocationSettings.location.replicatedTensorSharding": "On"},
        {"createImplicitPipeliningFwdOnlyProgram": True},
        dict.fromkeys(("useHostCopyOps", "enableExplicitMainLoops", "explicitRecomputation"), True),
    ],
)
def test_options_that_poparts_compiler_was_seen_to_refuse(options):
    strategy, arguments = trial("pipeline", {"popart_options": options})
    assert [problem.kind for problem in strategy.check(**arguments)] == ["config"]


def test_sharded_state_gets_the_accumulators_that_popart_needs(monkeypatch):
    model, x, y = torch.nn.Linear(128, 64), torch.randn(4, 128), torch.randint(64, (4,))
    strategy = emulated(replicated_graph_count=2, replicated_tensor_sharding=True, micro_batch_size=2)
    arguments = {"loss": "cross_entropy", "optimizer": ik.Optimizer("sgd", lr=0.1, momentum=0.9)}
    with strategy.build(model, (x, y), **arguments) as session:
        session.run(x, y)
        eager_update(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), x, y)
        assert_same_state(session.state_dict(), model.state_dict())
    (problem,) = strategy.copy(runtime="poptorch").check(model, (x, y), **arguments)
    assert "accumulation_factor" in problem.fix
    monkeypatch.setattr("ipu_kit.strategy.session_options.shards_over_replicas", lambda _: False)
    with pytest.raises(ik.ModelError, match="needs enableGradientAccumulation"):
        strategy.build(model, (x, y), **arguments)


def test_io_tiles_turn_virtual_graphs_on_for_one_ipu():
    nodes = emulated(num_io_tiles=32).build(two_layers()).onnx_model.graph.node
    assert all("__ipu_number" in [attribute.name for attribute in node.attribute] for node in nodes)


@pytest.mark.parametrize(
    ("device", "function", "expected"),
    [("ipu", abs, ["libtwice.so", "Twice"]), ("emulator", None, ["function=", "Twice"]), ("auto", abs, [])],
)
def test_a_custom_operator_needs_its_library_or_its_function(device, function, expected):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13, "example.ops": 1]>
        g (float[2, 4] x) => (float[2, 4] y) { y = example.ops.Twice(x) }""")
    strategy = emulated(device=device)
    strategy.add_custom_op("Twice", domain="example.ops", library="absent/libtwice.so", function=function)
    problems = strategy.check(model)
    assert len(problems) == bool(expected)
    assert all(word in str(problems[0]) for word in expected)


def test_the_surroundings_are_checked_together(monkeypatch):
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "[]")
    strategy = emulated(device="offline", replicated_graph_count=3, compilation_progress_logger=lambda: None)
    problems = strategy.check(two_layers())
    words = ("powers of two", "POPLAR_ENGINE_OPTIONS", "two arguments")
    assert [word in problem.message for word, problem in zip(words, problems)] == [True] * 3
