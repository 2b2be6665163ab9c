"""The HTTP server: a transport that all APIs share, and a package for each API's wire format."""

from .model_pool import Offer, offers_of
from .process import bind, run
from .settings import Settings

__all__ = ["Offer", "Settings", "bind", "offers_of", "run"]
