"""Tells the harmless reads of a tensor's value in installed libraries from those that would freeze it.

A read is harmless if the library's source shows that nothing but an error or a warning can follow from it.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PurePath
from types import FrameType

from ipu_kit.capture.sites import is_library_file, is_torch_file, model_frames

# torch's and transformers' functions that only raise if their argument is false.
_ASSERTIONS = frozenset(
    ["_assert", "_check", "_check_with", "_check_tensor_all_with", "torch_compilable_check"]
)
# Their functions that look for a shortcut. False picks the general path, which is right for any values.
_SHORTCUT_TESTS = frozenset(
    [
        "_detect_is_causal_mask",
        "_ignore_causal_mask_sdpa",
        "_ignore_bidirectional_mask_sdpa",
        "_prepare_4d_attention_mask_for_sdpa",
    ]
)
_NOTICES = frozenset(["warn", "warning", "warning_once", "warning_advice", "info", "debug", "error"])
_LOGGERS = frozenset(["warnings", "logging", "logger", "log"])
_JUMPS = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom)


def seeks_shortcut() -> bool:
    """Whether a library asks about a value only to pick a faster equivalent."""
    frame = next(model_frames(), None)
    return frame is not None and _is_one_of(frame, _SHORTCUT_TESTS)


def overflow_answer() -> bool | None:
    """The answer that takes the branch, if the read only decides whether to clamp an overflow.

    Such a clamp, to about the type's limit, leaves every other value as it is, so it can always run.
    """
    frame = next(model_frames(), None)
    return _lines_of(frame.f_code.co_filename).clamping.get(frame.f_lineno) if frame else None


def only_validates() -> bool:
    """Whether a library is reading the value merely to warn, or to raise an error that the model lets through."""
    frames = list(model_frames())
    for depth, frame in enumerate(frames):
        filename = frame.f_code.co_filename
        if not is_library_file(filename):
            return False
        if _is_one_of(frame, _ASSERTIONS) or frame.f_lineno in _lines_of(filename).validating:
            return not any(
                outer.f_lineno in _lines_of(outer.f_code.co_filename).catching
                for outer in frames[depth:]
                if not is_torch_file(outer.f_code.co_filename)
            )
    return False


def _is_one_of(frame: FrameType, names: frozenset[str]) -> bool:
    code = frame.f_code
    return code.co_name in names and (
        is_torch_file(code.co_filename) or "transformers" in PurePath(code.co_filename).parts
    )


@dataclass
class _Lines:
    validating: set[int] = field(default_factory=set)
    catching: set[int] = field(default_factory=set)  # an error that is raised here may be handled
    clamping: dict[int, bool] = field(default_factory=dict)


@lru_cache(maxsize=64)
def _lines_of(filename: str) -> _Lines:
    lines = _Lines()
    try:
        module = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:  # a notebook's cell, or a file that has changed
        return lines
    for node, function in _statements(module, module):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and _only_complains(node, function)):
            if not _contains(node.test, ast.NamedExpr):
                lines.validating.update(_span(node.test, node.test))
        elif isinstance(node, ast.If) and (answer := _enters_overflow_clamp(node)) is not None:
            lines.clamping.update(dict.fromkeys(_span(node.test, node.test), answer))
        elif isinstance(node, (ast.Try, ast.With)) and _catches(node):
            lines.catching.update(_span(node.body[0], node.body[-1]))
    return lines


def _statements(parent: ast.AST, function: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each with the function that it is in."""
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, ast.expr):
            yield node, function
            yield from _statements(node, node if isinstance(node, ast.FunctionDef) else function)


def _span(first: ast.stmt | ast.expr, last: ast.stmt | ast.expr) -> range:
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)


def _contains(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(inner, kinds) for inner in ast.walk(node))


def _enters_overflow_clamp(node: ast.If) -> bool | None:
    """For `if isinf(x).any():` or `if not isfinite(x).all():`, then `limit = finfo(...)...` and a clamp to it."""
    asked = _called(node.test)
    if node.orelse or not all(isinstance(statement, ast.Assign) for statement in node.body):
        return None
    if [_called(statement) for statement in node.body] not in ([{"finfo"}, {"clamp"}], [{"clamp", "finfo"}]):
        return None
    if any(_contains(statement, ast.Div, ast.Mult) for statement in node.body):  # a bound far below the limit
        return None
    if asked == {"isfinite", "all"} and _contains(node.test, ast.Not):
        return False
    is_any = asked in ({"isinf", "any"}, {"isinf", "isnan", "any"})
    return True if is_any and not _contains(node.test, ast.Not) else None


def _called(node: ast.AST) -> set[str]:
    return {getattr(inner.func, "attr", "") for inner in ast.walk(node) if isinstance(inner, ast.Call)}


def _catches(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.With):
        return any("suppress" in ast.dump(item) for item in node.items)
    return not all(_raises(handler.body) for handler in node.handlers)


def _raises(block: list[ast.stmt]) -> bool:
    """Whether every way through it ends in an error."""
    if not block or any(_contains(statement, *_JUMPS) for statement in block):
        return False
    last = block[-1]
    return (
        _raises(last.body) and _raises(last.orelse)
        if isinstance(last, ast.If)
        else isinstance(last, ast.Raise)
    )


def _only_complains(statement: ast.stmt, function: ast.AST | None) -> bool:
    """Given its `function`, it may also put together the text of a message."""
    if isinstance(statement, ast.If):
        return not _contains(statement.test, ast.NamedExpr) and all(
            _raises(block) or all(_only_complains(inner, function) for inner in block)
            for block in (statement.body, statement.orelse)
        )
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        method = statement.value.func
        if not isinstance(method, ast.Attribute) or method.attr not in _NOTICES:
            return False
        return getattr(method.value, "id", getattr(method.value, "attr", "")).strip("_").lower() in _LOGGERS
    name = _text_variable(statement)
    return bool(function and name and not _is_used(name, function))


def _text_variable(statement: ast.AST) -> str:
    """The variable to which the statement assigns or adds a string, if it does."""
    if not isinstance(statement, (ast.Assign, ast.AugAssign)):
        return ""
    target, *others = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    value = statement.value
    is_text = isinstance(value, ast.JoinedStr) or isinstance(getattr(value, "value", None), str)
    return target.id if is_text and isinstance(target, ast.Name) and not others else ""


def _is_used(name: str, node: ast.AST) -> bool:
    """Whether anything in `node` but a warning or an error sees the variable."""
    if isinstance(node, (ast.Global, ast.Nonlocal)):
        return name in node.names
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.Raise) or (isinstance(node, ast.stmt) and _only_complains(node, None)):
        return False
    return _text_variable(node) != name and any(_is_used(name, inner) for inner in ast.iter_child_nodes(node))
