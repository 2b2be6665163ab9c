"""From a chat request, in no protocol's terms, to what the engine runs and the parser that reads its output."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..decoding import SamplingParams, grammar_of
from ..images import PromptImage
from ..structured_output import Grammar
from .encoder import ChatEncoder, EncodedChat
from .formats import THINK, SeriesFormat
from .grammar import optional_calls, required_calls, series_grammar
from .messages import EFFORTS, InvalidChat, Message, normalize_messages
from .parser import ReplyParser
from .reasoning import Place
from .tools import Tool, ToolChoice


class ChatPrompt(NamedTuple):
    token_ids: list[int]
    images: Sequence[PromptImage]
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

    def encode(self, encoder: ChatEncoder, max_tokens: int) -> EncodedChat:
        """Returns the prompt's ids and images. Raises `PromptTooLong` if there are more ids than `max_tokens`."""
        return encoder.encode_with_images(
            self.messages,
            [tool.for_template() for tool in self.tools if not tool.deferred],
            self._variables(encoder),
            max_tokens=max_tokens,
            continue_final_message=self.continue_final_message,
        )

    def prepare(self, encoder: ChatEncoder, params: SamplingParams, context: int) -> ChatPrompt:
        """Checks the request, renders its prompt, and chooses its grammar and how its replies are parsed."""
        tools = self.tool_choice.select(self.tools)
        constraint = self.constraint or grammar_of(params)
        held_tools = tools if tools and self._holds_calls(tools, constraint) else []
        grammar = self._grammar(encoder, held_tools, constraint)
        token_ids, images = self.encode(encoder, context)
        variables = self._variables(encoder)
        if encoder.reasoning and params.thinking_budget is None:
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
            bare=not held_tools or (encoder.format.writes_bare and not beside_json),
            enforced=bool(held_tools),
            constrained=bool(constraint) and self.tool_choice.mode != "required",
        )
        return ChatPrompt(
            token_ids=token_ids,
            images=images,
            params=params,
            grammar=grammar,
            asks_for_reply=bool(variables["add_generation_prompt"]),
            new_parser=new_parser,
        )

    def _variables(self, encoder: ChatEncoder) -> dict[str, Any]:
        adds_prompt = (
            not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt
        )
        variables: dict[str, Any] = {"add_generation_prompt": adds_prompt}
        if self.reasoning_effort is not None:
            if self.reasoning_effort not in EFFORTS:
                raise InvalidChat("reasoning_effort", f"reasoning_effort must be one of {', '.join(EFFORTS)}")
            variables |= encoder.effort_variables(self.reasoning_effort, with_tools=bool(self.tools))
        variables |= self.chat_template_kwargs
        if self.continue_final_message and variables["add_generation_prompt"]:
            raise InvalidChat("continue_final_message", "continue_final_message excludes add_generation_prompt")
        return variables

    def _holds_calls(self, tools: list[Tool], constraint: Grammar | None) -> bool:
        """Returns whether the calls of these tools need a grammar."""
        if constraint and not constraint.schemas:
            raise InvalidChat("tools", "tools cannot be combined with a regex, a choice or a grammar")
        is_narrowed = self.tool_choice.mode == "required" or len(tools) < len(self.tools)
        return is_narrowed or bool(constraint) or any(tool.strict for tool in tools)

    def _grammar(self, encoder: ChatEncoder, tools: list[Tool], constraint: Grammar | None) -> Grammar | None:
        """A constraint is for the answer, so it has nothing to govern where a call is required."""
        marker_ids = encoder.tokenizer.marker_ids
        choice = self.tool_choice
        if isinstance(encoder.format, SeriesFormat) and (tools or constraint):
            continues = self.continue_final_message
            return series_grammar(
                encoder.format, tools, marker_ids, choice=choice, constraint=constraint, continues=continues
            )
        if not tools:
            return self.constraint
        if choice.mode == "required":
            return required_calls(encoder.format, tools, marker_ids, parallel=choice.parallel)
        [answer] = constraint.schemas.values() if constraint else [None]
        return optional_calls(encoder.format, tools, marker_ids, parallel=choice.parallel, answer=answer)

    def _place(self, encoder: ChatEncoder, token_ids: list[int], constrained: bool) -> Place:
        """Returns where the output starts, relative to the reasoning block."""
        markers = encoder.reasoning_markers()
        if encoder.reasoning is None or markers is None:
            return "after"
        if (place := markers.place_after(markers.tail_of(token_ids))) != "before":
            return place
        if isinstance(encoder.format, SeriesFormat):
            return "after" if self.continue_final_message else "before"
        if constrained and markers.opening_id is None:  # only a token can open a block ahead of a grammar
            return "after"
        opening, closing = encoder.reasoning
        [final], _ = normalize_messages(self.messages[-1:])
        if self.continue_final_message and (begun := final["content"].strip()):
            return "midway" if begun.startswith(opening) and closing not in begun and not constrained else "after"
        return "before"
