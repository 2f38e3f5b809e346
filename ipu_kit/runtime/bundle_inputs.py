"""Holds an example against the inputs that a bundle's graph was exported with."""

from __future__ import annotations

from dataclasses import replace

from ipu_kit.capture.example import Example
from ipu_kit.errors import ModelError, near_matches
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.prune import prune


def fit_to_example(graph: Graph, example: Example | None, micro_batch_size: int | None) -> Graph:
    """For inference, inputs such as labels may be left out, and the outputs that need them go too."""
    names = [port.name for port in graph.inputs]
    shapes = {port.name: graph.types[port.tensor].shape for port in graph.inputs}
    if example is None:
        given = {
            name: (micro_batch_size, *shape[1:]) if micro_batch_size else shape
            for name, shape in shapes.items()
        }
    else:
        tensors = {name: value for name, value in example.tensors.items() if name != example.target}
        keys = [*names, *list(tensors)[len(names) :]] if example.positional else list(tensors)
        given = {key: tuple(tensor.shape) for key, tensor in zip(keys, tensors.values())}
    for name, shape in given.items():
        if name not in shapes:
            raise ModelError(
                f"The bundle takes {', '.join(names)}, and no {name!r}.{near_matches(name, names)}"
            )
        if shape != shapes[name]:
            raise ModelError(
                f"The bundle was exported for {name!r} of shape {list(shapes[name])} in each micro-batch, not "
                f"{list(shape)}. Keep its micro_batch_size and data shapes, or export it again."
            )
    if len(given) == len(names):
        return graph
    missing = [port for port in graph.inputs if port.name not in given]
    unknown = {port.tensor for port in missing}
    unknown.update(name for node in replace(graph, inputs=missing).data_nodes() for name in node.outputs)
    outputs = [port for port in graph.outputs if port.tensor not in unknown]
    if graph.training or not outputs:
        raise ModelError(f"The bundle also needs the input {', '.join(port.name for port in missing)}.")
    inputs = [port for port in graph.inputs if port.name in given]
    return prune(
        replace(graph, inputs=inputs, outputs=outputs, loss=None if graph.loss in unknown else graph.loss)
    )
