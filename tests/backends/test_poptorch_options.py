"""`to_poptorch`, against the keys and types of PopTorch's native parser."""

import copy
import pickle
import sys
import types

import pytest
import torch
from support import poptorch_cases as cases
from support.poptorch_host import installed
from support.poptorch_layer import _native

import ipu_kit as ik
from ipu_kit.strategy import popart_types
from ipu_kit.strategy.options import StrategyOptions
from ipu_kit.strategy.paddle_aliases import ALIASES

pytestmark = pytest.mark.filterwarnings("ignore:poptorch.Options cannot hold")


@pytest.fixture
def poptorch():
    with installed() as module:
        yield module


@pytest.fixture
def values(poptorch):
    def convert(training=True, **options):
        result = ik.IpuStrategy(**options).to_poptorch(training).toDict()
        _native.parse_options(result)
        return result

    return convert


def test_without_poptorch_the_error_says_where_to_get_it():
    with pytest.raises(ik.DeviceError, match="`poptorch` module is not installed"):
        ik.IpuStrategy().to_poptorch()


def test_the_defaults_are_ours_and_not_poptorchs(values, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    expected = {
        "output_mode": 2,
        "execution_mode": 1,
        "accumulation_and_replication_reduction_type": 1,
        "autoRecomputation": 0,
        "num_distributed_processes": 1,
        "auto_round_num_ipus": True,
    }
    assert expected.items() <= values().items()
    assert values(**cases.PIPELINED)["execution_mode"] == 0


@pytest.mark.parametrize(("training", "expected"), [(True, (3, 4, 2)), (False, (12, 1, 2))])
def test_inference_folds_accumulation_into_iterations(values, training, expected):
    found = values(training, accumulation_factor=4, batches_per_step=3, replicated_graph_count=2)
    assert (
        found["device_iterations"],
        found["gradient_accumulation"],
        found["replication_factor"],
    ) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"outline_threshold": 10}, {"outlineThreshold": 10.0}),
        ({"auto_recomputation": "RecomputeAll"}, {"autoRecomputation": 4}),
        ({"log_dir": "logs"}, {"log_dir": "logs"}),
        ({"device": "offline", "target": "c600"}, {"connection_type": 2, "ipu_version": 21}),
        ({"device": "ipu_model"}, {"use_model": True}),
        ({"cache_path": "cache"}, {"cachePath": "cache", "enableEngineCaching": True}),
        ({"available_memory_proportion": [0.2, 1]}, {"available_memory_proportion": {0: 0.2, 1: 1.0}}),
        (
            {"available_memory_proportion": 0.3, "num_ipus": 2},
            {"available_memory_proportion": {0: 0.3, 1: 0.3}},
        ),
        ({"optimizer_state_offchip": True}, {"location_optimizer": {"onChip": 0}}),
        ({"patterns": {"InPlace": False}}, {"patterns": {"InPlace": False}}),
        ({"loss_scaling": "auto", "enable_fp16": True}, {"automaticLossScalingSettings.enabled": True}),
        (
            {"enable_half_partial": True, "convolution_options": {"enableConvDithering": True}},
            {"convolutionOptions": {"partialsType": "half", "enableConvDithering": "true"}},
        ),
    ],
)
def test_an_option_arrives(values, options, expected):
    found = values(**options)
    assert {key: found[key] for key in expected} == expected


def test_a_profile_joins_the_other_engine_options(values, tmp_path, monkeypatch):
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"b": "2"}')
    found = values(profile_dir=str(tmp_path), engine_options={"a": "1"})["engineOptions"]
    assert found == {"a": "1", "b": "2", "autoReport.all": "true", "autoReport.directory": str(tmp_path)}


def test_the_parser_takes_every_option_of_our_own(values):
    assert all(values(**options) for options in cases.OWN_OPTIONS)


def test_every_popart_option_arrives_or_is_refused_by_name(values, poptorch):
    known, plain, arrived = _native.API["backend_option_keys"]["types"], values(), set()
    for path, options in cases.passed_through():
        try:
            found = values(**options)
        except ik.ConfigError as error:
            name = next(iter(options.get("popart_options", options)))
            assert name in str(error) or path in ("numIOTiles", "executionPhaseSettings.phases")
            continue
        path = popart_types.canonical(path)
        if any(found[key] != plain.get(key) for key in found if key != "compilation_progress_bar_fn"):
            arrived.add(path)
        elif path not in known:  # Only what changes nothing may be dropped.
            (value,) = options.get("popart_options", options).values()
            checked = popart_types.checked_value(popart_types.leaves()[path]["type"], value)
            assert checked == popart_types.default_of(path)
    assert len(arrived) > 100


def test_no_option_is_overlooked(poptorch):
    """A new option has to be added to the conversion, and then here."""
    handled = """micro_batch_size accumulation_factor replicated_graph_count batches_per_step is_training num_ipus
    enable_pipelining enable_manual_shard scopes auto_split chunks_per_ipu mesh enable_fp16 enable_half_partial
    enable_stochastic_rounding enable_floating_point_checks loss_scaling random_seed available_memory_proportion
    auto_recomputation optimizer_state_offchip replicated_tensor_sharding accum_type accl1_type accl2_type
    accl3_type max_weight_norm use_no_bias_optimizer max_grad_norm device target runtime attach_timeout
    compile_timeout compile_stall_warning cache_path profile_dir compilation_progress_logger popart_options
    patterns custom_ops dump_dir loss_normalization gradient_reduction keep_module_modes variable_loss_scaling
    layer_counts value_guards"""
    assert StrategyOptions.model_fields.keys() - ALIASES.keys() == set(handled.split())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"mesh": [2]}, "mesh"),
        ({"custom_ops": {"cube": {}}}, "custom_ops"),
        ({"compile_timeout": 5}, "compile_timeout"),
        ({"patterns": {"InPlace": False}}, "patterns"),
        ({"num_io_tiles": 200}, "num_io_tiles"),
        ({"device": "emulator"}, "device"),
        ({"popart_options": {"swapLimitScheduler": -1}}, "swapLimitScheduler"),
        ({"location_weight": {"sharding_domain_with_consecutive": 2}}, "location_weight"),
        ({"is_training": True}, "is_training"),
    ],
)
def test_what_poptorch_cannot_honour_is_refused(values, options, named):
    with pytest.raises(ik.ConfigError, match=named):
        values(False, **options)


def test_what_belongs_elsewhere_is_announced(values):
    with pytest.warns(
        ik.IpuKitWarning, match=r"enable_fp16 \(in the model\); loss_scaling \(in the optimizer\)"
    ):
        values(enable_fp16=True, loss_scaling=8)


def test_seeding_leaves_torchs_generator_alone(values):
    before = torch.get_rng_state()
    assert values(random_seed=0)["random_seed"] == 0
    assert torch.equal(torch.get_rng_state(), before)


def test_the_logger_survives_copying_and_does_not_stop_pickling(poptorch):
    heard = []
    options = ik.IpuStrategy(compilation_progress_logger=lambda *pair: heard.append(pair)).to_poptorch()
    bar = copy.deepcopy(options).toDict()["compilation_progress_bar_fn"]
    for progress in (0, 3, 3, 100):
        bar(progress, 100)
    assert heard == [(0, 100), (3, 100), (100, 100)]
    assert bar.compilation_time.total_seconds() >= 0
    assert type(pickle.loads(pickle.dumps(options))._progress_bar) is type(poptorch.Options()._progress_bar)


def test_under_poprun_the_options_come_from_popdist(values, poptorch, monkeypatch):
    answers = {
        "isPopdistEnvSet": True,
        "isBackendInitialized": True,
        "getInstanceIndex": 0,
        "getNumInstances": 1,
        "getNumLocalReplicas": 4,
        "getNumIpusPerReplica": 2,
    }
    popdist = types.SimpleNamespace(**{name: lambda value=value: value for name, value in answers.items()})

    def options(ipus_per_replica):
        assert ipus_per_replica == 2
        return poptorch.Options().replicationFactor(4)

    monkeypatch.setitem(sys.modules, "popdist", popdist)
    monkeypatch.setitem(sys.modules, "popdist.poptorch", types.SimpleNamespace(Options=options))
    assert values()["replication_factor"] == 4
    with pytest.raises(ik.ConfigError, match="poprun"):
        values(replicated_graph_count=2)
