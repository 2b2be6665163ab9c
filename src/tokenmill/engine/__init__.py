"""The engine: a scheduler, a model runner, and `LLM` over them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .llm import LLM
    from .outputs import Chunk, Completion

__all__ = ["LLM", "Chunk", "Completion"]

# These are imported on first use, so that the commands can read `config` without waiting for torch.
_MODULES = {"LLM": ".llm", "Chunk": ".outputs", "Completion": ".outputs"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
