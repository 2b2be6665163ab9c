"""The wire format of /v1/chat/completions."""

from collections.abc import Mapping

from ...chat import CallDelta, End, ReasoningDelta, Reply, TextDelta
from ...decoding import SamplingParams
from ...engine import Chunk, Completion
from ...engine.admission import Prompt
from ...engine.setup import Loaded
from ..errors import invalid
from ..schemas import Object
from .conversation import read_chat
from .logprobs import chat_layout, scored
from .reply import Endpoint, Output
from .sampling import settings_of
from .schemas import ChatBody


def _call_delta(piece: CallDelta) -> Object:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": piece.id, "type": "function", "function": function}


def _reasoning(text: str) -> Object:
    """Reasoning comes under both of the names that clients read it by."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


class ChatEndpoint(Endpoint):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, loaded: Loaded) -> None:
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
        params = SamplingParams(
            **settings_of(body, default_max_tokens=None), logprobs=body.logprobs, top_logprobs=body.top_logprobs
        )
        prompt = read_chat(body).prepare(loaded.chat, params, loaded.context)
        self.prompts = [Prompt.from_chat(prompt)]
        self._tokenizer = loaded.tokenizer
        self._parsers = [prompt.new_parser() for _ in range(body.n)]
        self._replies: dict[int, Reply] = {}
        self._begun: set[int] = set()

    def events(self, index: int, chunk: Chunk) -> list[Object]:
        def choice(delta: Object, logprobs: Object | None = None, reason: str | None = None) -> Object:
            return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

        choices = [] if index in self._begun else [choice({"role": "assistant", "content": ""})]
        self._begun.add(index)
        delta: Object = {}
        ends = []
        for event in self._parsers[index].feed(chunk.text, chunk.finish_reason):
            match event:
                case ReasoningDelta():
                    delta |= _reasoning(delta.get("reasoning", "") + event.text)
                case TextDelta():
                    delta["content"] = delta.get("content", "") + event.text
                case CallDelta():
                    delta.setdefault("tool_calls", []).append(_call_delta(event))
                case End():
                    ends.append(choice({}, reason=event.finish_reason))
        if (logprobs := self._logprobs(chunk)) or delta:
            choices.append(choice(delta, logprobs))
        return choices + ends

    def parse(self, completions: Mapping[int, Completion]) -> None:
        for index, completion in completions.items():
            events = self._parsers[index].feed(completion.text, completion.finish_reason)
            self._replies[index] = Reply.from_events(events)

    def whole(self, index: int, completion: Completion) -> Object:
        reply = self._replies.pop(index)
        message: Object = {"role": "assistant", "content": reply.content, "refusal": None} | _reasoning(reply.reasoning)
        if reply.tool_calls:
            message |= {"content": reply.content or None, "tool_calls": reply.tool_calls}
        logprobs = self._logprobs(completion)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def _logprobs(self, output: Output) -> Object | None:
        if output.logprobs is None:
            return None
        return chat_layout(self._tokenizer, scored(output.token_ids, output.logprobs, output.top_logprobs))
