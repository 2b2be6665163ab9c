"""Fused operators for LLM inference in PyTorch, and an engine built on them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import ops
    from .decoding import SamplingParams, Speculation
    from .engine import LLM, Chunk, Completion

__version__ = "0.1.0"
__all__ = ["LLM", "Chunk", "Completion", "SamplingParams", "Speculation", "__version__", "ops"]

# Imported on first use, so that `tokenmill --help` does not wait for torch.
_HOMES = {
    "LLM": ".engine",
    "Chunk": ".engine",
    "Completion": ".engine",
    "SamplingParams": ".decoding",
    "Speculation": ".decoding",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(".ops", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
