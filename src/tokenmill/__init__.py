"""Fused operators for LLM inference in PyTorch, and an engine built on them."""

import importlib
from typing import TYPE_CHECKING, Any

from .imports import importing as _importing

if TYPE_CHECKING:
    from . import ops
    from .decoding import SamplingParams, Speculation
    from .engine import LLM, Chunk, Completion

__version__ = "0.1.0"
__all__ = ["LLM", "Chunk", "Completion", "SamplingParams", "Speculation", "__version__", "ops"]

# Imported on first use, so that `tokenmill --help` does not wait for torch.
_HOMES = {
    "LLM": ".engine.llm",
    "Chunk": ".engine.outputs",
    "Completion": ".engine.outputs",
    "SamplingParams": ".decoding",
    "Speculation": ".decoding",
}


def __getattr__(name: str) -> Any:
    if name != "ops" and name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = __name__ + _HOMES.get(name, ".ops")
    with _importing(home):
        module = importlib.import_module(home)
    return module if name == "ops" else getattr(module, name)
