"""PopEF export: an inference executable with its weights, in the folder that Triton's Poplar backend loads."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ipu_kit.backends.base import Backend
from ipu_kit.backends.popart.export import export_executable
from ipu_kit.backends.preflight import preflight_problems
from ipu_kit.errors import ConfigError, DeviceError, ModelError, raise_problems
from ipu_kit.files import replace_file, replacing_files
from ipu_kit.graph.batch_axes import batch_axes
from ipu_kit.graph.ir import Graph
from ipu_kit.host.devices import Device, choose_device
from ipu_kit.host.launch import current_launch
from ipu_kit.prepare.frontend import capture, lower, value_problems
from ipu_kit.prepare.prepared import Prepared, prepare
from ipu_kit.prepare.request import Request
from ipu_kit.session.batching import Batching
from ipu_kit.session.signature import Signature
from ipu_kit.session.weights import Weights

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

CONFIG, EXECUTABLE, NAME_MAP = "config.pbtxt", "1/executable.popef", "1/name_map.json"
# As Graphcore's examples set them. After timeout_ns, the backend runs a batch that is not full.
_PARAMETERS = {"synchronous_execution": "1", "timeout_ns": "500000"}


def offline_target(strategy: IpuStrategy, num_ipus: int = 1) -> Device:
    """Raises unless the SDK's own compiler is here."""
    if strategy.runtime != "popart":
        raise ConfigError("A PopEF file is exported through PopART. Set strategy.runtime=popart.")
    offline = strategy.copy(device="offline")
    device = choose_device(offline, num_ipus, current_launch())
    if device.emulated:
        raise DeviceError(
            f"Only the Poplar SDK can write a PopEF file, and {device.fallback_reason}. Export a bundle here, "
            "and export its job.yaml as popef on a host with the SDK. That host needs no IPU."
        )
    return device


def export_popef(
    strategy: IpuStrategy, request: Request, directory: Path, weights: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`weights` is a state dict to take in place of the model's own. Returns the tensors that a client deals in."""
    prepared = _without_labels(strategy.copy(device="offline"), request)
    _refuse_host_work(prepared.graph)
    if weights is not None:
        prepared = replace(prepared, graph=_with_weights(prepared.graph, weights))
    device = offline_target(strategy, prepared.num_ipus)
    names, tensors, rows = _interface(prepared)
    version = (directory / EXECUTABLE).parent
    is_new = not version.exists()
    with replacing_files(directory if is_new else version) as staging:
        folder = staging / version.name if is_new else staging
        folder.mkdir(exist_ok=True)
        export_executable(prepared, device, folder / Path(EXECUTABLE).name)
        (folder / Path(NAME_MAP).name).write_text(json.dumps(names, indent=2) + "\n", encoding="utf-8")
    with replace_file(directory / CONFIG) as draft:
        draft.write_text(_config(directory.resolve().name, tensors, rows), encoding="utf-8")
    return {"ipus": device.num_ipus, "ipu_version": device.ipu_version, "max_batch_size": rows, **tensors}


def _without_labels(strategy: IpuStrategy, request: Request) -> Prepared:
    """A client has none, so the outputs that need them go too."""
    lowered = lower(strategy, capture(strategy, request))
    prepared = prepare(strategy, lowered)
    raise_problems(prepared.graph.problems or value_problems(prepared.graph, prepared.lowered, request))
    signature = Signature(Batching(prepared.graph, prepared.step, prepared.lowered), is_stateful=False)
    if len(signature.required) < len(signature.inputs):
        request = replace(lowered.request, loss=None, outputs=list(signature.outputs_for(signature.required)))
        prepared = prepare(
            strategy, replace(lowered, request=request, graph=replace(lowered.graph, loss=None))
        )
    raise_problems([*prepared.graph.problems, *preflight_problems(prepared)])
    return prepared


def _refuse_host_work(graph: Graph) -> None:
    if graph.guards:
        raise ModelError(
            "The model has value guards, which only a Session checks: under Triton a run that goes another way "
            "would be wrong unnoticed. Remove the branches that `check` lists with value_guards=false."
        )
    if internal := [port.name for port in (*graph.inputs, *graph.outputs) if port.is_internal]:
        raise ModelError(
            f"The model needs a Session to handle {internal[0][1:]!r} in each step. Serve it with `ipu-kit serve`, "
            "or have forward neither write to its inputs nor return a balance loss."
        )


class _Initializers:
    """Stands where a backend would, so that a state dict is cut, cast and quantised as a session's would be."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph.copy()

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        weights = self.graph.weights
        weights.update({name: replace(weights[name], value=array) for name, array in arrays.items()})


def _with_weights(graph: Graph, state: Mapping[str, Any]) -> Graph:
    initializers = _Initializers(graph)
    weights = Weights(graph, cast(Backend, initializers))
    weights.load(weights.checked(state))
    return initializers.graph


def _interface(prepared: Prepared) -> tuple[dict[str, str], dict[str, list[dict[str, Any]]], int]:
    """The users' name for each of PopART's, the tensors in the device's types, and Triton's max_batch_size."""
    graph, step = prepared.graph, prepared.step
    consumers, axes = graph.consumers(), batch_axes(graph, step.micro_batch_size)
    returned = {port.tensor: port for port in reversed(graph.outputs) if graph.types[port.tensor].size}
    sides = {
        # PopART has no stream for an input that nothing reads.
        "inputs": [port for port in graph.inputs if consumers[port.tensor] or port.tensor in returned],
        "outputs": list(reversed(returned.values())),
    }
    ports = [*sides["inputs"], *sides["outputs"]]
    is_batched = all(axes.get(port.tensor) == 0 for port in sides["outputs"]) and all(
        graph.types[port.tensor].shape[:1] == (step.micro_batch_size,) for port in ports
    )
    if not is_batched and step.micro_batches > 1:
        raise ModelError(
            "Triton joins requests along axis 0, which is not the batch in every input and output. Return the "
            "batch first, or export without replicas, batches_per_step and accumulation."
        )
    tensors = {
        side: [
            {
                "name": port.name,
                "dtype": graph.types[port.tensor].dtype.name,
                "dims": list(graph.types[port.tensor].shape[is_batched:]),
            }
            for port in own
        ]
        for side, own in sides.items()
    }
    return {port.tensor: port.name for port in ports}, tensors, step.rows * is_batched


def _config(name: str, tensors: Mapping[str, list[dict[str, Any]]], rows: int) -> str:
    """In protobuf's text format, whose strings are JSON's."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    lines = [f"name: {quoted(name)}", 'backend: "poplar"', f"max_batch_size: {rows}"]
    for side, entries in tensors.items():
        for entry in entries:
            kind = entry["dtype"].upper().replace("FLOAT", "FP")
            # Triton's tensors have at least one axis beside the batch.
            dims = f"dims: {entry['dims']}" if entry["dims"] else "dims: [1] reshape { shape: [] }"
            lines.append(f"{side[:-1]} {{ name: {quoted(entry['name'])} data_type: TYPE_{kind} {dims} }}")
    lines += [
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
        for key, value in _PARAMETERS.items()
    ]
    return "\n".join([*lines, "instance_group { kind: KIND_CPU }", ""])
