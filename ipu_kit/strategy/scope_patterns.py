"""Glob patterns on scope paths.

`.` and `/` separate components. `*` matches within one component, `**` any number of components, and
`{a,b}` a component that matches either. No regular expressions, so that no pattern can backtrack for long.
"""

from __future__ import annotations

from functools import lru_cache

_ANY_DEPTH = ("**",)


def split_path(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.replace("/", ".").split(".")))


def check_pattern(pattern: str) -> str:
    """Return `pattern`, or raise ValueError if it cannot mean what its author meant."""
    components = split_path(pattern)
    if not components:
        raise ValueError("a scope pattern cannot be empty; '**' is the whole model")
    for component in components:
        if "**" in component and component != "**":
            raise ValueError("'**' must be a whole component, as in 'encoder.**.dense'; within one, use '*'")
    return pattern


@lru_cache(maxsize=1 << 16)
def matches(pattern: str, path: tuple[str, ...]) -> bool:
    """Whether `pattern` matches the whole of `path`. Descendants of a match do not themselves match."""
    steps = _compile(pattern)
    ends = {0}  # the lengths of the path's prefixes that the steps so far can match
    for step in steps:
        if step == _ANY_DEPTH:
            ends = set(range(min(ends), len(path) + 1))
        else:
            ends = {end + 1 for end in ends if end < len(path) and any(_glob(g, path[end]) for g in step)}
        if not ends:
            return False
    return len(path) in ends


@lru_cache(maxsize=4096)
def _compile(pattern: str) -> tuple[tuple[str, ...], ...]:
    """For each component, its alternatives."""
    return tuple(
        tuple(map(str.strip, part[1:-1].split(","))) if part[0] + part[-1] == "{}" else (part,)
        for part in split_path(pattern)
    )


def _glob(glob: str, name: str) -> bool:
    if "*" not in glob:
        return glob == name
    first, *middle, last = glob.split("*")
    if not name.startswith(first):
        return False
    position = len(first)
    for piece in middle:
        position = name.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return name.endswith(last, position)
