"""The routes of the Responses API."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from ..errors import ApiError
from ..exchange import Exchange
from ..guards import client_of
from ..openai.wire import error_body
from ..reply import send_reply
from ..schemas import Object
from ..served_model import Lease
from ..service import Service
from ..wire import EVENT_STREAM, WireFormat, named_event
from .response import ResponseWriter
from .schemas import ResponseBody
from .store import ResponseStore


def _error_body(error: ApiError) -> Object:
    """An event has the error's fields at its top, and a whole answer has them under `error`."""
    body = error_body(error)
    return body["error"] | {"type": "error"} | body  # type: ignore[no-any-return]


WIRE = WireFormat(error_body=_error_body, stream_content_type=EVENT_STREAM, frame_event=named_event)


def _not_stored(identity: str) -> ApiError:
    return ApiError(404, f"the response {identity!r} is not stored, or no longer", code="not_found")


def create_router(service: Service) -> APIRouter:
    router = APIRouter()
    store = ResponseStore()

    async def respond(exchange: Exchange, body: ResponseBody, model: Lease) -> None:
        if previous := store.get(exchange.client, body.previous_response_id or ""):
            exchange.count_as_body(previous.size)
        writer = await exchange.compute(lambda: ResponseWriter(body, model, store, exchange.client))
        await send_reply(exchange, model, writer, stream=body.stream, salt=body.cache_salt)

    @router.post("/v1/responses")
    async def create() -> Response:
        return service.answer(WIRE, ResponseBody, respond)

    @router.get("/v1/responses/{identity}")
    async def retrieve(identity: str, request: Request) -> Response:
        if (stored := store.get(client_of(request.scope), identity)) is None:
            raise _not_stored(identity)
        return Response(stored.response, media_type="application/json")

    @router.delete("/v1/responses/{identity}")
    async def delete(identity: str, request: Request) -> Response:
        if not store.delete(client_of(request.scope), identity):
            raise _not_stored(identity)
        return JSONResponse({"id": identity, "object": "response", "deleted": True})

    return router
