"""/v1/chat/completions."""

import secrets
from dataclasses import replace

from ..chat.reasoning import Place, ReasoningParser
from ..chat.tool_grammar import Function, optional_calls, required_calls
from ..chat.tool_parser import CallParser, CallPiece
from ..decoding import SamplingParams
from ..engine import Chunk, Completion
from ..engine.setup import Loaded
from ..structured_output import Grammar
from .conversation import encode_conversation
from .errors import invalid
from .logprobs import chat_layout, scored
from .reply import Format, Output
from .sampling import grammar_for, settings_of
from .schemas import ChatBody, Object, Tool


def _callable_functions(body: ChatBody) -> list[Function]:
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise invalid("tools", "two tools have the same name")
    chosen = {tool.function.name for tool in body.chosen_tools}
    if chosen - functions.keys() or (body.tool_mode == "required" and not chosen):
        raise invalid("tool_choice", "tool_choice asks for a tool that is not in tools")
    return [Function(name, one.parameters, one.strict) for name, one in functions.items() if name in chosen]


def _call(piece: CallPiece) -> Object:
    if piece.name is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"
    prompt_field = "messages"

    def __init__(self, body: ChatBody, loaded: Loaded) -> None:
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
        self._tokenizer = loaded.tokenizer
        functions = _callable_functions(body)
        constraint = grammar_for(body)
        bare_names = set() if constraint and body.tool_mode == "auto" else {function.name for function in functions}
        self._parsers = [CallParser(bare_names, body.parallel_tool_calls) for _ in range(body.n) if functions]
        self._begun: set[int] = set()
        self.params = SamplingParams(
            **settings_of(body, default_max_tokens=None),
            logprobs=body.logprobs,
            top_logprobs=body.top_logprobs,
        )
        self.grammar = self._with_calls(constraint, functions, body) if functions else constraint
        self.prompts = [encode_conversation(body, loaded.chat, loaded.context)]
        self.asks_for_reply = body.add_generation_prompt
        place: Place = "after"
        if markers := loaded.markers:
            last = markers.last_in(self.prompts[0])
            place = "before" if last is None else "inside" if last == markers.opening else "after"
            if self.grammar and self.params.thinking_budget is None:  # a budget lets it think first
                self.params = replace(self.params, thinking_budget=loaded.context)
        self._reasoning = [ReasoningParser(place) for _ in range(body.n)]

    def _with_calls(self, constraint: Grammar | None, functions: list[Function], body: ChatBody) -> Grammar | None:
        """A response format is for the answer, so it has nothing to govern where a call is required."""
        if constraint and not constraint.schemas:
            raise invalid("tools", "tools cannot be combined with a regex, a choice or a grammar")
        if body.tool_mode == "required":
            return required_calls(functions, body.parallel_tool_calls and not isinstance(body.tool_choice, Tool))
        if constraint or len(functions) < len(body.tools) or any(function.strict for function in functions):
            [answer] = constraint.schemas.values() if constraint else [None]
            return optional_calls(functions, body.parallel_tool_calls, answer, self._tokenizer.marker_ids)
        return None

    def events(self, index: int, chunk: Chunk) -> list[Object]:
        def choice(delta: Object, logprobs: Object | None = None, reason: str | None = None) -> Object:
            return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

        choices = [] if index in self._begun else [choice({"role": "assistant", "content": ""})]
        self._begun.add(index)
        reasoning, text, pieces = self._parse(index, chunk)
        delta: Object = reasoning | ({"content": text} if text else {})
        if pieces:
            delta["tool_calls"] = [{"index": piece.index} | _call(piece) for piece in pieces]
        if (logprobs := self._logprobs(chunk)) or delta:
            choices.append(choice(delta, logprobs))
        if chunk.completion:
            choices.append(choice({}, reason=self._finish_reason(index, chunk)))
        return choices

    def whole(self, index: int, completion: Completion) -> Object:
        reasoning, text, calls = self._parse(index, completion)
        message: Object = {"role": "assistant", "content": text, "refusal": None} | reasoning
        if calls:
            message |= {"content": text or None, "tool_calls": [_call(call) for call in calls]}
        reason = self._finish_reason(index, completion)
        return {"index": index, "message": message, "logprobs": self._logprobs(completion), "finish_reason": reason}

    def _parse(self, index: int, output: Output) -> tuple[Object, str, list[CallPiece]]:
        """Reasoning comes under both of the names that clients read it by."""
        last = output.finish_reason is not None
        reasoning, text = self._reasoning[index].feed(output.text, last=last)
        text, calls = self._parsers[index].feed(text, last=last) if self._parsers else (text, [])
        return dict.fromkeys(("reasoning_content", "reasoning"), reasoning) if reasoning else {}, text, calls

    def _finish_reason(self, index: int, last: Output) -> str | None:
        called = self._parsers and self._parsers[index].calls
        return "tool_calls" if called and last.finish_reason == "stop" else last.finish_reason

    def _logprobs(self, output: Output) -> Object | None:
        if not self.params.logprobs:
            return None
        return chat_layout(self._tokenizer, scored(output.token_ids, output.logprobs, output.top_logprobs))
