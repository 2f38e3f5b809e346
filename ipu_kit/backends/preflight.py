"""Preflight checks: what a backend would refuse before it compiles, found without a device."""

from __future__ import annotations

from collections.abc import Iterator

from ipu_kit.backends.custom_ops import custom_op_problems
from ipu_kit.errors import ConfigError, Problem, warn
from ipu_kit.graph.stages import ipus_used
from ipu_kit.host.devices import device_problems, expects_emulator, requested_device
from ipu_kit.host.engine_options import environment_options, target_options
from ipu_kit.host.progress import check_logger
from ipu_kit.prepare.prepared import Prepared, state_variables
from ipu_kit.strategy.session_options import OUTER_SCHEDULE, requested_values


def preflight_problems(prepared: Prepared) -> list[Problem]:
    strategy, problems = prepared.strategy, list(_option_problems(prepared))

    def for_device() -> None:
        kind = requested_device(strategy.device)
        problems.extend(device_problems(strategy, ipus_used(prepared.graph), kind))
        problems.extend(custom_op_problems(prepared, emulated=expects_emulator(strategy)))

    def for_engine() -> None:
        for name in {**requested_values(strategy).get("engineOptions", {}), **environment_options()}:
            if "." not in name:
                fix = "Give its section too, as in 'opt.useAutoloader'."
                problems.append(Problem("config", f"Poplar has no engine option {name!r}.", fix))

    for attempt in (
        for_device,
        for_engine,
        target_options,
        lambda: check_logger(strategy.compilation_progress_logger),
    ):
        try:
            attempt()
        except ConfigError as error:
            problems.append(Problem("config", str(error)))
    return problems


def _option_problems(prepared: Prepared) -> Iterator[Problem]:
    """The rules for PopART's options that need the optimizer or the finished graph."""
    graph, values = prepared.graph, requested_values(prepared.strategy)
    factor, rows = values.get("batchSerializationSettings.factor", 0), prepared.step.micro_batch_size
    if factor > rows:
        message = f"batchSerializationSettings.factor is {factor}, but a micro-batch has {rows} rows."
        yield Problem("config", message, f"Use at most {rows}.")
    if prepared.optimizer is None:
        return
    takes_norm = prepared.state_settings.merged_with(prepared.optimizer.spec).max_grad_norm is not None
    overlaps = "Overlap" in values.get(OUTER_SCHEDULE, "") and values.get("enableOutlining", True)
    if takes_norm and overlaps and prepared.strategy.enable_pipelining:
        warn(
            f"{OUTER_SCHEDULE} is {values[OUTER_SCHEDULE].rpartition('.')[2]}, and a pipeline that clips or observes "
            "its gradient norm then often fails to compile, with a cycle in PopART's schedule. Leave it out."
        )
    merges = values.get("mergeVarUpdate", "MergeVarUpdateType.Off") != "MergeVarUpdateType.Off"
    if merges and not graph.problems and state_variables(prepared):
        yield Problem(
            "config",
            "mergeVarUpdate is set, but PopART can merge only SGD's updates, and then gives a velocity names "
            "under which no checkpoint finds it.",
            "Leave it out, or use SGD without momentum.",
        )
    rule, weights = prepared.optimizer.spec.rule, "weightTensorLocationSettings"
    shards_weights = (
        values.get(f"{weights}.location.replicatedTensorSharding") == "ReplicatedTensorSharding.On"
    )
    if (
        shards_weights
        and prepared.step.replicas > 1
        and rule.popart_class != "SGD"
        and not rule.decoupled_decay
    ):
        yield Problem(
            "config",
            f"{weights} shards the weights, which PopART cannot add to {prepared.optimizer.spec.algorithm}'s "
            "gradient for its weight decay.",
            "Shard only the optimizer's state, with replicated_tensor_sharding, or use adamw, lamb or sgd.",
        )
    tracked = values.get("automaticLossScalingSettings.toTrackTensors") or ()
    for name in tracked if prepared.strategy.loss_scaling == "auto" and not graph.problems else ():
        if name not in graph.types or graph.types[name].dtype != "float16":
            message = f"toTrackTensors names {name!r}, which is no fp16 tensor of the graph."
            yield Problem("config", message, "Take the names from session.onnx_model.")
