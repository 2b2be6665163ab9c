"""The routes."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ..engine.setup import Loaded
from . import tokens
from .chat import ChatFormat
from .completions import CompletionFormat
from .engine_thread import EngineThread
from .errors import ApiError
from .exchange import Exchange, Exchanges
from .guards import Guard
from .reply import Format, Reply
from .schemas import Body, ChatBody, CompletionBody, DetokenizeBody, GenerationBody, Object, TokenizeBody
from .settings import Settings

B = TypeVar("B", bound=Body)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    return error if isinstance(error, ApiError) else ApiError(500, "the server failed; its log says why")


def create_app(
    loaded: Loaded, settings: Settings, engine: EngineThread, exchanges: Exchanges, *, loopback: bool
) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with engine.running():
            yield

    async def report(_: Request, error: Exception) -> Response:
        failure = _as_api_error(error)
        engine.metrics.errors.labels(failure.status).inc()
        return failure.response()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, report)
    app.add_middleware(Guard, settings=settings, loopback=loopback)
    if settings.allowed_origins:  # outermost, since a browser's preflight request carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )

    card = {
        "id": settings.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tokenmill",
        "max_model_len": loaded.context,
    }

    def unknown_model(name: str) -> ApiError:
        message = f"the model {name!r} does not exist; this server has {settings.model_name!r}"
        return ApiError(404, message, param="model", code="model_not_found")

    async def read(exchange: Exchange, kind: type[B]) -> B:
        """As JSON whatever its content type, since `curl -d` declares a form."""
        raw = await exchange.read_body()
        body = await exchange.compute(lambda: kind.parse(raw))
        if not settings.any_model_name and body.model not in ("", settings.model_name):
            raise unknown_model(body.model)
        return body

    def generated(kind: type[GenerationBody], form: type[Format]) -> Response:
        async def handle(exchange: Exchange) -> None:
            await Reply(exchange, await read(exchange, kind), loaded, settings.model_name).send(form, engine)

        return Exchange(exchanges, handle)

    def computed(kind: type[B], answer: Callable[[B, Loaded], Object]) -> Response:
        async def handle(exchange: Exchange) -> None:
            body = await read(exchange, kind)
            await exchange.send_json(await exchange.compute(lambda: answer(body, loaded)))

        return Exchange(exchanges, handle)

    @app.post("/v1/chat/completions")
    @app.post("/chat/completions")
    async def chat() -> Response:
        return generated(ChatBody, ChatFormat)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return generated(CompletionBody, CompletionFormat)

    @app.post("/tokenize")
    async def tokenize() -> Response:
        return computed(TokenizeBody, tokens.tokenize)

    @app.post("/detokenize")
    async def detokenize() -> Response:
        return computed(DetokenizeBody, tokens.detokenize)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name != settings.model_name:
            raise unknown_model(name)
        return JSONResponse(card)

    @app.get("/health")
    @app.get("/v1/health")
    async def health() -> Response:
        engine.check_health()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(engine.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    return app
