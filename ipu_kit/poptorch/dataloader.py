"""`DataLoader`: torch's, with a batch for a whole call of an executor. Its workers serve the asynchronous modes."""

from __future__ import annotations

import itertools
import math
import pickle
import weakref
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import data

from ipu_kit.poptorch._logging import logger
from ipu_kit.poptorch._utils import (
    children,
    combine_batch_tensors_gen,
    flattenTensorStructure,
    reconstructTensorStructure,
)
from ipu_kit.poptorch.enums import DataLoaderMode, SharingStrategy
from ipu_kit.poptorch.options import Options, micro_batches_given
from ipu_kit.poptorch.poptorch_core import Error, require, require_type


class DataLoader(data.DataLoader):
    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Any = None,
        **kwargs: Any,
    ) -> None:
        require_type(options, Options, "DataLoader")
        is_divided = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        if batch_sampler is not None and (batch_size != 1 or shuffle or is_divided):
            raise Error("A batch_sampler excludes batch_size, shuffle and auto_distributed_partitioning.")
        options._freeze()
        self._options, self._drops_last = options, drop_last
        self._accessor: AsynchronousDataAccessor | None = None
        batch_size, count = getattr(batch_sampler, "batch_size", batch_size), micro_batches_given(options)
        self._combined_batch_size = rows = batch_size and batch_size * count
        self._batches_to_join = 1 if batch_sampler is None else count
        if is_divided:
            require(rows, "auto_distributed_partitioning needs a batch_size.")
            share = _ProcessShare(dataset, options, rows if drop_last else None, bool(shuffle))
            if "sampler" in kwargs:
                dataset = data.Subset(dataset, list(share))
            else:
                kwargs["sampler"], shuffle = share, False
        self._warn_of_surprises(dataset, num_workers, kwargs)

        is_async, async_options = mode != DataLoaderMode.Sync, async_options or {}
        require(
            "rebatched_size" not in async_options, "Use DataLoaderMode.AsyncRebatched for rebatched_size."
        )
        is_rebatched = mode == DataLoaderMode.AsyncRebatched or (
            is_async and not drop_last and (rows or 1) > 1
        )
        if is_rebatched and rebatched_worker_size is not None:
            require(
                rebatched_worker_size <= (rows or 0), f"rebatched_worker_size is above the batch, {rows}."
            )
        if batch_sampler is None:
            kwargs["batch_size"] = (is_rebatched and rebatched_worker_size) or rows
            kwargs["drop_last"] = drop_last and not is_rebatched
        super().__init__(
            dataset,
            shuffle=shuffle,
            batch_sampler=batch_sampler,
            num_workers=num_workers or int(is_async),
            persistent_workers=num_workers > 0 if persistent_workers is None else persistent_workers,
            **kwargs,
        )
        if is_async:
            # In a reference cycle, torch would wait five seconds for each worker as the loader is collected.
            self._accessor = AsynchronousDataAccessor(
                weakref.proxy(self), **async_options, rebatched_size=rows if is_rebatched else None
            )

    def _warn_of_surprises(self, dataset: Any, num_workers: int, kwargs: dict[str, Any]) -> None:
        if isinstance(dataset, data.IterableDataset):
            if num_workers > 1 and "worker_init_fn" not in kwargs:
                logger.warning(
                    "Without a worker_init_fn, each of %d workers yields every sample.", num_workers
                )
        elif not self._drops_last and (left := len(dataset) % (self._combined_batch_size or 1)):
            logger.warning("The last batch has only %d samples, which a compiled model refuses.", left)

    @property
    def combinedBatchSize(self) -> int | None:
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        return self._options

    def terminate(self) -> None:
        if self._accessor:
            self._accessor.terminate()

    def __len__(self) -> int:
        if self._accessor is None or not self._accessor.rebatched_size:
            return super().__len__()
        samples: Any = self.sampler if isinstance(self.sampler, _ProcessShare) else self.dataset
        return (math.floor if self._drops_last else math.ceil)(len(samples) / self._accessor.rebatched_size)

    def __iter__(self) -> Any:
        return self._batches() if self._accessor is None else self._through(self._accessor)

    def _through(self, accessor: AsynchronousDataAccessor) -> Iterator[Any]:
        """It keeps this loader alive, which the accessor does not."""
        yield from accessor

    def _batches(self) -> Iterator[Any]:
        batches, count, drops_last = super().__iter__(), self._batches_to_join, self._drops_last
        if count == 1:
            return batches
        remaining = (batch for batch in batches)  # torch's iterator must not be asked again at its end
        groups: Iterator[list[Any]] = iter(lambda: list(itertools.islice(remaining, count)), [])
        return (_joined(group) for group in groups if len(group) == count or not drops_last)


class _ProcessShare:
    """One process's indices. With `rows`, all get the same whole batches, and shuffling takes turns at the rest."""

    def __init__(self, dataset: Any, options: Options, rows: int | None, shuffle: bool) -> None:
        require(not isinstance(dataset, data.IterableDataset), "An IterableDataset cannot be partitioned.")
        require(
            not shuffle or options.exists("random_seed"), "Set randomSeed, so that processes shuffle alike."
        )
        self._total, processes, rank = (
            len(dataset),
            options.Distributed.numProcesses,
            options.Distributed.processId,
        )
        each, spare = divmod(self._total, processes)
        if rows:
            each, spare = each - each % rows, 0
        start = rank * each + min(rank, spare)
        self._own = range(start, start + each + (rank < spare))
        self._shift = self._total % each if rows and each else 0
        self._seed, self._epoch = options.random_seed if shuffle else None, 0

    def __len__(self) -> int:
        return len(self._own)

    def __iter__(self) -> Iterator[int]:
        if self._seed is None:
            yield from self._own
            return
        generator, self._epoch = torch.Generator().manual_seed(self._seed), self._epoch + 1
        for _ in range(self._epoch):
            order = torch.randperm(self._total, generator=generator)
        shift = self._shift * (self._epoch % 2)
        yield from order[self._own.start + shift : self._own.stop + shift].tolist()


class AsynchronousDataAccessor:
    """Loads in another process. The buffering arguments change no batch, and are left to torch's prefetching."""

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        if isinstance(dataset, DataLoader):
            if dataset._accessor is not None:
                raise Error(
                    "This loader is asynchronous already. Use it as it is, or with DataLoaderMode.Sync."
                )
            has_whole_batches = dataset._drops_last or (dataset.combinedBatchSize or 1) == 1
            require(has_whole_batches or rebatched_size, "With drop_last=False, give a rebatched_size.")
        require(rebatched_size is None or rebatched_size > 1, "rebatched_size must be above 1.")
        if sharing_strategy != SharingStrategy.Fork:  # PopTorch's process would get it pickled.
            sent = (dataset.dataset, dataset.collate_fn) if isinstance(dataset, data.DataLoader) else dataset
            pickle.Pickler(SimpleNamespace(write=len), protocol=4).dump(sent)
        self._dataset, self.rebatched_size = dataset, rebatched_size
        try:
            self._epoch: Iterator[Any] = self._batches()
            first = next(self._epoch)
        except StopIteration:
            raise Error("The asynchronous loader's data set has no batch.") from None
        except Exception as error:
            self.terminate()
            raise Error(f"The asynchronous loader cannot load its first batch: {error}") from error
        if not all(isinstance(item, torch.Tensor) for item in (children(first) or {0: first}).values()):
            raise Error(
                "An asynchronous loader's batch is a tensor, or a flat tuple, list or dict of tensors."
            )
        self._epoch, self._is_fresh = itertools.chain([first], self._epoch), True

    def _batches(self) -> Iterator[Any]:
        source = self._dataset
        batches: Iterator[Any]
        if not getattr(source, "num_workers", 0):
            batches = iter(data.DataLoader(_Iterated(source), batch_size=None, num_workers=1))
        else:
            batches = source._batches() if isinstance(source, DataLoader) else iter(source)
        if self.rebatched_size:
            return _rebatched(batches, self.rebatched_size, getattr(source, "_drops_last", True))
        return (
            batch for batch in batches
        )  # which stays at its end, where a persistent iterator would start again

    def terminate(self) -> None:
        self._epoch, self._is_fresh = iter(()), False
        if (persistent := getattr(self._dataset, "_iterator", None)) is not None:
            persistent._shutdown_workers()
            self._dataset._iterator = None

    def __len__(self) -> int:
        batches = len(self._dataset)
        if self.rebatched_size and getattr(self._dataset, "_accessor", None) is not self:
            return batches * self._dataset.batch_size // self.rebatched_size
        return batches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> AsynchronousDataAccessor:
        if not self._is_fresh:
            self._epoch, self._is_fresh = self._batches(), True
        return self

    def __next__(self) -> Any:
        self._is_fresh = False
        return next(self._epoch)


class _Iterated(data.IterableDataset):
    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source)


def _joined(batches: list[Any]) -> Any:
    tensors = combine_batch_tensors_gen([flattenTensorStructure(batch) for batch in batches])
    return reconstructTensorStructure(batches[0], tensors)


def _rebatched(batches: Iterable[Any], rows: int, drop_last: bool) -> Iterator[Any]:
    held: list[torch.Tensor] = []
    for batch in batches:
        new = flattenTensorStructure(batch)
        held = list(combine_batch_tensors_gen([held, new])) if held else new
        while len(held[0]) >= rows:
            yield reconstructTensorStructure(batch, (tensor[:rows] for tensor in held))
            held = [tensor[rows:] for tensor in held]
    if held and len(held[0]) and not drop_last:
        yield reconstructTensorStructure(batch, held)
