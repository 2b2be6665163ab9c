"""Turns a conversation into the token ids of its prompt."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..checkpoints import Tokenizer
from ..decoding import Markers, MessageMarkers
from .formats import THINK, Generic, SeriesFormat, format_for
from .formats.series import ASSISTANT
from .infill import Infill
from .messages import Message, normalize_messages

if TYPE_CHECKING:
    from .template import ChatTemplate


class ChatEncoder:
    """A model's chat templates, the format that they show, and its tokenizer with that format's markers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        source = "\n".join(filter(None, [tokenizer.chat_template, tokenizer.tool_template]))
        self.format = format_for(source)
        markers = *self.format.call_markers, *self.format.reasoning, *(self.format.answer or ())
        self.tokenizer = tokenizer.with_markers({*markers, *Generic.call_markers, *THINK})
        self.reasoning = self._find_reasoning(source)  # the markers of reasoning, if the model has any
        self.infill = Infill.of(self.tokenizer)
        self._templates: dict[str, ChatTemplate] = {}

    def _find_reasoning(self, source: str) -> tuple[str, str] | None:
        if isinstance(self.format, SeriesFormat):
            return self.format.reasoning
        pairs = self.format.reasoning, THINK
        as_tokens = [pair for pair in pairs if all(marker in self.tokenizer.marker_ids for marker in pair)]
        as_text = [pair for pair in pairs if pair[0] in source or self.format.reasons_unasked]
        return next(iter(as_tokens + as_text), None)

    @property
    def has_template(self) -> bool:
        return self.tokenizer.chat_template is not None

    def end_ids(self, listed: frozenset[int]) -> frozenset[int]:
        """Returns the tokens that end a reply, given those that the checkpoint lists.

        Lists often lack the token that follows a call, and some hold the one between the messages of a reply.
        """
        ends = {index for index, text in self.tokenizer.added_tokens.items() if text in self.format.ends}
        between = self.format.message_end if isinstance(self.format, SeriesFormat) else ""
        return (listed | ends) - {self.tokenizer.marker_ids.get(between)}

    def reasoning_markers(self, eos_ids: frozenset[int] = frozenset()) -> Markers | None:
        """Returns what encloses the model's reasoning, for the engine to follow."""
        if self.reasoning is None:
            return None
        if isinstance(self.format, SeriesFormat):
            return MessageMarkers(self.tokenizer, *self.reasoning, eos_ids, ASSISTANT + self.format.answer_header)
        return Markers(self.tokenizer, *self.reasoning, eos_ids, self.format.reasoning_label)

    def effort_variables(self, effort: str, *, with_tools: bool) -> dict[str, Any]:
        """Returns the template's variables that ask for this reasoning effort."""
        return self._template(with_tools).effort_variables(effort)

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        max_tokens: int | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Only the template makes control tokens: their text anywhere in the arguments is tokenised as plain text.

        The template also sees `variables`, such as add_generation_prompt.
        Raises `PromptTooLong` if the prompt has more than `max_tokens`.
        """
        turns = normalize_messages(messages)
        template = self._template(with_tools=bool(tools))
        return template.encode(turns, tools, variables or {}, max_tokens, continue_final_message)

    def _template(self, with_tools: bool) -> "ChatTemplate":
        from .template import ChatTemplate

        source = (with_tools and self.tokenizer.tool_template) or self.tokenizer.chat_template
        if source is None:
            raise ValueError(
                f"this model has no chat template, so it takes only raw text{self.tokenizer.template_advice}"
            )
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self.tokenizer, self.format)
        return self._templates[source]
