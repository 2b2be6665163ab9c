"""The application: each API's routes, the chat page, health and metrics, behind the guards."""

import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from . import anthropic, ollama, openai, page, responses
from .access_log import AccessLog
from .errors import ApiError
from .guards import Guard
from .service import Service
from .settings import Settings
from .wire import WireFormat


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    return error if isinstance(error, ApiError) else ApiError(500, "the server failed; its log says why")


def wire_for(path: str) -> WireFormat:
    """Returns the form of the errors that no route has taken up."""
    return (
        anthropic.WIRE if path.startswith("/v1/messages") else ollama.WIRE if path.startswith("/api/") else openai.WIRE
    )


def create_app(service: Service, settings: Settings, *, loopback: bool) -> FastAPI:
    models = service.models

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            models.stop()

    async def report(request: Request, error: Exception) -> Response:
        failure = _as_api_error(error)
        models.metrics.errors.labels(failure.status).inc()
        return wire_for(request.scope["path"]).error_response(failure)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, report)
    app.add_middleware(Guard, settings=settings, loopback=loopback, wire_for=wire_for)
    if settings.allowed_origins:  # outside the guard, since a browser's preflight request carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    if settings.log_level in ("debug", "info"):
        app.add_middleware(AccessLog, logs_probes=settings.log_level == "debug")
    for api in (openai, responses, anthropic, ollama):
        app.include_router(api.create_router(service))
    app.include_router(page.create_router())

    @app.get("/health")
    @app.get("/v1/health")
    async def health() -> Response:
        models.check_health()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(models.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    return app
