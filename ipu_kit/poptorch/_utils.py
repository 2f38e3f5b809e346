"""Nested arguments and results: the tensors in tuples, lists, dicts and types that have a registered parser."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ipu_kit.poptorch.poptorch_core import Error


class ICustomArgParser(abc.ABC):
    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[Tensor]:
        """The tensors in `struct`, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Tensor]) -> Any:
        """A copy of the structure that holds the next tensors of the iterator."""


custom_arg_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    if arg_parser is None:
        custom_arg_parsers.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        custom_arg_parsers[arg_data_type] = arg_parser
    else:
        raise Error(f"A parser must be a poptorch.ICustomArgParser, not {type(arg_parser).__name__}.")


def getCustomParser(value: Any) -> ICustomArgParser | None:
    if not custom_arg_parsers:
        return None
    return next(filter(None, map(custom_arg_parsers.get, type(value).__mro__)), None)


def children(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key or index. None for any other value."""
    if parser := getCustomParser(value):
        return dict(enumerate(parser.yieldTensors(value)))
    if isinstance(value, dict):
        return dict(value.items())
    return dict(enumerate(value)) if isinstance(value, (tuple, list)) else None


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    else:
        for key, item in (children(value) or {}).items():
            yield from named_tensors(item, f"{name}_{key}")


def flattenTensorStructure(tensors: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(tensors, "")]


def reconstructTensorStructure(structure: Any, values: Iterable[Any]) -> Any:
    """A copy of `structure` with `values` in place of its tensors."""
    values = iter(values)
    if isinstance(structure, Tensor):
        return next(values)
    if parser := getCustomParser(structure):
        return parser.reconstruct(structure, values)
    if isinstance(structure, dict):
        return type(structure)({k: reconstructTensorStructure(item, values) for k, item in structure.items()})
    if isinstance(structure, (tuple, list)):
        items = [reconstructTensorStructure(item, values) for item in structure]
        return type(structure)(*items) if hasattr(structure, "_fields") else type(structure)(items)
    return structure


def combine_batch_tensors_gen(tensors: Sequence[Sequence[Tensor]]) -> Iterator[Tensor]:
    """Each tensor of a batch, joined over the batches."""
    return map(torch.cat, zip(*tensors))
