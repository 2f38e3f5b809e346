"""From `Options` to an `IpuStrategy`, with the rules that PopTorch's compiler adds to PopART's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from ipu_kit import spec
from ipu_kit.errors import Problem, near_matches
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.placement import assign_ipus
from ipu_kit.graph.updates import updates
from ipu_kit.poptorch._impl import Trace
from ipu_kit.poptorch.enums import ConnectionType, MeanReductionStrategy, OutputMode, ReductionType
from ipu_kit.poptorch.options import Options
from ipu_kit.poptorch.poptorch_core import NotEmulatedError
from ipu_kit.poptorch.stages import PhasedExecution, ShardedExecution
from ipu_kit.strategy import IpuStrategy, popart_types

# PopART's options that a strategy has under a name of its own.
_OWN_NAMES = {
    "enableStochasticRounding": "enable_stochastic_rounding",
    "enableFloatingPointChecks": "enable_floating_point_checks",
    "autoRecomputation": "auto_recomputation",
    "enablePipelining": "enable_pipelining",
}
_AUTOMATIC_SCALING = "automaticLossScalingSettings.enabled"
# PopTorch's own keys, and options that follow from others or only save the device's memory.
_NOT_PASSED_ON = {
    *("cachePath", "enableEngineCaching", "patterns", "patterns_level", "saveInitializersToFile"),
    *("updatableNamedBuffers", "enableGradientAccumulation", "virtualGraphMode", _AUTOMATIC_SCALING),
    *("disableOptimizerStateTensorStreams", "instrumentWithHardwareCycleCounter", *_OWN_NAMES),
}
_LOCATIONS = {
    "activation": "activation",
    "weight": "weight",
    "optimizer": "optimizerState",
    "accumulator": "accumulator",
}
_LOCATION_SETTINGS = {
    "onChip": ("location.storage", ("OffChip", "OnChip")),
    "useReplicatedTensorSharding": ("location.replicatedTensorSharding", ("Off", "On")),
    "useIOTilesToLoad": ("location.loadTileSet", ("Compute", "IO")),
    "useIOTilesToStore": ("location.storageTileSet", ("Compute", "IO")),
}
_PYTHON_TYPES: dict[str, Any] = {
    "bool": bool,
    "double": float,
    "uint64": int,
    "string": str,
    "container": (dict, list, set, tuple),
}
_MOST_IPUS = 64  # in one process


def is_offline(options: Options) -> bool:
    return options.connection_type == ConnectionType.Never


def scales_automatically(options: Options) -> bool:
    return bool(options._Popart.options.get(_AUTOMATIC_SCALING))


def batching(options: Options, training: bool) -> IpuStrategy:
    """As much of the strategy as a capture needs."""
    if isinstance(options._execution_strategy, PhasedExecution):
        raise NotEmulatedError("Phased execution", "Use PipelinedExecution or ShardedExecution.")
    if training and options.Distributed.numProcesses > 1 and not is_offline(options):
        raise NotEmulatedError("Training in several processes", "Use replicationFactor in one.")
    is_summed = options.Training.accumulation_and_replication_reduction_type == ReductionType.Sum
    return IpuStrategy(
        device="emulator",
        keep_module_modes=True,
        batches_per_step=options.device_iterations,
        accumulation_factor=options.Training.gradient_accumulation,
        replicated_graph_count=options.replication_factor,
        gradient_reduction="sum" if is_summed else "mean",
        random_seed=options.toDict().get("random_seed"),
        compilation_progress_logger=options._progress_bar,
    )


def ipus_of(graph: Graph) -> set[int]:
    return {node.placement.ipu for node in assign_ipus(graph, {}).data_nodes()} or {0}


def completed(strategy: IpuStrategy, options: Options, ipus: set[int], training: bool) -> IpuStrategy:
    given = options._Popart.options
    is_pipelined = len(ipus) > 1 and not isinstance(options._execution_strategy, ShardedExecution)
    own: dict[str, Any] = {"enable_pipelining": is_pipelined}
    own.update({ours: given[theirs] for theirs, ours in _OWN_NAMES.items() if theirs in given})
    if own["enable_pipelining"]:
        own.setdefault("auto_recomputation", "Pipeline")
    elif own.get("auto_recomputation") == spec.popart_api()["enums"]["RecomputationType"]["Pipeline"]:
        del own["auto_recomputation"]  # PopART applies it only to a pipeline.
    if training:
        own["patterns"] = given.get("patterns", {})
    if given.get("enableEngineCaching"):
        own["cache_path"] = given.get("cachePath", "session_cache")
    if shares := options.available_memory_proportion:
        own["available_memory_proportion"] = [shares.get(ipu) or 0.6 for ipu in range(max(ipus) + 1)]
    return strategy.copy(**own, popart_options=dict(_popart_options(options, training)))


def _popart_options(options: Options, training: bool) -> Iterator[tuple[str, Any]]:
    for key, value in options._Popart.options.items():
        if key in _NOT_PASSED_ON or key not in popart_types.leaves():
            continue
        if isinstance(value, (list, set, tuple)):  # PopTorch takes even numbers as text.
            is_text = (
                popart_types.container_of(popart_types.leaves()[key]["type"])[1] in popart_types.TEXT_TYPES
            )
            value = [item if is_text else int(item) for item in value]
        yield key, value
    averaging = options.Training.meanAccumulationAndReplicationReductionStrategy
    if training and averaging == MeanReductionStrategy.Running:
        yield "meanAccumulationAndReplicationReductionStrategy", "Running"
    locations = options.TensorLocations.toDict()
    if "numIOTiles" in locations:
        yield "numIOTiles", locations["numIOTiles"]
    for kind, prefix in _LOCATIONS.items():
        for name, value in locations.get(f"location_{kind}", {}).items():
            path, choices = _LOCATION_SETTINGS.get(name, (name, ()))
            yield f"{prefix}TensorLocationSettings.{path}", choices[value] if choices else value


def option_problems(options: Options) -> list[Problem]:
    """PopTorch picks an option's setter by the value's Python type."""
    kinds, problems = spec.poptorch_option_types(), []
    for key, value in options._Popart.options.items():
        texts = [*value, *value.values()] if isinstance(value, dict) else value
        if key in ("patterns", "patterns_level", "updatableNamedBuffers"):
            continue
        if key not in kinds:
            message, fix = f"PopTorch has no option {key!r}.{near_matches(key, kinds)}", ""
        elif not isinstance(value, _PYTHON_TYPES[kinds[key]]) or isinstance(value, bool) != (
            kinds[key] == "bool"
        ):
            message, fix = f"The option {key!r} is {value!r}.", f"Give it a value of the type {kinds[key]}."
        elif (
            kinds[key] == "container"
            and key != "convolutionOptions"
            and not all(isinstance(t, str) for t in texts)
        ):
            message, fix = f"The option {key!r} is {value!r}.", "Give each item as text."
        else:
            continue
        problems.append(Problem("config", message, fix))
    return problems


def model_problems(options: Options, graph: Graph, trace: Trace, ipus: set[int]) -> list[Problem]:
    faults = [*_device_faults(options, ipus), *_step_faults(options, trace), *_buffer_faults(options, graph)]
    return [Problem("config", message, fix) for message, fix in faults]


def _device_faults(options: Options, ipus: set[int]) -> Iterator[tuple[str, str]]:
    flags = (os.environ.get(name, "0") for name in ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"))
    is_model = options.toDict().get("use_model", any(flag != "0" for flag in flags))
    count = (max(ipus) + 1) * options.replication_factor
    if count > _MOST_IPUS:
        yield (
            f"The model needs {count} IPUs, and one process has at most {_MOST_IPUS}.",
            "Use fewer replicas.",
        )
    elif count & (count - 1) and not (is_model or is_offline(options) or options.auto_round_num_ipus):
        yield f"The model needs {count} IPUs, and they come in powers of two.", "Set autoRoundNumIPUs(True)."
    if options._Popart.options["instrumentWithHardwareCycleCounter"]:
        yield "Only an IPU counts cycles.", "Leave logCycleCount out."


def _step_faults(options: Options, trace: Trace) -> Iterator[tuple[str, str]]:
    is_sharded = isinstance(options._execution_strategy, ShardedExecution)
    stages = 1 + sum(one != other for one, other in zip(trace.ipus, trace.ipus[1:]))
    name, given, least = "deviceIterations", options.device_iterations, stages
    if trace.training:
        name, given, least = (
            "Training.gradientAccumulation",
            options.Training.gradient_accumulation,
            2 * stages - 1,
        )
    if given < least and not is_sharded:
        yield f"{name} is {given}, too few to fill a pipeline of {stages} stages.", f"Use {least} or more."
    if options.output_mode == OutputMode.EveryN and options.device_iterations % options.output_return_period:
        yield "The output_return_period does not divide deviceIterations.", "Choose one that does."
    if any(trace.overlapped.values()):
        if not is_sharded:
            yield "Overlapped IO does not work under PipelinedExecution.", "Use ShardedExecution."
        if not options.TensorLocations.exists("numIOTiles"):
            yield "Overlapped IO needs IO tiles.", "Set TensorLocations.numIOTiles."
        if options.output_mode not in (OutputMode.All, OutputMode.Sum):
            yield "Overlapped IO needs every micro-batch's outputs.", "Use OutputMode.All or OutputMode.Sum."


def _buffer_faults(options: Options, graph: Graph) -> Iterator[tuple[str, str]]:
    is_written = updates(graph) or any(entry.increment for entry in graph.state.values())
    if is_written and options.replication_factor > 1 and options.broadcast_buffers:
        yield (
            "forward writes to buffers, which PopTorch cannot keep equal among replicas.",
            "If each replica may have its own, set broadcastBuffers(False).",
        )
    elif updates(graph) and options.replication_factor > 1:
        raise NotEmulatedError("A buffer that forward writes in each of several replicas")
    for name in options._Popart.options.get("updatableNamedBuffers", ()):
        if name not in graph.state:
            yield (
                f"updatableNamedBuffers lists {name!r}, which is no buffer.{near_matches(name, graph.state)}",
                "",
            )
