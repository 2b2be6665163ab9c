"""Whole-model back ends that a host framework drives, as in MindSpore's LlmBoost; see docs/llm_boost.md."""

from ._backends import LlamaBoost, QwenBoost
from ._registry import LlmBoostRegister

__all__ = ["LlamaBoost", "LlmBoostRegister", "QwenBoost"]
