"""Data formats: packed weights, quantised tensors, and the records of arguments that operators give to kernels."""

from .activations import SPAN, Group, QuantizedRows
from .coded import CodedMatrix, Stored
from .options import Destination, Epilogue, Norm, Rotation, Routing, Scoring, Sequences
from .quantized import Cache, QuantizedTensor
from .weights import PANEL, QUANTIZATIONS, Matrix, PackedExperts, PackedWeight, WeightFormat

__all__ = [
    "PANEL",
    "QUANTIZATIONS",
    "SPAN",
    "Cache",
    "CodedMatrix",
    "Destination",
    "Epilogue",
    "Group",
    "Matrix",
    "Norm",
    "PackedExperts",
    "PackedWeight",
    "QuantizedRows",
    "QuantizedTensor",
    "Rotation",
    "Routing",
    "Scoring",
    "Sequences",
    "Stored",
    "WeightFormat",
]
