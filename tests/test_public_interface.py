"""The names and arguments that programs rely on. Add to these lists; never remove from them."""

import importlib
import inspect
import operator
import subprocess
import sys
from pathlib import Path

import pytest

import ipu_kit as ik
from ipu_kit.job import load_job

BUILD = "self model inputs loss target optimizer outputs"
SIGNATURES = {
    "IpuStrategy.build": f"{BUILD} observe",
    "IpuStrategy.check": f"{BUILD} verify observe",
    "IpuStrategy.plan": f"{BUILD} observe",
    "IpuStrategy.build_generator": (
        "self model batch_size max_length tokenizer max_source_length source_example chunk_size candidates defaults"
    ),
    "IpuStrategy.check_generator": "self model",
    "IpuStrategy.plan_generator": "self model",
    "IpuStrategy.export_generator": "self model directory",
    "Generator.generate": "self inputs streamer tokenizer",
    "Generator.stream": "self prompt",
    "Generator.submit": "self prompt",
    "Generator.step": "self",
    "Generator.close": "self",
    "IpuStrategy.set_graph_config": "self num_ipus is_training micro_batch_size enable_manual_shard",
    "IpuStrategy.set_pipelining_config": (
        "self enable_pipelining batches_per_step enable_gradient_accumulation accumulation_factor"
    ),
    "IpuStrategy.set_precision_config": "self enable_fp16",
    "IpuStrategy.set_options": "self options",
    "IpuStrategy.get_option": "self option",
    "IpuStrategy.enable_pattern": "self pattern",
    "IpuStrategy.disable_pattern": "self pattern",
    "IpuStrategy.add_custom_op": "self paddle_op popart_op domain version library function",
    "IpuStrategy.from_yaml": "path config",
    "IpuStrategy.to_yaml": "self path",
    "IpuStrategy.from_optimum": "",
    "IpuStrategy.to_poptorch": "self training",
    "NameScopeHelper": "name",
    "Optimizer": "name",
    "identity_loss": "tensor reduction",
    "ipu_shard_guard": "index stage",
    "set_ipu_shard": "call_func index stage",
    "Plan.to_dict": "self",
    "Session.save": "self directory extra",
    "Session.sync": "self weights_only",
    "Session.load": "self directory weights_only",
    "Session.device_state_dict": "self",
    "Session.load_device_state_dict": "self state",
    "Session.load_state_dict": "self state",
    "Session.optimizer_state_dict": "self format names transpose",
    "Session.load_optimizer_state_dict": "self state format names transpose",
    **{
        f"Session.{name}": "self"
        for name in (
            "run",
            "predict",
            "count_targets",
            "count_terms",
            "state_dict",
            "reset_state",
            "attach",
            "detach",
            "close",
        )
    },
    "parallel.global_scatter": "x local_count global_count group",
    "parallel.global_gather": "x local_count global_count group",
    "parallel.MixtureOfExperts": "",
    "parallel.spmd.TensorSpec": "shape dims_mapping partial",
    "parallel.spmd.infer_forward": "op mesh inputs",
    "parallel.spmd.infer_backward": "op mesh inputs outputs",
    "quant.weight_quantize": "x algo group_size",
    "quant.weight_dequantize": "q scale algo group_size",
    "quant.weight_only_linear": "x weight",
    "testing.assert_matches_torch": "model inputs strategy loss target optimizer outputs rtol atol",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_keep_their_names_and_order(name):
    promised = SIGNATURES[name].split()
    assert list(inspect.signature(operator.attrgetter(name)(ik)).parameters)[: len(promised)] == promised


def test_every_error_is_an_ipu_kit_error():
    errors = ik.ConfigError, ik.ModelError, ik.DeviceError, ik.MachineFault, ik.CheckpointError
    assert all(issubclass(error, ik.IpuKitError) for error in errors)


def test_a_format_1_job_still_loads():
    job = load_job(Path(__file__).parent / "data" / "job-format-1.yaml")
    assert (job.train.global_batch_size, job.strategy.scopes["3"]) == (64, {"ipu": 1})


def test_a_strategy_loads_neither_torch_nor_onnx():
    program = (
        "import sys, ipu_kit as ik; ik.IpuStrategy(scopes={'a': {'ipu': 1}}); ik.Optimizer('adam');"
        "ik.NameScopeHelper('a'); print(sorted({'torch', 'onnx'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize(
    "path",
    [
        "ipu_kit.capture.bundle:Bundle",
        "ipu_kit.cli:main",
        "ipu_kit.hf:Trainer",
        "ipu_kit.serving:Limits",
        "ipu_kit.serving:Server",
        "ipu_kit.lightning:Strategy",
        "ipu_kit.emulator:InferenceSession",
        *(f"ipu_kit.poptorch:{name}" for name in ("NotEmulatedError", "register_custom_op", "trainingModel")),
        *(f"ipu_kit.generation:{name}" for name in ("GenerateOutput", "Request", "Tokenizer")),
        *(f"ipu_kit.job:{name}" for name in ("Job", "Stopped", "infer", "load_job", "train")),
        "ipu_kit.job.templates.model:build",
        "ipu_kit.testing.plugin:ipu_strategy",
    ],
)
def test_documented_paths_stay(path):
    module, name = path.split(":")
    assert hasattr(importlib.import_module(module), name)
