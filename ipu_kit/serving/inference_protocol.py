"""The Open Inference Protocol (KServe v2) over HTTP, with the extensions that Triton's clients use by default."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import ipu_kit
from ipu_kit.serving.limits import Refusal
from ipu_kit.serving.messages import json_response, off_loop_if_large
from ipu_kit.serving.models import Declared, Model, Prepared
from ipu_kit.serving.state import State
from ipu_kit.serving.tensors import DATATYPES, HEADER_LENGTH, InferenceRequest, read_request, write_response

_VERSION = "1"
_EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration"]


class InferenceProtocol:
    def __init__(self, state: State) -> None:
        self._state = state

    def routes(self) -> list[Route]:
        endings = [
            ("/ready", self.model_ready, "GET"),
            ("/config", self.model_config, "GET"),
            ("/infer", self.infer, "POST"),
            ("", self.model_metadata, "GET"),
        ]
        return [
            Route("/v2", self.server_metadata),
            Route("/v2/health/live", self.live),
            Route("/v2/health/ready", self.ready),
            Route("/health", self.ready),
            *(
                Route(f"/v2/models/{{name:path}}{version}{ending}", endpoint, methods=[method])
                for ending, endpoint, method in endings
                for version in ("/versions/{version}", "")
            ),
        ]

    def _model(self, request: Request) -> Model:
        if request.path_params.get("version", _VERSION) != _VERSION:
            raise Refusal(404, f"The model has only version {_VERSION}.")
        return self._state.model_named(request.path_params["name"])

    async def server_metadata(self, request: Request) -> Response:
        return json_response({"name": "ipu-kit", "version": ipu_kit.__version__, "extensions": _EXTENSIONS})

    async def live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def ready(self, request: Request) -> Response:
        self._state.require_ready()
        return json_response({"ready": True})

    async def model_ready(self, request: Request) -> Response:
        self._model(request)
        self._state.require_ready()
        return json_response({"name": self._state.name, "ready": True})

    async def model_metadata(self, request: Request) -> Response:
        model = self._model(request)

        def listed(tensors: Mapping[str, Declared]) -> list[dict[str, Any]]:
            return [
                {"name": name, "datatype": DATATYPES[each.dtype], "shape": each.shape}
                for name, each in tensors.items()
                if each.is_listed
            ]

        head = {"name": self._state.name, "versions": [_VERSION], "platform": f"ipu_kit_{self._state.device}"}
        return json_response({**head, "inputs": listed(model.inputs), "outputs": listed(model.outputs)})

    async def model_config(self, request: Request) -> Response:
        """With a max_batch_size of 0, Triton's clients take the dims for whole shapes."""
        model = self._model(request)

        def entry(name: str, tensor: Declared) -> dict[str, Any]:
            data_type = f"TYPE_{DATATYPES[tensor.dtype]}".replace("BYTES", "STRING")
            return {"name": name, "data_type": data_type, "dims": tensor.shape}

        inputs = [
            {**entry(name, each), "optional": not each.is_listed} for name, each in model.inputs.items()
        ]
        outputs = [entry(name, each) for name, each in model.outputs.items()]
        return json_response(
            {"name": self._state.name, "max_batch_size": 0, "input": inputs, "output": outputs}
        )

    async def infer(self, request: Request) -> Response:
        model, body = self._model(request), await request.body()

        def read() -> tuple[InferenceRequest, Prepared]:
            asked, arrays = read_request(body, request.headers.get(HEADER_LENGTH))
            return asked, model.prepare(arrays, asked.parameters or {})

        asked, prepared = await off_loop_if_large(len(body), read)
        wanted = asked.wanted(prepared.outputs)
        results = await model.infer(prepared, wanted, asked.parameters or {})
        head = {"model_name": self._state.name, "model_version": _VERSION}
        if asked.id is not None:
            head["id"] = asked.id

        def write() -> Response:
            classes = {
                name: _classes(name, results[name], parameters["classification"], model.labels)
                for name, parameters in wanted.items()
                if parameters.get("classification")
            }
            return write_response(head, {**results, **classes}, wanted)

        return await off_loop_if_large(sum(array.nbytes for array in results.values()), write)


def _classes(name: str, scores: np.ndarray, count: Any, labels: Sequence[str]) -> np.ndarray:
    """The best along the last axis, each as "score:index", or "score:index:label"."""
    if type(count) is not int or count < 1 or scores.dtype.kind != "f" or not scores.ndim:
        raise Refusal(400, f"The classification of {name!r} needs a count above 0, and an output of scores.")
    if np.isnan(scores).any():
        raise Refusal(422, f"The output {name!r} holds NaN.")
    best = np.argsort(-scores, -1, "stable")[..., :count]
    endings = [f":{label}" for label in labels] if len(labels) == scores.shape[-1] else None
    texts = [
        f"{score:f}:{index}{endings[index] if endings else ''}"
        for score, index in zip(np.take_along_axis(scores, best, -1).flat, best.flat)
    ]
    return np.array(texts, object).reshape(best.shape)
