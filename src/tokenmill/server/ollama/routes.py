"""The routes of Ollama's API, and its form of an error."""

import time
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from ...engine.pooling_inputs import embedding_prompts
from ..errors import invalid
from ..exchange import Exchange
from ..json_text import json_pieces
from ..reply import send_reply
from ..schemas import Object
from ..served_model import Lease
from ..service import Service
from ..wire import WireFormat
from . import models
from .replies import ChatWriter, GenerateWriter, envelope, nanoseconds
from .schemas import ChatBody, EmbedBody, EmbeddingsBody, GenerateBody, GenerationBody, ShowBody

_VERSION = "0.12.0"  # of the API that is spoken, since clients choose their features by it


def _frame_line(event: Any) -> Iterator[str]:
    yield from json_pieces(event)
    yield "\n"


WIRE = WireFormat(
    error_body=lambda error: {"error": str(error)}, stream_content_type="application/x-ndjson", frame_event=_frame_line
)


async def _only_load(exchange: Exchange, body: GenerationBody, model: Lease, fields: Object) -> None:
    """An empty request asks for the model to be loaded, which it is by now."""
    if body.keep_alive in (0, "0", "0s", "0m"):
        raise invalid("keep_alive", "a model is unloaded only when another needs its memory", "unsupported_parameter")
    await exchange.send_json(envelope(model.name) | fields | {"done": True, "done_reason": "load"})


async def _chat(exchange: Exchange, body: ChatBody, model: Lease) -> None:
    if not body.messages:
        return await _only_load(exchange, body, model, {"message": {"role": "assistant", "content": ""}})
    writer = await exchange.compute(lambda: ChatWriter(body, model, exchange.tally))
    return await send_reply(exchange, model, writer, stream=body.stream, salt=body.cache_salt)


async def _generate(exchange: Exchange, body: GenerateBody, model: Lease) -> None:
    if not (body.prompt or body.suffix or body.images):
        return await _only_load(exchange, body, model, {"response": ""})
    writer = await exchange.compute(lambda: GenerateWriter(body, model, exchange.tally))
    return await send_reply(exchange, model, writer, stream=body.stream, salt=body.cache_salt)


async def _embed(exchange: Exchange, body: EmbedBody, model: Lease) -> None:
    """Ollama's vectors have length 1, whatever the model."""
    loaded_at = time.monotonic()
    prompts = await exchange.compute(
        lambda: embedding_prompts(model.loaded, body.input or [], dimensions=body.dimensions, truncate=body.truncate)
    )
    vectors, tokens = await model.pool(exchange, prompts, body.cache_salt, body.dimensions, normalize=True)
    await exchange.send_json(
        {
            "model": model.name,
            "embeddings": (row.tolist() for row in vectors),
            "total_duration": nanoseconds(time.monotonic() - exchange.tally.began),
            "load_duration": nanoseconds(loaded_at - exchange.tally.began),
            "prompt_eval_count": tokens,
        }
    )


async def _embed_one(exchange: Exchange, body: EmbeddingsBody, model: Lease) -> None:
    prompts = await exchange.compute(
        lambda: embedding_prompts(model.loaded, body.prompt, dimensions=None, truncate=False)
    )
    vectors, _ = await model.pool(exchange, prompts, "")
    await exchange.send_json({"embedding": vectors[0].tolist()})


def create_router(service: Service) -> APIRouter:
    router = APIRouter(prefix="/api")
    pool = service.models

    @router.post("/chat")
    async def chat() -> Response:
        return service.answer(WIRE, ChatBody, _chat)

    @router.post("/generate")
    async def generate() -> Response:
        return service.answer(WIRE, GenerateBody, _generate)

    @router.post("/embed")
    async def embed() -> Response:
        return service.answer(WIRE, EmbedBody, _embed)

    @router.post("/embeddings")
    async def embeddings() -> Response:
        return service.answer(WIRE, EmbeddingsBody, _embed_one)

    @router.post("/show")
    async def show() -> Response:
        return service.read(
            WIRE, ShowBody, lambda exchange, body: exchange.send_json(models.shown(pool.choose(body.model, None)))
        )

    @router.get("/tags")
    async def tags() -> Response:
        return JSONResponse({"models": [models.listed(choice) for choice in pool.choices.values()]})

    @router.get("/ps")
    async def ps() -> Response:
        loaded = pool.loaded
        choices = (choice for choice in pool.choices.values() if choice.offer in loaded)
        return JSONResponse({"models": [models.running(choice, loaded[choice.offer]) for choice in choices]})

    @router.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": _VERSION})

    return router
