"""`Server`: HTTP in a thread of its own, so that it answers probes while the caller's thread compiles or runs."""

from __future__ import annotations

import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ipu_kit.errors import ConfigError, DeviceError, MachineFault, ModelError, warn

try:
    import prometheus_client
    import uvicorn
    from starlette.applications import Starlette
except ImportError as error:
    raise ConfigError(f"Serving needs the package `{error.name}`: pip install 'ipu-kit[serve]'.") from error

from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ipu_kit.generation.generator import Generator
from ipu_kit.serving import openai
from ipu_kit.serving.batcher import Batcher
from ipu_kit.serving.decoding import Decoding
from ipu_kit.serving.gate import Gate
from ipu_kit.serving.inference_protocol import InferenceProtocol
from ipu_kit.serving.limits import Limits, Refusal
from ipu_kit.serving.messages import error_response
from ipu_kit.serving.models import ForwardModel, GeneratingModel, Model
from ipu_kit.serving.openai.embeddings import POOLINGS
from ipu_kit.serving.state import State
from ipu_kit.serving.tokens import token_inputs
from ipu_kit.session.session import Session

_log = logging.getLogger(__name__)
_FLUSH_TIMEOUT = 3  # seconds for the last answers to leave
_KEEP_ALIVE = 75  # seconds: longer than load balancers and clients keep an idle connection


class Server:
    """It listens from the start, and is ready during `run`. Use it in a `with` block, or call `close`."""

    def __init__(
        self,
        name: str = "model",
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | None = None,
        limits: Limits | None = None,
    ) -> None:
        if not name or not name.isprintable():
            raise ConfigError(f"The model's name must be printable text, got {name!r}.")
        if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
            raise ConfigError("The API key must be ASCII, without spaces, and not empty.")
        self._state = State(name, limits or Limits())
        listener = _listen(host, port)
        address, self.port = listener.getsockname()[:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{self.port}"
        if not api_key and not ipaddress.ip_address(address.partition("%")[0]).is_loopback:
            warn(f"Anyone who can reach {self.url} can use the model. Set an API key.")
        config = uvicorn.Config(
            _application(self._state, api_key),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=_FLUSH_TIMEOUT,
        )
        self._http = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._http.run, args=([listener],), name="http", daemon=True)
        self._thread.start()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        model: Session | Generator,
        *,
        tokenizer: Any = None,
        pad_token_id: int | None = None,
        labels: Sequence[str] = (),
        pooling: str | None = "mean",
        batching: bool = True,
    ) -> None:
        """Drive the device until `stop` and the drain. A fault of the device is raised as a MachineFault.

        The keywords are for a session. A `pooling` of None turns embeddings off.
        """
        state = self._state
        _check(model, pooling)
        with _as_machine_faults():
            served = self._served(model, tokenizer, pad_token_id, labels, pooling, batching)
        state.device, state.model = model.device.kind, served
        state.metrics.model.info({"name": state.name, "device": state.device})
        _log.info("serving %s on %s at %s", state.name, model.device, self.url)
        reason = "The server has failed, and is shutting down."
        try:
            with _as_machine_faults():
                while not self._is_drained():
                    served.worker.work()
            reason = "The server shut down before the request was done."
        finally:
            self.stop()
            served.worker.close(503, reason)

    def stop(self) -> None:
        """Refuse new requests, and let `run` return once the others are answered. A signal handler may call it."""
        if self._state.stopped_at is None:
            self._state.stopped_at = time.monotonic()

    def close(self) -> None:
        self.stop()
        self._http.should_exit = True
        self._thread.join()

    def _is_drained(self) -> bool:
        state = self._state
        if not self._thread.is_alive() and state.stopped_at is None:
            raise RuntimeError("The HTTP server has stopped.")
        return state.stopped_at is not None and (
            not state.in_flight or time.monotonic() > state.stopped_at + state.limits.drain_timeout
        )

    def _served(
        self,
        model: Session | Generator,
        tokenizer: Any,
        pad_token_id: int | None,
        labels: Sequence[str],
        pooling: str | None,
        batching: bool,
    ) -> Model:
        limits, metrics = self._state.limits, self._state.metrics
        if isinstance(model, Generator):
            return GeneratingModel(Decoding(model, limits, metrics))
        tokens = token_inputs(model, tokenizer, pad_token_id)
        return ForwardModel(Batcher(model, limits, metrics, batching=batching), tokens, labels, pooling)


def _check(model: Session | Generator, pooling: str | None) -> None:
    if not isinstance(model, (Session, Generator)):
        raise ConfigError(f"A server runs a Session or a Generator, not {type(model).__name__}.")
    session = model.session if isinstance(model, Generator) else model
    if session.updates_per_run:
        raise ConfigError("Requests would train this session. Build another without an optimizer.")
    if pooling is not None and pooling not in POOLINGS:
        raise ConfigError(f"pooling must be one of {', '.join(POOLINGS)}, got {pooling!r}.")
    session.attach()


@contextmanager
def _as_machine_faults() -> Iterator[None]:
    """What a request can cause has been answered by then, so a new process may well do better."""
    try:
        yield
    except (DeviceError, ModelError) as error:
        raise MachineFault(str(error)) from error


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # A socket takes that for every interface, and an unset shell variable gives it.
        raise ConfigError("The host is empty. Give 127.0.0.1, or 0.0.0.0 for every interface.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise ConfigError(f"Cannot listen on {host}, port {port}: {cause}. Choose another.") from error
    # Connections inherit it. Without it, a body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _application(state: State, api_key: str | None) -> Starlette:
    async def metrics(request: Request) -> Response:
        text = prometheus_client.generate_latest(state.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def no_route(request: Request, error: Any) -> Response:
        path = request.scope["path"]
        return error_response(path, Refusal(error.status_code, f"{error.detail}: {request.method} {path}"))

    return Starlette(
        routes=[*InferenceProtocol(state).routes(), *openai.routes(state), Route("/metrics", metrics)],
        middleware=[Middleware(Gate, state, api_key)],
        exception_handlers={HTTPException: no_route},
    )
