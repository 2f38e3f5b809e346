"""OpenAI's API: models, completions, chat completions and embeddings."""

from __future__ import annotations

from functools import partial, update_wrapper
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ipu_kit.serving.messages import json_response
from ipu_kit.serving.openai.completions import chat_completions, completions
from ipu_kit.serving.openai.embeddings import embeddings
from ipu_kit.serving.state import State


def routes(state: State) -> list[Route]:
    table = [
        ("/v1/models", models, "GET"),
        ("/v1/models/{name:path}", model, "GET"),
        ("/v1/completions", completions, "POST"),
        ("/v1/chat/completions", chat_completions, "POST"),
        ("/v1/embeddings", embeddings, "POST"),
    ]
    return [
        Route(path, update_wrapper(partial(endpoint, state), endpoint), methods=[method])
        for path, endpoint, method in table
    ]


async def models(state: State, request: Request) -> Response:
    return json_response({"object": "list", "data": [_card(state, None)]})


async def model(state: State, request: Request) -> Response:
    return json_response(_card(state, request.path_params["name"]))


def _card(state: State, name: str | None) -> dict[str, Any]:
    state.model_named(name)
    return {"id": state.name, "object": "model", "created": state.created, "owned_by": "ipu-kit"}
