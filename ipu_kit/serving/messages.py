"""Request bodies and error responses: what both protocols share."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from ipu_kit.serving.limits import Refusal

_Message = TypeVar("_Message", bound="Message")
_Result = TypeVar("_Result")
_SMALL = 1 << 15  # bytes that are quicker to deal with than to hand to a thread
_LONGEST_ERROR = 2000  # characters, since an error may quote the request
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Message(BaseModel):
    """Its lists need a `max_length`: pydantic would otherwise make an error for each of millions of items."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def read(cls: type[_Message], body: bytes) -> _Message:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            faults = error.errors(include_url=False, include_input=False)[:3]
        places = [".".join(map(str, fault["loc"])) for fault in faults]
        text = " ".join(f"{place or 'The body'}: {fault['msg']}." for place, fault in zip(places, faults))
        raise Refusal(400, text, param=places[0] or None)


async def off_loop_if_large(size: int, function: Callable[..., _Result], *arguments: Any) -> _Result:
    return function(*arguments) if size < _SMALL else await run_in_threadpool(function, *arguments)


def to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def openai_error(refusal: Refusal) -> dict[str, Any]:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    param = refusal.param and refusal.param[:_LONGEST_ERROR]
    return {
        "error": {
            "message": str(refusal)[:_LONGEST_ERROR],
            "type": kind,
            "param": param,
            "code": refusal.code,
        }
    }


def error_response(path: str, refusal: Refusal) -> Response:
    body = openai_error(refusal) if path.startswith("/v1/") else {"error": str(refusal)[:_LONGEST_ERROR]}
    return json_response(body, refusal.status, _HEADERS.get(refusal.status))
