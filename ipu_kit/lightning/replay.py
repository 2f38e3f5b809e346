"""Record and replay of what a LightningModule's step does on the host: logging, metrics, and appending to lists.

During the capture those calls are only noted, and their tensors become outputs. After each batch they are made.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torchmetrics
from torch import Tensor

from ipu_kit.capture.deferred_items import DeferredItems
from ipu_kit.capture.nesting import filled, flattened
from ipu_kit.capture.row_mask import RowMask
from ipu_kit.errors import ModelError, warn
from ipu_kit.lightning.attributes import Settings, noting_results
from ipu_kit.trainers.device_step import Tensors

_METRIC_METHODS = ("forward", "update", "compute", "reset")
# They read their inputs' values, and have no gradient that a loss could want.
_HOST_METRICS = tuple(
    f"torchmetrics.functional.{kind}" for kind in ("classification", "retrieval", "clustering")
)


class _Later:
    """The result of a noted call. What is done with it is noted too."""

    def __init__(self, note: Callable[..., _Later]) -> None:
        self._note = note

    def __getattr__(self, name: str) -> Callable[..., _Later]:
        if name not in ("item", "detach", "cpu", "float", "mean", "sum"):
            raise AttributeError(
                f"a metric's value is computed on the host after the step, and has no {name!r} here"
            )
        return lambda: self._note(operator.methodcaller(name), self)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            "a metric's value is computed on the host after the step, and cannot be iterated here"
        )

    def __bool__(self) -> bool:
        raise TypeError("a metric's value is computed on the host after the step, and cannot decide a branch")


def _defer(name: str) -> None:
    function = getattr(operator, name)
    setattr(_Later, f"__{name}__", lambda self, other: self._note(function, self, other))
    setattr(_Later, f"__r{name}__", lambda self, other: self._note(function, other, self))


for _name in ("add", "sub", "mul", "truediv", "pow", "getitem"):
    _defer(_name)


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    result: _Later


def record(
    module: Any,
    method: str,
    takes_index: bool,
    loader: tuple[Any, ...],
    batch: Any,
    numbers: Tensors,
    mask: Tensor,
) -> tuple[Tensors, Script]:
    """Call one of the module's step methods. `loader` holds the index of the data loader, if it takes one."""
    script = Script(module, method)
    arguments = [batch, *([numbers["batch_idx"]] if takes_index else []), *loader]
    return script.record(arguments, numbers, mask), script


class Script:
    def __init__(self, module: Any, method: str) -> None:
        self._module, self._method = module, method
        self._calls: list[_Call] = []
        self._values: dict[str, Any] = {}  # the calls' arguments, and what the step returned
        self._items: set[str] = set()  # the results that are Python numbers in eager PyTorch
        self._settings = Settings(module, method)
        self._logged_numbers: set[str] = set()

    def record(self, arguments: list[Any], numbers: Tensors, mask: Tensor) -> Tensors:
        deferred = DeferredItems(self._module)
        with self._noting(numbers), RowMask(mask, flattened({"batch": arguments[0]}).values()), deferred:
            returned = getattr(self._module, self._method)(*arguments)
        self._values["returned"] = returned
        tensors = {name: x for name, x in flattened(self._values).items() if isinstance(x, Tensor)}
        self._items = {name for name, x in tensors.items() if any(x is item for item in deferred.items)}
        results = {name: x.detach() for name, x in tensors.items()}
        if self._method != "training_step":
            return results or {"nothing": mask}
        loss = returned.get("loss") if isinstance(returned, Mapping) else returned
        if not isinstance(loss, Tensor):
            raise ModelError("training_step must return its loss as a tensor, or in a dict under 'loss'.")
        return {**results, "loss": loss}

    def replay(self, results: Tensors, rows: int) -> Any:
        """Make the calls with one batch's `results`, and return what the step does."""
        values = filled(self._values, {**results, **{name: results[name].item() for name in self._items}})
        known: dict[int, Any] = {}
        for index, call in enumerate(self._calls):
            args, kwargs = _resolved(values[f"call{index}"], known)
            if call.function in (self._module.log, self._module.log_dict):
                kwargs = {**kwargs, "batch_size": min(kwargs.get("batch_size") or rows, rows)}
            known[id(call.result)] = call.function(*args, **kwargs)
        return _resolved(values["returned"], known)

    def label(self, result: str) -> str:
        """What the user calls one of the results."""
        head, *rest = result.split("_", 2)
        if not head.startswith("call"):
            return "loss" if result == "returned" and self._method == "training_step" else result
        args, function = self._values[head][0], self._calls[int(head[len("call") :])].function
        if function == self._module.log_dict:
            return rest[1].partition("_")[2]
        return args[0] if args and function == self._module.log else "a value that the step keeps"

    def check_frozen_values(self) -> None:
        self._settings.check()
        if self._logged_numbers:
            names, self._logged_numbers = ", ".join(map(repr, sorted(self._logged_numbers))), set()
            warn(
                f"{self._method} logs {names} as Python numbers, which keep their first values. Log them in a hook."
            )

    def _note(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Later:
        self._values[f"call{len(self._calls)}"] = (args, kwargs)
        self._calls.append(_Call(function, _Later(self._note)))
        return self._calls[-1].result

    def _note_log(self, log: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if len(args) > 1 and isinstance(args[1], float):
            self._logged_numbers.add(args[0])
        self._note(log, *args, **kwargs)

    @contextmanager
    def _noting(self, numbers: Tensors) -> Iterator[None]:
        module = self._module
        with ExitStack() as patches:
            for name in ("log", "log_dict"):
                patches.enter_context(
                    patch.dict(vars(module), {name: partial(self._note_log, getattr(module, name))})
                )
            for table, name, function in list(_metric_functions(module)):
                patches.enter_context(patch.dict(table, {name: partial(self._note, function)}))
            for name in ("current_epoch", "global_step"):
                patches.enter_context(patch.object(type(module.trainer), name, numbers[name]))
            patches.enter_context(noting_results(module, self._note))
            patches.enter_context(self._settings.watching())
            yield


def _metric_functions(module: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str, Callable[..., Any]]]:
    """Each function that the host is to run, after the table and the name under which the step finds it."""
    for metric in module.modules():
        if isinstance(metric, (torchmetrics.Metric, torchmetrics.MetricCollection)):
            yield from ((vars(metric), name, getattr(metric, name)) for name in _METRIC_METHODS)
    homes = {kind.__module__ for kind in type(module).__mro__} | {"torchmetrics.functional", *_HOST_METRICS}
    for table in (vars(sys.modules[home]) for home in homes if home in sys.modules):
        for name, value in table.items():
            if callable(value) and str(getattr(value, "__module__", "")).startswith(_HOST_METRICS):
                yield table, name, value


def _resolved(value: Any, known: Mapping[int, Any]) -> Any:
    if isinstance(value, _Later):
        return known[id(value)]
    if type(value) is dict:
        return {key: _resolved(item, known) for key, item in value.items()}
    return type(value)(_resolved(item, known) for item in value) if type(value) in (list, tuple) else value
