"""Embedding tables keyed by any int64, which grow on demand and train themselves; see docs/embedding.md."""

from ._initializers import Constant, TruncatedNormal, Uniform
from ._mapped import MappedEmbedding
from ._optimizers import FTRL, SGD, Adagrad, Adam, AdamW, RMSProp
from ._options import Admission
from ._saving import export, load, save
from ._table import HashEmbedding

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Admission",
    "Constant",
    "HashEmbedding",
    "MappedEmbedding",
    "RMSProp",
    "TruncatedNormal",
    "Uniform",
    "export",
    "load",
    "save",
]
