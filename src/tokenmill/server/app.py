"""The application: each API's routes, health and metrics, behind the guards."""

import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from . import openai
from .errors import ApiError
from .exchange import Exchanges
from .guards import Guard
from .served_model import ServedModel
from .settings import Settings


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    return error if isinstance(error, ApiError) else ApiError(500, "the server failed; its log says why")


def create_app(model: ServedModel, settings: Settings, exchanges: Exchanges, *, loopback: bool) -> FastAPI:
    """Errors that no API's route has taken up have OpenAI's form."""

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            model.stop()

    async def report(_: Request, error: Exception) -> Response:
        failure = _as_api_error(error)
        model.metrics.errors.labels(failure.status).inc()
        return openai.WIRE.error_response(failure)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, report)
    app.add_middleware(Guard, settings=settings, loopback=loopback, wire=openai.WIRE)
    if settings.allowed_origins:  # outermost, since a browser's preflight request carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.include_router(openai.create_router(model, exchanges, any_model_name=settings.any_model_name))

    @app.get("/health")
    @app.get("/v1/health")
    async def health() -> Response:
        model.check_health()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(model.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    return app
