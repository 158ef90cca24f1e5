"""The HTTP server: routes, the API key, limits, metrics, and a request's life from its body to its last chunk."""

import asyncio
import hashlib
import hmac
import json
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from types import FrameType
from typing import Any

import prometheus_client as prometheus
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...configs.base import ServeConfig
from ...errors import UserError
from ...inputs.tokenizer.tokenizer import Tokenizer
from ..engine.request import Backend, BadRequest, Update, check_number, text_format
from ..prompts import encode_text
from .openai_api import Chat, Completion, Exchange, Json, check_fields, encode_conversation, field
from .worker import HttpError, Job, Worker

PATIENCE = 60.0  # seconds for a client to send its body, or to take a chunk
_PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def serve_http(backend: Backend, config: ServeConfig, *, host: str, port: int, api_key: str, name: str) -> None:
    """Serves until SIGTERM or Ctrl-C, and returns when the open requests have been answered."""
    Server(backend, config, host=host, port=port, api_key=api_key, name=name).serve_until_stopped()


class Server(uvicorn.Server):
    def __init__(self, backend: Backend, config: ServeConfig, *, host: str, port: int, api_key: str, name: str):
        self._socket = _bind(host, port)  # before the warm-up, so that a port in use is reported at once
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"
        self.worker = Worker(backend, config.max_queue)
        app = _Api(backend, self.worker, config, api_key, name).app()
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))

    def serve_until_stopped(self) -> None:
        with self._socket:
            self.worker.start()
            try:
                self.run([self._socket])
            finally:
                self.worker.stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        print(f"Serving on {self.url}", flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains and the second does not wait. uvicorn's own handler ends by dying of the signal."""
        self.force_exit, self.should_exit = self.should_exit, True


def _bind(host: str, port: int) -> socket.socket:
    check_number("--port", port, int, 0, 65535)
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise UserError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port.") from None
    return listener


class _Metrics:
    def __init__(self, worker: Worker):
        self.registry = prometheus.CollectorRegistry()
        own: Json = {"namespace": "meshlm", "registry": self.registry}
        seconds = [0.01 * 2**power for power in range(16)]
        self.requests = prometheus.Counter("requests", "Completions, by how they ended", ["outcome"], **own)
        self.errors = prometheus.Counter("errors", "Error replies", ["status"], **own)
        self.prompt_tokens = prometheus.Counter("prompt_tokens", "Tokens of accepted prompts", **own)
        self.output_tokens = prometheus.Counter("output_tokens", "Tokens generated", **own)
        self.first_token = prometheus.Histogram("first_token_seconds", "Time to first token", buckets=seconds, **own)
        self.duration = prometheus.Histogram("request_seconds", "Time to last token", buckets=seconds, **own)
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "sequences_held": ("Sequences that count against serve.max_queue", lambda: worker.held),
            "sequences_running": ("Sequences in the batch", lambda: worker.stats.running),
            "sequences_waiting": ("Sequences that wait for a place in it", lambda: worker.stats.waiting),
            "pages": ("Pages of the KV cache", lambda: worker.stats.pages),
            "pages_used": ("Pages that sequences hold", lambda: worker.stats.pages_used),
            "cached_tokens": ("Prompt tokens taken from the prefix cache so far", lambda: worker.stats.cached_tokens),
            "preemptions": ("Preemptions so far", lambda: worker.stats.preemptions),
        }
        for name, (meaning, read) in gauges.items():
            prometheus.Gauge(name, meaning, **own).set_function(read)
        prometheus.ProcessCollector(registry=self.registry)


class _Api:
    """Whatever grows with a request (parsing, tokenizing, a whole reply) runs in a thread, off the event loop."""

    def __init__(self, backend: Backend, worker: Worker, limits: ServeConfig, api_key: str, name: str):
        self._backend, self._worker, self._limits, self._name = backend, worker, limits, name
        self._key = hashlib.sha256(api_key.encode()).digest() if api_key else None
        self._metrics, self._names = _Metrics(worker), list(dict.fromkeys([name, *limits.adapters]))
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "meshlm"}
        self._card["max_model_len"] = backend.max_length

    def app(self) -> FastAPI:
        app, keyed = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(self.authorize)])
        page = Path(__file__).with_name("chat.html").read_text(encoding="utf-8")
        app.get("/")(lambda: HTMLResponse(page, headers={"content-security-policy": _PAGE_POLICY}))
        app.get("/health")(self.health)
        keyed.get("/metrics")(self.metrics)
        keyed.get("/v1/models")(self.models)
        keyed.get("/v1/models/{name:path}")(self.model)
        keyed.post("/v1/completions")(self.completions)
        keyed.post("/v1/chat/completions")(self.chat)
        keyed.post("/tokenize")(self.tokenize)
        keyed.post("/detokenize")(self.detokenize)
        keyed.get("/tokenizer_info")(self.tokenizer_info)
        app.include_router(keyed)
        for kind in (BadRequest, HttpError, HTTPException, Exception):
            app.add_exception_handler(kind, self.refuse)
        return app

    async def authorize(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = hashlib.sha256(key.strip().encode("latin-1")).digest()  # hashed, so that its length does not show
        if self._key and not (hmac.compare_digest(given, self._key) and scheme.lower() == "bearer"):
            raise HttpError(401, "invalid_api_key", "The API key is missing or wrong: send Authorization: Bearer KEY.")

    async def health(self) -> Response:
        self._worker.check_health()
        return _json({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(prometheus.generate_latest(self._metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._card | {"id": name} for name in self._names]})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return _json(self._card | {"id": name or self._name})

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, Completion)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, Chat)

    async def tokenize(self, request: Request) -> Response:
        def answer(body: Json) -> Response:
            tokenizer = self._tokenizer(body.get("model"))
            if body.get("messages") is not None:
                check_fields(body, {"model", "messages", "tools", "chat_template_kwargs", "add_generation_prompt"})
                ids = encode_conversation(tokenizer, body, field(body, "tools", []))
            else:
                check_fields(body, {"model", "prompt", "add_special_tokens"})
                if not isinstance(body.get("prompt"), str):
                    raise BadRequest("prompt", "must be text.")
                ids = encode_text(tokenizer, body["prompt"], "prompt", field(body, "add_special_tokens", True))
            return _json({"tokens": ids, "count": len(ids), "max_model_len": self._backend.max_length})

        return await asyncio.to_thread(answer, await self._body(request))

    async def detokenize(self, request: Request) -> Response:
        def answer(body: Json) -> Response:
            check_fields(body, {"model", "tokens", "skip_special_tokens"})
            if not isinstance(body.get("tokens"), list):
                raise BadRequest("tokens", "must be a list of token ids.")
            for token in body["tokens"]:
                check_number("tokens", token, int, 0, self._backend.vocab_size - 1)
            skip = field(body, "skip_special_tokens", False)
            return _json({"prompt": self._tokenizer(body.get("model")).decode(body["tokens"], skip)})

        return await asyncio.to_thread(answer, await self._body(request))

    async def tokenizer_info(self, model: str = "") -> Response:
        self._check_model(model)
        tokenizer = self._tokenizer(model)
        tokens = dict.fromkeys(["bos_token", "eos_token", "pad_token"]) | tokenizer.special_tokens
        return _json({**tokens, "chat_template": tokenizer.chat_template, "model_max_length": self._backend.max_length})

    async def refuse(self, request: Request, error: Exception) -> Response:
        headers = None
        if isinstance(error, HTTPException):  # from the router
            message, headers = f"{error.detail}: {request.method} {request.url.path[:100]}", error.headers
            error = HttpError(error.status_code, "unknown_route", message)
        status, body = self._error(error)
        extra = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
        return _json(body, status_code=status, headers=extra.get(status, headers))

    def _error(self, error: Exception) -> tuple[int, Json]:
        param = None
        if isinstance(error, BadRequest):
            param, error = error.field, HttpError(400, "invalid_value", str(error))
        if not isinstance(error, HttpError):
            error = HttpError(500, "internal_error", "The server could not answer. See its log.")
        self._metrics.errors.labels(error.status).inc()
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return error.status, {"error": {"message": str(error), "type": kind, "param": param, "code": error.code}}

    def _check_model(self, name: Any) -> None:
        if name not in (None, "", *self._names):
            known = " or ".join(map(repr, self._names))
            raise HttpError(404, "model_not_found", f"The model here is {known}, not {str(name)[:100]!r}.")

    def _adapter(self, model: Any) -> str:
        """Returns the adapter that a request's `model` names, or "" for the served model."""
        return model if model in list(self._limits.adapters) else ""

    def _tokenizer(self, model: Any) -> Tokenizer:
        return text_format(self._backend, self._adapter(model)).tokenizer

    async def _body(self, request: Request) -> Json:
        limit, raw = self._limits.max_body_bytes, bytearray()
        too_large = 413, "body_too_large", f"The body may have at most {limit} bytes."
        if int(request.headers.get("content-length", 0)) > limit:
            raise HttpError(*too_large)
        try:
            async with asyncio.timeout(PATIENCE):
                async for part in request.stream():
                    raw += part
                    if len(raw) > limit:  # a chunked body does not state its length
                        raise HttpError(*too_large)
            body = await asyncio.to_thread(json.loads, raw)
        except (TimeoutError, ClientDisconnect):
            raise HttpError(408, "body_incomplete", f"The body did not arrive within {PATIENCE:g} seconds.") from None
        except (ValueError, RecursionError) as error:
            raise HttpError(400, "invalid_json", f"The body is not valid JSON: {error}") from None
        if not isinstance(body, dict):
            raise HttpError(400, "invalid_json", "The body must be a JSON object.")
        self._check_model(body.get("model"))
        return body

    async def _generate(self, request: Request, kind: type[Exchange]) -> Response:
        body, began = await self._body(request), time.monotonic()
        adapter = self._adapter(body.get("model"))
        exchange = await asyncio.to_thread(kind, self._backend, body, self._name, self._limits.max_queue, adapter)

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            outcome = "error"
            try:
                async with self._worker.submit(exchange.sequences) as job:
                    self._metrics.prompt_tokens.inc(exchange.prompt_tokens)
                    if exchange.stream:
                        outcome = await self._stream(exchange, job, began, send)
                        return
                    results = [Update(id) for id in job.ids]
                    async for index, update in self._measured(job, began):
                        results[index].extend(update)
                    reply = await asyncio.to_thread(lambda: _json(exchange.whole(results)))
                outcome = "finished"
                await reply(scope, receive, send)
            except (asyncio.CancelledError, TimeoutError):
                outcome = "disconnected"
            finally:
                self._metrics.requests.labels(outcome).inc()

        return _WhileConnected(answer)

    async def _measured(self, job: Job, began: float) -> AsyncIterator[tuple[int, Update]]:
        first = True
        async for index, update in job:
            if first:
                self._metrics.first_token.observe(time.monotonic() - began)
            first = False
            self._metrics.output_tokens.inc(len(update.token_ids))
            yield index, update
        self._metrics.duration.observe(time.monotonic() - began)

    async def _stream(self, exchange: Exchange, job: Job, began: float, send: Send) -> str:
        async def write(data: str, more: bool = True) -> None:
            async with asyncio.timeout(PATIENCE):  # a client that stops reading must not keep its place in the queue
                await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        def chunk(index: int, update: Update) -> str:
            return _dumps(exchange.chunk(index, update))

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for index, update in self._measured(job, began):
                is_large = update.prompt_logprobs is not None
                await write(await asyncio.to_thread(chunk, index, update) if is_large else chunk(index, update))
        except HttpError as error:  # the status has been sent, so the error is the last event
            await write(_dumps(self._error(error)[1]), more=False)
            return "error"
        if exchange.include_usage:
            await write(_dumps(exchange.whole([])))
        await write("[DONE]", more=False)
        return "finished"


class _WhileConnected(Response):
    """Runs `answer`, and cancels it if the client goes away, even while nothing is being sent."""

    def __init__(self, answer: Callable[[Scope, Receive, Send], Awaitable[None]]):
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.ensure_future(self._answer(scope, receive, send))
        watching = asyncio.ensure_future(receive())  # the body has been read, so only the disconnect is left to come
        watching.add_done_callback(lambda _: answering.cancel())
        try:
            await answering
        finally:
            watching.cancel()


def _dumps(value: Json) -> str:
    """In ASCII, because a message or a tool call may quote half a surrogate pair."""
    return json.dumps(value, allow_nan=False, separators=(",", ":"))


def _json(value: Json, **options: Any) -> Response:
    return Response(_dumps(value), media_type="application/json", **options)
