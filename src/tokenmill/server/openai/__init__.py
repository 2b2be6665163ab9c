"""OpenAI's API, with the extensions of vLLM and llama-server. This is its wire format, and no more."""

from .routes import create_router
from .wire import WIRE

__all__ = ["WIRE", "create_router"]
