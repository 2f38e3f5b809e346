"""Tells the harmless reads of a tensor's value in installed libraries from those that would freeze it."""

from __future__ import annotations

import ast
import linecache
from functools import lru_cache

from ipu_kit.capture.sites import is_library_file, model_frames

# Functions that only raise if their argument is false.
_ASSERTIONS = frozenset(
    ["_assert", "_check", "_check_with", "_check_tensor_all_with", "torch_compilable_check"]
)
# Functions that look for a shortcut, with the answer that picks the general path, which is right for any values.
_GENERAL_PATH = {
    "_detect_is_causal_mask": False,
    "_ignore_causal_mask_sdpa": False,
    "_ignore_bidirectional_mask_sdpa": False,
    "_prepare_4d_attention_mask_for_sdpa": False,
}
_NOTICES = frozenset(["warn", "warning", "warning_once", "warning_advice", "info", "debug", "error"])


def general_path_answer() -> bool | None:
    """What to tell a library that asks about a value only to pick a faster equivalent; else None."""
    frame = next(model_frames(), None)
    if frame is None or not is_library_file(frame.f_code.co_filename):
        return None
    return _GENERAL_PATH.get(frame.f_code.co_name)


def only_validates() -> bool:
    """Whether a library is reading the value merely to raise or to warn."""
    for frame in model_frames():
        code = frame.f_code
        if not is_library_file(code.co_filename):
            return False
        if code.co_name in _ASSERTIONS or frame.f_lineno in _validation_lines(code.co_filename):
            return True
    return False


@lru_cache(maxsize=64)
def _validation_lines(filename: str) -> frozenset[int]:
    lines: set[int] = set()
    for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and _only_complains(node)):
            lines.update(range(node.test.lineno, (node.test.end_lineno or node.test.lineno) + 1))
    return frozenset(lines)


def _only_complains(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(_block_only_complains(block) for block in (statement.body, statement.orelse))
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return getattr(statement.value.func, "attr", None) in _NOTICES
    return _builds_text(statement)


def _block_only_complains(block: list[ast.stmt]) -> bool:
    return bool(block and isinstance(block[-1], ast.Raise)) or all(map(_only_complains, block))


def _builds_text(statement: ast.stmt) -> bool:
    """Whether it extends a message, or starts one: a string with spaces is no setting."""
    if not isinstance(statement, (ast.Assign, ast.AugAssign)):
        return False
    value = statement.value
    return isinstance(value, ast.JoinedStr) or (isinstance(value, ast.Constant) and " " in str(value.value))
