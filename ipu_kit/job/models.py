"""Builds the model that a job names, and tells which inputs it takes."""

from __future__ import annotations

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from onnx import TensorProto

from ipu_kit.capture.bundle import Bundle
from ipu_kit.capture.onnx_model import declared_inputs
from ipu_kit.errors import ModelError
from ipu_kit.job.hugging_face import load_pretrained
from ipu_kit.job.lora import add_adapters
from ipu_kit.job.schema import Model
from ipu_kit.job.user_code import call_factory

_ONNX_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)


@dataclass(frozen=True)
class Signature:
    """A model's inputs. `rows` is the batch size, if the model's graph fixes one."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    takes_any_name: bool = False
    takes_any_count: bool = False
    takes_float64: bool = False
    rows: int | None = None
    floats: tuple[str, ...] = ()  # the inputs that a graph declares as floats


def load_model(section: Model, classes: Sequence[str] = (), *, generating: bool = False) -> Any:
    """Something that `IpuStrategy.build` takes as its model. `generating` asks for the head that it was saved with."""
    if section.bundle is not None:
        return Bundle(section.bundle)
    if section.onnx is not None:
        return section.onnx
    if section.factory is not None:
        model = _from_factory(section.factory, section.args)
    else:
        model = load_pretrained(section, classes, generating)
    if section.lora is not None:
        add_adapters(model, section.lora)
    return model


def _from_factory(reference: str, args: dict[str, Any]) -> Any:
    model = call_factory("model", reference, args)
    is_onnx = isinstance(model, (str, bytes, os.PathLike)) or hasattr(model, "SerializeToString")
    if not (isinstance(model, torch.nn.Module) or is_onnx or hasattr(model, "getModelProto")):
        raise ModelError(
            f"model.factory returned {type(model).__name__}. "
            "Return a torch.nn.Module, an ONNX model or a Builder."
        )
    return model


def signature_of(model: Any, target: str | None = None) -> Signature:
    if isinstance(model, Bundle):  # For inference it can do without `target`.
        names = tuple(model.input_names)
        return Signature(
            names,
            tuple(name for name in names if name != target),
            rows=model.micro_batch_size,
            floats=model.float_inputs,
        )
    if isinstance(model, torch.nn.Module):
        return _torch_signature(model)
    return _onnx_signature(model)


def _onnx_signature(model: Any) -> Signature:
    inputs = declared_inputs(model)
    names = tuple(info.name for info in inputs)
    first_axes = [axis.dim_value for info in inputs for axis in info.type.tensor_type.shape.dim[:1]]
    rows = next((size for size in first_axes if size > 0), None)
    floats = tuple(info.name for info in inputs if info.type.tensor_type.elem_type in _ONNX_FLOATS)
    return Signature(names, names, takes_float64=True, rows=rows, floats=floats)


def _torch_signature(model: torch.nn.Module) -> Signature:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return Signature(
        names=tuple(p.name for p in named),
        required=tuple(p.name for p in named if p.default is p.empty),
        takes_any_name=any(p.kind is p.VAR_KEYWORD for p in parameters),
        takes_any_count=any(p.kind is p.VAR_POSITIONAL for p in parameters),
        takes_float64=any(weight.dtype == torch.float64 for weight in model.parameters()),
    )
