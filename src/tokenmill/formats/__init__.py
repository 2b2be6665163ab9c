"""Data formats: packed weights, quantised tensors, and the records of arguments that operators give to kernels."""

from .activations import SPAN, Group, QuantizedRows
from .codec import MXFP4, NVFP4, QUANTIZATIONS, WeightFormat
from .coded import CodedMatrix, Stored
from .options import Destination, Epilogue, Norm, Rotation, Routing, Scoring, Sequences
from .packing import PANEL
from .quantized import Cache, QuantizedTensor
from .weights import Matrix, PackedExperts, PackedWeight

__all__ = [
    "MXFP4",
    "NVFP4",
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
