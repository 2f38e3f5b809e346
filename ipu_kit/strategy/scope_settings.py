"""The settings that a scope can carry, checked and brought into one spelling."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Dict, List, Literal, Union

from pydantic import AfterValidator, Field, TypeAdapter, WrapValidator
from typing_extensions import Annotated, Required, TypedDict

from ipu_kit.config.types import STRICT, Count, Index, Proportion, Text, expecting, plain
from ipu_kit.config.validation import reported
from ipu_kit.strategy.scope_patterns import check_pattern

CUT_SETTINGS = ("ipu", "stage", "chunk_id")
PER_CHANNEL = -1


class Serialization(TypedDict, total=False):
    __pydantic_config__ = STRICT  # type: ignore[misc]

    factor: Required[Count]
    mode: Literal["output_channels", "input_channels", "reducing_dim"]


class Quantization(TypedDict, total=False):
    __pydantic_config__ = STRICT  # type: ignore[misc]

    bits: Required[Literal[4, 8]]
    group_size: Literal[-1, 64, 128]


def _full_serialization(value: Any) -> dict[str, Any]:
    given = value if isinstance(value, dict) else {"factor": value}
    return {"factor": given["factor"], "mode": given.get("mode", "output_channels")}


def _full_quantization(value: Any) -> dict[str, int] | bool:
    if not value:
        return False
    given = value if isinstance(value, dict) else {"bits": int(value[len("int") :])}
    return {"bits": int(given["bits"]), "group_size": int(given.get("group_size", PER_CHANNEL))}


def _each_axis_once(dims_mapping: list[int]) -> list[int]:
    axes = [axis for axis in dims_mapping if axis >= 0]
    if len(set(axes)) < len(axes):
        raise ValueError(f"{dims_mapping} splits two dimensions over one mesh axis; use each axis once")
    return dims_mapping


DimsMapping = Annotated[List[Annotated[int, Field(ge=-1)]], AfterValidator(_each_axis_once)]
Serialize = Annotated[
    Union[Count, Serialization],
    expecting("a factor of 1 or more, or {factor: N, mode: output_channels, input_channels or reducing_dim}"),
    AfterValidator(_full_serialization),
]
Quantize = Annotated[
    Union[Literal["int8", "int4", False], Quantization],
    expecting("'int8', 'int4', false, or {bits: 4 or 8, group_size: 64, 128 or -1 (per channel)}"),
    AfterValidator(_full_quantization),
]


class ScopeSettings(TypedDict, total=False):
    __pydantic_config__ = STRICT  # type: ignore[misc]

    ipu: Annotated[Index, Field(description="The IPU, within one replica, from here to the next cut.")]
    stage: Annotated[Index, Field(description="The pipeline stage, from here to the next cut.")]
    chunk_id: Annotated[Index, Field(description="The chunk of an interleaved pipeline, to the next cut.")]
    recompute: Annotated[bool, Field(description="Recompute activations in the backward pass.")]
    precision: Annotated[Literal["fp16", "fp32"], Field(description="Overrides enable_fp16.")]
    available_memory_proportion: Annotated[Proportion, Field(description="Overrides the strategy's.")]
    serialize: Annotated[Serialize, Field(description="Run matmuls and embeddings in this many slices.")]
    shard: Annotated[Dict[Text, DimsMapping], Field(description="Parameter name to mesh axis per dimension.")]
    quantize: Annotated[Quantize, Field(description="Store weights as integers, for inference.")]


class _CodeSettings(ScopeSettings, total=False):
    __pydantic_config__ = STRICT  # type: ignore[misc]

    # Runs the block this many IPUs past the enclosing one, and is no cut.
    ipu_offset: Index


def _numbers_as_patterns(scopes: Any, handler: Any) -> Any:
    """`2: {ipu: 1}` is how one names the third module of a Sequential."""
    if isinstance(scopes, dict):
        scopes = {str(key) if type(key) is int else key: value for key, value in scopes.items()}
    return handler(scopes)


Scopes = Annotated[
    Dict[Annotated[str, AfterValidator(check_pattern)], ScopeSettings], WrapValidator(_numbers_as_patterns)
]


@lru_cache(maxsize=None)
def _code_adapter() -> TypeAdapter[Any]:
    return TypeAdapter(_CodeSettings)


def validate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings given in code, as a plain dict in their full spelling. None means not given."""
    given = {name: plain(value) for name, value in settings.items() if value is not None}
    with reported(_CodeSettings):
        return _code_adapter().validate_python(given) if given else {}
