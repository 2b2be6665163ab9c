"""Writes quantised checkpoints, a layer at a time."""

from .convert import Outcome, quantize
from .recipe import Recipe

__all__ = ["Outcome", "Recipe", "quantize"]
