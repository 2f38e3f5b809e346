"""What both backends compile, and the key under which the executable is cached.

It loads no torch, since the process that compiles imports it.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ipu_kit.backends.custom_ops import load_custom_ops
from ipu_kit.errors import ConfigError, warn
from ipu_kit.files import file_checksum
from ipu_kit.graph.branches import wrap_branches
from ipu_kit.graph.onnx_export import to_onnx
from ipu_kit.graph.ops import NORMS
from ipu_kit.graph.streams import without_empty_outputs
from ipu_kit.host.devices import Device
from ipu_kit.host.engine_options import engine_options, target_options
from ipu_kit.host.launch import Launch
from ipu_kit.optim.popart_optimizer import make_popart_optimizer
from ipu_kit.strategy.session_options import (
    has_virtual_graphs,
    make_session_options,
    session_option_values,
    sharding_domains,
)

if TYPE_CHECKING:
    from onnx import ModelProto

    from ipu_kit.prepare.prepared import Prepared


@dataclass(frozen=True)
class Program:
    """All that a PopART session is made from, besides the model file and the device.

    It is plain JSON, so that a child process can compile exactly what the parent will load.
    """

    anchors: list[str]
    batches_per_step: int
    loss: str | None
    optimizer: dict[str, Any] | None
    options: dict[str, Any]
    patterns: dict[str, bool]
    libraries: list[str]  # shared objects with custom operators
    under_poprun: bool = False
    final_anchors: Sequence[str] = ()  # those of `anchors` that are read only once a step
    variables: dict[str, list[Any]] = field(default_factory=dict)  # [dtype, shape] of each that is expected

    def open(self, popart: ModuleType, model: Path, device: Any, cache: Path | None) -> Any:
        """A session that is not yet compiled."""
        for library in self.libraries:
            try:
                ctypes.CDLL(library)
            except OSError as error:
                raise ConfigError(f"The custom operator library cannot be loaded: {error}") from error
        caching = {"enableEngineCaching": cache is not None, **({"cachePath": str(cache)} if cache else {})}
        options = make_session_options(popart, {**self.options, **caching})
        if self.under_poprun:
            importlib.import_module("popdist.popart").configureSessionOptions(options)
        patterns = popart.Patterns()
        for name, enabled in self.patterns.items():
            patterns.enablePattern(name, enabled)
        anchors = {
            name: popart.AnchorReturnType("Final" if name in self.final_anchors else "All")
            for name in self.anchors
        }
        arguments = {
            "fnModel": str(model),
            "dataFlow": popart.DataFlow(self.batches_per_step, anchors),
            "deviceInfo": device,
            "patterns": patterns,
            "userOptions": options,
        }
        if self.optimizer is None:
            return popart.InferenceSession(**arguments)
        optimizer = make_popart_optimizer(popart, self.optimizer)
        return popart.TrainingSession(loss=self.loss, optimizer=optimizer, **arguments)


def export_model(prepared: Prepared, **options: Any) -> ModelProto:
    strategy = prepared.strategy
    sharded, pipelined = has_virtual_graphs(strategy, prepared.ipus_per_replica), strategy.enable_pipelining
    graph = wrap_branches(without_empty_outputs(prepared.graph), virtual_graphs=sharded)
    return to_onnx(graph, virtual_graphs=sharded, pipeline_stages=pipelined, **options)


def describe_program(prepared: Prepared, device: Device, launch: Launch) -> Program:
    graph, step = without_empty_outputs(prepared.graph), prepared.step
    return Program(
        anchors=list(dict.fromkeys([*(port.tensor for port in graph.outputs), *prepared.observed.anchors])),
        final_anchors=prepared.observed.final,
        batches_per_step=step.device_iterations(graph.training),
        loss=graph.loss,
        optimizer=prepared.describe_optimizer(),
        options=_options(prepared, device, launch),
        patterns=_patterns(prepared),
        libraries=load_custom_ops(prepared, device),
        under_poprun=launch.launcher == "poprun" and device.kind != "ipu_model" and not device.emulated,
    )


def _patterns(prepared: Prepared) -> dict[str, bool]:
    patterns = dict(prepared.strategy.patterns)
    is_clipped = (prepared.describe_optimizer() or {}).get("clip_norm") is not None
    if is_clipped and sum(weight.trainable for weight in prepared.graph.weights.values()) == 2:
        # It would move the sum of the two norms out of the accumulated update, which PopART cannot schedule.
        patterns["SumToAdd"] = False
    return patterns


def _options(prepared: Prepared, device: Device, launch: Launch) -> dict[str, Any]:
    strategy, training = prepared.strategy, prepared.graph.training
    if prepared.optimizer is not None:  # One from poptorch.optim can ask for clipping itself.
        strategy = strategy.copy(
            max_grad_norm=prepared.state_settings.merged_with(prepared.optimizer.spec).max_grad_norm
        )
    options = session_option_values(
        strategy,
        training=training,
        ipus_per_replica=prepared.ipus_per_replica,
        pipelined=strategy.enable_pipelining,
    )
    if any(node.op in NORMS for node in prepared.graph.nodes):
        # Otherwise the variance is a difference of squares, which is wrong in fp16 far from a mean of zero.
        options.setdefault("enableStableNorm", True)
    engine = engine_options(options.pop("engineOptions", {}), strategy.profile_dir)
    if engine:
        options["engineOptions"] = engine
    if strategy.profile_dir is not None and device.emulated:
        warn("profile_dir stays empty: only Poplar can write a profile.")
    if launch.world_size > 1:
        options = {**sharding_domains(options), **options}
        if training and strategy.replicated_tensor_sharding and prepared.step.replicas == 1:
            warn(
                "replicated_tensor_sharding has no effect: PopART shards within a process, and each has one "
                "replica. Start fewer processes with more replicas."
            )
    if launch.launcher == "torchrun":
        options["enableDistributedReplicatedGraphs"] = True
        options["globalReplicationFactor"] = prepared.step.replicas * launch.world_size
        options["globalReplicaOffset"] = prepared.step.replicas * launch.rank
    return options


def cache_key(prepared: Prepared, program: Program, device: Device, launch: Launch) -> dict[str, Any]:
    """All that shapes the executable, in parts small enough to say what changed. Weights' values do not."""
    graph = prepared.graph
    model = export_model(prepared, with_weights=False).graph
    constants = [node for node in model.node if node.op_type == "Constant"]
    operators = [node for node in model.node if node.op_type != "Constant"]
    key = {
        "mode": "training" if graph.training else "inference",
        **{
            f"input {port.name}": f"{graph.types[port.tensor].dtype} {list(graph.types[port.tensor].shape)}"
            for port in graph.inputs
        },
        "outputs": [*(port.name for port in graph.outputs), *prepared.observed.anchors],
        "operators per IPU": dict(sorted(Counter(node.placement.ipu for node in graph.nodes).items())),
        "the graph": _digest(*operators, *model.initializer, *model.input, *model.output),
        "the values of constants": _digest(*constants),
        "batches per step": program.batches_per_step,
        **{f"optimizer {name}": _fixed_part(value) for name, value in (program.optimizer or {}).items()},
        **program.options,
        "patterns": program.patterns,
        "custom operator libraries": [file_checksum(Path(library)) for library in program.libraries],
        "IPUs": device.num_ipus,
        "IPU version": device.ipu_version,
        **{f"target option {name}": value for name, value in target_options().items()},
        "processes": launch.world_size,
        "compiler": "emulator" if device.emulated else device.popart().versionString(),
    }
    return json.loads(json.dumps(key))


def cache_summary(prepared: Prepared, device: Device) -> str:
    graph = prepared.graph
    shapes = ", ".join(
        f"{port.name} {list(graph.types[port.tensor].shape)}" for port in graph.inputs if not port.is_internal
    )
    compiler = "the emulator" if device.emulated else device.ipu_version
    return f"{'training' if graph.training else 'inference'} on {device.num_ipus} x {compiler}: {shapes}"


def _digest(*messages: Any) -> str:
    digest = hashlib.sha256()
    for message in messages:
        digest.update(message.SerializeToString())
    return digest.hexdigest()


def _fixed_part(value: Any) -> Any:
    """Without the [value, is constant] pairs that PopART streams in at run time, such as the learning rate."""
    if isinstance(value, dict):
        return {name: _fixed_part(item) for name, item in value.items()}
    if isinstance(value, list):
        return "streamed" if value[1:] == [False] else [_fixed_part(item) for item in value]
    return value
