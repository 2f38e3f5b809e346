"""Delta debugging over scopes: the fewest that must run in fp32, and the `scopes` block that says so."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Dict, Tuple

Path = Tuple[Any, ...]  # It stands for a scope's own operators, without those of the scopes inside it.
Block = Dict[str, Dict[str, str]]


def fewest(paths: Sequence[Path], is_enough: Callable[[Sequence[Path]], bool], trials: int) -> list[Path]:
    """Drop halves, then quarters and so on, of `paths`, which are enough. What is returned has passed."""
    kept, size = list(paths), len(paths)
    while size > 1 and len(kept) > 1:
        size, start = (min(size, len(kept)) + 1) // 2, 0
        while start < len(kept) and size < len(kept):
            if (trials := trials - 1) < 0:
                return kept
            rest = kept[:start] + kept[start + size :]
            kept, start = (rest, start) if is_enough(rest) else (kept, start + size)
    return kept


def scopes_block(wide: Collection[Path], narrow: Collection[Path]) -> Block:
    """Puts `wide` in fp32. Where one of `narrow` would inherit that, it is set back to fp16."""
    wanted = {**dict.fromkeys(narrow, "fp16"), **dict.fromkeys(wide, "fp32")}
    entries = list(_entries((), wanted, "fp16")) if narrow else [(path, "fp32") for path in wide]
    if ((), "fp32") not in entries:
        return {".".join(path): {"precision": name} for path, name in _with_braces(entries)}
    if not narrow:
        return {"**": {"precision": "fp32"}}
    # No pattern matches the root alone. These two do together, and then nothing is inherited any more.
    inner = _with_braces(list(_below((), wanted, "fp16")))
    patterns = [("**", "fp32"), ("*.**", "fp16"), *((".".join([*path, "**"]), name) for path, name in inner)]
    return {pattern: {"precision": name} for pattern, name in patterns}


def _entries(path: Path, wanted: dict[Path, str], inherited: str) -> Iterator[tuple[Path, str]]:
    """`wanted` holds `path` and the scopes inside it."""
    agreed = set(wanted.values())
    is_fork = len({each[: len(path) + 1] for each in wanted}) > 1
    own = wanted.get(path) or (agreed.pop() if len(agreed) == 1 and is_fork and path else inherited)
    if own != inherited:
        yield path, own
    yield from _below(path, wanted, own)


def _below(path: Path, wanted: dict[Path, str], inherited: str) -> Iterator[tuple[Path, str]]:
    children: dict[Path, dict[Path, str]] = defaultdict(dict)
    for each, name in wanted.items():
        if each != path:
            children[each[: len(path) + 1]][each] = name
    for child, inside in children.items():
        yield from _entries(child, inside, inherited)


def _with_braces(entries: list[tuple[Path, str]]) -> list[tuple[Path, str]]:
    """Joins the entries that differ in one component, as in `layer.{3,4}.output`. Outer scopes come first."""
    for position in reversed(range(max((len(path) for path, _ in entries), default=0))):
        groups: dict[tuple[Path, Path, str], list[Path]] = defaultdict(list)
        for path, name in entries:
            can_join = position < len(path) and "," not in path[position]
            groups[
                (path[:position], path[position + 1 :], name) if can_join else (path, (None,), name)
            ].append(path)
        entries = [
            (paths[0] if len(paths) == 1 else (*head, _braces(paths, position), *tail), name)
            for (head, tail, name), paths in groups.items()
        ]
    return sorted(entries, key=lambda entry: len(entry[0]))


def _braces(paths: list[Path], position: int) -> str:
    return "{" + ",".join(path[position] for path in paths) + "}"
