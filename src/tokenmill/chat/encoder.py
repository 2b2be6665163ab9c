"""Turns a conversation into the token ids of its prompt."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..checkpoints import Tokenizer
from ..decoding import Markers, MessageMarkers
from ..images import ImageReader, PromptImage
from ..limits import PromptTooLong
from .formats import THINK, Generic, SeriesFormat, format_for
from .formats.series import ASSISTANT
from .images import place_slots, read_images
from .infill import Infill
from .messages import InvalidChat, Message, normalize_messages

if TYPE_CHECKING:
    from .template import ChatTemplate


class EncodedChat(NamedTuple):
    token_ids: list[int]
    images: Sequence[PromptImage] = ()


class ChatEncoder:
    """A model's chat templates, the format that they show, and its tokenizer with that format's markers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        source = "\n".join(filter(None, [tokenizer.chat_template, tokenizer.tool_template]))
        self.format = format_for(source)
        markers = *self.format.call_markers, *self.format.reasoning, *(self.format.answer or ())
        self.tokenizer = tokenizer.with_markers({*markers, *Generic.call_markers, *THINK})
        self.reasoning = self._find_reasoning(source)  # the markers of reasoning, if the model has any
        self.infill = Infill.of(self.tokenizer)
        self.image_refusal = "it reads only text"  # why there is no reader
        self.image_reader: ImageReader | None = None
        self._templates: dict[str, ChatTemplate] = {}

    def take_images(self, reader: ImageReader) -> None:
        self.image_reader = reader
        self._templates.clear()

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

    def encode(self, *arguments: Any, **options: Any) -> list[int]:
        """Returns only the token ids of `encode_with_images`."""
        return self.encode_with_images(*arguments, **options).token_ids

    def encode_with_images(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        max_tokens: int | None = None,
        continue_final_message: bool = False,
    ) -> EncodedChat:
        """Only the template makes control tokens: their text anywhere in the arguments is tokenised as plain text.

        The template also sees `variables`, such as add_generation_prompt.
        Raises `PromptTooLong` if the prompt, with its images' slots, has more than `max_tokens`.
        """
        turns, parts = normalize_messages(messages)
        reader = self.image_reader
        if parts and not reader:
            name = parts[0].name
            raise InvalidChat(name, f"{name} is an image, but this model takes none: {self.image_refusal}")
        template = self._template(with_tools=bool(tools))
        images = read_images(reader, parts, max_tokens) if reader and parts else []
        ids, images = template.encode(turns, tools, variables or {}, max_tokens, continue_final_message, images)
        if not (reader and images):
            return EncodedChat(ids)
        marker = reader.processor.marker
        ids, placed = place_slots(ids, marker, self.tokenizer.added_ids[marker], reader.slot_id, images)
        if max_tokens is not None and len(ids) > max_tokens:
            raise PromptTooLong(len(ids), max_tokens)
        return EncodedChat(ids, placed)

    def _template(self, with_tools: bool) -> "ChatTemplate":
        from .template import ChatTemplate

        source = (with_tools and self.tokenizer.tool_template) or self.tokenizer.chat_template
        if source is None:
            raise ValueError(
                f"this model has no chat template, so it takes only raw text{self.tokenizer.template_advice}"
            )
        if source not in self._templates:
            marker = self.image_reader.processor.marker if self.image_reader else None
            self._templates[source] = ChatTemplate(source, self.tokenizer, self.format, marker)
        return self._templates[source]
