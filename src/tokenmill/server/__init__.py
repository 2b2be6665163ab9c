"""The HTTP server: a transport that all APIs share, and a package for each API's wire format."""

from .process import bind, run
from .settings import Settings

__all__ = ["Settings", "bind", "run"]
