"""The wire formats of /v1/embeddings, and of /v1/rerank as Cohere, Jina and vLLM have it."""

import base64
import secrets
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, field_validator

from ... import limits
from ...engine.pooling_inputs import embedding_prompts, reranking_prompts
from ..exchange import Exchange
from ..schemas import Body, CacheSalt, Items, Object, Texts
from ..served_model import Lease


def _text_of(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


class _PoolingBody(Body):
    truncate: bool = False
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM's way to say the same
    cache_salt: CacheSalt = ""

    @property
    def truncates(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None


class EmbeddingBody(_PoolingBody):
    task = "embed"
    prompt_field = "input"
    unsupported = {"messages": [], "add_special_tokens": [True], "embd_normalize": [], "normalize": []}

    input: str | Texts = Field(min_length=1)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_token_ids(cls, given: Any) -> Any:
        """Clients that send ids have made them with OpenAI's tokenizer, and would get wrong vectors in silence."""
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError("send text and not token ids; in LangChain, set check_embedding_ctx_length=False")
        return given


class RerankBody(_PoolingBody):
    task = "rerank"
    prompt_field = "documents"
    unsupported = {"rank_fields": [["text"]], "max_tokens_per_doc": [], "max_chunks_per_doc": []}

    query: str
    documents: Items[Annotated[str, BeforeValidator(_text_of)]] = Field(max_length=limits.POOLED_TEXTS)
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True


def _usage(tokens: int) -> Object:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


async def embed(exchange: Exchange, body: EmbeddingBody, model: Lease) -> None:
    def encoded(vector: np.ndarray) -> Any:
        return (
            base64.b64encode(vector.astype("<f4").tobytes()).decode()
            if body.encoding_format == "base64"
            else vector.tolist()
        )

    options: Object = {"prompt_name": body.prompt_name, "dimensions": body.dimensions, "truncate": body.truncates}
    prompts = await exchange.compute(lambda: embedding_prompts(model.loaded, body.input, **options))
    vectors, tokens = await model.pool(exchange, prompts, body.cache_salt, body.dimensions)
    data = ({"object": "embedding", "index": index, "embedding": encoded(row)} for index, row in enumerate(vectors))
    await exchange.send_json({"object": "list", "data": data, "model": model.name, "usage": _usage(tokens)})


async def rerank(exchange: Exchange, body: RerankBody, model: Lease) -> None:
    prompts = await exchange.compute(
        lambda: reranking_prompts(model.loaded, body.query, body.documents, truncate=body.truncates)
    )
    scores, tokens = await model.pool(exchange, prompts, body.cache_salt)
    results = (
        {"index": index, "relevance_score": scores[index, 0].item()}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in np.argsort(-scores[:, 0], kind="stable")[: body.top_n or None].tolist()
    )
    identity = f"rerank-{secrets.token_hex(12)}"
    await exchange.send_json({"id": identity, "model": model.name, "results": results, "usage": _usage(tokens)})
