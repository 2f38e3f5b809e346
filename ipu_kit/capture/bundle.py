"""A model that was captured and lowered elsewhere, and so needs neither its code nor its libraries."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.numpy
from google.protobuf.message import DecodeError
from safetensors import SafetensorError

from ipu_kit.capture.example import Example
from ipu_kit.errors import ModelError, near_matches
from ipu_kit.graph import archive
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.prune import prune

FORMAT_VERSION = 1
INDEX, WEIGHTS = "bundle.json", "weights.safetensors"


class Bundle:
    """The folder that `ipu-kit export` writes, as a `model` for `build`, `check` and `plan`.

    Its graphs are not yet placed, so any strategy fits that has the same micro-batch size.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        if not (self.directory / INDEX).is_file():
            raise ModelError(
                f"{self.directory} is not a bundle: it has no {INDEX}. `ipu-kit export` writes one."
            )
        with self._reading():
            index = json.loads((self.directory / INDEX).read_text(encoding="utf-8"))
            if index["format_version"] > FORMAT_VERSION:
                raise ModelError(
                    f"The bundle {self.directory} has format_version {index['format_version']}, and this ipu_kit "
                    f"reads up to {FORMAT_VERSION}. Upgrade ipu_kit."
                )
            self._notes: dict[str, Any] = index["graphs"]
            first = self._notes.get("training") or self._notes["inference"]
            # A named loss is added at the build, so its target is not among these. A traced loss's is.
            self.input_names: list[str] = [port["name"] for port in first["inputs"]]
            self.micro_batch_size: int | None = next(
                iter(first["types"][first["inputs"][0]["tensor"]][1]), None
            )

    def graph(self, *, training: bool) -> Graph:
        mode = _mode(training)
        if mode not in self._notes:
            raise ModelError(
                f"The bundle {self.directory} has no graph for training. Export a job with an optimizer."
            )
        with self._reading():
            model = onnx.load(str(self.directory / f"{mode}.onnx"), load_external_data=False)
            return archive.unpack(
                model, self._notes[mode], safetensors.numpy.load_file(str(self.directory / WEIGHTS))
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            StopIteration,
            DecodeError,
            SafetensorError,
        ) as error:
            raise ModelError(
                f"The bundle {self.directory} is damaged ({type(error).__name__}: {error}). Copy or export it again."
            ) from error


def write_bundle(directory: Path, graphs: list[Graph]) -> None:
    """The index goes last, so that an interrupted export is not taken for a bundle."""
    notes = {}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / INDEX).unlink(missing_ok=True)
        safetensors.numpy.save_file(_state_values(graphs[0]), str(directory / WEIGHTS))
        for graph in graphs:
            mode = _mode(graph.training)
            model, notes[mode] = archive.pack(graph)
            (directory / f"{mode}.onnx").write_bytes(model.SerializeToString())
        index = json.dumps({"format_version": FORMAT_VERSION, "graphs": notes})
        (directory / INDEX).write_text(index, encoding="utf-8")
        (directory / WEIGHTS).chmod((directory / INDEX).stat().st_mode)  # safetensors may ignore the umask.
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot write the bundle {directory}: {error}") from error


def _mode(training: bool) -> str:
    return "training" if training else "inference"


def _state_values(graph: Graph) -> dict[str, np.ndarray]:
    if any(entry.value is None for entry in graph.state.values()):
        raise ModelError("The model is on the meta device, so it has no weights to export. Load them first.")
    return {name: np.asarray(entry.value, order="C") for name, entry in graph.state.items()}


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
