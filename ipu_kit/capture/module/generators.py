"""The global random generators during a capture: left as they were, and watched for draws that would be frozen.

All threads share them. So beside other threads nothing is rewound, and a generator that has moved proves nothing.
"""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ipu_kit.capture.dataflow import Dataflow
from ipu_kit.capture.sites import forward_line
from ipu_kit.errors import Problem

# These take no generator in torch 2.0, and the methods that fill a tensor do.
_FILLERS = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}


@contextmanager
def preserved_generators() -> Iterator[None]:
    """Leave the global random numbers where they were. Each such block draws the same numbers from torch."""
    if threading.active_count() > 1:
        with _PrivateGenerator():
            yield
        return
    with torch.random.fork_rng(devices=[]), ExitStack() as cleanup:
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        yield


class _PrivateGenerator(TorchDispatchMode):
    """Gives this thread's random operators a generator of their own."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if overload := _overload_with_generator(func, len(args)):
                return overload(*args, **{**kwargs, "generator": self._generator})
            if filler := _FILLERS.get(func.overloadpacket.__name__):
                return getattr(torch.empty_like(args[0], **kwargs), filler)(
                    *args[1:], generator=self._generator
                )
            return func(*args, **kwargs)


@lru_cache(maxsize=None)
def _overload_with_generator(func: Any, positional: int) -> Any:
    def names(overload: Any) -> list[str]:
        return [argument.name for argument in overload._schema.arguments]

    if "generator" in names(func):
        return func if names(func).index("generator") >= positional else None
    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next(
        (each for each in overloads if sorted(names(each)) == sorted([*names(func), "generator"])), None
    )


class DrawWatch:
    """Finds the modules whose forward draws from Python's or NumPy's global generator."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {module: path for path, module in model.named_modules()}
        self._suspects: list[Problem] = []
        self._threads = threading.active_count()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._noting(_generator_positions, self._suspects):
            yield

    def problems(self, forward: Callable[[], Any], flow: Dataflow) -> list[Problem]:
        """If other threads may have moved the generators, `forward` is called again to count this one's draws."""
        if not self._suspects or threading.active_count() == 1 == self._threads:
            return list(dict.fromkeys(self._suspects))
        found: list[Problem] = []
        try:
            with _OwnDraws().counting() as draws, self._noting(
                lambda: draws.count, found
            ), flow, torch.no_grad():
                forward()  # `flow` keeps it from writing to the model.
        except Exception:  # It failed outside the trace, so the suspects cannot be cleared.
            found = self._suspects
        return list(dict.fromkeys(found))

    @contextmanager
    def _noting(self, position: Callable[[], Any], found: list[Problem]) -> Iterator[None]:
        running: list[nn.Module] = []
        last = position()

        def look() -> None:
            nonlocal last
            previous, last = last, position()
            if previous != last and running and not _draws_in_vain(running[-1]):
                message = "forward draws from Python's or NumPy's random numbers. A static graph would keep one draw."
                fix = (
                    "Draw with torch.rand or torch.randn, or before the model, or turn this augmentation off."
                )
                found.append(
                    Problem("capture", message, fix, self._paths[running[-1]], forward_line(running[-1]))
                )

        def before(module: nn.Module, *_: Any) -> None:
            look()
            running.append(module)

        def after(*_: Any) -> None:
            look()
            running.pop()

        with ExitStack() as cleanup:
            for module in self._paths:
                cleanup.enter_context(module.register_forward_pre_hook(before))
                cleanup.enter_context(module.register_forward_hook(after))
            yield


class _OwnDraws:
    """Counts this thread's draws, also through functions that were imported by name long ago.

    Python's are calls of built-in methods, which a profiler sees. NumPy's all take their generator's lock.
    """

    def __init__(self) -> None:
        self.count, self._thread = 0, threading.get_ident()
        self._legacy: Any = np.random.rand.__self__  # type: ignore[attr-defined]
        self._lock = self._legacy._bit_generator.lock

    @contextmanager
    def counting(self) -> Iterator[_OwnDraws]:
        profiler = sys.getprofile()
        self._use_lock(self)
        sys.setprofile(self._see_call)
        try:
            yield self
        finally:
            sys.setprofile(profiler) if callable(profiler) or profiler is None else profiler.enable()
            self._use_lock(self._lock)

    def _see_call(self, frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and getattr(function, "__self__", None) is random.random.__self__:  # type: ignore[attr-defined]
            self.count += 1

    def _use_lock(self, lock: Any) -> None:
        """A RandomState takes its lock when it is initialised. The capsule is the same, and so is the state."""
        generator = self._legacy._bit_generator
        self._legacy.__init__(SimpleNamespace(capsule=generator.capsule, lock=lock))
        self._legacy._bit_generator = generator

    def __enter__(self) -> None:
        self.count += threading.get_ident() == self._thread
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    acquire, release = __enter__, __exit__


def _generator_positions() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _draws_in_vain(module: nn.Module) -> bool:
    """Older transformers draw for LayerDrop even when it is off."""
    rate = getattr(module, "layerdrop", getattr(getattr(module, "config", None), "layerdrop", None))
    return rate is not None and hasattr(module, "layers") and not (rate and module.training)
