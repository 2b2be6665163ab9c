"""Data only: packed weights, quantised activations, and the plan of a step."""

from .activations import SPAN, Group, QuantizedRows
from .plan import BatchPlan
from .weights import PANEL, QUANTIZATIONS, PackedWeight, WeightFormat

__all__ = ["PANEL", "QUANTIZATIONS", "SPAN", "BatchPlan", "Group", "PackedWeight", "QuantizedRows", "WeightFormat"]
