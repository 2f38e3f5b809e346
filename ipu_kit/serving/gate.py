"""ASGI middleware before every endpoint: the API key, the limits on a body, abandoned requests and the counts."""

from __future__ import annotations

import asyncio
import hmac
import logging
import time
import zlib
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.serving.limits import Refusal
from ipu_kit.serving.messages import error_response
from ipu_kit.serving.state import State

_log = logging.getLogger(__name__)
_PROBES = ("/health", "/v2/health/live", "/v2/health/ready")  # An orchestrator has no key.
_ABANDONED = 499  # as nginx logs it
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32


class Gate:
    """An endpoint finds an ExitStack under "cleanup" in its scope, which closes however the request ends."""

    def __init__(self, app: ASGIApp, state: State, api_key: str | None) -> None:
        self._app, self._state, self._api_key = app, state, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, is_complete = time.monotonic(), 0, False

        async def watched_send(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        with ExitStack() as scope["cleanup"]:
            try:
                await self._pass(scope, receive, watched_send)
            except ClientDisconnect:
                pass
            except Exception as error:
                refusal = _as_refusal(error)
                if not status:
                    await error_response(scope["path"], refusal)(scope, receive, watched_send)
        endpoint, metrics = getattr(scope.get("endpoint"), "__name__", "none"), self._state.metrics
        metrics.requests.labels(endpoint, status if is_complete else _ABANDONED).inc()
        metrics.latency.labels(endpoint).observe(time.monotonic() - start)

    async def _pass(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, state = Request(scope, receive), self._state
        if self._api_key and scope["path"] not in _PROBES:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise Refusal(401, "Send the API key as `Authorization: Bearer KEY`.", "invalid_api_key")
        if request.method != "POST":
            await self._app(scope, receive, send)
            return
        state.in_flight += 1  # first, so that a drain cannot end between the check and the count
        scope["cleanup"].callback(self._leave)
        state.require_ready().worker.require_room()
        try:
            body = await asyncio.wait_for(self._read(request), state.limits.body_timeout)
        except asyncio.TimeoutError:
            raise Refusal(408, f"The body took more than {state.limits.body_timeout:g} seconds.") from None
        await self._answer_unless_abandoned(scope, self._unpacked(body, request.headers), receive, send)

    def _leave(self) -> None:
        self._state.in_flight -= 1

    async def _read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", "0").partition(",")[0]))
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            self._check_size(len(body))
        return bytes(body)

    def _unpacked(self, body: bytes, headers: Headers) -> bytes:
        encoding = headers.get("content-encoding", "identity").lower()
        if encoding == "identity":
            return body
        if encoding not in ("gzip", "deflate"):
            raise Refusal(415, "The Content-Encoding must be gzip or deflate, if there is one.")
        try:
            body = zlib.decompressobj(_ZLIB_OR_GZIP).decompress(body, self._state.limits.max_body + 1)
        except zlib.error as error:
            raise Refusal(400, f"The body is not {encoding} data: {error}.") from None
        self._check_size(len(body))
        return body

    def _check_size(self, size: int) -> None:
        if size > self._state.limits.max_body:
            raise Refusal(
                413, f"The body is larger than {self._state.limits.max_body} bytes. Send less at once."
            )

    async def _answer_unless_abandoned(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        answer = asyncio.ensure_future(self._app(scope, replay.get, send))
        gone = asyncio.ensure_future(receive())  # After the body, the only message is the disconnection.
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            answer.cancel()
        await asyncio.wait([answer])
        if not answer.cancelled():
            answer.result()


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, (ConfigError, ModelError)):
        return Refusal(400, str(error))
    _log.error("a request failed on an unexpected %s: %s", type(error).__name__, error, exc_info=error)
    return Refusal(500, "The server failed on this request. Its log says why.")
