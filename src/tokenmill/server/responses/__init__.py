"""OpenAI's Responses API: its wire format, and the store behind `previous_response_id`."""

from .routes import create_router

__all__ = ["create_router"]
