"""From a chat request, in no protocol's terms, to what the engine runs and the parser that reads its output."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..decoding import SamplingParams, grammar_of
from ..structured_output import Grammar
from .encoder import ChatEncoder
from .formats import THINK
from .grammar import optional_calls, required_calls
from .messages import InvalidChat, Message, normalize_messages
from .parser import ReplyParser
from .reasoning import Place
from .tools import Tool, ToolChoice

_TAIL_TOKENS = 32  # of a prompt, in which a marker that is plain text is looked for


class ChatPrompt(NamedTuple):
    token_ids: list[int]
    params: SamplingParams
    grammar: Grammar | None  # in the place of a constraint in `params`
    asks_for_reply: bool  # whether the output starts a turn, and does not continue one
    new_parser: Callable[[], ReplyParser]  # each sample needs its own


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    constraint: Grammar | None = None  # on the answer
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def encode(self, encoder: ChatEncoder, max_tokens: int) -> list[int]:
        """Returns the prompt's ids. Raises `PromptTooLong` if there are more than `max_tokens`."""
        return encoder.encode(
            self.messages,
            [tool.for_template() for tool in self.tools],
            self._variables(),
            max_tokens=max_tokens,
            continue_final_message=self.continue_final_message,
        )

    def prepare(self, encoder: ChatEncoder, params: SamplingParams, context: int) -> ChatPrompt:
        """Checks the request, renders its prompt, and chooses its grammar and how its replies are parsed."""
        tools = self.tool_choice.select(self.tools)
        constraint = self.constraint or grammar_of(params)
        calls_grammar = self._calls_grammar(encoder, tools, constraint) if tools else None
        grammar = calls_grammar or self.constraint
        token_ids = self.encode(encoder, context)
        variables = self._variables()
        if encoder.reasoning_markers() and params.thinking_budget is None:
            if self.reasoning_effort == "none" and not variables["enable_thinking"]:  # some templates have no switch
                params = replace(params, thinking_budget=1)
            elif grammar and not self.continue_final_message:  # a budget lets the model think before the grammar holds
                params = replace(params, thinking_budget=context)
        beside_json = constraint and self.tool_choice.mode == "auto"
        new_parser = functools.partial(
            ReplyParser,
            encoder.format,
            encoder.reasoning or THINK,
            self._place(encoder, token_ids, constrained=bool(grammar or constraint)),
            tools=tools,
            parallel=self.tool_choice.parallel,
            bare=calls_grammar is None or (encoder.format.writes_bare and not beside_json),
            enforced=calls_grammar is not None,
        )
        return ChatPrompt(
            token_ids=token_ids,
            params=params,
            grammar=grammar,
            asks_for_reply=bool(variables["add_generation_prompt"]),
            new_parser=new_parser,
        )

    def _variables(self) -> dict[str, Any]:
        adds_prompt = (
            not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt
        )
        variables: dict[str, Any] = {"add_generation_prompt": adds_prompt}
        if self.reasoning_effort == "none":
            variables |= {"enable_thinking": False, "thinking": False}  # as Qwen's and DeepSeek's templates name it
        elif self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        variables |= self.chat_template_kwargs
        if self.continue_final_message and variables["add_generation_prompt"]:
            raise InvalidChat("continue_final_message", "continue_final_message excludes add_generation_prompt")
        return variables

    def _calls_grammar(self, encoder: ChatEncoder, tools: list[Tool], constraint: Grammar | None) -> Grammar | None:
        """A constraint is for the answer, so it has nothing to govern where a call is required."""
        if constraint and not constraint.schemas:
            raise InvalidChat("tools", "tools cannot be combined with a regex, a choice or a grammar")
        marker_ids = encoder.tokenizer.marker_ids
        parallel = self.tool_choice.parallel
        if self.tool_choice.mode == "required":
            return required_calls(encoder.format, tools, marker_ids, parallel=parallel)
        if constraint or len(tools) < len(self.tools) or any(tool.strict for tool in tools):
            [answer] = constraint.schemas.values() if constraint else [None]
            return optional_calls(encoder.format, tools, marker_ids, parallel=parallel, answer=answer)
        return None

    def _place(self, encoder: ChatEncoder, token_ids: list[int], constrained: bool) -> Place:
        """Returns where the output starts, relative to the reasoning block."""
        markers = encoder.reasoning_markers()
        if encoder.reasoning is None or (constrained and not markers):  # a grammar waits only for a marker's token
            return "after"
        opening, closing = encoder.reasoning
        if markers:
            last = markers.last_in(token_ids)
            tail = "" if last is None else opening if last == markers.opening else closing
        else:
            tail = encoder.tokenizer.decode(token_ids[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith((opening, closing)):
            return "inside" if tail.endswith(opening) else "after"
        if self.continue_final_message and (begun := normalize_messages(self.messages[-1:])[0]["content"].strip()):
            return "midway" if begun.startswith(opening) and closing not in begun and not constrained else "after"
        return "before"
