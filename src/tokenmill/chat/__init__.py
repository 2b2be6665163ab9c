"""Conversations to token ids, and a reply's text to reasoning and tool calls. Nothing here belongs to a protocol."""

from .encoder import ChatEncoder

__all__ = ["ChatEncoder"]
