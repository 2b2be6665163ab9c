"""The routes of Anthropic's API, and its form of an error."""

from fastapi import APIRouter, Response

from ... import limits
from ..errors import ApiError
from ..exchange import Exchange
from ..reply import send_reply
from ..schemas import Object
from ..served_model import Lease
from ..service import Service
from ..wire import EVENT_STREAM, WireFormat, named_event
from .conversation import read_chat
from .message import MessageWriter
from .schemas import CountBody, MessagesBody

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def _error_body(error: ApiError) -> Object:
    kind = "api_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


WIRE = WireFormat(error_body=_error_body, stream_content_type=EVENT_STREAM, frame_event=named_event)


async def _create(exchange: Exchange, body: MessagesBody, model: Lease) -> None:
    writer = await exchange.compute(lambda: MessageWriter(body, model))
    await send_reply(exchange, model, writer, stream=body.stream, salt=body.cache_salt)


async def _count(exchange: Exchange, body: CountBody, model: Lease) -> None:
    most = max(model.loaded.context, limits.TOKENIZE_TOKENS)
    await exchange.send_json(
        {"input_tokens": len(await exchange.compute(lambda: read_chat(body).encode(model.loaded.chat, most).token_ids))}
    )


def create_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages")
    async def messages() -> Response:
        return service.answer(WIRE, MessagesBody, _create)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens() -> Response:
        return service.answer(WIRE, CountBody, _count)

    return router
