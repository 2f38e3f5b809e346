"""Checkpoint folders: two safetensors files and a meta.json that holds their checksums. No pickle.

Frozen weights may lie in a third file outside the folder, which the checkpoints of a run share.
"""

from __future__ import annotations

import functools
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError

from ipu_kit.errors import CheckpointError
from ipu_kit.files import current_file, file_checksum, index_checksum, replace_file, replacing_files

if TYPE_CHECKING:
    import torch

    from ipu_kit.optim.state import State

FORMAT_VERSION = 2  # 1 is still written for a checkpoint that holds all its weights
WEIGHTS, OPTIMIZER, META = FILES = ("weights.safetensors", "optimizer.safetensors", "meta.json")

# Near the start of two of the files, so that even a damaged checkpoint is known to be ours to replace.
_MARK = "ipu_kit checkpoint"
_MARK_WITHIN = 256
_OWN_KEYS = ("format", "format_version", "optimizer_parameters", "frozen", "checksums")
_PAIRS = "__pairs__"


@dataclass
class Checkpoint:
    weights: dict[str, torch.Tensor]
    optimizer_state: State | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    # For writing: the weights' values, a part at a time. `weights` then gives only their shapes and dtypes.
    weight_parts: Iterable[Mapping[str, torch.Tensor]] | None = None
    frozen: FrozenFile | None = None  # for writing: where the rest of the weights are


class FrozenFile(NamedTuple):
    path: Path
    checksum: str


def write_frozen(
    directory: str | os.PathLike[str],
    weights: Mapping[str, torch.Tensor],
    parts: Iterable[Mapping[str, torch.Tensor]],
) -> FrozenFile:
    """The file is named by its content, so that no write changes what an earlier checkpoint refers to."""
    draft = _as_path(directory) / f".draft-{uuid.uuid4().hex}"
    try:
        with replace_file(draft) as staged:
            _write_weights(staged, weights, parts)
            checksum = file_checksum(staged)
        return FrozenFile(draft.replace(draft.with_name(f"frozen-{checksum[:16]}.safetensors")), checksum)
    except OSError as error:
        raise CheckpointError(f"Cannot write the frozen weights to {directory}: {error}") from error


def write_checkpoint(directory: str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    """Whenever this is interrupted, `directory` holds the old checkpoint or the new one.

    Other files in the folder are left alone.
    """
    folder = _as_path(directory)
    meta = _describe(checkpoint)
    if checkpoint.frozen:
        path = Path(os.path.relpath(checkpoint.frozen.path.resolve(), folder.resolve()))
        meta.update(
            format_version=2, frozen={"file": path.as_posix(), "checksum": checkpoint.frozen.checksum}
        )
    try:
        _refuse_foreign_files(folder)
        with replacing_files(folder) as staging:
            _write_tensors(staging, checkpoint)
            meta["checksums"] = {name: file_checksum(staging / name) for name in (WEIGHTS, OPTIMIZER)}
            meta["checksums"][META] = index_checksum(meta, META)
            (staging / META).write_text(json.dumps(meta, indent=1) + "\n", encoding="utf-8")
            shutil.copymode(staging / META, staging / OPTIMIZER)  # safetensors may ignore the umask.
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write the checkpoint {folder}: {error}") from error


def verify_checkpoint(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """Check the format and every checksum, without torch and in constant memory. Returns the meta."""
    return _callers_meta(_verified_meta(_as_path(directory)))


def read_meta(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """The meta alone, with no look at the tensors."""
    try:
        return _callers_meta(_read_meta(_as_path(directory)))
    except OSError as error:
        raise CheckpointError(f"Cannot read the checkpoint {directory}: {error}") from error


def read_checkpoint(directory: str | os.PathLike[str], *, mapped: bool = False) -> Checkpoint:
    """`mapped` weights take no memory of their own, but depend on the file staying as it is."""
    import safetensors.numpy
    import safetensors.torch

    folder = _as_path(directory)
    meta = _verified_meta(folder)
    try:
        weights = safetensors.torch.load_file(str(current_file(folder, WEIGHTS)))
        if "frozen" in meta:
            weights.update(safetensors.torch.load_file(str(_frozen_path(folder, meta))))
        if not mapped:
            weights = {name: tensor.clone() for name, tensor in weights.items()}
        arrays = safetensors.numpy.load_file(str(current_file(folder, OPTIMIZER)))
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot read the checkpoint {folder}: {error}") from error
    if meta.get("optimizer_parameters") is None:
        return Checkpoint(weights, None, _callers_meta(meta))
    state: State = {name: {} for name in meta["optimizer_parameters"]}
    for key, array in arrays.items():
        name, _, slot = key.rpartition("/")
        state.setdefault(name, {})[slot] = array
    return Checkpoint(weights, state, _callers_meta(meta))


def _as_path(directory: Any) -> Path:
    if not isinstance(directory, (str, os.PathLike)) or not str(directory) or "\0" in str(directory):
        raise CheckpointError(f"A checkpoint is a folder; {directory!r} is not a path to one.")
    return Path(os.path.expanduser(directory))


def _describe(checkpoint: Checkpoint) -> dict[str, Any]:
    """meta.json without its checksums, as a reader will see it."""
    taken = [key for key in _OWN_KEYS if key in checkpoint.meta]
    if taken:
        raise CheckpointError(f"A checkpoint's meta cannot use the keys {taken}: the format needs them.")
    try:
        meta = json.loads(json.dumps(_with_keys_kept(checkpoint.meta)))
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"A checkpoint's meta must be plain JSON: {error}") from error
    parameters = None if checkpoint.optimizer_state is None else list(checkpoint.optimizer_state)
    return {"format": _MARK, "format_version": 1, **meta, "optimizer_parameters": parameters}


def _callers_meta(meta: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in meta.items() if key not in _OWN_KEYS}
    return json.loads(
        json.dumps(own), object_hook=lambda part: dict(part[_PAIRS]) if _PAIRS in part else part
    )


def _with_keys_kept(value: Any) -> Any:
    """JSON turns keys into text, and a MultiStepLR would then never meet its milestones."""
    if isinstance(value, (list, tuple)):
        return [_with_keys_kept(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    plain = {key: _with_keys_kept(item) for key, item in value.items()}
    if all(isinstance(key, str) for key in plain) and _PAIRS not in plain:
        return plain
    if not all(key is None or isinstance(key, (str, int, float)) for key in plain):
        raise TypeError("keys must be text or numbers")
    return {_PAIRS: list(plain.items())}


def _write_tensors(staging: Path, checkpoint: Checkpoint) -> None:
    import numpy as np
    import safetensors.numpy

    _write_weights(staging / WEIGHTS, checkpoint.weights, checkpoint.weight_parts or [checkpoint.weights])
    arrays = {
        f"{name}/{slot}": np.asarray(array, order="C")
        for name, slots in (checkpoint.optimizer_state or {}).items()
        for slot, array in slots.items()
    }
    safetensors.numpy.save_file(arrays, str(staging / OPTIMIZER), {"written_as": _MARK})


def _write_weights(
    path: Path, weights: Mapping[str, torch.Tensor], parts: Iterable[Mapping[str, torch.Tensor]]
) -> None:
    """A safetensors file. The library would want every tensor in memory at once, and no two of them tied."""
    import torch

    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}  # what transformers looks for
    end = 0
    for name in sorted(weights, key=lambda name: (-weights[name].element_size(), name)):  # so all are aligned
        tensor = weights[name]
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {
            "dtype": _dtype_code(tensor.dtype),
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        first = file.write(len(text).to_bytes(8, "little") + text)
        for part in parts:
            for name, tensor in part.items():
                file.seek(first + header[name]["data_offsets"][0])
                if tensor.numel():
                    file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


@functools.lru_cache(maxsize=None)
def _dtype_code(dtype: torch.dtype) -> str:
    """Asked of the library, so that there is no table here to keep up."""
    import safetensors.torch
    import torch

    ((_, described),) = safetensors.deserialize(safetensors.torch.save({"": torch.empty(1, dtype=dtype)}))
    return described["dtype"]


def _refuse_foreign_files(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"Cannot write the checkpoint {folder}: it is a file. Name a folder.")
    paths = {name: current_file(folder, name) for name in FILES}
    present = [name for name, path in paths.items() if path.exists() and path.stat().st_size]
    if present and not any(_is_marked(paths[name]) for name in present):
        raise CheckpointError(
            f"Cannot write the checkpoint {folder}: its {present[0]} is not part of an ipu_kit checkpoint and "
            "would be overwritten. Name another folder."
        )


def _is_marked(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK.encode() in file.read(_MARK_WITHIN)


def _verified_meta(folder: Path) -> dict[str, Any]:
    try:
        meta = _read_meta(folder)
        for name in (WEIGHTS, OPTIMIZER):
            path = current_file(folder, name)
            if _is_missing(path):
                raise _damaged(folder, f"{name} is missing")
            if file_checksum(path) != meta["checksums"].get(name):
                raise _damaged(folder, f"{name} is truncated or altered (its checksum differs)")
        if (
            "frozen" in meta
            and file_checksum(path := _frozen_path(folder, meta)) != meta["frozen"]["checksum"]
        ):
            raise _damaged(folder, f"{path} is truncated or altered (its checksum differs)")
    except OSError as error:
        raise CheckpointError(f"Cannot read the checkpoint {folder}: {error}") from error
    return meta


def _frozen_path(folder: Path, meta: Mapping[str, Any]) -> Path:
    """A checkpoint that is moved out of its run can take the file into its own folder."""
    shared = folder / meta["frozen"]["file"]
    for path in (folder / shared.name, shared):
        if path.is_file():
            return path
    raise CheckpointError(
        f"The checkpoint {folder} keeps its frozen weights in {os.path.normpath(shared)}, which is missing. Copy the "
        "whole run, or put that file into the checkpoint's folder."
    )


def _read_meta(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        reason = "is a file; name the folder that holds meta.json" if folder.exists() else "does not exist"
        raise CheckpointError(f"The checkpoint {folder} {reason}.")
    path = current_file(folder, META)
    if _is_missing(path):
        error = CheckpointError(f"{folder} is not a whole checkpoint: it has no {META}.")
        error.damaged = True
        raise error
    try:
        meta = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _damaged(folder, f"{META} is not valid JSON ({error})") from None
    version = meta.get("format_version") if isinstance(meta, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"The checkpoint {folder} has format_version {version}, newer than the {FORMAT_VERSION} that "
            "this ipu_kit reads. Upgrade ipu_kit."
        )
    if version == 2 and "frozen" not in meta:  # Never written here, so it is not ours to call damaged.
        raise CheckpointError(
            f"The checkpoint {folder} has format_version 2 but names no frozen weights, so another program or "
            "release wrote it. Load it with that, or upgrade ipu_kit."
        )
    if version not in (1, 2) or not isinstance(meta.get("checksums"), dict):
        raise _damaged(folder, f"{META} lacks a valid format_version or checksums")
    if meta["checksums"].get(META) != index_checksum(meta, META):
        raise _damaged(folder, f"{META} is altered (its checksum differs)")
    return meta


def _is_missing(path: Path) -> bool:
    """A link that leads nowhere is not: its disk may only be unmounted."""
    return not (path.exists() or path.is_symlink())


def _damaged(folder: Path, reason: str) -> CheckpointError:
    error = CheckpointError(f"The checkpoint {folder} is damaged: {reason}.")
    error.damaged = True
    return error
