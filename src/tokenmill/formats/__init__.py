"""Data only: packed weights, quantised activations, and the plan of a step."""

from .activations import SPAN, Group, QuantizedRows
from .plan import BatchPlan
from .weights import PANEL, QUANTIZATIONS, PackedExperts, PackedWeight, WeightFormat

__all__ = [
    "PANEL",
    "QUANTIZATIONS",
    "SPAN",
    "BatchPlan",
    "Group",
    "PackedExperts",
    "PackedWeight",
    "QuantizedRows",
    "WeightFormat",
]
