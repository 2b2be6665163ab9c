"""Speculative decoding: drafters propose how sequences go on, and the engine's next step verifies the drafts.

Every token is still drawn by the sampler from the model's own logits. A draft token that equals the drawn one only
means that the logits after it are there already, so no drafter can change a result.
"""

from .sources import (
    check_can_draft,
    check_same_vocabulary,
    drafter_cache_specs,
    drafters_for,
    drafts_change_nothing,
    head_of,
)
from .speculator import Speculator, rows_of_logits

__all__ = [
    "Speculator",
    "check_can_draft",
    "check_same_vocabulary",
    "drafter_cache_specs",
    "drafters_for",
    "drafts_change_nothing",
    "head_of",
    "rows_of_logits",
]
