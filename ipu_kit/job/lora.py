"""LoRA through peft. The adapters go into the model itself, so that its scopes keep their names."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ipu_kit.errors import ConfigError, near_matches
from ipu_kit.job.schema import Lora
from ipu_kit.job.user_code import optional_module

_WRAPPED = ".base_layer."


def add_adapters(model: Any, section: Lora) -> None:
    """Freeze all but the adapters, the head of a transformers classifier and `modules_to_save`."""
    if not isinstance(model, torch.nn.Module):
        raise ConfigError("model.lora needs a torch model.")
    peft = optional_module("peft", "model.lora", "hf")
    trained = _head(model)
    for name in section.modules_to_save:
        paths = dict(model.named_modules())
        found = [module for path, module in paths.items() if f".{path}".endswith(f".{name}")]
        if not found:
            hint = near_matches(name, {path.rpartition(".")[2] for path in paths})
            raise ConfigError(f"model.lora.modules_to_save: the model has no module {name!r}.{hint}")
        trained += [parameter for module in found for parameter in module.parameters()]
    linear = {
        path.rpartition(".")[2]
        for path, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
    }
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself.
            options = section.model_dump(exclude={"modules_to_save"}, exclude_none=True)
            peft.inject_adapter_in_model(peft.LoraConfig(**options), model)
    except ValueError as error:
        raise ConfigError(
            f"model.lora: {str(error).rstrip('.')}. Choose target_modules from {', '.join(sorted(linear))}."
        ) from None
    vars(model).pop("peft_config", None)  # With it, the model would pass for a PeftModel.
    for parameter in trained:
        parameter.requires_grad_(True)


def _head(model: Any) -> list[torch.nn.Parameter]:
    body = getattr(model, "base_model", model)
    if body is model or getattr(model, "can_generate", bool)():
        return []
    inside = set(map(id, body.parameters()))
    return [parameter for parameter in model.parameters() if id(parameter) not in inside]


def merge_adapters(model: Any) -> None:
    """Add each adapter to its weight, which leaves the plain model."""
    adapter = optional_module("peft.tuners.lora", "model.lora", "hf").LoraLayer
    for holder in list(model.modules()):
        for name, layer in list(holder.named_children()):
            if isinstance(layer, adapter):
                layer.merge()
                setattr(holder, name, layer.get_base_layer())


def with_new_adapters(
    plain: Mapping[str, torch.Tensor], own: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The weights of a run without LoRA, under the names in `own`, and `own`'s adapters."""
    names = {name.replace(_WRAPPED, "."): name for name in own}
    adapters = {name: tensor for name, tensor in own.items() if ".lora_" in name}
    return {**adapters, **{names.get(name, name): tensor for name, tensor in plain.items()}}
