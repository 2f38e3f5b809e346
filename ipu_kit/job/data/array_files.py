"""NumPy's .npy and .npz files, read and written a block at a time, so that they may be larger than memory."""

from __future__ import annotations

import math
import mmap
import os
import shutil
import tempfile
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ipu_kit.errors import ConfigError

BLOCK_BYTES = 1 << 24  # An array up to this size is simply read.
_ZIP_MARK = b"PK"
_DAMAGE = (
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class MappedArray:
    """An array that stays in its file. It is mapped anew for each read, so that no page stays resident."""

    def __init__(self, label: str, file: IO[bytes], offset: int, header: tuple[Any, bool, np.dtype]) -> None:
        self.shape, self._fortran_order, self.dtype = header
        self._label, self._offset = label, offset
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._file_version()

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if self._file_version() != self._version:
            raise ConfigError(f"{self._label} was changed while the job was reading it. Run the job again.")
        with mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as memory:
            order: Any = "F" if self._fortran_order else "C"
            return np.ndarray(self.shape, self.dtype, memory, self._offset, order=order)[rows]

    def _file_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class Spool:
    """Collects rows in a nameless temporary file, and then gives them as a `MappedArray`."""

    def __init__(self, key: str, dtype: Any) -> None:
        self._key, self._dtype = key, np.dtype(dtype)
        self._file: IO[bytes] | None = None
        self.rows = 0
        self.row_shape: tuple[int, ...] | None = None

    def append(self, rows: np.ndarray) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.write(np.ascontiguousarray(rows, self._dtype).tobytes())
            self._file.flush()
        except OSError as error:
            raise ConfigError(
                f"{self._key} cannot be prepared in {tempfile.gettempdir()}: {error.strerror or error}. Point TMPDIR "
                "at more free space."
            ) from None
        self.rows, self.row_shape = self.rows + len(rows), rows.shape[1:]

    def array(self) -> MappedArray:
        assert self._file is not None and self.row_shape is not None
        return MappedArray(self._key, self._file, 0, ((self.rows, *self.row_shape), False, self._dtype))


def read_arrays(key: str, path: Path) -> dict[str, np.ndarray | MappedArray]:
    """The arrays of an .npz or .npy file, in the order they were saved. Nothing is unpickled."""
    label = f"{key}: {path}"
    try:
        with path.open("rb") as file:
            mark = file.read(len(npy.MAGIC_PREFIX))
            file.seek(0)
            if mark == npy.MAGIC_PREFIX:
                header = _read_header(label, file, path.stat().st_size)
                if _is_small(header):
                    return {"arr_0": _read_whole(file)}
                return {"arr_0": MappedArray(label, file, file.tell(), header)}
            if not mark.startswith(_ZIP_MARK):
                raise ConfigError(
                    f"{label} is not a NumPy file. Write it with numpy.savez, or end a "
                    "table's name in .csv, .tsv, .jsonl or .parquet."
                )
            with zipfile.ZipFile(file) as archive:
                return {
                    _array_name(info): _read_member(label, file, archive, info) for info in archive.infolist()
                }
    except OSError as error:
        raise ConfigError(f"{key}: cannot read {path}: {error.strerror or error}.") from None
    except _DAMAGE as error:
        raise ConfigError(f"{key}: cannot read {path}, which may be damaged: {error}.") from None


def _array_name(info: zipfile.ZipInfo) -> str:
    return info.filename[:-4] if info.filename.endswith(".npy") else info.filename


def _read_member(
    label: str, file: IO[bytes], archive: zipfile.ZipFile, info: zipfile.ZipInfo
) -> np.ndarray | MappedArray:
    """Each way reads the member to its end, which is where zipfile compares its CRC."""
    with archive.open(info) as member:
        start = file.tell()  # Opening has read the member's own header.
        if member.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            raise ConfigError(f"{label} is an archive of other things. Write it with numpy.savez.")
        member.seek(0)
        header = _read_header(label, member, info.file_size)
        if _is_small(header):
            return _read_whole(member)
        if info.compress_type == zipfile.ZIP_STORED:
            offset = start + member.tell()
            while member.read(1 << 20):
                pass
            return MappedArray(label, file, offset, header)
        try:
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(member, unpacked, 1 << 20)
                unpacked.flush()
                return MappedArray(label, unpacked, 0, header)
        except OSError as error:
            raise ConfigError(
                f"{label} cannot be unpacked into {tempfile.gettempdir()}: {error.strerror or error}. Point "
                f"TMPDIR at {info.file_size / 1e9:.1f} GB of free space, or save it without compression."
            ) from None


def _read_header(label: str, file: IO[bytes], size: int) -> tuple[Any, bool, np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = header = read(file)
    if dtype.hasobject:
        raise ConfigError(
            f"{label} holds Python objects, which are never unpickled. Save arrays of numbers, padded to one shape."
        )
    if file.tell() + math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"it is too short for its array of shape {list(shape)}")
    return header


def _is_small(header: tuple[Any, bool, np.dtype]) -> bool:
    return math.prod(header[0]) * header[2].itemsize <= BLOCK_BYTES


def _read_whole(file: IO[bytes]) -> np.ndarray:
    file.seek(0)
    array = npy.read_array(file, allow_pickle=False)
    while file.read(1 << 20):
        pass
    return array


class ArrayWriter(ExitStack):
    """Collects arrays of `rows` rows, a batch at a time, in nameless files in `scratch`; `save` makes the .npz.

    `axes` says where an array has its rows, if not on axis 0. It may have several entries for each.
    """

    def __init__(self, rows: int, scratch: Path, axes: Mapping[str, int] | None = None) -> None:
        super().__init__()
        self._rows, self._scratch, self._axes = rows, scratch, axes or {}
        self._done = 0
        self._files: dict[str, tuple[IO[bytes], int]] = {}  # each with the length of its header
        self.shapes: dict[str, tuple[int, ...]] = {}

    def append(self, batch: Mapping[str, np.ndarray], rows: int) -> None:
        for name, array in batch.items():
            axis = self._axes.get(name, 0)
            if name not in self._files:
                shape = list(array.shape)
                shape[axis] = shape[axis] // rows * self._rows
                self._begin(name, tuple(shape), array.dtype)
            file, start = self._files[name]
            # In the file, the rows are contiguous under each index of the axes before theirs.
            for position, index in enumerate(np.ndindex(array.shape[:axis])):
                part = np.ascontiguousarray(array[index])
                file.seek(start + (position * self._rows + self._done) * (part.nbytes // rows))
                file.write(part.tobytes())
        self._done += rows

    def add_whole(self, name: str, array: np.ndarray) -> None:
        """An array that has no rows, such as a mean."""
        self._begin(name, array.shape, array.dtype).write(array.tobytes())

    def save(self, path: Path, names: Mapping[str, str]) -> None:
        """Write the arrays that are keys of `names`, in that order and under the names that it gives them."""
        with zipfile.ZipFile(path, "w") as archive:
            for name, new_name in names.items():
                with self._files[name][0] as file, archive.open(
                    f"{new_name}.npy", "w", force_zip64=True
                ) as member:
                    file.seek(0)
                    shutil.copyfileobj(file, member, 1 << 20)

    def _begin(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> IO[bytes]:
        file = self.enter_context(tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
        npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        self._files[name], self.shapes[name] = (file, file.tell()), shape
        return file
