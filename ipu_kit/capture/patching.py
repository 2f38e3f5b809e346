"""Temporary changes to torch's own objects."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes for the length of a block. What a class only inherited, it inherits again afterwards."""
    inherited = {name for name in attributes if isinstance(owner, type) and name not in vars(owner)}
    previous = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in previous.items():
            if name in inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
