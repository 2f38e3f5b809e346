"""Rows of data behind one interface, whether they are arrays, in memory or in a file, or a torch Dataset."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Dict, NamedTuple

import numpy as np
import torch

from ipu_kit.errors import ConfigError, IpuKitError, MachineFault, ModelError
from ipu_kit.job.data.array_files import BLOCK_BYTES, MappedArray
from ipu_kit.job.signals import STOP_SIGNALS
from ipu_kit.job.user_code import blamed_on

Batch = Dict[str, np.ndarray]

ENDLESS = 1 << 62  # the rows of a split that never ends

# A worker that dies of one of these has a bug, and would die again in a requeued job.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class Rows(NamedTuple):
    """Row numbers, each with the epoch that it is drawn in."""

    indices: np.ndarray
    epochs: np.ndarray

    @classmethod
    def between(cls, start: int, stop: int) -> Rows:
        indices = np.arange(start, stop)
        return cls(indices, np.zeros_like(indices))


class Split:
    """Named arrays that share their first axis. Unnamed ones are arr_0, arr_1, ..., as in `numpy.savez`."""

    row_bytes: int
    is_cheap_to_read = False  # enough to look through all of it before the compile
    is_ordered = False  # so that it cannot be shuffled
    summary: Mapping[str, Any] = {}  # what became of a table's or a folder's rows

    def __init__(self, key: str, rows: int) -> None:
        if rows == 0:
            raise ConfigError(f"{key} has no rows.")
        self.key = key
        self.rows = rows

    def take(self, rows: Rows) -> Batch:
        raise NotImplementedError

    def batches(self, requests: Iterable[Rows]) -> Generator[Batch, None, None]:
        for rows in requests:
            yield self.take(rows)

    def example(self, count: int, also: Iterable[int] = ()) -> Batch:
        """The first `count` rows, repeated if there are fewer, and then those in `also`."""
        indices = np.array([*(np.arange(count) % self.rows), *also], np.int64)
        return self.take(Rows(indices, np.zeros_like(indices)))

    def require_end(self) -> None:
        if self.rows == ENDLESS:
            raise ConfigError(f"{self.key} is an iterable that may never end. If it does, set train.epochs.")

    def blocks(self) -> Iterator[Rows]:
        """All rows in order, in requests that take little memory."""
        self.require_end()
        size = max(1, BLOCK_BYTES // (self.row_bytes + Rows.between(0, 1).indices.nbytes))
        return (Rows.between(start, min(start + size, self.rows)) for start in range(0, self.rows, size))


class ArraySplit(Split):
    is_cheap_to_read = True

    def __init__(self, key: str, fields: Any) -> None:
        self.arrays = _to_arrays(key, fields)
        counts = {array.shape[:1] for array in self.arrays.values()}
        if len(counts) != 1 or () in counts:
            shapes = ", ".join(f"{name} is {list(array.shape)}" for name, array in self.arrays.items())
            raise ConfigError(
                f"{key}: every array needs the same number of rows on its first axis, but {shapes}."
            )
        super().__init__(key, counts.pop()[0])
        self.row_bytes = sum(array.nbytes for array in self.example(1).values())

    def take(self, rows: Rows) -> Batch:
        return {name: _in_native_order(array[rows.indices]) for name, array in self.arrays.items()}


class SampleSplit(Split):
    """Samples that are stacked into a batch, or joined by the job's `collate_fn`."""

    def __init__(
        self,
        key: str,
        rows: int,
        seed: int,
        collate: Callable[..., Any] | None,
        fix: str = "pad or crop every sample to the same ones",
    ) -> None:
        super().__init__(key, rows)
        self.seed, self._collate, self._fix = seed, collate, fix
        self._layout: dict[str, list[int]] = {}
        self.row_bytes = sum(array.nbytes for array in self.example(1).values())

    def _draw(self, index: int, epoch: int) -> Any:
        raise NotImplementedError

    def take(self, rows: Rows) -> Batch:
        numbers = list(zip(rows.indices.tolist(), rows.epochs.tolist()))
        if self._collate is not None:
            return self._collated(self._collate, numbers)
        samples = []
        for index, epoch in numbers:
            samples.append(_to_arrays(f"{self.key}: sample {index}", self._draw(index, epoch)))
            self._check_layout(f"sample {index}", _layout(samples[-1]), self._fix)
        return {
            name: _in_native_order(np.stack([sample[name] for sample in samples])) for name in self._layout
        }

    def _collated(self, collate: Callable[..., Any], numbers: list[tuple[int, int]]) -> Batch:
        samples = [self._draw(index, epoch) for index, epoch in numbers]
        seed_generators(self.seed, *numbers[0], len(numbers))
        with blamed_on("data.collate_fn"):
            batch = _to_arrays("data.collate_fn's result", collate(samples))
        for name, array in batch.items():
            if array.shape[:1] != (len(samples),):
                raise ModelError(
                    f"data.collate_fn made {name} of shape {list(array.shape)} from {len(samples)} samples. Return "
                    "one row for each sample."
                )
        layout = {name: shape[1:] for name, shape in _layout(batch).items()}
        fix = "make data.collate_fn pad to one length, as padding='max_length' does"
        self._check_layout(f"a row of the batch with sample {numbers[0][0]}", layout, fix)
        return {name: _in_native_order(array) for name, array in batch.items()}

    def _check_layout(self, what: str, layout: dict[str, list[int]], fix: str) -> None:
        self._layout = self._layout or layout
        if layout != self._layout:
            raise ModelError(
                f"{self.key}: {what} is {layout}, but sample 0 is {self._layout}. An IPU program has fixed shapes: "
                f"{fix}."
            )


class DatasetSplit(SampleSplit):
    """Each sample is drawn under a seed of its own, so no batch size, worker count or resume can change it."""

    def __init__(
        self,
        key: str,
        dataset: Any,
        seed: int,
        workers: int,
        collate: Callable[..., Any] | None = None,
        **fix: str,
    ) -> None:
        with blamed_on(f"{key}: len(dataset)"):
            rows = len(dataset)
        self.dataset, self.workers = dataset, workers
        super().__init__(key, rows, seed, collate, **fix)

    def batches(self, requests: Iterable[Rows]) -> Generator[Batch, None, None]:
        if not self.workers:
            yield from super().batches(requests)
            return
        loader = torch.utils.data.DataLoader(
            _Reader(self),
            batch_size=None,
            sampler=requests,
            num_workers=self.workers,
            collate_fn=_unchanged,
            worker_init_fn=_follow_parent,
        )
        with blamed_on(f"{self.key}: a worker process"):
            others = multiprocessing.active_children()
            results = iter(loader)
            workers = [child for child in multiprocessing.active_children() if child not in others]
            try:
                for result in results:
                    if isinstance(result, IpuKitError):
                        raise result
                    yield result
            except (OSError, EOFError):  # A dying worker's pipe closes before its exit code is known.
                multiprocessing.connection.wait([worker.sentinel for worker in workers], timeout=1)
                raise
            finally:
                # Also when the caller closes this: torch raises a worker's death wherever the parent then is.
                deaths = [-code for worker in workers if (code := worker.exitcode or 0) < 0]
                del results  # This ends the workers, even while a traceback holds this frame.
                if killers := [number for number in deaths if number not in _CRASHES]:
                    raise MachineFault(
                        f"{self.key}: a worker process was killed by {signal.Signals(killers[0]).name}, as happens "
                        "when the host runs out of memory. Run the job again; if it recurs, lower data.workers."
                    )

    def _draw(self, index: int, epoch: int) -> Any:
        seed_generators(self.seed, epoch, index)
        with blamed_on(f"{self.key}: sample {index}"):
            sample = self.dataset[index]
        return without_texts(self.dataset, sample)


def without_texts(dataset: Any, sample: Any) -> Any:
    """A tokenised Hugging Face Dataset keeps its texts beside their tokens."""
    if hasattr(dataset, "column_names") and isinstance(sample, Mapping) and "input_ids" in sample:
        return {name: cell for name, cell in sample.items() if not isinstance(cell, str)}
    return sample


def seed_generators(*numbers: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _to_arrays(key: str, fields: Any) -> dict[str, Any]:
    if not isinstance(fields, Mapping):
        values = fields if isinstance(fields, (tuple, list)) else [fields]
        fields = {f"arr_{position}": value for position, value in enumerate(values)}
    if not fields:
        raise ConfigError(f"{key} holds no arrays.")
    return {str(name): _to_array(f"{key}: {name}", value) for name, value in fields.items()}


def _to_array(label: str, value: Any) -> np.ndarray | MappedArray:
    try:
        value = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
        array = value if isinstance(value, MappedArray) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{label} is not an array of numbers with one shape ({error}).") from None
    if array.dtype.kind not in "biuf":
        raise ConfigError(
            f"{label} has dtype {array.dtype}. Encode it as integers, floats or booleans; "
            "for a table with texts, set data.text."
        )
    return array


def _in_native_order(array: np.ndarray) -> np.ndarray:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _layout(sample: Batch) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in sample.items()}


class _Reader(torch.utils.data.Dataset):
    """Hands errors back as values, since a DataLoader would paste a traceback into their message."""

    def __init__(self, split: Split) -> None:
        self.split = split

    def __getitem__(self, rows: Rows) -> Batch | IpuKitError:
        try:
            return self.split.take(rows)
        except IpuKitError as error:
            return error


def _unchanged(batch: Any) -> Any:
    return batch


def _follow_parent(worker: int) -> None:
    """A stop signal reaches every process of a job. Workers must outlive it, but not their parent."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)
