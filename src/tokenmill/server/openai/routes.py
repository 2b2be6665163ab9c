"""The routes of OpenAI's API."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from ...engine.setup import Loaded
from ..exchange import Exchange
from ..model_pool import Choice
from ..schemas import Body, Object
from ..served_model import Lease
from ..service import Service
from . import pooling, tokens
from .chat import ChatEndpoint
from .completions import CompletionEndpoint
from .reply import ChoicesWriter, Endpoint
from .schemas import ChatBody, CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody
from .wire import WIRE

B = TypeVar("B", bound=Body)


def _listed(choice: Choice) -> Object:
    """Anthropic's clients ask at the same path, so an entry has their fields too."""
    offer = choice.offer
    return {
        "id": choice.name,
        "object": "model",
        "created": int(offer.since.timestamp()),
        "owned_by": "tokenmill",
        "max_model_len": offer.card.context,
        "parent": offer.name if choice.lora else None,
        "task": offer.card.task,
        "vision": offer.card.takes_images,
        "type": "model",
        "display_name": choice.name,
        "created_at": offer.since.isoformat(),
    }


def create_router(service: Service) -> APIRouter:
    router = APIRouter()

    def generated(kind: type[GenerationBody], endpoint: type[Endpoint]) -> Response:
        return service.answer(
            WIRE, kind, lambda exchange, body, model: ChoicesWriter(exchange, body, model).send(endpoint)
        )

    def computed(kind: type[B], answer: Callable[[B, Loaded], Object]) -> Response:
        async def handle(exchange: Exchange, body: B, model: Lease) -> None:
            await exchange.send_json(await exchange.compute(lambda: answer(body, model.loaded)))

        return service.answer(WIRE, kind, handle)

    @router.post("/v1/chat/completions")
    @router.post("/chat/completions")
    async def chat() -> Response:
        return generated(ChatBody, ChatEndpoint)

    @router.post("/v1/completions")
    async def completions() -> Response:
        return generated(CompletionBody, CompletionEndpoint)

    @router.post("/v1/embeddings")
    async def embeddings() -> Response:
        return service.answer(WIRE, pooling.EmbeddingBody, pooling.embed)

    @router.post("/v1/rerank")
    @router.post("/v2/rerank")
    @router.post("/rerank")
    async def rerank() -> Response:
        return service.answer(WIRE, pooling.RerankBody, pooling.rerank)

    @router.post("/tokenize")
    async def tokenize() -> Response:
        return computed(TokenizeBody, tokens.tokenize)

    @router.post("/detokenize")
    async def detokenize() -> Response:
        return computed(DetokenizeBody, tokens.detokenize)

    @router.get("/v1/models")
    async def models() -> Response:
        data = [_listed(choice) for choice in service.models.choices.values()]
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"], "has_more": False}
        return JSONResponse({"object": "list", "data": data} | ends)

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return JSONResponse(_listed(service.models.named(name)))

    return router
