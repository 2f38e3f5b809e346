"""The arguments of `build`, `check` and `plan`, and their validation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Union

import torch

from ipu_kit.errors import ConfigError
from ipu_kit.graph.losses import check_loss_name

if TYPE_CHECKING:
    import os

    import numpy as np
    from onnx import ModelProto

    from ipu_kit.capture.bundle import Bundle
    from ipu_kit.optim import Optimizer

    class Builder(Protocol):
        def getModelProto(self) -> bytes: ...

    Model = Union[torch.nn.Module, ModelProto, bytes, str, os.PathLike[str], Builder, Bundle]
    Inputs = Union[torch.Tensor, np.ndarray, Sequence[Any], Mapping[str, Any]]
    Loss = Union[str, Callable[[Any, torch.Tensor], torch.Tensor]]
    AnyOptimizer = Union[torch.optim.Optimizer, Optimizer]

GRAD_NORM = "grad_norm"
GRADIENT_OF = "grad:"
TENSOR = "tensor:"


@dataclass(frozen=True)
class Request:
    """The arguments of `build`, `check` and `plan`."""

    model: Any
    inputs: Any = None
    loss: Any = None
    target: str | None = None
    optimizer: Any = None
    outputs: Sequence[str] | None = None
    observe: Sequence[str] | None = ()
    keep_modes: bool = False  # the strategy's keep_module_modes, for all that call the model

    @property
    def observed_gradients(self) -> list[str]:
        """With the tensors that go by PopART's names."""
        return [
            name for name in self._observed if name == GRAD_NORM or name.startswith((GRADIENT_OF, TENSOR))
        ]

    @property
    def observed_scopes(self) -> list[str]:
        return [name for name in self._observed if name not in self.observed_gradients]

    @property
    def _observed(self) -> list[str]:
        names = [self.observe] if isinstance(self.observe, str) else self.observe or []
        if not isinstance(names, (list, tuple, set)) or not all(isinstance(name, str) for name in names):
            raise ConfigError(f"`observe` must be a list of names, not {self.observe!r}.")
        return list(dict.fromkeys(names))

    @property
    def training(self) -> bool:
        return self.optimizer is not None

    @property
    def module(self) -> torch.nn.Module | None:
        return self.model if isinstance(self.model, torch.nn.Module) else None


def check_loss(request: Request) -> None:
    loss = request.loss
    if isinstance(loss, str):
        check_loss_name(loss)
    elif isinstance(loss, type):
        raise ConfigError(f"`loss` is the class {loss.__name__}. Pass an instance: loss={loss.__name__}().")
    elif loss is not None and not callable(loss):
        raise ConfigError(
            f"`loss` must be a function of (output, target) or a name, not {type(loss).__name__}."
        )
    elif loss is not None and request.module is None:
        raise ConfigError(
            "Only a torch model can take a function as its loss. Name one, as in loss='cross_entropy'."
        )
