"""Checks of options and keys."""

import numbers
from typing import Any

import numpy as np
import torch

from ..ops.internal import INDICES, check, number

INT64 = range(-(2**63), 2**63)


def integer(name: str, value: Any, allowed: range = range(1, 2**31 - 1)) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if int(value) not in allowed:
        raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}, not {value}")
    return int(value)


def decay_rate(name: str, value: Any) -> float:
    if number(name, value, 0) >= 1:
        raise ValueError(f"{name} must be below 1, not {value}")
    return float(value)


def check_instance(name: str, value: Any, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be such as tokenmill.embedding.{example}, not {type(value).__name__}")


def flat_keys(name: str, keys: Any) -> np.ndarray:
    """Checks a tensor of keys, and returns them as a flat, contiguous int64 array on the host."""
    check(name, keys, INDICES)
    if keys.numel() >= 2**30:
        raise ValueError(f"{name} must hold fewer than 2^30 keys, not {keys.numel()}")
    return keys.to("cpu", torch.int64).contiguous().view(-1).numpy()  # type: ignore[no-any-return]
