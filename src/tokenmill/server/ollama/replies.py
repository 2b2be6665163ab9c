"""The replies of /api/chat and /api/generate, whole and as lines of JSON."""

import abc
import datetime
import time
from collections.abc import Iterable, Sequence

import pydantic_core

from ...engine.admission import Prompt
from ..access_log import Tally
from ..errors import invalid
from ..reply import Block, ReplyWriter
from ..schemas import Object
from ..served_model import Lease
from .conversation import constraint_of, params_of, read_chat
from .schemas import ChatBody, GenerateBody, Message


def envelope(model: str) -> Object:
    return {"model": model, "created_at": datetime.datetime.now(datetime.UTC).isoformat()}


def nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by it


def _calls(blocks: Sequence[Block]) -> list[Object]:
    """Arguments must be an object here, so a call that was cut short is left out."""
    calls = []
    for block in blocks:
        try:
            function = {"name": block.name, "arguments": pydantic_core.from_json(block.text, allow_inf_nan=False)}
        except ValueError:
            continue
        calls.append({"id": block.call_id, "function": function})
    return calls


class _Writer(ReplyWriter):
    def __init__(self, model: Lease, tally: Tally) -> None:
        super().__init__()
        self._name = model.name
        self._tally = tally
        self._loaded_at = time.monotonic()

    @abc.abstractmethod
    def _fields(self, text: str = "", thinking: str = "", calls: Sequence[Block] = ()) -> Object: ...

    def _line(self, fields: Object) -> Object:
        return envelope(self._name) | fields | {"done": False}

    def _last_line(self, fields: Object) -> Object:
        now = time.monotonic()
        first = self._tally.first_token or now
        return self._line(fields) | {
            "done": True,
            "done_reason": self.completion.finish_reason,
            "total_duration": nanoseconds(now - self._tally.began),
            "load_duration": nanoseconds(self._loaded_at - self._tally.began),
            "prompt_eval_count": len(self.prompt.token_ids),
            "prompt_eval_duration": nanoseconds(first - self._loaded_at),
            "eval_count": len(self.completion.token_ids),
            "eval_duration": nanoseconds(now - first),
        }

    def grew(self, block: Block, text: str) -> Iterable[Object]:
        if block.kind == "call":
            return ()
        return [self._line(self._fields(text) if block.kind == "text" else self._fields(thinking=text))]

    def closed(self, block: Block) -> Iterable[Object]:
        return [self._line(self._fields(calls=[block]))] if block.kind == "call" else ()

    def end(self) -> Iterable[Object]:
        return [self._last_line(self._fields())]

    def whole(self) -> Object:
        text, thinking = (
            "".join(one.text for one in self.blocks if one.kind == kind) for kind in ("text", "reasoning")
        )
        return self._last_line(self._fields(text, thinking, [block for block in self.blocks if block.kind == "call"]))


class ChatWriter(_Writer):
    def __init__(self, body: ChatBody, model: Lease, tally: Tally) -> None:
        super().__init__(model, tally)
        self.prepare_chat(read_chat(body, body.messages, body.tools), params_of(body.options), model.loaded)

    def _fields(self, text: str = "", thinking: str = "", calls: Sequence[Block] = ()) -> Object:
        extras = {"thinking": thinking, "tool_calls": _calls(calls)}
        return {"message": {"role": "assistant", "content": text} | {key: one for key, one in extras.items() if one}}


class GenerateWriter(_Writer):
    def __init__(self, body: GenerateBody, model: Lease, tally: Tally) -> None:
        super().__init__(model, tally)
        loaded = model.loaded
        params = params_of(body.options)
        self._is_chat = not (body.raw or body.suffix) and loaded.chat.has_template
        if not self._is_chat and (body.system or body.context or body.images):
            raise invalid("raw", "system, context and images need the chat template, which raw and suffix leave out")
        if self._is_chat:
            system = [Message(role="system", content=body.system)] if body.system else []
            question = Message(role="user", content=body.prompt, images=body.images)
            self.prepare_chat(read_chat(body, [*system, question]), params, loaded)
            if body.context:
                self.prompt = self.prompt.after(body.context, loaded)
        elif body.suffix:
            self.prompt = Prompt.filling_in(loaded, body.prompt, body.suffix, params, constraint_of(body))
        else:
            ids = loaded.tokenizer.encode(body.prompt, max_tokens=loaded.context)
            self.prompt = Prompt(token_ids=ids, params=params, grammar=constraint_of(body))

    def _fields(self, text: str = "", thinking: str = "", calls: Sequence[Block] = ()) -> Object:
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def _last_line(self, fields: Object) -> Object:
        context = {"context": self.prompt.token_ids + self.completion.token_ids} if self._is_chat else {}
        return super()._last_line(fields | context)
