"""Checks a conversation, and brings its messages into the one form that the rest of the package reads."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import limits
from ..images import ImagePart
from .json_size import check_json_size

Message = Mapping[str, Any]

REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"  # of reasoning, from the least
# In a message's text, an image is this lone surrogate, which valid text never holds, and a character for its number.
IMAGE = "\udfff"
IMAGES = re.compile(f"{IMAGE}(.)")
FIRST_IMAGE = 0xE000
_IMAGE_TYPES = "image", "image_url"
_OTHER_MEDIA = "video", "video_url", "audio", "audio_url", "input_audio"


class InvalidChat(ValueError):
    """A fault in one field of a request, which an API can point to."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.field, str(self))


def normalize_messages(messages: Any) -> tuple[list[Message], list[ImagePart]]:
    """Returns messages whose content is a string and whose calls hold parsed arguments, and the images in them.

    Templates test whether a key is there, so `tool_calls` is never left empty.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidChat("messages", "a conversation must be a list of at least one message")
    if len(messages) > limits.MESSAGES:
        problem = f"a conversation may have {limits.MESSAGES} messages, and this one has {len(messages)}"
        raise InvalidChat("messages", problem)
    images: list[ImagePart] = []
    texts = [_text(index, message, images) for index, message in enumerate(messages)]
    calls = [_calls(index, message) for index, message in enumerate(messages)]
    _check_argument_sizes([call["function"].get("arguments") for own in calls for call in own])
    turns: list[Message] = []
    for message, text, own in zip(messages, texts, calls, strict=True):
        turn = {**_with_reasoning_aliases(message), "content": text, "tool_calls": [*map(_with_parsed_arguments, own)]}
        if not own:
            del turn["tool_calls"]
        turns.append(turn)
    return turns, images


def not_unicode(surrogate: str) -> ValueError:
    return ValueError(f"the conversation is not valid Unicode: it holds the lone surrogate {surrogate!a}")


def _image(part: Message, name: str) -> ImagePart:
    """Only a part of the type "image" can name a file, and no API of the server makes one."""
    name = str(part.get("name", name))
    if part["type"] == "image_url":
        given = part.get("image_url")
        fields = given if isinstance(given, Mapping) else {"url": given}
        if not isinstance(fields.get("url"), str):
            raise InvalidChat(name, f"{name} must have an image_url with a url")
        return ImagePart(name, fields["url"], low_detail=fields.get("detail") == "low")
    source = next((part[key] for key in ("image", "url", "path") if key in part), None)
    is_path = isinstance(source, str) and not re.match("data:|https?://", source, re.IGNORECASE)
    return ImagePart(name, Path(str(source)) if is_path else source)


def _plain(text: str) -> str:
    if IMAGE in text:
        raise not_unicode(IMAGE)
    return text


def _joined(index: int, parts: Sequence[Any], images: list[ImagePart]) -> str:
    """Texts are joined by newlines, and nothing comes between a text and an image. This appends to `images`."""
    pieces = []
    follows_text = False
    for number, part in enumerate(parts):
        name = f"messages[{index}].content[{number}]"
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "text" and isinstance(part.get("text"), str):
            pieces.append("\n" * follows_text + _plain(part["text"]))
        elif kind in _IMAGE_TYPES and len(images) < limits.IMAGES:
            pieces.append(IMAGE + chr(FIRST_IMAGE + len(images)))
            images.append(_image(part, name))
        elif kind in _IMAGE_TYPES:
            raise InvalidChat("messages", f"a conversation may have {limits.IMAGES} images")
        elif kind in _OTHER_MEDIA:
            raise InvalidChat(name, f"{name} is of the type {kind}, but video and audio are not supported")
        else:
            raise InvalidChat("messages", f"{name} must be a text part, with a string as its 'text', or an image part")
        follows_text = kind == "text"
    return "".join(pieces)


def _text(index: int, message: Any, images: list[ImagePart]) -> str:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if message.get("images"):
            raise InvalidChat("messages", f"message {index} has 'images', which must be parts of its content instead")
        if isinstance(content, str):
            return _plain(content)
        if isinstance(content, list | tuple):
            return _joined(index, content, images)
        if content is None and message["role"] == "assistant":
            return ""
    problem = f"message {index} must be a dict whose 'role' and 'content' are strings"
    raise InvalidChat("messages", f"{problem}; content may also be parts, and only the assistant's may be absent")


def _calls(index: int, message: Message) -> list[Message]:
    given = message.get("tool_calls") or ()
    if isinstance(given, Sequence) and all(isinstance(call, Mapping) for call in given):
        calls = [call if "function" in call else {"type": "function", "function": call} for call in given]
        if all(
            isinstance(call["function"], Mapping) and isinstance(call["function"].get("name"), str) for call in calls
        ):
            return calls
    raise InvalidChat("messages", f"the 'tool_calls' of message {index} must be a list of dicts, each with a name")


def _check_argument_sizes(arguments: list[Any]) -> None:
    """Arguments are JSON inside strings, which the check of a request's body does not look into."""
    text = "".join(one for one in arguments if isinstance(one, str))
    if text.count("[") + text.count("{") > limits.JSON_NODES:
        raise InvalidChat("messages", f"the calls' arguments have more than {limits.JSON_NODES} objects and arrays")
    if text.count(",") >= limits.JSON_ITEMS:
        raise InvalidChat("messages", f"the calls' arguments have more than {limits.JSON_ITEMS} items")


def _with_parsed_arguments(call: Message) -> Message:
    """Arguments that are cut short, too deep or not valid Unicode stay text, so that the conversation can go on."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            check_json_size(arguments.encode())
            parsed = json.loads(arguments)
            json.dumps(parsed, ensure_ascii=False).encode()
        except ValueError:
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else arguments
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _with_reasoning_aliases(message: Message) -> Message:
    """Templates read reasoning as `reasoning_content` or as `thinking`, so transformers gives them both."""
    given = {key: value for key, value in message.items() if key not in REASONING_KEYS or value is not None}
    if key := next((key for key in REASONING_KEYS if key in given), None):
        return {"thinking": given[key], **given, "reasoning_content": given[key]}
    return given
