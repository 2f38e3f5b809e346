"""Masked reductions: keeps the rows that pad a short batch out of the losses and means of unmodified code.

It lives in `capture`, whose frames are never taken for the model's source lines.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ipu_kit.capture.tensors import tensors_in

_OVER_CLASSES = (functional.cross_entropy, functional.nll_loss)
_REDUCTIONS = {Tensor.mean: "mean", torch.mean: "mean", Tensor.sum: "sum", torch.sum: "sum"}


class RowMask(TorchFunctionMode):
    """`mask` is true for the rows that count. It applies where axis 0 of a tensor made from `batch` can be them."""

    def __init__(self, mask: Tensor, batch: Iterable[Tensor]) -> None:
        super().__init__()
        self._mask, self._from_batch = mask, WeakIdKeyDictionary()
        self._from_batch.update((tensor, True) for tensor in batch)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(tensor in self._from_batch for tensor in tensors_in((args, kwargs))):
            return function(*args, **kwargs)
        result = self._call(function, args, kwargs)
        self._from_batch.update((tensor, True) for tensor in tensors_in(result))
        return result

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        reduction = kwargs.get("reduction")
        if reduction in ("mean", "sum", "batchmean") and self._has_rows(args[0]):
            if function in _OVER_CLASSES and not args[1].is_floating_point():
                labels = args[1].masked_fill(~self._spread(args[1]), kwargs.get("ignore_index", -100))
                return function(args[0], labels, *args[2:], **kwargs)
            if function is not functional.ctc_loss:
                return self._reduce(function(*args, **{**kwargs, "reduction": "none"}), reduction)
        if function in _REDUCTIONS and args and kwargs.keys() <= {"dim"} and self._has_rows(args[0]):
            axis = args[1] if len(args) == 2 else kwargs.get("dim")
            is_total = axis is None or (args[0].dim() == 1 and axis in (0, -1))
            if is_total and len(args) <= 2:
                return self._reduce(args[0], _REDUCTIONS[function])
        return function(*args, **kwargs)

    def _has_rows(self, tensor: Any) -> bool:
        rows = len(self._mask)
        return rows > 1 and tensor.dim() > 0 and tensor.numel() > 0 and len(tensor) % rows == 0

    def _spread(self, tensor: Tensor) -> Tensor:
        """The mask for a tensor that may hold several entries for each row, as flattened tokens do."""
        rows = len(self._mask)
        return self._mask[:, None].expand(rows, len(tensor) // rows).reshape(-1, *[1] * (tensor.dim() - 1))

    def _reduce(self, terms: Tensor, reduction: str) -> Tensor:
        kept = self._spread(terms)
        total = (terms & kept if terms.dtype == torch.bool else terms * kept).sum()
        if reduction == "sum":
            return total
        per_row = (len(terms) if reduction == "batchmean" else terms.numel()) // len(self._mask)
        return total / (self._mask.sum() * per_row).clamp(min=1)
