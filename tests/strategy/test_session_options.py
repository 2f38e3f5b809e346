import copy
import json
from functools import reduce
from types import SimpleNamespace

import pytest

from ipu_kit import ConfigError, IpuStrategy, emulator, spec
from ipu_kit.strategy.rules import config_problems
from ipu_kit.strategy.session_options import make_session_options, session_option_values

SAMPLES = {"bool": True, "int": 34, "float": 2, "str": "text", "enum": 1, "list": ["1"], "dict": {"k": "v"}}
SPECIAL_SAMPLES = {
    "accumulate_outer_fragment": {3: [0]},
    "compilation_progress_logger": print,
    **{f"location_{kind}": {"on_chip": 0} for kind in ("weight", "activation", "optimizer", "accumulator")},
}
SET_BY_THE_RUNTIME = ("cache_path", "compilation_progress_logger")


def values_of(training=True, ipus_per_replica=1, pipelined=False, **options):
    return session_option_values(
        IpuStrategy(**options), training=training, ipus_per_replica=ipus_per_replica, pipelined=pipelined
    )


def test_training_values():
    values = values_of(
        accumulation_factor=4,
        replicated_graph_count=2,
        enable_half_partial=True,
        convolution_options={"enableConvDithering": True},
        enable_stochastic_rounding=True,
        loss_scaling="auto",
        max_grad_norm=1.0,
        optimizer_state_offchip=True,
        replicated_tensor_sharding=True,
        auto_recomputation="Pipeline",
        ipus_per_replica=2,
        pipelined=True,
    )
    state = "optimizerStateTensorLocationSettings.location"
    assert json.loads(json.dumps(values)) == {
        "accumulationFactor": 4,
        "enableGradientAccumulation": True,
        "replicatedGraphCount": 2,
        "enableReplicatedGraphs": True,
        "accumulationAndReplicationReductionType": "ReductionType.Mean",
        "constantWeights": False,
        "enablePipelining": True,
        "virtualGraphMode": "VirtualGraphMode.Manual",
        "enableStochasticRounding": True,
        "enableLoadAndOffloadRNGState": True,
        "enableFloatingPointChecks": False,
        "partialsTypeMatMuls": "half",
        "convolutionOptions": {"enableConvDithering": "true", "partialsType": "half"},
        "automaticLossScalingSettings.enabled": True,
        "autoRecomputation": "RecomputationType.Pipeline",
        f"{state}.storage": "TensorStorage.OffChip",
        f"{state}.replicatedTensorSharding": "ReplicatedTensorSharding.On",
        "accumulateOuterFragmentSettings.schedule": "AccumulateOuterFragmentSchedule.Scheduler",
    }


def test_inference_drops_what_only_training_has():
    training_only = {"accumulation_factor": 4, "enable_gradient_accumulation": True, "loss_scaling": "auto"}
    assert values_of(training=False, **training_only) == values_of(training=False)


@pytest.mark.parametrize("name", spec.paddle_options())
def test_each_paddle_alias_reaches_popart_or_is_refused_with_a_reason(name):
    entry = spec.paddle_options()[name]
    value = SPECIAL_SAMPLES.get(name) or SAMPLES[entry["type"]]
    strategy = IpuStrategy()
    if not entry["in_popart_python"] and name not in SET_BY_THE_RUNTIME:
        with pytest.raises(ConfigError, match=r"C\+\+ only"):
            strategy.set_options({name: value})
        return
    strategy.get_option(name)
    strategy.set_options({name: value})
    assert strategy.get_option(name) == value
    problems = config_problems(strategy, training=True)
    if problems:
        assert name in problems[0].message
    elif name not in SET_BY_THE_RUNTIME:
        values = session_option_values(strategy, training=True, ipus_per_replica=2, pipelined=True)
        options = make_session_options(emulator, values)
        target = entry["popart"].replace(
            "defaultPrefetchBuffering", "defaultBuffering"
        )  # one option, two names
        paths = [path for path in values if path.startswith(target)]
        assert paths
        assert all(reduce(getattr, path.split("."), options) is not None for path in paths)


def test_unset_aliases_report_what_popart_will_get():
    strategy = IpuStrategy(accumulation_factor=2)
    assert strategy.get_option("enable_gradient_accumulation") is True
    assert strategy.get_option("accumulation_and_replication_reduction_type") == 1
    assert strategy.get_option("outline_threshold") == 1.0
    assert strategy.get_option("hardware_instrumentations") == [0]


def test_paddles_dict_options_nest_and_gain_keys():
    strategy = IpuStrategy(replicated_collectives_settings={"merge_all_reduce_collectives": True})
    strategy.set_options({"location_weight": {"on_chip": 0}})
    strategy.set_options({"location_weight": {"sharding_domain_with_consecutive": 2}})
    strategy.engine_options["debug.x"] = 1
    options = make_session_options(emulator, values_of(**strategy.to_dict()))
    location = options.weightTensorLocationSettings.location
    assert location.storage == emulator.TensorStorage.OffChip
    assert location.shardingDomain.type == emulator.CommGroupType.Consecutive
    assert location.shardingDomain.replicaGroupSize == 2
    assert options.replicatedCollectivesSettings.mergeAllReduceCollectives is True
    assert options.engineOptions == {"debug.x": "1"}


def test_popart_options_reach_popart_in_its_types():
    given = {
        "outlineThreshold": 10,
        "subgraphCopyingStrategy": emulator.SubgraphCopyingStrategy.JustInTime,
        "automaticLossScalingSettings": {"updatePeriod": 2},
        "dotChecks": {"Final"},
        "tensorLocationSettingsOverride": {"w": {"storage": "OffChip"}},
    }
    options = make_session_options(emulator, values_of(popart_options=given))
    assert repr(options.outlineThreshold) == "10.0"
    assert options.subgraphCopyingStrategy == emulator.SubgraphCopyingStrategy.JustInTime
    assert options.automaticLossScalingSettings.updatePeriod == 2
    assert options.dotChecks == {"Final"}
    assert options.tensorLocationSettingsOverride["w"].storage == emulator.TensorStorage.OffChip


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"enableOutline": True}, "Did you mean 'enableOutlining'"),
        ({"enableOutlining": 1}, "true or false"),
        ({"defaultBufferingDepth": -1}, "from 0"),
        ({"mergeVarUpdate": "Sometimes"}, "AutoTight"),
        ({"mergeVarUpdate": emulator.VirtualGraphMode.Off}, "AutoTight"),
        ({"compilationProgressLogger": print}, r"C\+\+ only"),
        ({"executionPhaseSettings": 2}, "phases"),
    ],
)
def test_popart_options_are_checked_by_name_and_type(given, message):
    with pytest.raises(ConfigError, match=message):
        IpuStrategy(popart_options=given)


def test_nested_members_are_written_back_when_the_binding_hands_out_copies():
    class CopyingOptions:
        stored = SimpleNamespace(updatePeriod=1)
        automaticLossScalingSettings = property(
            lambda self: copy.copy(self.stored), lambda self, value: setattr(self, "stored", value)
        )

    popart = SimpleNamespace(SessionOptions=CopyingOptions)
    options = make_session_options(popart, {"automaticLossScalingSettings.updatePeriod": 5})
    assert options.stored.updatePeriod == 5
