"""Anthropic's Messages API. This is its wire format, and no more."""

from .routes import WIRE, create_router

__all__ = ["WIRE", "create_router"]
