"""Turns a conversation into the token ids of its prompt."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .. import limits
from ..checkpoints import Tokenizer
from ..decoding import Markers

if TYPE_CHECKING:
    from .template import ChatTemplate

Message = Mapping[str, Any]


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def _are_calls(calls: Any) -> bool:
    return isinstance(calls, Sequence) and all(isinstance(call, Mapping) for call in calls)


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._templates: dict[str, ChatTemplate] = {}

    @property
    def has_template(self) -> bool:
        return self.tokenizer.chat_template is not None

    def reasoning_markers(self, eos_ids: frozenset[int]) -> Markers | None:
        """Returns the tokens that enclose the model's reasoning, if its vocabulary has them."""
        return Markers.of(self.tokenizer, eos_ids)

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        max_tokens: int | None = None,
    ) -> list[int]:
        """Only the template makes control tokens: their text anywhere in the arguments is tokenised as plain text.

        The template also sees `variables`, such as add_generation_prompt.
        Raises `PromptTooLong` if the prompt has more than `max_tokens`.
        """
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise ValueError("a conversation must be a list of at least one message")
        if len(messages) > limits.MESSAGES:
            raise ValueError(f"a conversation may have {limits.MESSAGES} messages, and this one has {len(messages)}")
        for index, message in enumerate(messages):
            if not _is_message(message):
                raise ValueError(f"message {index} must be a dict whose 'role' and 'content' are strings")
            if not _are_calls(message.get("tool_calls") or ()):
                raise ValueError(f"the 'tool_calls' of message {index} must be a list of dicts")
        return self._template(with_tools=bool(tools)).encode(messages, tools, variables or {}, max_tokens)

    def _template(self, with_tools: bool) -> "ChatTemplate":
        from .template import ChatTemplate

        source = (with_tools and self.tokenizer.tool_template) or self.tokenizer.chat_template
        if source is None:
            raise ValueError("this model has no chat template, so it takes only raw text")
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self.tokenizer)
        return self._templates[source]
