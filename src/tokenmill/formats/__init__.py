"""Data only: packed weights, quantised activations, and the plan of a step."""

from .activations import Group, QuantizedRows
from .plan import BatchPlan
from .weights import PANEL, QUANTIZATIONS, SPAN, PackedWeight, WeightFormat

__all__ = ["PANEL", "QUANTIZATIONS", "SPAN", "BatchPlan", "Group", "PackedWeight", "QuantizedRows", "WeightFormat"]
