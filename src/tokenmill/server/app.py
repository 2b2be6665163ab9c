"""The routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..engine.setup import Loaded
from . import tokens
from .chat import ChatFormat
from .completions import CompletionFormat
from .engine_thread import EngineThread
from .errors import ApiError, hung_up
from .guards import LimitBody, RequireKey
from .reply import Reply
from .schemas import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from .settings import Settings

B = TypeVar("B", bound=Body)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return hung_up()
    return error if isinstance(error, ApiError) else ApiError(500, "the server failed; its log says why")


def create_app(loaded: Loaded, settings: Settings, engine: EngineThread) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with engine.running():
            yield

    async def report(_: Request, error: Exception) -> Response:
        failure = _as_api_error(error)
        engine.metrics.errors.labels(failure.status).inc()
        return failure.response()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, report)
    app.add_middleware(LimitBody, max_bytes=settings.max_body_bytes)
    if settings.api_key is not None:
        app.add_middleware(RequireKey, key=settings.api_key)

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

    async def read(request: Request, kind: type[B]) -> B:
        """As JSON whatever its content type, since `curl -d` declares a form."""
        body = await asyncio.to_thread(kind.parse, await request.body())
        if not settings.any_model_name and body.model not in ("", settings.model_name):
            raise unknown_model(body.model)
        return body

    @app.post("/v1/chat/completions")
    @app.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read(request, ChatBody)
        return Reply(body, lambda: ChatFormat(body, loaded), loaded, engine, settings.model_name)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await read(request, CompletionBody)
        return Reply(body, lambda: CompletionFormat(body, loaded), loaded, engine, settings.model_name)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return JSONResponse(await asyncio.to_thread(tokens.tokenize, await read(request, TokenizeBody), loaded))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return JSONResponse(await asyncio.to_thread(tokens.detokenize, await read(request, DetokenizeBody), loaded))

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
