"""The routes of OpenAI's API."""

import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from ...engine.setup import Loaded
from ..errors import ApiError
from ..exchange import Exchange, Exchanges
from ..served_model import ServedModel
from . import tokens
from .chat import ChatEndpoint
from .completions import CompletionEndpoint
from .reply import Endpoint, ReplyWriter
from .schemas import Body, ChatBody, CompletionBody, DetokenizeBody, GenerationBody, Object, TokenizeBody
from .wire import WIRE

B = TypeVar("B", bound=Body)


def create_router(model: ServedModel, exchanges: Exchanges, *, any_model_name: bool) -> APIRouter:
    router = APIRouter()
    card = {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tokenmill",
        "max_model_len": model.loaded.context,
    }

    def unknown_model(name: str) -> ApiError:
        message = f"the model {name!r} does not exist; this server has {model.name!r}"
        return ApiError(404, message, param="model", code="model_not_found")

    async def read(exchange: Exchange, kind: type[B]) -> B:
        """Reads the body as JSON whatever its content type, since `curl -d` declares a form."""
        raw = await exchange.read_body()
        body = await exchange.compute(lambda: kind.parse(raw))
        if not any_model_name and body.model not in ("", model.name):
            raise unknown_model(body.model)
        return body

    def generated(kind: type[GenerationBody], endpoint: type[Endpoint]) -> Response:
        async def handle(exchange: Exchange) -> None:
            await ReplyWriter(exchange, await read(exchange, kind), model).send(endpoint)

        return Exchange(exchanges, WIRE, handle)

    def computed(kind: type[B], answer: Callable[[B, Loaded], Object]) -> Response:
        async def handle(exchange: Exchange) -> None:
            body = await read(exchange, kind)
            await exchange.send_json(await exchange.compute(lambda: answer(body, model.loaded)))

        return Exchange(exchanges, WIRE, handle)

    @router.post("/v1/chat/completions")
    @router.post("/chat/completions")
    async def chat() -> Response:
        return generated(ChatBody, ChatEndpoint)

    @router.post("/v1/completions")
    async def completions() -> Response:
        return generated(CompletionBody, CompletionEndpoint)

    @router.post("/tokenize")
    async def tokenize() -> Response:
        return computed(TokenizeBody, tokens.tokenize)

    @router.post("/detokenize")
    async def detokenize() -> Response:
        return computed(DetokenizeBody, tokens.detokenize)

    @router.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != model.name:
            raise unknown_model(name)
        return JSONResponse(card)

    return router
