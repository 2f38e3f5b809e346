"""Checks on each module as it is called."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ipu_kit.capture.findings import Findings
from ipu_kit.capture.tensors import patched, tensors_in


class ModuleChecks:
    def __init__(self, model: nn.Module, findings: Findings, batched_inputs: Mapping[str, Tensor]) -> None:
        self._paths = {module: path for path, module in model.named_modules()}
        self._findings = findings
        self._input_names = {id(tensor): name for name, tensor in batched_inputs.items()}
        self._hooked: set[nn.Module] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            for module in self._paths:
                if module._backward_hooks or module._backward_pre_hooks:
                    self._hooked.add(module)
                    cleanup.enter_context(patched(module, _backward_hooks={}, _backward_pre_hooks={}))
                cleanup.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
            yield

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._check_layout(module, next(tensors_in((args, kwargs)), None))
        if module in self._hooked and _has_gradient(module, args):
            message = "This module has a backward hook, which would not run on the device."
            self._findings.report(message, "Remove the hook for the build.", "gradient")
        if _averages_cumulatively(module):
            message = (
                "With momentum=None BatchNorm's momentum changes with each batch, and PopART's is fixed."
            )
            self._findings.report(message, "Give it a momentum, or put it in eval mode.")

    def _check_layout(self, module: nn.Module, first: Tensor | None) -> None:
        if _is_sequence_first(module) and id(first) in self._input_names:
            name = self._input_names.pop(id(first))
            self._findings.report(
                f"{type(module).__name__} takes axis 0 of input '{name}' for the sequence, but that is the batch.",
                "Build the layer with batch_first=True, or transpose the input inside forward.",
            )


def _is_sequence_first(module: nn.Module) -> bool:
    if isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
        module = module.self_attn
    return isinstance(module, (nn.RNNBase, nn.MultiheadAttention, nn.Transformer)) and not module.batch_first


def _averages_cumulatively(module: nn.Module) -> bool:
    is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
    return is_batch_norm and module.training and module.momentum is None and bool(module.track_running_stats)


def _has_gradient(module: nn.Module, args: Any) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in [*tensors_in(args), *module.parameters()])
