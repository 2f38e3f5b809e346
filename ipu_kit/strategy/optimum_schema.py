"""optimum-graphcore's `ipu_config.json`: finding it, and its keys, types and defaults."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, Dict, List, Literal, Optional, Union

from pydantic import BaseModel, Field
from typing_extensions import Annotated

from ipu_kit.config.types import INT32_MAX, STRICT, Count, IpuCount, Proportion, expecting, plain
from ipu_kit.config.validation import reported, shown
from ipu_kit.config.yaml import Document, file_error, parse_yaml, read_text
from ipu_kit.errors import ConfigError, near_matches

FILE_NAME = "ipu_config.json"
# What transformers' base class writes into every config.
_METADATA = ("_name_or_path", "_mode", "mode", "_commit_hash", "optimum_version", "transformers_version")

# Keys that earlier releases wrote under another name.
_RENAMED = {
    "random_seed": "seed",
    **{
        f"training_{key}": key
        for key in ("replication_factor", "layers_per_ipu", "ipus_per_replica", "matmul_proportion")
    },
}

Factor = Annotated[int, Field(ge=0, le=INT32_MAX)]  # Earlier releases wrote 0 for no serialisation.
LayerCounts = Annotated[List[Annotated[int, Field(ge=-1)]], Field(min_length=1)]
Proportions = Annotated[
    Union[Proportion, Annotated[List[Proportion], Field(min_length=1)]],
    expecting("a number above 0 and at most 1, or a list of them"),
]


class OptimumConfig(BaseModel):
    """The keys of optimum-graphcore 0.7, and those that earlier releases wrote."""

    model_config = STRICT

    replication_factor: IpuCount = 1
    inference_replication_factor: IpuCount = 1
    gradient_accumulation_steps: Count = 1
    device_iterations: Count = 1
    inference_device_iterations: Count = 1
    layers_per_ipu: LayerCounts = [-1]
    inference_layers_per_ipu: Optional[LayerCounts] = None
    ipus_per_replica: Optional[IpuCount] = None
    inference_ipus_per_replica: Optional[IpuCount] = None
    matmul_proportion: Proportions = 0.2
    inference_matmul_proportion: Optional[Proportions] = None
    embedding_serialization_factor: Factor = 1
    inference_embedding_serialization_factor: Factor = 1
    projection_serialization_factor: Factor = 1
    inference_projection_serialization_factor: Factor = 1
    optimizer_state_offchip: bool = False
    replicated_tensor_sharding: bool = False
    enable_half_partials: bool = True
    enable_half_first_order_momentum: bool = False
    recompute_checkpoint_every_layer: bool = False
    auto_loss_scaling: bool = False
    decompose_grad_sum: bool = False
    seed: Optional[int] = None
    executable_cache_dir: str = ""
    profile_dir: str = ""
    output_mode: Literal["all", "sum", "final", "default"] = "all"
    serialized_embedding_splits_per_ipu: Optional[List[int]] = None
    inference_serialized_embedding_splits_per_ipu: Optional[List[int]] = None
    serialized_projection_splits_per_ipu: Optional[List[int]] = None
    inference_serialized_projection_splits_per_ipu: Optional[List[int]] = None
    parallelize_kwargs: Optional[Dict[str, Any]] = None
    inference_parallelize_kwargs: Optional[Dict[str, Any]] = None
    explicit_ir_inference: bool = False
    execute_encoder_on_cpu_for_generation: bool = False
    sharded_execution_for_inference: bool = False
    use_popdist: bool = False
    synthetic_data: bool = False
    compile_only: bool = False


def read_config(
    source: str | os.PathLike[str] | Mapping[str, Any], pod_type: str | None, num_ipus: int | None
) -> OptimumConfig:
    """The config in a file, a folder or a dict, with values keyed by Pod size resolved."""
    if pod_type is None and num_ipus is not None:
        pod_type = f"pod{num_ipus}"
    document = None if isinstance(source, Mapping) else _read_json(source)
    data = plain(source) if document is None else document.data
    given = {key: _for_pod(key, value, pod_type) for key, value in data.items() if key not in _METADATA}
    given.update({new: value for old, new in _RENAMED.items() if (value := given.pop(old, None)) is not None})
    with reported(OptimumConfig, document):
        return OptimumConfig.model_validate({key: value for key, value in given.items() if value is not None})


def _read_json(path: str | os.PathLike[str]) -> Document:
    if isinstance(path, (str, os.PathLike)) and os.path.isdir(path):
        path = os.path.join(path, FILE_NAME)
    # JSON is YAML but for its tabs, and the YAML reader has the limits, the lines and the repeated keys.
    text = read_text(path).replace("\t", " ")
    document = parse_yaml(text, os.fspath(path))
    try:
        json.loads(text)
    except ValueError as error:
        source = f"{document.name}:{getattr(error, 'lineno', 1)}"
        raise file_error(source, f"not valid JSON: {getattr(error, 'msg', error)}.") from None
    if not isinstance(document.data, dict):
        raise file_error(document.name, f"expected a JSON object, got {shown(document.data)}.")
    return document


def _for_pod(key: str, value: Any, pod_type: str | None) -> Any:
    if not isinstance(value, dict) or str(key).endswith("parallelize_kwargs"):
        return value
    wanted = "default" if pod_type is None else str(pod_type).lower()
    if wanted in value:
        return value[wanted]
    if wanted.startswith("pod") and wanted[len("pod") :].isdigit() and "default" in value:
        return value["default"]
    pods = [str(name) for name in value]
    raise ConfigError(
        f"{key} is keyed by Pod size, and has no value for {wanted!r}.{near_matches(wanted, pods)} "
        f"Pass num_ipus, or pod_type, one of {', '.join(pods)}."
    )
