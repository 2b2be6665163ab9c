"""OpenAI's HTTP API over the engine."""

from .process import bind, run
from .settings import Settings

__all__ = ["Settings", "bind", "run"]
