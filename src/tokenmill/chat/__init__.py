"""Conversations to prompts, and a reply's text to events. Nothing here belongs to a protocol."""

from .encoder import ChatEncoder
from .events import CallDelta, End, Event, ReasoningDelta, Reply, TextDelta
from .json_size import check_json_size
from .messages import InvalidChat, Message
from .parser import ReplyParser
from .request import ChatPrompt, ChatRequest
from .tools import Tool, ToolChoice

__all__ = [
    "CallDelta",
    "ChatEncoder",
    "ChatPrompt",
    "ChatRequest",
    "End",
    "Event",
    "InvalidChat",
    "Message",
    "ReasoningDelta",
    "Reply",
    "ReplyParser",
    "TextDelta",
    "Tool",
    "ToolChoice",
    "check_json_size",
]
