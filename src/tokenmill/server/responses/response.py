"""A response, whole and as a stream of events."""

import functools
import itertools
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

import pydantic_core

from ...decoding import SamplingParams
from ..reply import Block, ReplyWriter
from ..schemas import Object
from ..served_model import Lease
from .conversation import item_id, read_chat, read_turns, to_store
from .schemas import CustomTool, ResponseBody
from .store import ResponseStore, Stored
from .tools import offers_of

_ECHOED = {
    *("instructions", "previous_response_id", "store", "metadata", "tools", "tool_choice", "parallel_tool_calls"),
    *("text", "reasoning", "max_output_tokens", "temperature", "top_p"),
}
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text"}


def _free_text(arguments: str) -> Any:
    try:
        return pydantic_core.from_json(arguments, allow_partial="trailing-strings").get("input", "")
    except ValueError:
        return ""


def _part(block: Block, text: str) -> Object:
    extras: Object = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _TEXT_EVENTS[block.kind], "text": text} | extras


class ResponseWriter(ReplyWriter):
    def __init__(self, body: ResponseBody, model: Lease, store: ResponseStore, client: bytes) -> None:
        super().__init__()
        params = SamplingParams(
            max_tokens=body.max_output_tokens,
            **body.model_dump(
                include={"temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "seed"}
            ),
        )
        turns = read_turns(body, functools.partial(store.get, client))
        self._conversation = to_store(turns) if body.store else None
        offers = offers_of(body)
        self.prepare_chat(read_chat(body, turns, offers), params, model.loaded)
        self._id = f"resp_{secrets.token_hex(12)}"
        self._put = functools.partial(store.put, client, self._id)
        self._custom = {offer.name for offer in offers if isinstance(offer.tool, CustomTool)}
        self._namespaced = {
            offer.name: {"name": offer.tool.name, "namespace": offer.namespace} for offer in offers if offer.namespace
        }
        self._numbers = itertools.count()
        self._response: Object = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model.name,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "truncation": "disabled",
            **dict.fromkeys(sorted(_ECHOED)),
            **body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True),
        }

    def _event(self, kind: str, **fields: Any) -> Object:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, block: Block, **fields: Any) -> Object:
        place = {} if block.kind == "call" else {"content_index": 0}
        place |= {"logprobs": []} if kind.startswith("output_text") else {}  # type: ignore[dict-item]
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **place, **fields)

    def _item_id(self, block: Block) -> str:
        return item_id(_PREFIXES[block.kind], self._id, block.index)

    def _item(self, block: Block, *, done: bool) -> Object:
        status = "in_progress" if not done else "incomplete" if block.is_cut else "completed"
        item: Object = {"id": self._item_id(block), "status": status}
        text = block.text if done else ""
        if block.kind != "call":
            own = (
                {"type": "message", "role": "assistant"}
                if block.kind == "text"
                else {"type": "reasoning", "summary": []}
            )
            return item | own | {"content": [_part(block, text)] * done}
        item |= {"call_id": block.call_id, "name": block.name} | self._namespaced.get(block.name, {})
        if block.name in self._custom:
            return item | {"type": "custom_tool_call", "input": _free_text(text)}
        return item | {"type": "function_call", "arguments": text}

    def begin(self) -> Iterable[Object]:
        return [self._event(kind, response=self._response) for kind in ("created", "in_progress")]

    def opened(self, block: Block) -> Iterator[Object]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
        if block.kind != "call":
            yield self._item_event("content_part.added", block, part=_part(block, ""))

    def grew(self, block: Block, text: str) -> Iterator[Object]:
        if block.name not in self._custom:  # whose text is known only once its JSON is whole
            yield self._item_event(
                f"{_TEXT_EVENTS.get(block.kind, 'function_call_arguments')}.delta", block, delta=text
            )

    def closed(self, block: Block) -> Iterator[Object]:
        item = self._item(block, done=True)
        if block.kind != "call":
            yield self._item_event(f"{_TEXT_EVENTS[block.kind]}.done", block, text=block.text)
            yield self._item_event("content_part.done", block, part=item["content"][0])
        elif block.name in self._custom:
            yield self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
            yield self._item_event("custom_tool_call_input.done", block, input=item["input"])
        else:
            yield self._item_event("function_call_arguments.done", block, name=item["name"], arguments=block.text)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def end(self) -> Iterable[Object]:
        """It is stored before its last event, so a client may name it at once."""
        done = self.completion
        is_cut = self.finish_reason == "length"
        self._response = self._response | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, done=True) for block in self.blocks],
            "usage": {
                "input_tokens": len(done.prompt_token_ids),
                "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(done.token_ids),
                "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
                "total_tokens": len(done.prompt_token_ids) + len(done.token_ids),
            },
        }
        if self._conversation is not None:
            self._put(Stored(self._conversation, pydantic_core.to_json(self._response)))
        return [self._event(self._response["status"], response=self._response)]

    def whole(self) -> Object:
        return self._response
