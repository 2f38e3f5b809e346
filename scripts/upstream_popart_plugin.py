"""The pytest plugin behind upstream_popart_tests.py: binds `popart` to the emulator and judges each test."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import types
from typing import Any, Iterator

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import resize

from ipu_kit import emulator

# From best to worst. A test function gets the worst outcome among its parameter sets.
OUTCOMES = ("skipped", "passed", "wording", "not emulated", "error", "different")


def bind_popart() -> None:
    """Also restores the things in numpy, onnx and torch that the tests rely on and later releases dropped."""
    sys.modules["popart"] = emulator
    vars(np).setdefault("bool", bool)
    if not hasattr(onnx, "mapping"):
        mapping: Any = types.ModuleType("onnx.mapping")
        to_numpy = onnx.helper.tensor_dtype_to_np_dtype
        mapping.TENSOR_TYPE_TO_NP_TYPE = {kind: to_numpy(kind) for kind in range(1, 16)}
        mapping.NP_TYPE_TO_TENSOR_TYPE = {
            dtype: kind for kind, dtype in mapping.TENSOR_TYPE_TO_NP_TYPE.items()
        }
        sys.modules["onnx.mapping"] = onnx.mapping = mapping
    interpolate = resize.interpolate_nd
    # Coefficient functions used to take the ratio alone.
    resize.interpolate_nd = lambda data, coefficients, **options: interpolate(
        data, lambda ratio, *_: coefficients(ratio), **options
    )
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)


class Message(str):
    """An error message that matches any text, and notes each text that it did not really match.

    The test then runs on, so that a difference in wording cannot hide a later failure.
    """

    mismatches: list[str]

    def _check(self, matches: bool, expected: object) -> bool:
        if not matches:
            self.mismatches.append(f"expected {expected!r}, got {str.__str__(self)!r}")
        return True

    def __contains__(self, text: Any) -> bool:
        return self._check(super().__contains__(text), text)

    def __eq__(self, text: object) -> bool:
        return self._check(super().__eq__(text), text)

    def startswith(self, text: Any, *span: Any) -> bool:
        return self._check(super().startswith(text, *span), text)

    def endswith(self, text: Any, *span: Any) -> bool:
        return self._check(super().endswith(text, *span), text)

    def find(self, text: Any, *span: Any) -> int:
        """Tests compare the result with -1, or take it as a truth value."""
        position = super().find(text, *span)
        self._check(position >= 0, text)
        return len(self) if position < 0 else position

    def __str__(self) -> str:
        return self

    __hash__ = str.__hash__


class Judge:
    def __init__(self, excluded: set[str], not_emulated: type[Exception] = emulator.NotEmulatedError) -> None:
        self._not_emulated = not_emulated
        self.results: dict[str, tuple[str, str]] = {}  # test function: outcome and reason
        self._excluded = excluded
        self._mismatches: list[str] = []
        self._raises = pytest.raises

    @contextlib.contextmanager
    def raises(self, expected: Any, match: str | None = None) -> Iterator[Any]:
        """`pytest.raises`, as strict about the exception's type, but only taking note of its wording."""
        with self._raises(expected) as info:
            yield info
        if isinstance(info.value, self._not_emulated):
            raise info.value
        if "ipu_kit" not in info.traceback[-1].path.parts:
            if match is not None:
                info.match(match)
            return
        message = Message(info.value)
        message.mismatches = self._mismatches
        message._check(match is None or bool(re.search(match, message)), match)
        info.value.args = (message,)

    def pytest_configure(self) -> None:
        pytest.raises = self.raises

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if item.originalname not in self._excluded]

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._record("(import)", "error", str(report.longrepr).splitlines()[-1])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Iterator[None]:
        yield
        if call.excinfo is not None:
            self._record(
                item.originalname, _outcome(call.excinfo.value, self._not_emulated), call.excinfo.exconly()
            )
        elif call.when == "call":
            self._record(
                item.originalname, "wording" if self._mismatches else "passed", "; ".join(self._mismatches)
            )
        self._mismatches.clear()

    def _record(self, test: str, outcome: str, reason: str) -> None:
        if test not in self.results or OUTCOMES.index(outcome) > OUTCOMES.index(self.results[test][0]):
            self.results[test] = (outcome, " ".join(reason.split())[:400])


def _outcome(error: BaseException, not_emulated: type[Exception]) -> str:
    if isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception)):
        return "skipped"
    if isinstance(error, not_emulated):
        return "not emulated"
    # A failed assertion, or a refusal that did not come.
    return "different" if isinstance(error, (AssertionError, pytest.fail.Exception)) else "error"
