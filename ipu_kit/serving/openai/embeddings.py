"""Embeddings: an encoder's states, pooled over the tokens and scaled to unit length."""

from __future__ import annotations

import base64
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from ipu_kit.serving.batcher import Arrays
from ipu_kit.serving.limits import Refusal
from ipu_kit.serving.messages import json_response, off_loop_if_large
from ipu_kit.serving.models import ForwardModel
from ipu_kit.serving.openai.bodies import Embedding, read_prompts
from ipu_kit.serving.state import State
from ipu_kit.serving.tokens import MASK

POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.max(0),
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
}
_POOLED = (
    "sentence_embedding",
    "embedding",
    "embeddings",
    "text_embeds",
)  # The model has pooled these itself.
_STATES = ("last_hidden_state", "token_embeddings")


async def embeddings(state: State, request: Request) -> Response:
    data = await request.body()

    def read() -> tuple[Embedding, ForwardModel, str, Arrays]:
        body = Embedding.read(data)
        model, output = _encoder(state, body)
        assert model.tokens is not None
        inputs = read_prompts("input", body.input, state.limits.max_rows)
        if isinstance(inputs[0], str):
            arrays = model.tokens.encode(inputs, truncate=bool(body.truncate))
        else:
            arrays = model.tokens.from_lists(inputs)
        return body, model, output, model.checked(arrays)

    body, model, output, arrays = await off_loop_if_large(len(data), read)
    pool = partial(_pool, output, model.pooling, body.dimensions)
    vectors = (await model.worker.infer(arrays, [output], pool))[output]
    if not np.isfinite(vectors).all():
        raise Refusal(500, "An embedding holds NaN or infinity. `ipu-kit check --verify` finds overflows.")
    count = int(arrays[MASK].sum())
    state.metrics.tokens.labels("prompt").inc(count)

    def write() -> Response:
        items = [
            {"object": "embedding", "index": index, "embedding": _encoded(vector, body.encoding_format)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": count, "total_tokens": count}
        return json_response({"object": "list", "data": items, "model": state.name, "usage": usage})

    return await off_loop_if_large(vectors.nbytes, write)


def _encoder(state: State, body: Embedding) -> tuple[ForwardModel, str]:
    """The model, and the output to make embeddings of."""
    model = state.model_named(body.model)
    body.refuse_others()
    if isinstance(model, ForwardModel) and model.tokens and MASK in model.tokens.fills:
        shapes = {name: each.shape for name, each in model.outputs.items()}
        names = [name for name in _POOLED if len(shapes.get(name, ())) == 2 and shapes[name][0] == -1]
        names += [name for name in _STATES if model.pooling and shapes.get(name, ())[:-1] == (-1, -1)]
        if names and (body.dimensions or 0) > shapes[names[0]][-1]:
            raise Refusal(
                400, f"The embeddings have only {shapes[names[0]][-1]} dimensions.", param="dimensions"
            )
        if names:
            return model, names[0]
    message = f"The model {state.name!r} makes no embeddings: that takes a text encoder without a head."
    raise Refusal(400, message, param="model")


def _pool(
    output: str, pooling: str | None, dimensions: int | None, inputs: Arrays, results: Arrays
) -> Arrays:
    vectors, mask = results[output][..., :dimensions].astype(np.float32, copy=False), inputs[MASK] != 0
    if vectors.ndim == 3:
        vectors = np.stack([POOLINGS[pooling or ""](states[kept]) for states, kept in zip(vectors, mask)])
    return {output: vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)}


def _encoded(vector: np.ndarray, form: str | None) -> Any:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode() if form == "base64" else vector.tolist()
