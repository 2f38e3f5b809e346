"""Captures a transformers model as a `TokenModel`, through its ordinary forward and whatever its architecture."""

from __future__ import annotations

import copy
import json
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor

from ipu_kit.capture.module.objects import preserved
from ipu_kit.capture.torch_module import capture_module
from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.generation.hf_caller import Caller, eagerly, noise
from ipu_kit.generation.position_guards import settle_guards
from ipu_kit.generation.token_model import (
    POSITION,
    TOKEN,
    Facts,
    TokenModel,
)
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.lowering import lower
from ipu_kit.graph.prune import prune
from ipu_kit.graph.updates import UPDATE, updates

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

_DEFAULT_LENGTH = 256


def capture_token_model(
    strategy: IpuStrategy,
    model: Any,
    max_length: int | None,
    max_source_length: int | None,
    source_example: Mapping[str, Any] | None,
) -> TokenModel:
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    limit = limit if limit and limit > 1 else None
    length = max_length or min(_DEFAULT_LENGTH, limit or _DEFAULT_LENGTH)
    is_meta = any(weight.is_meta for weight in model.parameters())
    with torch.inference_mode(False), preserved(map(vars, model.modules())):
        model.eval()
        sources = _sources(model, max_source_length or length, source_example)
        caller = Caller(model, length, sources)
        inputs, expected = caller.probe(partial(_without_weights, model) if is_meta else eagerly)
        try:
            graph = _trace(model, caller.step, {**inputs, POSITION: torch.tensor(length - 1)})
        except ModelError as error:
            if limit and length > limit:
                raise ConfigError(f"max_length is {length}, but the model has {limit} positions.") from error
            raise
        if not graph.problems and not is_meta:
            caller.check(inputs, expected)
    encoder_table = _encoder_table(model) if "input_ids" in sources else None
    facts = Facts(
        max_length=length,
        vocab_size=expected.shape[-1],
        source_vocab_size=encoder_table,
        generation_config=_generation_config(model),
        transcribes=hasattr(model, "detect_language"),
    )
    return TokenModel(
        settle_guards(lower(_without_updates(graph), custom_ops=strategy.custom_ops), length), facts
    )


def _without_updates(graph: Graph) -> Graph:
    """A buffer that is written before it is read, as some rotary tables are, carries nothing to the next token."""
    written = updates(graph)
    result = prune(replace(graph, nodes=[node for node in graph.nodes if node.op != UPDATE]))
    message = "forward keeps state in a buffer here, which all the rows of a generator would share."
    result.problems += [
        update.problem("capture", message, "Keep it in the model's cache.")
        for name, update in written.items()
        if name in result.weights
    ]
    return result


def _trace(model: Any, forward: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Any:
    """A shallow copy stands in for the model, so that scopes and weights keep their names."""
    stand_in = object.__new__(type(model))
    vars(stand_in).update(
        vars(model), forward=forward, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict()
    )
    arguments: dict[str, Any] = {
        "loss": None,
        "target": None,
        "training": False,
        "trained": (),
        "batched": False,
    }
    return capture_module(stand_in, {}, inputs, **arguments, value_guards=True)


def _without_weights(model: Any, call: Callable[[], Any]) -> Any:
    """A capture can run a model on the meta device, though the values mean nothing."""
    results = []

    def forward(token: Tensor) -> Tensor:
        results.append(call())
        return token

    _trace(model, forward, {TOKEN: torch.tensor(0)})
    return results[0]


def _sources(model: Any, length: int, example: Mapping[str, Any] | None) -> dict[str, Tensor]:
    """One row of the encoder's inputs."""
    if not model.config.is_encoder_decoder:
        if example is not None:
            raise ConfigError("source_example is for an encoder-decoder, and this model is a decoder.")
        return {}
    name, config = model.main_input_name, getattr(model.config, "encoder", model.config)
    if example is not None:
        rows = {key: torch.as_tensor(value)[:1] for key, value in example.items()}
    elif name == "input_ids":
        rows = {name: torch.full((1, length), 3)}
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        rows = {name: noise(1, config.num_mel_bins, 2 * config.max_source_positions)}
    elif name == "pixel_values" and hasattr(config, "image_size"):
        size = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
        rows = {name: noise(1, getattr(config, "num_channels", 3), *size)}
    else:
        raise ConfigError(f"The shape of {name!r} is not known. Pass source_example={{{name!r}: tensor}}.")
    if "input_ids" in rows:
        rows = {"input_ids": rows["input_ids"], "attention_mask": torch.ones_like(rows["input_ids"])}
    return {key: row.to(model.dtype) if row.is_floating_point() else row for key, row in rows.items()}


def _encoder_table(model: Any) -> int:
    return model.get_encoder().get_input_embeddings().weight.shape[0]


def _generation_config(model: Any) -> dict[str, Any]:
    config = copy.copy(
        getattr(model, "generation_config", None)
    ) or transformers.GenerationConfig.from_model_config(model.config)
    return json.loads(json.dumps(config.to_diff_dict(), default=str))
