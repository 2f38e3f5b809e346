"""A model that was captured and lowered elsewhere, and so needs neither its code nor its libraries."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.numpy
from google.protobuf.message import DecodeError
from safetensors import SafetensorError

from ipu_kit.capture.example import Example
from ipu_kit.errors import ModelError, near_matches, warn
from ipu_kit.files import current_file, file_checksum, index_checksum, replacing_files
from ipu_kit.graph import archive
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.prune import prune
from ipu_kit.optim.state import listing

FORMAT_VERSION = 1
INDEX, WEIGHTS = "bundle.json", "weights.safetensors"
GENERATION = "generation"
USUAL_FILES = (INDEX, WEIGHTS, "training.onnx", "inference.onnx", "job.yaml", "train.npz", "eval.npz")


class Bundle:
    """The folder that `ipu-kit export` writes, as a `model` for `build`, `check` and `plan`.

    Its graphs are not yet placed, so any strategy fits that has the same micro-batch size.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        with _reading(self.directory):
            index = _read_index(self.directory)
            self._checksums: dict[str, str] | None = index.get("checksums")
            self._notes: dict[str, Any] = index["graphs"]
            self.generates = GENERATION in self._notes  # whether `build_generator` takes it
            first = self._notes.get("training") or self._notes.get("inference") or self._notes[GENERATION]
            # A named loss is added at the build, so its target is not among these. A traced loss's is.
            self.input_names: list[str] = [port["name"] for port in first["inputs"]]
            self.float_inputs = tuple(
                port["name"] for port in first["inputs"] if "float" in port["host_dtype"]
            )
            self.micro_batch_size: int | None = next(
                iter(first["types"][first["inputs"][0]["tensor"]][1]), None
            )

    def graph(self, *, training: bool) -> Graph:
        if training:
            return self._graph("training", "Export a job with an optimizer.")
        return self._graph("inference", "It holds a generator: use build_generator, or `ipu-kit generate`.")

    def generation_graph(self) -> Graph:
        return self._graph(GENERATION, "Write one with export_generator, or from a job that has `generate`.")

    def read_text(self, name: str) -> str:
        """One of the files that the export added, unchanged."""
        with _reading(self.directory):
            return Path(self._verified(name)).read_text(encoding="utf-8")

    def _graph(self, mode: str, fix: str) -> Graph:
        if mode not in self._notes:
            raise ModelError(f"The bundle {self.directory} has no graph for {mode}. {fix}")
        with _reading(self.directory):
            model = onnx.load(self._verified(f"{mode}.onnx"), load_external_data=False)
            return archive.unpack(
                model, self._notes[mode], safetensors.numpy.load_file(self._verified(WEIGHTS))
            )

    def _verified(self, name: str) -> str:
        path = current_file(self.directory, name)
        if self._checksums is not None and file_checksum(path) != self._checksums[name]:
            raise _damaged(self.directory, f"{name} is truncated or altered: its checksum differs")
        return str(path)


def file_names(directory: Path) -> list[str]:
    """The files that the export wrote, as far as a damaged or older index lets that be known."""
    with suppress(ModelError, KeyError), _reading(directory):
        return [os.path.basename(name) for name in _read_index(directory)["checksums"]]
    return list(USUAL_FILES)


def warn_if_changed(path: Path) -> None:
    """For a job file, data or a library that a bundle carries. Unlike its graphs, a user may edit these."""
    checksum = None
    with suppress(ModelError), _reading(path.parent):
        checksum = _read_index(path.parent).get("checksums", {}).get(path.name)
    if checksum is not None and file_checksum(path) != checksum:
        warn(
            f"{path} has changed since its bundle was exported. Unless you edited it, copy the bundle again."
        )


def _read_index(directory: Path) -> dict[str, Any]:
    path = current_file(directory, INDEX)
    if not path.is_file():
        raise ModelError(f"{directory} is not a bundle: it has no {INDEX}. `ipu-kit export` writes one.")
    index = json.loads(path.read_bytes())
    if index["format_version"] > FORMAT_VERSION:
        raise ModelError(
            f"The bundle {directory} has format_version {index['format_version']}, and this ipu_kit "
            f"reads up to {FORMAT_VERSION}. Upgrade ipu_kit."
        )
    has_checksums = index.keys() != {"format_version", "graphs"}
    if has_checksums and index["checksums"][INDEX] != index_checksum(index, INDEX):
        raise _damaged(directory, f"{INDEX} is altered: its checksum differs")
    return index


@contextmanager
def _reading(directory: Path) -> Iterator[None]:
    try:
        yield
    except (
        FileNotFoundError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        StopIteration,
        DecodeError,
        SafetensorError,
    ) as error:
        raise _damaged(directory, f"{type(error).__name__}: {error}") from error
    except OSError as error:
        raise ModelError(f"Cannot read the bundle {directory}: {error}") from error


def _damaged(directory: Path, reason: str) -> ModelError:
    return ModelError(f"The bundle {directory} is damaged ({reason}). Copy or export it again.")


def write_bundle(
    directory: Path,
    graphs: list[Graph],
    add_files: Callable[[Path], None] | None = None,
    *,
    generation: Graph | None = None,
) -> None:
    """Whenever this is interrupted, `directory` holds the old bundle or the new one.

    `add_files` puts more files into the folder that it is given, and they become part of the bundle.
    """
    modes = {"training" if graph.training else "inference": graph for graph in graphs}
    modes.update({GENERATION: generation} if generation else {})
    try:
        with replacing_files(directory) as staging:
            safetensors.numpy.save_file(_state_values(list(modes.values())), str(staging / WEIGHTS))
            notes = {}
            for mode, graph in modes.items():
                model, notes[mode] = archive.pack(graph)
                (staging / f"{mode}.onnx").write_bytes(model.SerializeToString())
            if add_files:
                add_files(staging)
            checksums = {path.name: file_checksum(path) for path in sorted(staging.iterdir())}
            # Through JSON first, so that the checksum is of the values that a reader will see.
            index = json.loads(
                json.dumps({"format_version": FORMAT_VERSION, "graphs": notes, "checksums": checksums})
            )
            index["checksums"][INDEX] = index_checksum(index, INDEX)
            (staging / INDEX).write_text(json.dumps(index), encoding="utf-8")
            (staging / WEIGHTS).chmod((staging / INDEX).stat().st_mode)  # safetensors may ignore the umask.
        for mode in {"training", "inference", GENERATION} - notes.keys():
            (directory / f"{mode}.onnx").unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot write the bundle {directory}: {error}") from error


def _state_values(graphs: list[Graph]) -> dict[str, np.ndarray]:
    state = {name: entry for graph in graphs for name, entry in graph.state.items()}
    if any(entry.value is None for entry in state.values()):
        raise ModelError("The model is on the meta device, so it has no weights to export. Load them first.")
    values = {name: np.asarray(entry.value, order="C") for name, entry in state.items()}
    if broken := [name for name, value in values.items() if np.isnan(value).any()]:
        warn(f"The weights {listing(map(repr, broken))} hold NaN, and the bundle will too.")
    return values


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
    unknown = graph.downstream(port.tensor for port in missing)
    outputs = [port for port in graph.outputs if port.tensor not in unknown]
    if graph.training or all(port.is_internal for port in outputs):
        raise ModelError(f"The bundle also needs the input {', '.join(port.name for port in missing)}.")
    inputs = [port for port in graph.inputs if port.name in given]
    return prune(
        replace(graph, inputs=inputs, outputs=outputs, loss=None if graph.loss in unknown else graph.loss)
    )
