"""Anthropic's message, whole and as a stream of events."""

import secrets
from collections.abc import Iterable
from typing import Any

import pydantic_core

from ...decoding import SamplingParams
from ..reply import Block, ReplyWriter
from ..schemas import Object
from ..served_model import Lease
from .conversation import read_chat
from .schemas import MessagesBody

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _content(block: Block, text: str) -> Object:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _arguments(text)}


def _arguments(text: str) -> Any:
    """Those of a call that was cut short hold what is complete."""
    try:
        return pydantic_core.from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}


class MessageWriter(ReplyWriter):
    def __init__(self, body: MessagesBody, model: Lease) -> None:
        super().__init__()
        reasons = body.thinking.type == "enabled" and model.loaded.card.reasons
        params = SamplingParams(
            max_tokens=body.max_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=body.top_k,
            seed=body.seed,
            stop=body.stop_sequences,
            thinking_budget=body.thinking.budget_tokens if reasons else None,
        )
        self.prepare_chat(read_chat(body), params, model.loaded)
        self._max_tokens = body.max_tokens
        self._envelope = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
        }

    def _usage(self, cached: int, output: int) -> Object:
        """Anthropic counts cached tokens apart from the input."""
        return {
            "input_tokens": len(self.prompt.token_ids) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": output,
        }

    def _ending(self) -> tuple[Object, Object]:
        done = self.completion
        if self.finish_reason == "length":
            reason = "max_tokens" if len(done.token_ids) == self._max_tokens else "model_context_window_exceeded"
        else:
            reason = (
                "tool_use"
                if self.finish_reason == "tool_calls"
                else "stop_sequence"
                if done.stop_reason
                else "end_turn"
            )
        stop = {"stop_reason": reason, "stop_sequence": done.stop_reason if reason == "stop_sequence" else None}
        return stop, self._usage(done.cached_tokens, len(done.token_ids))

    def begin(self) -> Iterable[Object]:
        empty: Object = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0, 0)}
        return [{"type": "message_start", "message": self._envelope | empty}]

    def opened(self, block: Block) -> Iterable[Object]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}]

    def grew(self, block: Block, text: str) -> Iterable[Object]:
        kind, key = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}]

    def closed(self, block: Block) -> Iterable[Object]:
        return [{"type": "content_block_stop", "index": block.index}]

    def end(self) -> Iterable[Object]:
        stop, usage = self._ending()
        return [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]

    def whole(self) -> Object:
        stop, usage = self._ending()
        return (
            self._envelope
            | {"content": (_content(block, block.text) for block in self.blocks)}
            | stop
            | {"usage": usage}
        )
